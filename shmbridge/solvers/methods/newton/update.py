"""This module updates one mode's rows by a Newton step each, given the other modes.

The pass that prepares the next mode also tells which rows have gained. A row that has not takes a shorter step from
then on. The step is taken back only if such rows undo much of what the others gained, since that costs another pass.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.rows.approximation import Approximation
from shmbridge.solvers.core.rows.whole_columns import solved_by_columns
from shmbridge.solvers.methods.newton.objective import Objective, RowPenalties
from shmbridge.solvers.methods.newton.workspace import Measurement, NewtonWorkspace
from shmbridge.tensor import Matrix

# In one step an entry keeps this share of its distance from its lower bound. At the bound, a model can be zero where
# the data are not, and from there Newton's steps only double it. A negligible entry may reach the bound.
LEAST_KEPT = 0.1
NEGLIGIBLE = 1e-9  # of a typical entry

SHRINKING = 4  # of a row's reach after a step that failed
GROWTH = 2  # and after one that did not
LEAST_REACH = 1e-6
MOST_TRIES = 12  # of one update
TOLERATED_LOSS = 0.5  # of what the other rows gained
ROUNDING = 1e-14  # of the size of a slice's terms
MOST_PASSES = 4  # of the descent by columns under constraints, in one update
# The excess over a limit on the variance is bisected from this share of what it could be, down to this ratio.
LEAST_EXCESS = 1e-9
CLOSE = 1.02


class ModeUpdate:
    """A ModeUpdate keeps each row's *reach*, the share of its whole Newton step that it takes. Calls are collective."""

    def __init__(self, work: NewtonWorkspace, objective: Objective, mode: int) -> None:
        self.mode = mode
        self._work = work
        self._objective = objective
        self._reaches = np.ones(work.owned[mode].size)

    def __call__(self, before: Measurement, next_mode: int | None) -> Measurement:
        """Step from the factors that were measured `before`, and measure the new ones for the `next_mode`."""
        work = self._work
        mode = self.mode
        reaches = self._reaches
        old = work.rows[mode]
        of_loss = Approximation(old, before.gradients, before.hessians, work.problem.typical_entry)
        penalties = self._with_variance_limit(self._objective.of_rows(mode), of_loss)
        approximation = penalties.added_to(of_loss)
        trial_for = self._trials_under(penalties.columns, approximation)
        rounding = ROUNDING * (np.abs(before.by_slice[mode]) + before.curved_squares(old))

        for _ in range(MOST_TRIES):
            work.set_mode(mode, trial_for(reaches))
            after = work.measure(next_mode)
            rises = after.by_slice[mode] - before.by_slice[mode] + penalties.rises(old, work.rows[mode])
            if penalties.columns:
                # Constraints may ask a row to lose. It is safe to lose no more than twice the curvature foresees.
                rises -= approximation.stiffened(2 / reaches).rises_to(work.rows[mode])
            has_failed = ~(rises <= rounding)
            reaches[has_failed] /= SHRINKING
            lost, gained = work.totals([rises[has_failed].sum(), np.abs(rises[~has_failed]).sum()])
            if lost <= TOLERATED_LOSS * gained:
                break
        else:
            work.set_mode(mode, self._last_resort(penalties.columns, old, has_failed))
            after = work.measure(next_mode)
        reaches[~has_failed] *= GROWTH
        reaches.clip(LEAST_REACH, 1, out=reaches)
        self._objective.note_change(mode)
        return after

    def _with_variance_limit(self, penalties: RowPenalties, of_loss: Approximation) -> RowPenalties:
        """Add any prior's charge for too much variance, at the excess that the step itself will then leave.

        The charge is so steep that steps which took it at the present excess would swing from one side to the other.
        """
        posterior = penalties.posterior
        if not (posterior and posterior.limits_variance):
            return penalties

        def excess_after(tried: RowPenalties) -> float:
            moments = penalties.moments.copy()
            rows = self._trials_under(tried.columns, tried.added_to(of_loss))(self._reaches)
            moments[self.mode] = posterior.moments([rows])[0]
            return posterior.excess(moments)

        high = excess_after(penalties)
        if not 0 < high < np.inf:
            return penalties
        low = LEAST_EXCESS * min(high, 1)
        while high > CLOSE * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if excess_after(penalties.at_excess(middle)) > middle else (low, middle)
        return penalties.at_excess(high)

    def _last_resort(self, rules: ColumnRules | None, old: Matrix, has_failed: NDArray[np.bool_]) -> Matrix:
        """Return the rows to keep when every try has failed. Only those of a try are sure to meet any `rules`."""
        rows = self._work.rows[self.mode]
        return rows if rules else np.where(has_failed[:, None], old, rows)

    def _trials_under(self, rules: ColumnRules | None, approximation: Approximation) -> Callable[[Matrix], Matrix]:
        """Return the function from the rows' reaches to their new values."""
        if rules:
            # A part of the way to a column that meets them need not meet them, so the curvature is raised instead.
            return lambda reaches: self._descended(rules, approximation.stiffened(1 / reaches))
        problem = self._work.problem
        old = approximation.rows
        lower, upper = problem.bounds[self.mode]
        steps = approximation.least_within(lowest_after(old, lower, problem.typical_entry), upper) - old
        if not self._objective.posterior:  # nothing else decides the row of a missing slice, and ALS makes it zero too
            is_unseen = self._work.is_unseen[self.mode]
            steps[is_unseen] = np.clip(0, lower, upper) - old[is_unseen]
        return lambda reaches: old + reaches[:, None] * steps

    def _descended(self, rules: ColumnRules, approximation: Approximation) -> Matrix:
        """Return the new owned rows under the `rules`. Where those need whole columns, proc 0 solves for all procs."""
        work = self._work
        bounds = work.problem.bounds[self.mode]

        def descend(rules: ColumnRules, rows: Matrix, gradients: Matrix, hessians: Matrix) -> Matrix:
            return Approximation(rows, gradients, hessians, approximation.typical_entry).least_under(
                rules, bounds, MOST_PASSES
            )

        return solved_by_columns(work.team, work.indices_of(self.mode), rules, descend, *approximation[:3])


def lowest_after(rows: Matrix, bound: float, typical_entry: float) -> Matrix | float:
    """Return how low each entry of the `rows` may go in one step, on its way to a lower `bound`."""
    if bound == -np.inf:
        return bound
    return bound + np.maximum(LEAST_KEPT * (rows - bound) - NEGLIGIBLE * typical_entry, 0)
