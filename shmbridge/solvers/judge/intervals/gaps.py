"""This module finds a tensor's *gaps*: the stretches of missing cells that are too long to have come about by chance.

A scattered missing cell lies among known ones, and is predicted about as well as they are fitted. In a gap, the data
can drift away from the model unseen.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import stripe_of, summed_in_stripes
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, Mask, Shape
from shmbridge.tensor.boxes.ranges import Ranges, as_ranges, cell_counts, joined
from shmbridge.tensor.chunks import CHUNK_LENGTH
from shmbridge.tensor.missing import keys_of
from shmbridge.tensor.sorting import sorting_order, steps_between

FALSE_ALARMS = 0.01  # the chance, at most, that cells which are missing at random form a gap anywhere
PIECES = 16  # Long lists of cells are searched in so many pieces, since sorting takes several times their memory.

Cells = NDArray[Any]  # modes x count


def gaps_in(tensor: DistributedTensor, mask: Mask) -> Ranges:
    """Return the gaps of a tensor that is without the cells which the `mask` hides, as boxes. Collective.

    A gap is a missing box of enough cells, or a run of as many missing cells along one mode. If only the listed cells
    are known and they are fewer than half, the holes are the rule, and none counts as a gap.
    """
    shape = tensor.shape
    team = tensor.team
    all_cells = Box.whole(shape).cells
    none = as_ranges([], len(shape))
    if tensor.cells == all_cells or (mask.only_listed and 2 * tensor.cells < all_cells):
        return none
    least = least_gap(shape, all_cells - tensor.cells)
    if mask.only_listed:
        boxes = none
        cells = _unlisted_cells(tensor)
    else:
        boxes = as_ranges(mask.marked.boxes, len(shape))
        cells = mask.marked.own_cells
        shared_cells = mask.marked.cells[:, slice(*stripe_of(mask.marked.cells.shape[1], team))]
        if shared_cells.size:  # The own cells can be very many, and are otherwise not copied.
            cells = np.hstack([shared_cells.astype(cells.dtype), cells])

    own_runs = [none]
    # A short mode is the likeliest to be missing whole, and then its runs are alike and join into few boxes.
    for mode in np.argsort(shape, kind="stable").tolist():
        if shape[mode] >= least:
            cells = _in_whole_fibers(cells, mode, team)
            is_left = np.ones(cells.shape[1], bool)
            for positions in _pieces_of_whole_fibers(cells, shape, mode):
                runs, in_runs = _long_runs(cells.take(positions, axis=1), shape, mode, least)
                own_runs.append(runs)
                is_left[positions[in_runs]] = False
            if not is_left.all():
                cells = cells[:, is_left]
    runs_by_proc = team.gather(np.concatenate(own_runs))
    return team.on_first(lambda: joined(np.concatenate([boxes[cell_counts(boxes) >= least], *runs_by_proc])))


def least_gap(shape: Shape, missing_count: int) -> int:
    """Return the fewest cells that a gap has, in a tensor of which so many cells are missing.

    If each cell is missing by itself with the chance p, then L cells in a row are with the chance p^L. A run can begin
    at any cell and go along any mode. So L is the least length for which modes * cells * p^L <= FALSE_ALARMS.
    """
    all_cells = Box.whole(shape).cells
    log_places = math.log(len(shape) * all_cells)
    log_chance = min(math.log(missing_count) - math.log(all_cells), -np.finfo(float).eps)  # it may round to zero
    return math.ceil((math.log(FALSE_ALARMS) - log_places) / log_chance)


def _unlisted_cells(tensor: DistributedTensor) -> Cells:
    """Return this proc's share of the cells that no proc lists. Collective."""
    all_cells = Box.whole(tensor.shape).cells
    by_run = [
        np.ravel_multi_index(tuple(run.coords.astype(np.int64) - run.base), tensor.shape) for run in tensor.runs()
    ]
    positions = np.sort(np.concatenate([np.empty(0, np.int64), *by_run]))
    is_listed = summed_in_stripes(tensor.team, all_cells, positions, np.ones(positions.size))
    first, _ = stripe_of(all_cells, tensor.team)
    return np.array(np.unravel_index(first + np.flatnonzero(is_listed == 0), tensor.shape))


def _in_whole_fibers(cells: Cells, mode: int, team: Team) -> Cells:
    """Trade cells with the other procs, so that all those of a fiber along the `mode` are on one proc. Collective."""
    if team.size == 1:
        return cells
    owners = keys_of(np.delete(cells, mode, axis=0)) % np.uint64(team.size)
    received = team.swap({int(proc): cells[:, owners == proc] for proc in np.unique(owners)})
    return np.hstack([cells[:, :0], *received.values()])


def _pieces_of_whole_fibers(cells: Cells, shape: Shape, mode: int) -> Iterator[NDArray[np.intp]]:
    """Yield the positions of the cells in pieces, so that all those of a fiber along the `mode` are in one piece."""
    other_modes = [other for other in range(len(shape)) if other != mode]
    if cells.shape[1] <= CHUNK_LENGTH or not other_modes:
        yield np.arange(cells.shape[1])
        return
    longest = max(other_modes, key=lambda other: shape[other])
    pieces = cells[longest] % PIECES
    for piece in range(PIECES):
        yield np.flatnonzero(pieces == piece)


def _long_runs(cells: Cells, shape: Shape, mode: int, least: int) -> tuple[Ranges, NDArray[np.intp]]:
    """Return the runs of at `least` so many cells along the `mode` as boxes, and the positions of their cells."""
    other_modes = [other for other in range(len(shape)) if other != mode]
    slowest_first = [*other_modes, mode]
    order = sorting_order((cells[each] for each in slowest_first), tuple(shape[each] for each in slowest_first))
    cells = cells.take(order, axis=1)

    begins_run = np.ones(cells.shape[1], bool)
    begins_run[1:] = (steps_between(cells[other_modes]) != 0) | (np.diff(cells[mode]) != 1)
    firsts = np.flatnonzero(begins_run)
    lengths = np.diff(firsts, append=cells.shape[1])
    is_long = lengths >= least

    starts = cells[:, firsts[is_long]].T.astype(np.int64)
    stops = starts + 1
    stops[:, mode] = starts[:, mode] + lengths[is_long]
    return np.stack([starts, stops], axis=-1), order[np.repeat(is_long, lengths)]
