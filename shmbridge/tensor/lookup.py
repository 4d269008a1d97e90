"""Turn a user's indices or labels into coordinates, and read the values at coordinates from parts without a copy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.chunks import chunks
from shmbridge.tensor.labels.labels import Labels, unpadded
from shmbridge.tensor.missing import Coords
from shmbridge.tensor.part import DensePart, Part


class BadIndexError(InputError, IndexError):
    """A key does not have one integer in range, or an array of them, for each mode."""


def checked_cells(key: Any, shape: Shape) -> Coords:
    """Return the cells that `key` selects, as one array whose first axis runs over the modes.

    `key` has an integer or an array of integers for each mode. As in numpy, the arrays are broadcast against each
    other, and a negative index counts from the end.
    """
    per_mode = key if isinstance(key, tuple) else (key,)
    indices = [np.asarray(index) for index in per_mode]
    if len(indices) != len(shape) or any(index.size and index.dtype.kind not in "iu" for index in indices):
        raise BadIndexError(f"expected an integer, or an array of integers, for each of the {len(shape)} modes")
    from_zero = []
    for mode, (index, length) in enumerate(zip(indices, shape, strict=True)):
        lowest = index.min(initial=0)
        if lowest < -length or index.max(initial=0) >= length:
            is_outside = (index < -length) | (index >= length)
            raise BadIndexError(f"index {index[is_outside][0]} is outside mode {mode}, of length {length}")
        index = index.astype(np.int64, copy=False)
        from_zero.append(index % length if lowest < 0 else index)
    try:
        return np.array(np.broadcast_arrays(*from_zero))
    except ValueError:
        raise BadIndexError(f"index arrays of shapes {[index.shape for index in indices]} do not match") from None


def look_up(key: Any, shape: Shape, boxes: Sequence[Box], part_of: Callable[[int], Part | DensePart]) -> Any:
    """Return the values of the cells that `key` selects: a float for one cell, and otherwise an array.

    ``part_of(n)`` gives the part whose 0-based box is ``boxes[n]``. A cell that no part stores is 0.
    """
    cells = checked_cells(key, shape)
    wanted = cells.reshape(len(shape), -1)
    values = np.zeros(cells.shape[1:])
    for number, positions in holders(wanted, boxes, shape):
        if number is not None:
            part = part_of(number)
            values.flat[positions] = values_in(part, wanted[:, positions] + part.base)
    return values if values.ndim else float(values)


def cells_by_position(labels: Labels, cells: Any) -> Coords:
    """Return the coordinates of `cells`, which has indices or texts for each mode in turn.

    A text that is not among the `labels` gets the length of its mode as its index.
    """
    given = [unpadded(index) for index in cells] if isinstance(cells, Iterable) else [unpadded(cells)]
    key = []
    lengths = list(labels.shape)
    for mode, index in enumerate(given):
        is_text = index.dtype.kind in "OUT" and mode < len(labels)
        if is_text:
            key.append(labels.indices(mode, index))
            lengths[mode] += 1  # to admit the index of a new label
        else:
            key.append(index)
    return checked_cells(tuple(key), tuple(lengths))


def values_in(part: Part | DensePart, wanted: Coords) -> NDArray[np.float64]:
    """Return a part's values at the `wanted` cells (modes x count), with 0 for those that it does not store."""
    if isinstance(part, DensePart):
        return np.asarray(part.values_at(wanted), float)
    if part.sorted_by is None:
        return _values_in_unsorted(part, wanted)
    positions, found = _bisect(part.coords, part.sorted_by, wanted)
    values = np.zeros(found.size)
    values[found] = part.values[positions[found]]
    return values


def _values_in_unsorted(part: Part, wanted: Coords) -> NDArray[np.float64]:
    """Read the part once, and look for each of its entries among the `wanted` cells, which are sorted for that."""
    distinct, inverse = np.unique(wanted, axis=1, return_inverse=True)
    all_modes = range(len(distinct))
    values = np.zeros(distinct.shape[1])
    for chunk in chunks(part.nnz):
        positions, found = _bisect(distinct, all_modes, part.coords[:, chunk].astype(np.int64))
        values[positions[found]] = part.values[chunk][found]
    return values[inverse.ravel()]


def _bisect(coords: NDArray[Any], sorted_by: Sequence[int], wanted: Coords) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Search the sorted `coords` for all of the `wanted` cells at once.

    Return for each cell the last position whose coordinate is not beyond it, or 0, and whether the cell is there.
    """
    positions = np.zeros(wanted.shape[1], np.intp)
    remaining = coords.shape[1]  # the length of the range, from each position on, that is still to be searched
    if not remaining:
        return positions, np.zeros(positions.size, bool)
    modes = np.array(sorted_by)
    wanted = wanted[modes]
    every_cell = np.arange(positions.size)
    while remaining > 1:
        half = remaining // 2
        differences = coords[modes[:, None], positions + half].astype(np.int64) - wanted
        deciding_mode = (differences != 0).argmax(axis=0)  # the slowest in which the two differ
        moves_on = differences[deciding_mode, every_cell] <= 0
        positions += half * moves_on
        remaining -= half
    found = (coords[modes[:, None], positions].astype(np.int64) == wanted).all(axis=0)
    return positions, found
