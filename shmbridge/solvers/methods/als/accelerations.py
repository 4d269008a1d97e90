"""This module drives the sweeps of ALS: plainly, or with momentum."""

import math
from collections.abc import Iterator

from shmbridge.solvers.core.penalties.guard import Guard
from shmbridge.solvers.core.penalties.penalty import Iterate
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.recipes.momentum import Momentum
from shmbridge.solvers.methods.recipes.recipe import Acceleration


class Plainly(Acceleration):
    """Plainly begins each sweep where the last one ended."""

    def __init__(self, task: Task[AlsOptions], als: Als) -> None:
        self._als = als
        self._has_guess = task.has_guess

    def iterations(self) -> Iterator[Figures]:
        if self._has_guess:  # the components of a random one are of one size
            self._als.sort_components()
        while True:
            yield self._als.sweep()
            self._als.between_sweeps()
            self._als.sort_components()


class WithMomentum(Acceleration):
    """WithMomentum extrapolates after each sweep, and begins anew after one that did not lower the cost."""

    def __init__(self, task: Task[AlsOptions], als: Als, is_guarded: bool = True) -> None:
        """The sweeps also pay the penalty on components that cancel, unless `is_guarded` is false."""
        work = als.work
        bounds = task.options.bounds(len(work.modes))
        self._als = als
        self._momentum = Momentum(work, task.engine.threads, bounds=bounds)
        self._guards: list[Guard] = []
        self._guard = 0.0  # their value after the last sweep
        if is_guarded and not all(bounds):  # or nothing can cancel
            self._guards.append(Guard(work.team, work.data.sum_of_squares, task.tensor.mean_weight))
            work.factors.reserve(2 * work.factors.longest_bytes)
        self.report_entries = {"momentum": True}

    def iterations(self) -> Iterator[Figures]:
        als = self._als
        last_cost = math.inf
        while True:
            last_residual = als.residual
            entry = als.sweep(self._guards)
            self._guard = self._guard_at(als.residual)
            yield entry
            # The guard grows with the residual, so both sides of the comparison take the same one.
            has_gained = als.work.team.broadcast(als.cost(self._guard_at(last_residual)) < last_cost)
            has_redrawn = als.between_sweeps()
            last_cost = als.cost(self._guard_at(als.residual) if has_redrawn else self._guard)
            als.extrapolate(self._momentum, has_gained and not has_redrawn)

    def penalty(self) -> float:
        return self._guard / self._als.work.data.sum_of_squares

    def _guard_at(self, residual: float) -> float:
        return sum(guard.value(Iterate(self._als.grams, residual)) for guard in self._guards)
