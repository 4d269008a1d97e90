"""This module finds the factors that a Newton fit begins at. Every call is collective.

The start decides which minimum the fit ends in, and no one kind of start is the best for all data. So a wide model
under the loss itself competes with a Poisson fit, where the loss has a positive model.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress

import numpy as np

from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.methods.any_loss.beginning import fit_poisson, suits_poisson_start
from shmbridge.solvers.methods.newton.method import NewtonOptions
from shmbridge.solvers.methods.newton.narrowing import narrowed
from shmbridge.solvers.methods.newton.problem import Problem
from shmbridge.solvers.methods.newton.sweeps import Sweeps
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.solvers.methods.recipes.signs import flipped_towards_bounds
from shmbridge.solvers.methods.recipes.wide_start import wide_rank
from shmbridge.tensor import Matrix

WIDE_SWEEPS = 8
STAGES = 5  # at most, in which the spare components are dropped
STAGE_SWEEPS = 3  # after each
TRIAL_SWEEPS = 30  # of each start, before they are compared
LEAST_GAIN = 1e-4  # of the deviance: a sweep that gains less ends any of those runs
PEAKEDNESS = 3  # the power of uniform draws in a non-negative guess, which makes its components differ


class Starts:
    """Starts hold the `best` model of the asked rank so far, and its `name` for the report."""

    def __init__(self, task: Task[NewtonOptions], problem: Problem) -> None:
        self._task = task
        self._problem = problem
        self._work = work = NewtonWorkspace(problem, task.options.rank)
        self.name = "given" if task.has_guess else "random"
        self.best = Sweeps(work, _given_rows(work, task.cp_guess) if task.cp_guess else _random_rows(work))
        if not math.isfinite(self.best.loss):
            loss = task.options.loss
            raise InputError(f"the {loss.name} loss of the initial guess is {self.best.loss}; rescale the data")

    def search(self) -> Iterator[Figures]:
        """Try each kind of start that suits the task and has room. Yield an empty entry at each step."""
        task = self._task
        if task.has_guess:
            return
        kinds = {}
        # The Poisson fit has a prior of its own. The wide model has none, and would win by fitting the noise.
        if not (suits_poisson_start(task) and task.learns_prior):
            kinds["wide"] = self._from_wide_model
        if suits_poisson_start(task):
            kinds["poisson"] = self._from_poisson_fit
        for name, rows_of_start in kinds.items():
            with suppress(NoRoomError):
                start = Sweeps(self._work, (yield from rows_of_start()))
                if len(kinds) > 1:
                    yield from self._sweep(start, TRIAL_SWEEPS)
                if start.cost < self.best.cost:
                    self.best = start
                    self.name = name

    def _from_wide_model(self) -> Generator[Figures, None, list[Matrix]]:
        rank = self._task.options.rank
        work = NewtonWorkspace(self._problem, wide_rank(rank))
        rows = _random_rows(work)
        yield from self._sweep(Sweeps(work, rows), WIDE_SWEEPS)
        for stages_left in range(STAGES, 0, -1):
            rows = narrowed(work, math.ceil((work.factors.rank - rank) / stages_left))
            if rows[0].shape[1] == rank:
                break
            work = NewtonWorkspace(self._problem, rows[0].shape[1])
            yield from self._sweep(Sweeps(work, rows), STAGE_SWEEPS)
        return rows

    def _from_poisson_fit(self) -> Generator[Figures, None, list[Matrix]]:
        problem = self._problem
        model = yield from fit_poisson(self._task)
        guess.fill_with_weights(self._work.factors, model, True, problem.level / problem.mean_magnitude)
        return _within_bounds(self._work, self._work.take_filled())

    def _sweep(self, sweeps: Sweeps, count: int) -> Iterator[Figures]:
        for _ in range(min(count, self._task.options.max_iters)):
            if not math.isfinite(sweeps.loss):
                return
            gain = sweeps.sweep()
            yield {}
            if gain is not None and gain < LEAST_GAIN * self._problem.excess(sweeps.cost):
                return


def _given_rows(work: NewtonWorkspace, model: Striped) -> list[Matrix]:
    """Return the owned rows of a caller's guess, turned and clipped to suit the bounds."""
    options = work.options
    lower, upper = options.loss.bounds
    if options.nonneg:
        lower = max(lower, 0.0)
    guess.fill_with_weights(work.factors, model, upright=lower >= 0)
    guess.clip(work.factors, (lower, upper), is_callers=True)
    rows = work.take_filled()
    if options.constraints:
        rows = flipped_towards_bounds(work.team, rows, options.constraints)
    return _within_bounds(work, rows)


def _random_rows(work: NewtonWorkspace) -> list[Matrix]:
    """Return random rows whose model has the data's level on average. They do not depend on the number of procs.

    A mode that may be negative has entries about zero, and then one constant component has the level.
    """
    problem = work.problem
    order = len(work.modes)
    entry = (abs(problem.level) / work.factors.rank) ** (1 / order)
    guess.fill_random(work.factors, work.options.seed)
    free_modes = [mode for mode, (lower, _) in enumerate(problem.bounds) if lower < 0]
    rows = [
        entry * (2 * draws - 1 if mode in free_modes else (PEAKEDNESS + 1) * draws**PEAKEDNESS)
        for mode, draws in enumerate(work.take_filled())
    ]
    if free_modes:
        for own in rows:
            own[:, 0] = abs(problem.level) ** (1 / order)
        rows[free_modes[0]][:, 0] *= math.copysign(1, problem.level)
    return _within_bounds(work, rows)


def _within_bounds(work: NewtonWorkspace, rows: list[Matrix]) -> list[Matrix]:
    return [np.clip(own, *bounds) for own, bounds in zip(rows, work.problem.bounds, strict=True)]
