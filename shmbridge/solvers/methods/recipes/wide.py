"""The guesses of a wide start."""

import math

import numpy as np

from shmbridge.kernels.cpu.cells import GOLDEN
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import in_first_mode
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.tensor import Matrix

CANDIDATES = 100  # of the largest values, for each peak
SHARED_INDEX = 0.5  # what a value counts for, for each index that it shares with a peak
LEAST_CENTRED = 1e-20  # of the sum of squares: what a baseline is taken to leave
LEAST_BASELINE = 1e-6  # of the other components' size. The mean of centred data is only rounding
FLAT_BELOW = 1000  # entries in a slice, from which a guess for counts is flattened
FLATTEST = 9  # what is then added at most, to draws from 0 to 1


def for_counts(work: Workspace, task: Task[Options]) -> None:
    """Random, but flat in modes with few entries to a slice. Those are too few to overrule a random preference."""
    guess.fill_random(work.factors, task.options.seed)
    rows = work.rows()
    for own, length in zip(rows, task.tensor.shape, strict=True):
        own += min(FLAT_BELOW * length / task.tensor.nnz, FLATTEST)
    for own, sums in zip(rows, work.moments(rows), strict=True):
        own /= sums
    rows[0] *= work.data.sum_of_magnitudes / work.factors.rank
    work.set_rows(rows)


def for_least_squares(work: Workspace, task: Task[AlsOptions]) -> None:
    """One component is constant, to take up any baseline at once. The others are random.

    In a sparse tensor, half begin instead as single large cells. Random columns would spread over all of a long mode,
    and miss the heavy fibers that make up much of its norm.
    """
    factors, tensor, rank, nonneg = work.factors, task.tensor, work.factors.rank, task.options.nonneg
    guess.fill_random(factors, task.options.seed, guess.lowest_entry(work.data, nonneg))
    peaks = np.empty((0, 0), int) if not tensor.zeros else _peaks(tensor, rank // 2)
    with factors.editing() as stretches:
        for mode, indices, rows in stretches:
            factors.stack[rows, 0] = 1
            if peaks.size:
                factors.stack[rows, rank - len(peaks) : rank] = np.arange(*indices)[:, None] == peaks[:, mode]
    if nonneg or tensor.mask or task.options.ridge or task.options.constraints:  # a plain first solve reads no sizes
        lengths = np.sqrt(np.einsum("krr->kr", work.moments(work.rows())))
        mean = work.data.sum / tensor.cells
        centred = max(1 - mean * work.data.sum / work.data.sum_of_squares, LEAST_CENTRED)
        scales = math.sqrt(centred) * guess.typical_size(work, task) / np.where(lengths > 0, lengths, 1).prod(axis=0)
        has_baseline = (mean if nonneg else abs(mean)) > LEAST_BASELINE * scales[0]
        if task.options.constraints and has_baseline and mean < 0:
            scales = -scales  # or a bound would drive all the random components to zero at once
        scales[0] = mean if has_baseline else scales[0]
        factors.rescale(in_first_mode(scales, len(work.modes)))
    work.refresh()


def _peaks(tensor: DistributedTensor, count: int) -> Indices:
    """At most `count` cells, one to a row, with large values and few indices in common."""
    own = _largest(tensor, CANDIDATES * count)
    sizes, cells = map(np.hstack, zip(*tensor.team.gather_all(own), strict=True))
    sizes, cells = _leading(sizes, cells, CANDIDATES * count)
    is_shared = np.zeros(cells.shape, bool)
    chosen: list[Indices] = []
    discounts = SHARED_INDEX ** np.arange(len(cells) + 1)
    while len(chosen) < count and sizes.any():
        chosen.append(cells[:, (sizes * discounts[is_shared.sum(axis=0)]).argmax()])
        is_same = cells == chosen[-1][:, None]
        sizes *= is_same.sum(axis=0) < len(cells) - 1  # in one fiber, they would become the same component
        is_shared |= is_same
    return np.array(chosen)


def _largest(tensor: DistributedTensor, count: int) -> tuple[Matrix, Indices]:
    """This proc's largest magnitudes, and their 0-based cells."""
    sizes, cells = np.empty(0), np.empty((len(tensor.shape), 0), np.int64)
    for run in tensor.runs():
        own = np.abs(run.values)
        places = np.flatnonzero(own >= (sizes[-1] if sizes.size == count else 0))
        found = run.coords[:, places] - np.int64(run.base)
        sizes, cells = _leading(np.append(sizes, own[places]), np.hstack([cells, found]), count)
    return sizes, cells


def _leading(sizes: Matrix, cells: Indices, count: int) -> tuple[Matrix, Indices]:
    """The largest first. Ties go by a hash of the cell, which spreads them over the tensor, whatever the procs."""
    kept = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count]) if sizes.size > count else np.arange(sizes.size)
    hashes = np.zeros(kept.size, np.uint64)
    for indices in cells:
        hashes = (hashes + indices[kept].astype(np.uint64)) * GOLDEN
    if kept.size > 2 * count:  # sorting all ties would take longer than an iteration
        keys = np.where(sizes[kept] > sizes[kept].min(), 0, hashes)
        chosen = np.argpartition(keys, count)[:count]
        kept, hashes = kept[chosen], hashes[chosen]
    kept = kept[np.lexsort((hashes, -sizes[kept]))[:count]]
    return sizes[kept], cells.take(kept, axis=1)
