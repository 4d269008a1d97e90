"""This module defines the ridge penalty, from the factors' Gram matrices."""

import numpy as np

from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, Quadratic, RowTerms
from shmbridge.tensor import Matrix

LARGEST_RIDGE = 1e150  # which still leaves room to square it


class Ridge(Penalty):
    """The Ridge is the strength times the factors' squared norms, with each component's size spread evenly over them.

    That spread is where the norms are least. For N modes and components of norms wᵣ, it gives strength N Σ wᵣ^(2/N).
    """

    prunes = True

    def __init__(self, strength: float, scale: float, sum_of_squares: float) -> None:
        """The factors fit the data times `scale`, which have this `sum_of_squares`."""
        self._strength = strength
        self._scale = scale
        self._sum_of_squares = sum_of_squares

    def value(self, at: Iterate) -> float:
        return len(at.grams) * float(np.vdot(self._slopes(0, at), at.grams[0].diagonal()))

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        return RowTerms(Quadratic.ridge(self._slopes(mode, at)))

    def _slopes(self, mode: int, at: Iterate) -> Matrix:
        """Return the penalty's derivative by the squared length of each of the mode's columns."""
        order = len(at.grams)
        squares = at.squared_lengths
        others = np.delete(squares, mode, axis=0)
        unit = self._scale ** (1 - 1 / order)
        with np.errstate(all="ignore"):
            # A column that is zero pays to come back, at the rate of a component as large as the data.
            own = np.where(squares[mode] > 0, squares[mode], self._sum_of_squares / others.prod(axis=0))
            slopes = self._strength * unit * ((others ** (1 / order)).prod(axis=0) * unit) * own ** (1 / order - 1)
        return np.asarray(np.minimum(np.nan_to_num(slopes), LARGEST_RIDGE))
