"""This module holds all that a Newton fit adds to its loss: the user's penalties, our own two, and a learned prior."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.penalties.by_mode import DataSize
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.penalties.guard import Guard
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, total_terms
from shmbridge.solvers.core.penalties.sizes import ComponentSizes
from shmbridge.solvers.core.penalties.stated import Stated
from shmbridge.solvers.core.rows.approximation import Approximation, RowQuadratics
from shmbridge.solvers.methods.any_loss.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.tensor import Matrix

# For a loss that can run off, each cell is charged so much for the square of each component's value there. That is next
# to nothing up to odds or logits in the hundreds, and it gives data that can be separated a minimum.
SIZE_PRICE = 1e-8
# A start for a fit with the prior pays more. Where logits have run off, the loss has no curvature, so the prior would
# find the entries uncertain and let their components fade.
PRICE_BEFORE_PRIOR = 1e-2


class RowPenalties(NamedTuple):
    """RowPenalties are what is added to the losses of one mode's owned rows, given the other modes."""

    mode: int
    quadratics: RowQuadratics
    columns: ColumnRules | None
    posterior: SampledPosterior | None
    moments: Matrix  # for the posterior

    def at_excess(self, excess: float) -> "RowPenalties":
        """Return these with the charge of the posterior's limit on the variance, as it is at this `excess`."""
        assert self.posterior
        matrices, sides = self.posterior.limit_terms(self.mode, self.moments, excess)
        return self._replace(
            quadratics=RowQuadratics(self.quadratics.matrices + matrices, self.quadratics.sides + sides)
        )

    def added_to(self, approximation: Approximation) -> Approximation:
        return approximation.plus(self.gradients(approximation.rows), self.hessians(approximation.rows))

    def gradients(self, rows: Matrix) -> Matrix:
        gradients = self.quadratics.gradients(rows)
        return gradients + self.posterior.gradients(self.mode, rows, self.moments) if self.posterior else gradients

    def hessians(self, rows: Matrix) -> Matrix:
        hessians = self.quadratics.hessians
        return hessians + self.posterior.hessians(self.mode, rows) if self.posterior else hessians

    def rises(self, old: Matrix, new: Matrix) -> Matrix:
        """Return how much more each of the `new` rows is charged than the `old` one, apart from the `columns`."""
        rises = self.quadratics.rises(old, new)
        return rises + self.posterior.rises(self.mode, old, new, self.moments) if self.posterior else rises


class Objective:
    """An Objective holds the penalties for the factors of one workspace. Every call is collective."""

    def __init__(self, work: NewtonWorkspace, is_final: bool) -> None:
        """Only a fit that `is_final` has the stated penalties and the guard. The others look for its start."""
        problem = work.problem
        self._work = work
        self._stated = _stated_penalties(work) if is_final else []
        self._penalties = list(self._stated)
        self._guard: Guard | None = None
        self.posterior: SampledPosterior | None = None
        if problem.loss.can_run_off:
            price = PRICE_BEFORE_PRIOR if problem.learns_prior and not is_final else SIZE_PRICE
            self._penalties.append(ComponentSizes(price * work.tensor.observed_share))
        elif is_final and any(lower < 0 for lower, _ in problem.bounds):  # or nothing can cancel
            self._guard = Guard(work.team, np.inf)
        # The guard is made for least squares, so it takes the loss for a squared error times this mean curvature.
        self._curvature = 1.0
        self._residual = np.inf

    def note_change(self, mode: int) -> None:
        for penalty in self._stated:
            penalty.note_change(mode)

    def note_fit(self, loss: float, curved_squares: float) -> None:
        """Take up the present `loss`, and Σ h m² over the cells, where h is the loss's curvature."""
        if self._guard and curved_squares > 0:
            self._curvature = curved_squares / 2 / (abs(self._work.grams().prod(axis=0).sum()) + ZERO_GUARD)
            self._residual = self._work.problem.excess(loss) / self._curvature

    def stated_value(self) -> float:
        """Return the user's penalties at the present factors."""
        return self._value_of(self._stated)

    def value(self) -> float:
        """Return all penalties at the present factors, but for the guard and the prior, which change as a fit goes."""
        return self._value_of(self._penalties)

    def _value_of(self, penalties: Sequence[Penalty]) -> float:
        if not penalties:  # which spares the procs a sum
            return 0.0
        at = Iterate(self._work.grams())
        return sum(penalty.value(at) for penalty in penalties)

    def rise_since(self, before: Sequence[Matrix]) -> float:
        """Return how much the guard and the prior charge more for the present rows than for those `before`."""
        work = self._work
        rise = 0.0
        if self._guard and np.isfinite(self._residual):
            then = Iterate(work.totals(grams_of(before)), self._residual)
            rise += self._curvature * (
                self._guard.value(Iterate(work.grams(), self._residual)) - self._guard.value(then)
            )
        if self.posterior:
            moments = self.posterior.moments(work.rows)
            rise += self.posterior.limit_charge(moments) - self.posterior.limit_charge(self.posterior.moments(before))
            by_mode = (self.posterior.rises(mode, before[mode], work.rows[mode], moments) for mode in work.modes)
            rise += work.total(sum(rises.sum() for rises in by_mode))
        return rise

    def of_rows(self, mode: int) -> RowPenalties:
        """Return the penalties on the mode's rows, about their present values."""
        work = self._work
        at = Iterate(work.grams() if self._penalties or self._guard else np.empty(0), self._residual)
        terms = total_terms(self._penalties, mode, at)
        quadratics = RowQuadratics.of(terms, work.factors.rank, work.indices_of(mode))
        proximal = self._guard.terms(mode, at).proximal if self._guard else None
        if proximal:
            matrices = quadratics.matrices + self._curvature * np.diag(proximal.weights)
            quadratics = RowQuadratics(
                matrices, quadratics.sides + self._curvature * work.rows[mode] @ proximal.to_side
            )
        moments = self.posterior.moments(work.rows) if self.posterior else np.empty(0)
        return RowPenalties(mode, quadratics, terms.columns, self.posterior, moments)


def _stated_penalties(work: NewtonWorkspace) -> list[Penalty]:
    stated = Stated.among(vars(work.options))
    size = work.problem.size if any(stated) else DataSize(1, 1)
    return stated.penalties_of_fit(work.tensor, work.indices_of, lambda mode: work.rows[mode], size, 1.0)
