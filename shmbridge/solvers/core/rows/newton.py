"""This module is the row solve for any loss: damped Newton steps for all rows of one mode, given the other modes.

Each step minimises the quadratic approximation of the loss, with its gradient g and its Hessian H at the row a₀,

    (a - a₀)·g + (a - a₀) (H + damping diag H) (a - a₀)ᵀ / 2

plus the penalties' terms, within the bounds. A step that does not gain is taken back, and raises the damping.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.kernels.thresholds import LEAST_SQUARE, ZERO_GUARD
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.penalties.penalty import Quadratic, RowTerms
from shmbridge.solvers.core.rows.algebra import damped_solve, descend_by_columns, times_each
from shmbridge.tensor import Matrix

MOST_STEPS = 300
SETTLED = 1e-11  # of a slice's loss above its least: a gain that ends a row's steps
ROUNDING = 1e-14  # of a slice's loss
LEAST_DAMPING = 1e-12  # It keeps a row that its cells do not decide near its start.
DAMPING_AFTER_FAILURE = 1e-4  # at least
MOST_DAMPING = 1e20
LONGEST_STEP = 1e3  # times a row's size, where the loss is a straight line
SMALL_ROW = 1e-3  # of a typical entry: the size that a row of zeros is taken to have
# The descent by columns goes on in rounds of so many passes, until no row moves by more than a share of its size.
PASSES = 10
MOST_ROUNDS = 50
STILL = 1e-9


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
        self._matrices, self._sides = _quadratics_by_row(terms, rank)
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
            gradients, hessians = self._derivatives_at(rows)
            moves = self._projected_moves(rows, gradients, hessians, damping)
            trial = (rows + moves).clip(*self._bounds)
            trial_losses = self._losses_at(trial)
            is_better = is_moving & (losses - trial_losses - self._quadratic_rise(rows, trial) > 0)
            foreseen_gains = -np.einsum("ir,ir->i", gradients, moves)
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
            trial = self._descended(rules, rows, *self._derivatives_at(rows), float(damping))
            trial_losses = self._losses_at(trial)
            trial_penalty = rules.penalty(trial)
            gain = (losses - trial_losses - self._quadratic_rise(rows, trial)).sum() + penalty - trial_penalty
            if gain > 0:
                rows, losses = trial, trial_losses
                penalty = trial_penalty
            has_settled = bool(abs(gain) <= self._least_gains(losses).sum() or damping >= MOST_DAMPING)
            damping = _next_damping(damping, gain > 0)
            steps += 1
        self._factor[:] = rows
        return Solution(rows, losses, start.steps + steps, has_settled)

    def _projected_moves(self, rows: Matrix, gradients: Matrix, hessians: Matrix, damping: Matrix) -> Matrix:
        """Return each row's Newton step, in which an entry that is pressed against a bound stays there."""
        low, high = self._bounds
        is_held = ((rows <= low) & (gradients > 0)) | ((rows >= high) & (gradients < 0))
        # The system is scaled by √diag H, and an infinite scale takes an entry out of it.
        lengths = np.where(is_held, np.inf, np.sqrt(self._diagonals(rows, gradients, hessians)))
        return -damped_solve(hessians, gradients, lengths, damping[:, None])

    def _descended(
        self, rules: ColumnRules, rows: Matrix, gradients: Matrix, hessians: Matrix, damping: float
    ) -> Matrix:
        """Return the minimum of the quadratic approximation under the `rules`, by a descent from the `rows`."""
        rank = rows.shape[1]
        systems = np.array(np.broadcast_to(hessians, (len(rows), rank, rank))) / 2
        diagonals = self._diagonals(rows, gradients, hessians) * (1 + damping) / 2
        np.einsum("irr->ir", systems)[:] = diagonals + LEAST_SQUARE
        sides = np.einsum("irs,is->ir", systems, rows) - gradients / 2

        def best(component: int, target: Matrix, weights: Matrix, old: Matrix) -> Matrix:
            return rules.best(component, target, weights, old).clip(*self._bounds)

        for _ in range(MOST_ROUNDS):
            before = rows
            rows = descend_by_columns(systems, sides, before, PASSES, rules.is_alive, best)
            if (np.abs(rows - before) <= STILL * self._sizes(rows)).all():
                break
        return rows

    def _diagonals(self, rows: Matrix, gradients: Matrix, hessians: Matrix) -> Matrix:
        """Return the Hessians' diagonals, raised where the loss is so straight that a step would have no end."""
        least = np.abs(gradients) / (LONGEST_STEP * self._sizes(rows))
        return np.asarray(np.maximum(np.einsum("irr->ir", hessians), least) + ZERO_GUARD)

    def _sizes(self, rows: Matrix) -> Matrix:
        return np.asarray(np.abs(rows).max(axis=1, keepdims=True) + SMALL_ROW * self._typical_entry + ZERO_GUARD)

    def _losses_at(self, rows: Matrix) -> Matrix:
        self._factor[:] = rows
        return self.slices.losses()

    def _derivatives_at(self, rows: Matrix) -> tuple[Matrix, Matrix]:
        """Return the gradients and the Hessians of the loss and the quadratic terms. One Hessian may serve all rows."""
        self._factor[:] = rows
        gradients, hessians = self.slices.derivatives()
        return gradients + 2 * (times_each(rows, self._matrices) - self._sides), hessians + 2 * self._matrices

    def _quadratic_rise(self, rows: Matrix, trial: Matrix) -> Matrix:
        """Return how much each row's quadratic term rises on the way to the `trial`, without subtracting two values."""
        mean_slopes = times_each(trial + rows, self._matrices) - 2 * self._sides
        return np.asarray(np.einsum("ir,ir->i", trial - rows, mean_slopes))

    def _least_gains(self, losses: Matrix) -> Matrix:
        """Return the gain under which each row has settled, at these `losses`."""
        return np.asarray(SETTLED * np.abs(losses - self.slices.least_losses) + self._rounding)


def _quadratics_by_row(terms: RowTerms, rank: int) -> tuple[Matrix, Matrix]:
    """Return the matrix and the side of each row's quadratic term, with its prior. One pair may serve all rows."""
    matrix, side = terms.quadratic or Quadratic.ridge(np.zeros(rank))
    if not terms.prior:
        return matrix[None], side[None]
    prior, strengths, _ = terms.prior
    if not np.ptp(strengths):
        strengths = strengths[:1]
    return matrix + np.multiply.outer(strengths, prior.matrix), side + np.outer(strengths, prior.side)


def _next_damping(damping: Matrix, has_gained: ArrayLike) -> Matrix:
    return np.where(has_gained, np.maximum(damping / 5, LEAST_DAMPING), np.maximum(damping * 10, DAMPING_AFTER_FAILURE))
