"""The first factors of a sparse Tucker fit. They do not depend on the procs."""

import math

import numpy as np

from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.stripes import own_stripe, rows_from_stripes
from shmbridge.solvers.core.factors.guess import random_rows
from shmbridge.solvers.core.survey import Survey
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Matrix

BLUR = 0.1  # the random share of a column
JITTER = 1e-6  # of a guess, which makes its columns independent


def first_rows(task: Task[Options], data: Survey, mode: int, exchange: RowExchange, rank: int) -> Matrix:
    """Those that this proc owns, in independent columns. Collective.

    Without a guess, each column picks one of the slices with the largest entries. In a very sparse tensor those decide
    the best model, and a random start often misses some for good. Its random share follows the slices' norms.
    """
    team, window, owned = task.tensor.team, task.tensor.occupied[mode], exchange.owned
    rows = np.empty((owned.size, rank))
    for first, draws in random_rows(task.options.seed, mode, *window, rank, -0.5):
        some = slice(*np.searchsorted(owned, np.array([first, first + len(draws)]) - window[0]))
        rows[some] = draws[owned[some] + window[0] - first]
    if task.guess:
        length = task.tensor.shape[mode]
        factor = task.guess.factors[mode][:, :rank] if team.proc == 0 else None
        given = rows_from_stripes(team, length, own_stripe(factor, team), [window])[0]
        peaks = team.broadcast(np.empty(0) if factor is None else np.abs(factor).max(axis=0))
        rows *= JITTER / math.sqrt(length)
        rows[:, : peaks.size] += given[owned] / np.where(peaks > 0, peaks, 1)
        return rows
    squares, peaks = _by_slice(task, mode, data.scale)
    exchange.sum_at_owners(squares)
    rows *= BLUR * np.sqrt(12 * squares[0, owned, :1] / data.sum_of_squares)
    own = [(-peaks[row], row + window[0]) for row in np.argsort(-peaks, kind="stable")[:rank].tolist()]
    chosen = dict.fromkeys(index for _, index in sorted(pair for some in team.gather_all(own) for pair in some))
    for column, index in enumerate(list(chosen)[:rank]):
        rows[owned == index - window[0], column] += 1
    return rows


def _by_slice(task: Task[Options], mode: int, scale: float) -> tuple[Matrix, Matrix]:
    """Over this proc's entries: the sums of squares, as rows to exchange, and the largest, or -1 where it has none."""
    start, stop = task.tensor.occupied[mode]
    squares, peaks = np.zeros((1, stop - start, 4)), np.full(stop - start, -1.0)
    for run in task.tensor.runs():
        rows, terms = (
            run.coords[mode].astype(np.int64) - (run.base + start),
            np.multiply(run.values, scale, dtype=float) ** 2,
        )
        np.add.at(squares[0, :, 0], rows, terms)
        np.maximum.at(peaks, rows, terms)
    return squares, peaks
