"""This module finds the factors that a Newton fit begins at. Every call is collective.

The start decides which minimum the fit ends in, and no one kind of start is the best for all data. So a wide model
under the loss itself competes with a Poisson fit, where the loss has a positive model, and else with a random guess.

A robust loss begins at plain random guesses. A wide model would spend its spare components on outliers and keep them,
since fitting one outlier can lower the loss more than a true pattern does.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial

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
RANDOM_GUESSES = 3  # that compete under a robust loss
SEEDS_APART = 2**63  # for those guesses, so that no other fit has the same
RANDOM_SHARE = 0.1  # of the level: about what the random components of a guess add up to
PEAKEDNESS = 3  # the power of uniform draws in a non-negative guess, which makes its components differ


class Starts:
    """Starts hold the `best` model of the asked rank so far, and its `name` for the report."""

    def __init__(self, task: Task[NewtonOptions], problem: Problem) -> None:
        self._task = task
        self._problem = problem
        self._work = work = NewtonWorkspace(problem, task.options.rank)
        # Within a choice of ranks, the guess is an earlier fit, which bounds or penalties may have left at zero.
        given = task.cp_guess if task.cp_guess and task.cp_guess.weights.any() else None
        # Trial sweeps would undo what a Poisson fit's own prior did, or fit the noise of one sample of the zeros.
        self._trusts_poisson = task.learns_prior or problem.samples_zeros
        self.name = "given" if given else "random"
        self.best = Sweeps(work, _given_rows(work, given) if given else _random_rows(work))
        if not math.isfinite(self.best.loss):
            loss = task.options.loss
            raise InputError(f"the {loss.name} loss of the initial guess is {self.best.loss}; rescale the data")

    def search(self) -> Iterator[Figures]:
        """Try each kind of start that suits the task and has room. Yield an empty entry at each step."""
        for name, rows_of_start in self._kinds():
            with suppress(NoRoomError):
                start = Sweeps(self._work, (yield from rows_of_start()))
                if not (name == "poisson" and self._trusts_poisson):
                    yield from self._sweep(start, TRIAL_SWEEPS)
                if start.cost < self.best.cost:
                    self.best = start
                    self.name = name

    def _kinds(self) -> list[tuple[str, Callable[[], Generator[Figures, None, list[Matrix]]]]]:
        """Return the name of each start to try, and what finds its rows."""
        task = self._task
        wide = "wide", self._from_wide_model
        poisson = "poisson", self._from_poisson_fit
        if task.has_guess:
            return []
        # Starts are compared without the prior, so beside missing cells the one that fits most noise would win.
        if task.options.loss.may_be_robust:
            count = 1 if task.learns_prior else RANDOM_GUESSES
            return [("random", partial(self._from_random_guess, number)) for number in range(count)]
        if suits_poisson_start(task):
            return [poisson] if self._trusts_poisson else [wide, poisson]
        return [wide, ("random", partial(self._from_random_guess, 0))]

    def _from_random_guess(self, number: int) -> Generator[Figures, None, list[Matrix]]:
        yield {}
        return _random_rows(self._work, number)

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
    bounds = options.loss.bounds_if(options.nonneg)
    guess.fill_with_weights(work.factors, model, upright=bounds[0] >= 0)
    guess.clip(work.factors, bounds, is_callers=True)
    rows = work.take_filled()
    if options.constraints:
        rows = flipped_towards_bounds(work.team, rows, options.constraints)
    return _within_bounds(work, rows)


def _random_rows(work: NewtonWorkspace, number: int = 0) -> list[Matrix]:
    """Return one constant component that has the data's level, and small random ones. Any procs draw the same.

    Random components that shared a large baseline between them would be so alike that no step could part them.
    """
    problem = work.problem
    entry = abs(problem.level) ** (1 / len(work.modes))
    spread = entry * (RANDOM_SHARE / work.factors.rank) ** (1 / len(work.modes))
    guess.fill_random(work.factors, work.options.seed + number * SEEDS_APART)
    is_free = [lower < 0 for lower, _ in problem.bounds]
    rows = [
        spread * (2 * draws - 1 if may_be_negative else (PEAKEDNESS + 1) * draws**PEAKEDNESS)
        for may_be_negative, draws in zip(is_free, work.take_filled(), strict=True)
    ]
    for own in rows:
        own[:, 0] = entry
    if problem.level < 0 and any(is_free):
        rows[is_free.index(True)][:, 0] *= -1
    return _within_bounds(work, rows)


def _within_bounds(work: NewtonWorkspace, rows: list[Matrix]) -> list[Matrix]:
    return [np.clip(own, *bounds) for own, bounds in zip(rows, work.problem.bounds, strict=True)]
