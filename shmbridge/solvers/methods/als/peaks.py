"""This module finds a sparse tensor's largest cells, at which components of a wide start begin."""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.nonzeros.cells import GOLDEN
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Matrix
from shmbridge.tensor.part import Run

CANDIDATES = 100  # of the largest values, for each peak
SHARED_INDEX = 0.5  # what a value counts for, for each index that it shares with an earlier peak
RUN_WORK = 1 << 20  # to look through a run of entries


def peak_cells(tensor: DistributedTensor, count: int, threads: Threads) -> Indices:
    """Return at most `count` cells, as cells x modes, with large values and few indices in common. Collective."""
    runs = tensor.runs()
    most = CANDIDATES * count
    by_thread = [runs[slice(*span)] for span in threads.spans(0, len(runs), RUN_WORK)]
    own = _merged(threads.map(partial(_largest_in, len(tensor.shape), most), by_thread), most)
    sizes, cells = _merged(tensor.team.gather_all(own), most)
    order = len(cells)
    is_shared = np.zeros(cells.shape, bool)
    chosen: list[Indices] = []
    discounts = SHARED_INDEX ** np.arange(order + 1)
    while len(chosen) < count and sizes.any():
        peak = cells[:, (sizes * discounts[is_shared.sum(axis=0)]).argmax()]
        chosen.append(peak)
        is_same = cells == peak[:, None]
        sizes[is_same.sum(axis=0) >= order - 1] = 0  # in one fiber, they would become the same component
        is_shared |= is_same
    return np.array(chosen, int).reshape(-1, order)


def _merged(found: list[tuple[Matrix, Indices]], count: int) -> tuple[Matrix, Indices]:
    """Return the `count` largest among several results of `largest`."""
    sizes, cells = map(np.hstack, zip(*found, strict=True))
    return largest(sizes, cells, count)


def _largest_in(order: int, count: int, runs: list[Run]) -> tuple[Matrix, Indices]:
    """Return the largest magnitudes in these `runs` of a tensor with `order` modes, and their 0-based cells."""
    sizes = np.empty(0)
    cells = np.empty((order, 0), np.int64)
    for run in runs:
        magnitudes = np.abs(run.values)
        threshold = sizes[-1] if sizes.size == count else 0
        places = np.flatnonzero(magnitudes >= threshold)
        found = run.coords[:, places] - np.int64(run.base)
        sizes, cells = largest(np.append(sizes, magnitudes[places]), np.hstack([cells, found]), count)
    return sizes, cells


def largest(sizes: Matrix, cells: Indices, count: int) -> tuple[Matrix, Indices]:
    """Return the `count` largest `sizes` in descending order, and their `cells`.

    Ties go by a hash of the cell, which spreads them over the tensor, whatever the procs.
    """
    kept = np.arange(sizes.size)
    if sizes.size > count:
        kept = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count])
    hashes = np.zeros(kept.size, np.uint64)
    for indices in cells:
        hashes = (hashes + indices[kept].astype(np.uint64)) * GOLDEN
    if kept.size > 2 * count:  # sorting all ties would take longer than an iteration
        keys = np.where(sizes[kept] > sizes[kept].min(), 0, hashes)
        chosen = np.argpartition(keys, count)[:count]
        kept = kept[chosen]
        hashes = hashes[chosen]
    kept = kept[np.lexsort((hashes, -sizes[kept]))[:count]]
    return sizes[kept], cells.take(kept, axis=1)
