"""The loop: propose a step, keep it if the error falls, and damp the next one accordingly."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.guard import Guard, guard_of, penalty_of
from shmbridge.solvers.core.task.method import Figures, Task, objective_in
from shmbridge.solvers.core.workspace import Point, Workspace
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.gauss_newton.secants import REMEMBERED, Secants
from shmbridge.solvers.methods.als.gauss_newton.system import System
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.tensor import Matrix, Model

SWEEPS = 2  # of ALS, first, so that the guess need not have the data's scale
FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-2, 1e-12, 1e3  # as shares of the system's diagonal
FIRST_JUMP = 0.3  # of the curvature along a failed step, which the damping rises by
NEARLY_FLAT = 1e-4  # of the error: a gain under which steps are remembered
WORKING_COPIES = 12 + 3 * REMEMBERED  # of the factors


class GaussNewton(Als):
    """Its workspace gets its guess before the first iteration."""

    def __init__(self, task: Task[AlsOptions], work: Workspace) -> None:
        super().__init__(task, work)
        work.factors.reserve(WORKING_COPIES * work.factors.float64_bytes)
        self._system = System(work)
        self._best: Point | None = None
        self.ran = {"method": "gauss-newton"}

    def iterations(self) -> Iterator[Figures | None]:
        self._grams = self.work.moments(self.work.rows())
        for _ in range(SWEEPS):
            yield self._sweep()
            if self._has_settled(self._residual):
                return
        yield from self._steps()

    def _steps(self) -> Iterator[Figures]:
        """One that does not lower the error is taken back, and still counts."""
        work, system, secants = self.work, self._system, Secants(self._system)
        self._best = here = self._visit(work.rows())
        damping, jump, guard = FIRST_DAMPING, FIRST_JUMP, guard_of(here.moments, here.value)
        while damping < MOST_DAMPING or not self._options.tol:  # past that, rounding hides every gain
            system.prepare(here.rows, here.moments, guard.stiffness if guard else 0.0, damping)
            step = secants.solve(descent := _descent(here, guard), damping)
            slope, square = system.dots((step, descent), (step, step * system.diagonal))
            with np.errstate(all="ignore"):  # a wild step overflows, and fails like any other
                there = self._visit(system.moved(step))
                their_guard = guard_of(there.moments, here.value)  # with the same residual, so that the two compare
            gain = work.team.broadcast(_objective(here, guard) - _objective(there, their_guard))
            has_gained, is_flat = 0 < gain < math.inf and slope > 0, gain < NEARLY_FLAT * here.value

            if has_gained and is_flat:
                secants.remember(step, descent - _descent(there, their_guard))
            else:
                secants.forget()
            if has_gained:  # Nielsen's rule, on the gain over the one that the system foresaw
                damping *= max(1 / 3, 1 - (2 * min(gain / (slope + damping * square), 1) - 1) ** 3)
                self._best = here = there
                damping, jump, guard = max(damping, LEAST_DAMPING), FIRST_JUMP, guard_of(here.moments, here.value)
            else:  # a damping far under the curvature would not shorten the step
                damping = min(2 * damping + jump * (slope / square if slope > 0 else 1), MOST_DAMPING)
                jump = min(3 * jump, MOST_DAMPING)

            self._grams, self._residual = here.moments, here.value
            self.figures = {"fit": 1 - math.sqrt(here.value / self._total)}
            yield self.figures
            if has_gained and self._has_settled(here.value):
                return

    def _visit(self, rows: Sequence[Matrix]) -> Point:
        point = self.work.visit(rows)
        return point._replace(value=self._residuals.refined(point.value, point.moments))

    def objective(self) -> float:
        return objective_in(self.figures) + penalty_of(self._grams, self._residual) / self._total

    def model(self) -> Model:
        if self._best:
            self.work.set_rows(self._best.rows)
        return super().model()


def _objective(point: Point, guard: Guard | None) -> float:
    return point.value + (guard.penalty if guard else 0.0)


def _descent(point: Point, guard: Guard | None) -> Matrix:
    """Minus half of the objective's gradient, stacked."""
    descent = -0.5 * np.concatenate(point.gradient)
    if guard:
        descent -= np.concatenate(
            [own @ (guard.slopes * all_but(n, point.moments)) for n, own in enumerate(point.rows)]
        )
    return descent
