"""This module holds the starts of APR. Each has positive entries, and the sum of the data."""

import numpy as np

from shmbridge.kernels.thresholds import LIFT
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import in_first_mode
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.recipes.recipe import Beginning, as_filled

FLAT_BELOW = 1000  # nonzeros in a slice, from which a wide start is flattened
FLATTEST = 9  # what is then added at most, to draws from 0 to 1


def plain(task: Task[Options], work: Workspace) -> Beginning:
    """Fill in the caller's guess or a random one, with columns that sum to 1."""
    factors = work.factors
    with factors.on_host():
        if task.cp_guess:
            masses = guess.fill_with_shares(factors, task.cp_guess, LIFT)
        else:
            guess.fill_random(factors, task.options.seed)
        own_rows = (factors.of(mode)[rows, : factors.rank] for mode, rows in enumerate(work.owned))
        sums = work.team.sum(np.array([rows.sum(axis=0, dtype=float) for rows in own_rows]))
        factors.rescale(1 / sums)
    work.refresh()
    masses = masses * sums.prod(axis=0) if task.has_guess else np.ones(factors.rank)
    weights = np.maximum(masses / masses.sum(), LIFT) * _data_mass(task, work)
    return Beginning(np.ones_like(sums), weights)


def with_masses(task: Task[Options], work: Workspace) -> Beginning:
    """Fill in the caller's guess or a random one, with the components' masses in mode 0."""
    weights = plain(task, work).weights
    assert weights is not None
    work.factors.rescale(in_first_mode(weights, len(work.modes)))
    return as_filled(work)


def wide(task: Task[Options], work: Workspace) -> Beginning:
    """Fill in a random guess that is flat in modes with few nonzeros to a slice, which could not overrule chance."""
    guess.fill_random(work.factors, task.options.seed)
    rows = work.rows()
    for own, length in zip(rows, task.tensor.shape, strict=True):
        own += min(FLAT_BELOW * length / task.tensor.nnz, FLATTEST)
    for own, sums in zip(rows, work.moments(rows), strict=True):
        own /= sums
    rows[0] *= _data_mass(task, work) / work.factors.rank
    work.set_rows(rows)
    return as_filled(work)


def _data_mass(task: Task[Options], work: Workspace) -> float:
    """Return what the data would sum to if their cells' mean weight were 1."""
    return work.data.sum_of_magnitudes / task.tensor.mean_weight
