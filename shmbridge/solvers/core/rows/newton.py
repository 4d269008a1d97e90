"""This module is the row solve for any loss: damped Newton steps for all rows of one mode, given the other modes.

Each step minimises the quadratic approximation of the loss, with its gradient g and its Hessian H at the row a₀,

    (a - a₀)·g + (a - a₀) (H + damping diag H) (a - a₀)ᵀ / 2

plus the penalties' terms, within the bounds. A step that does not gain is taken back, and raises the damping.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.rows.approximation import Approximation, RowQuadratics
from shmbridge.tensor import Matrix

MOST_STEPS = 300
SETTLED = 1e-11  # of a slice's loss above its least: a gain that ends a row's steps
ROUNDING = 1e-14  # of a slice's loss
LEAST_DAMPING = 1e-12  # It keeps a row that its cells do not decide near its start.
DAMPING_AFTER_FAILURE = 1e-4  # at least
MOST_DAMPING = 1e20
MOST_PASSES = 500  # of the descent by columns, in one step


class Solution(NamedTuple):
    """A Solution has the rows that the steps have led to, and each one's loss without the penalties."""

    rows: Matrix
    losses: Matrix
    steps: int
    has_settled: bool  # whether the steps ended for lack of a gain, and not at their limit


class NewtonRows:
    """NewtonRows minimise the loss over one mode's rows, with the other modes fixed. They work on one proc."""

    def __init__(
        self, cells: Cells, mode: int, terms: RowTerms, bounds: tuple[float, float], typical_entry: float
    ) -> None:
        """The `terms` are in the units of the cells' loss.

        If the zeros are sampled, they are drawn once and now, where the present model is large.
        """
        assert not terms.proximal
        rank = cells.factors.rank
        self.slices = Slices(cells, mode)
        self._factor = cells.factors.of(mode)[:, :rank]
        self._quadratics = RowQuadratics.of(terms, rank)
        self._bounds = bounds
        self._typical_entry = typical_entry
        self._rounding = np.zeros(len(self._factor))  # of each slice's loss

    @np.errstate(all="ignore")  # a step that overflows is not taken
    def solve(self, start: Matrix) -> Solution:
        """Return the best rows without rules for columns, from a `start` within the bounds.

        They are left in the factors. Each row has its own damping, and stops by itself.
        """
        rows = np.array(start, float)
        losses = self._losses_at(rows)
        self._rounding = ROUNDING * np.abs([self.slices.least_losses, losses]).max(axis=0)
        damping = np.full(len(rows), LEAST_DAMPING)
        is_moving = np.ones(len(rows), bool)
        steps = 0
        while is_moving.any() and steps < MOST_STEPS:
            approximation = self._approximation_at(rows)
            trial = approximation.least_within(*self._bounds, damping[:, None])
            trial_losses = self._losses_at(trial)
            is_better = is_moving & (losses - trial_losses - self._quadratics.rises(rows, trial) > 0)
            foreseen_gains = -np.einsum("ir,ir->i", approximation.gradients, trial - rows)
            is_moving &= (foreseen_gains > self._least_gains(losses)) & (damping < MOST_DAMPING)
            rows[is_better] = trial[is_better]
            losses[is_better] = trial_losses[is_better]
            damping = _next_damping(damping, is_better)
            steps += 1
        self._factor[:] = rows
        return Solution(rows, losses, steps, not is_moving.any())

    @np.errstate(all="ignore")
    def solve_under(self, rules: ColumnRules, start: Solution) -> Solution:
        """Return the best rows under the `rules`, and leave them in the factors.

        The descent is slow, so it takes the result of `solve` as its `start`. The rules judge whole columns, so the
        rows keep or reject each step together.
        """
        rows, losses = start.rows, start.losses
        penalty = math.inf  # since the start need not meet the rules
        damping = np.array(LEAST_DAMPING)
        has_settled = False
        steps = 0
        while not has_settled and steps < MOST_STEPS:
            trial = self._approximation_at(rows).least_under(rules, self._bounds, MOST_PASSES, float(damping))
            trial_losses = self._losses_at(trial)
            trial_penalty = rules.penalty(trial)
            gain = (losses - trial_losses - self._quadratics.rises(rows, trial)).sum() + penalty - trial_penalty
            if gain > 0:
                rows, losses = trial, trial_losses
                penalty = trial_penalty
            has_settled = bool(abs(gain) <= self._least_gains(losses).sum() or damping >= MOST_DAMPING)
            damping = _next_damping(damping, gain > 0)
            steps += 1
        self._factor[:] = rows
        return Solution(rows, losses, start.steps + steps, has_settled)

    def _losses_at(self, rows: Matrix) -> Matrix:
        self._factor[:] = rows
        return self.slices.losses()

    def _approximation_at(self, rows: Matrix) -> Approximation:
        """Return the approximation of the loss and the quadratic terms."""
        self._factor[:] = rows
        of_loss = Approximation(rows, *self.slices.derivatives(), self._typical_entry)
        return of_loss.plus(self._quadratics.gradients(rows), self._quadratics.hessians)

    def _least_gains(self, losses: Matrix) -> Matrix:
        """Return the gain under which each row has settled, at these `losses`."""
        return np.asarray(SETTLED * np.abs(losses - self.slices.least_losses) + self._rounding)


def _next_damping(damping: Matrix, has_gained: ArrayLike) -> Matrix:
    return np.where(has_gained, np.maximum(damping / 5, LEAST_DAMPING), np.maximum(damping * 10, DAMPING_AFTER_FAILURE))
