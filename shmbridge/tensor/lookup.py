"""The values at given coordinates, read from parts in place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.labels.labels import Labels, unpadded
from shmbridge.tensor.part import DensePart, Part

_CHUNK = 1 << 16

Coords = NDArray[np.int64]


class BadIndexError(InputError, IndexError):
    """Not one whole index in range, or an array of them, per mode."""


def checked_cells(key: Any, shape: Shape) -> Coords:
    """From numpy's way to index, an integer or an array of integers per mode, to one array with the modes first."""
    indices = [np.asarray(index) for index in (key if isinstance(key, tuple) else (key,))]
    if len(indices) != len(shape) or any(index.size and index.dtype.kind not in "iu" for index in indices):
        raise BadIndexError(f"expected an integer, or an array of integers, for each of the {len(shape)} modes")
    for mode, (index, length) in enumerate(zip(indices, shape, strict=True)):
        if (outside := (index < -length) | (index >= length)).any():
            raise BadIndexError(f"index {index[outside][0]} is outside mode {mode}, of length {length}")
    try:
        return np.array(np.broadcast_arrays(*(i.astype(np.int64) % n for i, n in zip(indices, shape, strict=True))))
    except ValueError:
        raise BadIndexError(f"index arrays of shapes {[index.shape for index in indices]} do not match") from None


def look_up(key: Any, shape: Shape, boxes: Sequence[Box], part_of: Callable[[int], Part | DensePart]) -> Any:
    """Cells that are not stored are 0."""
    cells = checked_cells(key, shape)
    wanted, values = cells.reshape(len(shape), -1), np.zeros(cells.shape[1:])
    for number, positions in holders(wanted, boxes, shape):
        if number is not None:
            part = part_of(number)
            values.flat[positions] = values_in(part, wanted[:, positions] + part.base)
    return values if values.ndim else float(values)


def cells_in_turn(labels: Labels, cells: Any) -> Coords:
    """Return the cells, given indices or texts for each mode in turn. A new label gets the length of its mode."""
    given = [unpadded(index) for index in (cells if isinstance(cells, Iterable) else [cells])]
    are_texts = [index.dtype.kind in "OUT" and mode < len(labels) for mode, index in enumerate(given)]
    key = (labels.indices(mode, index) if are_texts[mode] else index for mode, index in enumerate(given))
    return checked_cells(tuple(key), tuple(map(sum, zip(labels.shape, chain(are_texts, repeat(0)), strict=False))))


def cells_named(labels: Labels, by_name: Mapping[str, Any]) -> Coords:
    """Return the cells, given labels under each mode's name. A new label gets the length of its mode."""
    indices = (labels.indices(mode, by_name[name]) for mode, name in enumerate(labels.names))
    return checked_cells(tuple(indices), tuple(length + 1 for length in labels.shape))


def values_in(part: Part | DensePart, wanted: Coords) -> NDArray[np.float64]:
    """A sorted part is bisected. An unsorted one is read once, and its entries are looked for among the wanted."""
    if isinstance(part, DensePart):
        return np.asarray(part.values_at(wanted), float)
    if part.sorted_by is not None:
        positions, found = _bisect(part.coords, part.sorted_by, wanted)
        values = np.zeros(found.size)
        values[found] = part.values[positions[found]]
        return values
    distinct, back = np.unique(wanted, axis=1, return_inverse=True)
    values = np.zeros(distinct.shape[1])
    for start in range(0, part.nnz, _CHUNK):
        chunk = part.entries(start, start + _CHUNK)
        positions, found = _bisect(distinct, range(len(distinct)), chunk.coords.astype(np.int64))
        values[positions[found]] = chunk.values[found]
    return values[back.ravel()]


def _bisect(coords: NDArray[Any], sorted_by: Sequence[int], wanted: Coords) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """For all of `wanted` at once: the last position that is not beyond it, and whether it is there."""
    positions, count = np.zeros(wanted.shape[1], np.intp), coords.shape[1]
    if not count:
        return positions, np.zeros(positions.size, bool)
    modes, columns = np.array(sorted_by), np.arange(positions.size)
    wanted = wanted[modes]
    while count > 1:
        half = count // 2
        gaps = coords[modes[:, None], positions + half].astype(np.int64) - wanted
        positions += half * (gaps[(gaps != 0).argmax(axis=0), columns] <= 0)
        count -= half
    return positions, (coords[modes[:, None], positions].astype(np.int64) == wanted).all(axis=0)
