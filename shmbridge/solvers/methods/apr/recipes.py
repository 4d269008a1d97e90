"""This module holds the recipes for counts: CP-APR as it goes by name, and the default."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from shmbridge.errors import NoRoomError
from shmbridge.solvers.core.task.solver import Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr import starts
from shmbridge.solvers.methods.apr.accelerations import OverSweeps, WithinModes
from shmbridge.solvers.methods.apr.apr import Apr
from shmbridge.solvers.methods.apr.incomplete import IncompleteApr
from shmbridge.solvers.methods.apr.method import MAX_RANK, AprOptions
from shmbridge.solvers.methods.apr.prior.variational import VariationalApr
from shmbridge.solvers.methods.recipes.narrowing import by_merging
from shmbridge.solvers.methods.recipes.recipe import Recipe, RecipeSolver
from shmbridge.solvers.methods.recipes.stopping import UntilAnswered, UntilSettled, after
from shmbridge.solvers.methods.recipes.wide_start import FromWideStart, wide_rank
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import summed_by_chunks, times_matrix

WIDE_SWEEPS = 40
SMOOTHED_NARROW_SWEEPS = 20
# Shares of each row's counts. Without smoothing, rare rows would go for good to the first component that suits them.
FIRST_WIDE_SMOOTHING = 0.2
FIRST_NARROW_SMOOTHING = 0.1
LAST_SMOOTHING = 0.01


def _step(task: Task[AprOptions], work: Workspace, smoothings: Collection[float] = ()) -> Apr:
    if task.learns_prior:
        return VariationalApr(task, work, smoothings)
    return IncompleteApr(task, work, smoothings) if task.tensor.is_uneven else Apr(task, work, smoothings)


PUBLISHED = Recipe(starts.plain, _step, WithinModes, UntilSettled)
DEFAULT = Recipe(starts.with_masses, _step, OverSweeps, UntilAnswered)


def published(task: Task[AprOptions]) -> Solver:
    """Return the solver for a fit that names the method apr."""
    return RecipeSolver(PUBLISHED, task)


def default(task: Task[AprOptions]) -> Solver:
    """Return the solver for a fit that names no method. It starts wide, unless it has a guess or lacks the memory."""
    options = task.options
    if not task.has_guess and options.rank < MAX_RANK:
        count = min(SMOOTHED_NARROW_SWEEPS, options.max_iters // 4)
        smoothed = partial(_step, smoothings=np.geomspace(FIRST_NARROW_SMOOTHING, LAST_SMOOTHING, count))
        narrowing = partial(_narrowed, options.rank)
        with suppress(NoRoomError):
            return FromWideStart(_wide_solver(task), narrowing, replace(DEFAULT, step=smoothed), task)
    return RecipeSolver(DEFAULT, task)


def _wide_solver(task: Task[AprOptions]) -> RecipeSolver:
    wide = replace(task.options, rank=min(wide_rank(task.options.rank), MAX_RANK))
    count = min(WIDE_SWEEPS, task.options.max_iters)
    smoothed = partial(_step, smoothings=np.geomspace(FIRST_WIDE_SMOOTHING, LAST_SMOOTHING, count))
    return RecipeSolver(Recipe(starts.wide, smoothed, OverSweeps, after(count)), replace(task, options=wide))


def _narrowed(rank: int, work: Workspace, rows: Sequence[Matrix]) -> list[Matrix]:
    root_grams = work.team.sum(np.array([summed_by_chunks(_gram_of_roots, own) for own in rows]))
    mixes = work.team.on_first(lambda: by_merging(root_grams, rank))
    return [times_matrix(own, mix) for own, mix in zip(rows, mixes, strict=True)]


def _gram_of_roots(rows: Matrix) -> Matrix:
    roots = np.sqrt(rows)
    return np.asarray(roots.T @ roots)
