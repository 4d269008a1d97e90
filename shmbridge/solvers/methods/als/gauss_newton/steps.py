"""This module is the loop of Levenberg and Marquardt: propose a step, keep it if it gains, and adjust the damping."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.mttkrp.plan import FEW_NONZEROS
from shmbridge.solvers.core.penalties.guard import Cancellation, cancellation
from shmbridge.solvers.core.penalties.penalty import Iterate
from shmbridge.solvers.core.penalties.stated import Stated
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Point, Workspace
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.gauss_newton.secants import REMEMBERED, Secants
from shmbridge.solvers.methods.als.gauss_newton.system import System
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.recipes.recipe import Acceleration
from shmbridge.tensor import Box, Matrix

FIRST_SWEEPS = 2  # of ALS, so that the guess need not have the data's scale
# The damping is a share of the system's diagonal.
FIRST_DAMPING = 1e-2
LEAST_DAMPING = 1e-12
MOST_DAMPING = 1e3  # past which rounding hides every gain
FIRST_JUMP = 0.3  # of the curvature along a failed step, which the damping rises by
NEARLY_FLAT = 1e-4  # of the error: a gain under which steps are remembered
WORKING_COPIES = 12 + 3 * REMEMBERED  # of the factors
NONZEROS_PER_ROW = 40  # of the factors, and per entry of a Gram matrix: from which Gauss-Newton pays
DENSE_CELLS = 4  # that cost as much as one nonzero


def suits_gauss_newton(task: Task[AlsOptions], work: Workspace) -> bool:
    """Return whether this fit can take Gauss-Newton steps, has the room for them, and gains by them. Collective."""
    options = task.options
    tensor = task.tensor
    if tensor.has_missing or tensor.has_weights or task.learns_prior:
        return False
    if not pays_for_gauss_newton(options, tensor, sum(work.lengths()), options.rank):
        return False
    return all(work.team.gather_all(WORKING_COPIES * work.factors.float64_bytes <= work.factors.budget))


def pays_for_gauss_newton(options: AlsOptions, tensor: DistributedTensor, rows: int, rank: int) -> bool:
    """Return whether the `options` allow a step, and its passes over so many `rows` cost no more than a few sweeps."""
    if options.nonneg or any(Stated.among(vars(options))) or options.dtype != "float64":
        return False
    entries = Box.whole(tensor.shape).cells / DENSE_CELLS if tensor.is_dense else tensor.nnz
    return bool(NONZEROS_PER_ROW * (rows + rank**2) <= max(entries, FEW_NONZEROS))


class GaussNewton(Acceleration):
    """GaussNewton takes over from ALS after a few sweeps. It lowers the squared error plus the guard.

    A fold has the same share of every slice, so its system is about that share of the one for all cells. The steps thus
    use the latter, with the error and its gradient over that share.
    """

    def __init__(self, task: Task[AlsOptions], als: Als) -> None:
        als.work.factors.reserve(WORKING_COPIES * als.work.factors.float64_bytes)
        self._als = als
        self._share = task.tensor.observed_share
        self._guard: Cancellation | None = None  # as of the last iteration
        self._system = System(als.work)
        self._runs_every_iteration = not task.options.tol
        self.report_entries = {"method": "gauss-newton"}

    def iterations(self) -> Iterator[Figures]:
        for _ in range(FIRST_SWEEPS):
            entry = self._als.sweep()
            self._guard = cancellation(Iterate(self._als.grams, self._als.residual / self._share))
            yield entry
        yield from self._steps()

    def penalty(self) -> float:
        return self._share * self._guard.penalty / self._als.work.data.sum_of_squares if self._guard else 0.0

    def _steps(self) -> Iterator[Figures]:
        """A step that does not gain is taken back, and still counts as an iteration."""
        als = self._als
        system = self._system
        secants = Secants(system)
        damping = Damping()
        here = self._visit(als.work.rows())
        guard = cancellation(Iterate(here.moments, here.value))
        while damping.share < MOST_DAMPING or self._runs_every_iteration:
            system.prepare(here.rows, here.moments, guard.curvatures if guard else 0.0, damping.share)
            descent = _descent(here, guard)
            step = secants.solve(descent, damping.share)
            slope, square = system.dots((step, descent), (step, step * system.diagonal))
            with np.errstate(all="ignore"):  # a wild step overflows, and fails like any other
                there = self._visit(system.moved(step))
                their_guard = cancellation(Iterate(there.moments, here.value))  # at the same residual, to compare
            gain = als.work.team.broadcast(_objective(here, guard) - _objective(there, their_guard))
            has_gained = 0 < gain < math.inf and slope > 0

            if has_gained and gain < NEARLY_FLAT * here.value:
                secants.remember(step, descent - _descent(there, their_guard))
            else:
                secants.forget()
            if has_gained:
                damping.after_success(gain, slope, square)
                here = there
                guard = cancellation(Iterate(here.moments, here.value))
            else:
                damping.after_failure(slope, square)
                als.work.set_rows(here.rows)

            als.grams = here.moments
            als.residual = self._share * here.value
            als.has_moved = has_gained
            self._guard = guard
            yield als.record()

    def _visit(self, rows: Sequence[Matrix]) -> Point:
        point = self._als.work.visit(rows)
        for gradient in point.gradient:
            gradient /= self._share
        return point._replace(value=self._als.errors.refined(point.value, point.moments) / self._share)


class Damping:
    """A Damping is the share of its diagonal D that is added to the system.

    Its rules take a step's `slope`, which is step·descent, and its `square`, which is step·D step.
    """

    def __init__(self) -> None:
        self.share = FIRST_DAMPING
        self._jump = FIRST_JUMP

    def after_success(self, gain: float, slope: float, square: float) -> None:
        """Apply Nielsen's rule, on the `gain` over the one that the system foresaw."""
        ratio = min(gain / (slope + self.share * square), 1)
        self.share = max(self.share * max(1 / 3, 1 - (2 * ratio - 1) ** 3), LEAST_DAMPING)
        self._jump = FIRST_JUMP

    def after_failure(self, slope: float, square: float) -> None:
        """Raise the damping towards the curvature along the step. One far under that would not shorten it."""
        curvature = slope / square if slope > 0 else 1
        self.share = min(2 * self.share + self._jump * curvature, MOST_DAMPING)
        self._jump = min(3 * self._jump, MOST_DAMPING)


def _objective(point: Point, guard: Cancellation | None) -> float:
    return point.value + (guard.penalty if guard else 0.0)


def _descent(point: Point, guard: Cancellation | None) -> Matrix:
    """Return minus half of the objective's gradient, with the modes stacked."""
    descent = -0.5 * np.concatenate(point.gradient)
    if guard:
        by_mode = [own @ (guard.slopes * all_but(mode, point.moments)) for mode, own in enumerate(point.rows)]
        descent -= np.concatenate(by_mode)
    return descent
