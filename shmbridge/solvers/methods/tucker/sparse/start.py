"""This module chooses the first factors of a sparse Tucker fit. They do not depend on the number of procs."""

import math

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import padded
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.stripes import own_stripe, rows_from_stripes
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.guess import random_rows
from shmbridge.solvers.core.survey import Survey
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.tensor import Matrix

RANDOM_NORM = 0.1  # of the random part of a column, beside the 1 at its chosen slice
JITTER = 1e-6  # the size of the noise that is added to a guess, which makes its columns independent


def first_rows(task: Task[Options], data: Survey, mode: int, exchange: RowExchange, rank: int) -> Matrix:
    """Return this proc's owned rows of a mode's first factor. Its columns are independent, but not orthonormal.

    Without a guess, each column picks one of the slices with the largest entries. In a very sparse tensor those decide
    the best model, and a random start often misses some for good. Each column also gets a random part, whose entries
    are in proportion to the slices' norms. Collective.
    """
    team = task.tensor.team
    window = task.tensor.occupied[mode]
    owned = exchange.owned
    rows = _random_owned_rows(task.options.seed, mode, window, owned + window[0], rank)
    if task.guess:
        length = task.tensor.shape[mode]
        factor = task.guess.factors[mode][:, :rank] if team.proc == 0 else None  # only proc 0 holds the guess
        given = rows_from_stripes(team, length, own_stripe(factor, team), [window])[0]
        peaks = team.broadcast(np.empty(0) if factor is None else np.abs(factor).max(axis=0))  # of each column
        rows *= JITTER / math.sqrt(length)
        rows[:, : peaks.size] += given[owned] / np.where(peaks > 0, peaks, 1)
        return rows

    squares, largest = _squares_by_slice(task, mode, data.scale)
    exchange.sum_at_owners(squares)
    rows *= RANDOM_NORM * np.sqrt(12 * squares[0, owned, :1] / data.sum_of_squares)  # a draw's variance is 1 / 12
    for column, index in enumerate(_slices_with_largest_entries(team, largest, window[0], rank)):
        rows[owned == index - window[0], column] += 1
    return rows


def _random_owned_rows(seed: int, mode: int, window: tuple[int, int], indices: Indices, rank: int) -> Matrix:
    """Return uniform draws from [-0.5, 0.5) for the ascending `indices`. A row depends only on its index."""
    rows = np.empty((indices.size, rank))
    for first, draws in random_rows(seed, mode, *window, rank, -0.5):
        start, stop = np.searchsorted(indices, [first, first + len(draws)])
        rows[start:stop] = draws[indices[start:stop] - first]
    return rows


def _squares_by_slice(task: Task[Options], mode: int, scale: float) -> tuple[Matrix, Matrix]:
    """Return the sum and the maximum of the squares of this proc's scaled values, for each slice of its window.

    The sums are column 0 of a 1 x rows x columns array, as an exchange takes them. An empty slice's maximum is -1.
    """
    start, stop = task.tensor.occupied[mode]
    sums = np.zeros((1, stop - start, padded(1)))
    largest = np.full(stop - start, -1.0)
    for run in task.tensor.runs():
        rows = run.coords[mode].astype(np.int64) - (run.base + start)
        squares = np.multiply(run.values, scale, dtype=float) ** 2
        np.add.at(sums[0, :, 0], rows, squares)
        np.maximum.at(largest, rows, squares)
    return sums, largest


def _slices_with_largest_entries(team: Team, largest: Matrix, first_index: int, count: int) -> list[int]:
    """Return the indices of the `count` slices with the largest entries on any proc. Ties go to the lower index.

    `largest` has this proc's maximum for each slice, from `first_index` on. Collective.
    """
    own_best = np.argsort(-largest, kind="stable")[:count].tolist()
    own_candidates = [(-largest[row], row + first_index) for row in own_best]
    candidates = sorted(candidate for of_proc in team.gather_all(own_candidates) for candidate in of_proc)
    distinct = dict.fromkeys(index for _, index in candidates)  # several procs may name one slice
    return list(distinct)[:count]
