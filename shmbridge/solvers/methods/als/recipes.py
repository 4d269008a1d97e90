"""This module holds the recipes for least squares: the published ALS, and the default."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from shmbridge.errors import NoRoomError
from shmbridge.solvers.core.task.solver import Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als import starts
from shmbridge.solvers.methods.als.accelerations import Plainly, WithMomentum
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.gauss_newton.steps import GaussNewton, suits_gauss_newton
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.als.prior.variational import VariationalAls
from shmbridge.solvers.methods.recipes.narrowing import by_dropping
from shmbridge.solvers.methods.recipes.recipe import Acceleration, Recipe, RecipeSolver
from shmbridge.solvers.methods.recipes.stopping import UntilAnswered, UntilSettled, after
from shmbridge.solvers.methods.recipes.wide_start import FromWideStart, wide_rank
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import times_matrix

WIDE_SWEEPS = 6


def _step(task: Task[AlsOptions], work: Workspace) -> Als:
    return VariationalAls(task, work) if task.learns_prior else Als(task, work)


def _fastest(task: Task[AlsOptions], als: Als) -> Acceleration:
    return GaussNewton(task, als) if suits_gauss_newton(task, als.work) else WithMomentum(task, als)


PUBLISHED = Recipe(starts.plain, _step, Plainly, UntilSettled)
DEFAULT = Recipe(starts.with_sizes, _step, _fastest, UntilAnswered)


def published(task: Task[AlsOptions]) -> Solver:
    """Return the solver for a fit that names the method als."""
    task.options.check_guess(task.has_guess)
    return RecipeSolver(PUBLISHED, task)


def default(task: Task[AlsOptions]) -> Solver:
    """Return the solver for a fit that names no method. It starts wide, unless it has a guess or lacks the memory."""
    task.options.check_guess(task.has_guess)
    if not task.has_guess:
        with suppress(NoRoomError):
            return FromWideStart(_wide_solver(task), partial(_narrowed, task.options), DEFAULT, task)
    return RecipeSolver(DEFAULT, task)


def _wide_solver(task: Task[AlsOptions]) -> RecipeSolver:
    """Return the solver of the wide model, which keeps only the bounds among the constraints.

    Without the bounds its columns could take both signs, which no later step mends.
    """
    options = task.options
    bounds = options.bounds(len(task.tensor.shape))
    by_mode = {} if all(bounds) else {mode: "nonneg" for mode, is_bounded in enumerate(bounds) if is_bounded}
    wide = replace(options, rank=wide_rank(options.rank), constraints=by_mode, nonneg=all(bounds))
    stopping = after(min(WIDE_SWEEPS, options.max_iters))
    recipe = Recipe(starts.wide, _step, partial(WithMomentum, is_guarded=False), stopping)
    return RecipeSolver(recipe, replace(task, options=wide))


def _narrowed(options: AlsOptions, work: Workspace, rows: Sequence[Matrix]) -> list[Matrix]:
    grams = work.moments(rows)
    mixes = work.team.on_first(lambda: by_dropping(grams, options.rank))
    narrow = [times_matrix(own, mix) for own, mix in zip(rows, mixes, strict=True)]
    return [np.maximum(own, 0, out=own) for own in narrow] if options.nonneg else narrow
