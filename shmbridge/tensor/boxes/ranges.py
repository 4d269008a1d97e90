"""Work with many boxes at once, as one array of their ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.boxes.box import Box

Ranges = NDArray[np.int64]  # boxes x modes x 2, where the last axis holds a start and a stop
START = 0
STOP = 1


def as_ranges(boxes: Sequence[Box], order: int) -> Ranges:
    """Return the ranges of some boxes, or of none, that have so many modes."""
    return np.array(boxes, np.int64).reshape(-1, order, 2)


def cell_counts(ranges: Ranges) -> NDArray[np.float64]:
    """Return the number of cells in each box. They are floats, since a box can have more than 2^64."""
    return np.asarray(lengths_of(ranges).prod(axis=1, dtype=float))


def hull_of(ranges: Ranges) -> Ranges:
    """Return the ranges of one box, which is the smallest that holds all of these."""
    return np.stack([ranges[..., START].min(axis=0), ranges[..., STOP].max(axis=0)], axis=-1)[None]


def are_inside(ranges: Ranges, coords: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the cells (modes x count) that lie in any of the boxes, which may overlap."""
    inside = np.zeros(coords.shape[1], bool)
    if not (inside.size and len(ranges)):
        return inside
    # The cells are sorted along the mode in which the boxes are thinnest, so that each box need look at only a few.
    mode = np.argmin(lengths_of(ranges).sum(axis=0, dtype=float) / (np.ptp(coords, axis=1) + 1.0))
    order = np.argsort(coords[mode])
    in_order = coords[:, order]
    spans = np.searchsorted(in_order[mode], ranges[:, mode])
    has_cells = spans[:, START] < spans[:, STOP]
    for box, (first, last) in zip(ranges[has_cells], spans[has_cells], strict=True):
        near = in_order[:, first:last]
        inside[order[first:last]] |= ((box[:, [START]] <= near) & (near < box[:, [STOP]])).all(axis=0)
    return inside


def lengths_of(ranges: Ranges) -> NDArray[np.int64]:
    """Return the length of each box in each mode."""
    return ranges[..., STOP] - ranges[..., START]


def joined(ranges: Ranges) -> Ranges:
    """Return the boxes without repeats, and with any that continue each other along one mode joined into one."""
    ranges = np.unique(ranges, axis=0)
    if not len(ranges):
        return ranges
    for mode in range(ranges.shape[1]):
        # After this sort, boxes that agree in all other modes follow each other, in the order of their starts.
        other_modes = np.delete(ranges, mode, axis=1).reshape(len(ranges), -1)
        order = np.lexsort([ranges[:, mode, START], *other_modes.T])
        ranges = ranges[order]
        other_modes = other_modes[order]
        agrees = (other_modes[1:] == other_modes[:-1]).all(axis=1)
        continues = agrees & (ranges[1:, mode, START] == ranges[:-1, mode, STOP])
        # The first box of each chain is kept, and gets the stop of the last.
        is_first = np.append(True, ~continues)
        is_last = np.append(~continues, True)
        stops = ranges[is_last, mode, STOP]
        ranges = ranges[is_first]
        ranges[:, mode, STOP] = stops
    return ranges


def cells_of(ranges: Ranges) -> NDArray[np.int64]:
    """Return the coordinates (modes x count) of every cell of every box."""
    lengths = lengths_of(ranges)
    counts = lengths.prod(axis=1)
    # Number the cells within each box. A cell's indices are the digits of its number, with the lengths as the bases.
    numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    cells = np.empty((ranges.shape[1], numbers.size), np.int64)
    for mode, indices in enumerate(cells):
        numbers, indices[:] = np.divmod(numbers, np.repeat(lengths[:, mode], counts))
        indices += np.repeat(ranges[:, mode, START], counts)
    return cells
