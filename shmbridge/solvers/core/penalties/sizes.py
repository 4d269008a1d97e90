"""This module defines a penalty on the components' sizes, which keeps them finite whatever the loss."""

from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, Quadratic, RowTerms


class ComponentSizes(Penalty):
    """ComponentSizes charge the strength times Σ wᵣ², for components of the norms wᵣ."""

    def __init__(self, strength: float) -> None:
        self._strength = strength

    def value(self, at: Iterate) -> float:
        return self._strength * float(at.squared_lengths.prod(axis=0).sum())

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        return RowTerms(Quadratic.ridge(self._strength * all_but(mode, at.squared_lengths)))
