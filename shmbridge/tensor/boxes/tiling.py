"""Geometry of a set of boxes: whether they overlap, what they leave out, and which holds a coordinate."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_part_count, format_shape
from shmbridge.tensor.sorting import narrowed


def check_boxes(boxes: Sequence[Box], shape: Shape, base: int = 0) -> None:
    """Refuse boxes that leave the index space or share a cell."""
    checked_part_count(len(boxes))
    for number, box in enumerate(boxes):
        if len(box) != len(shape) or not all(
            base <= start <= stop <= base + length for (start, stop), length in zip(box, shape, strict=True)
        ):
            raise InputError(f"box {number}, {box}, is not inside a {format_shape(shape)} tensor with base {base}")
    numbers, starts, stops = _corners(boxes, len(shape))
    # Sweep along the mode with the most distinct starts: each box then meets only its own layer.
    mode = np.argmax([np.unique(column).size for column in starts.T])
    by_start = np.argsort(starts[:, mode], kind="stable")
    numbers, starts, stops = numbers[by_start], starts[by_start], stops[by_start]
    for i, end in enumerate(np.searchsorted(starts[:, mode], stops[:, mode])):
        meets = np.all((starts[i + 1 : end] < stops[i]) & (starts[i] < stops[i + 1 : end]), axis=1)
        if meets.any():
            a, b = sorted((numbers[i], numbers[i + 1 + meets.argmax()]))
            raise InputError(f"boxes {a} and {b} overlap: {boxes[a]} and {boxes[b]}")


def gaps(boxes: Sequence[Box], shape: Shape) -> list[Box]:
    """Disjoint boxes that cover exactly the cells outside `boxes`."""
    if sum(box.cells for box in boxes) == Box.whole(shape).cells:
        return []
    return [region for region, number, _ in _carve(boxes, shape, None) if number is None]


def holders(coords: NDArray[Any], boxes: Sequence[Box], shape: Shape) -> Iterator[tuple[int | None, NDArray[np.intp]]]:
    """Groups of the coordinates' positions, each with the box that holds them, or None. A box may come up again."""
    return ((number, positions) for _, number, positions in _carve(boxes, shape, coords))


def locate(coords: NDArray[Any], boxes: Sequence[Box], shape: Shape) -> list[NDArray[Any]]:
    """For each box, the positions of its coordinates, in their original order."""
    found = [[np.empty(0, np.uint32)] for _ in boxes]
    for number, positions in holders(coords, boxes, shape):
        if number is not None:
            found[number].append(narrowed(positions, coords.shape[1]))
        else:
            raise InputError(f"the nonzero at {tuple(coords[:, positions[0]].tolist())} is in none of the boxes")
    # A box is in several pieces only where no straight cut could pass beside it.
    return [pieces[-1] if len(pieces) <= 2 else np.sort(np.concatenate(pieces)) for pieces in found]


def _carve(
    boxes: Sequence[Box], shape: Shape, coords: NDArray[Any] | None
) -> Iterator[tuple[Box, int | None, NDArray[np.intp]]]:
    """Halve the space until each region is inside one box or none; yield it, that box, and its coordinates.

    Regions that hold none of `coords` are passed over, unless that is None.
    """
    numbers, starts, stops = _corners(boxes, len(shape))
    pending = [(Box.whole(shape), np.arange(numbers.size), np.arange(0 if coords is None else coords.shape[1]))]
    while pending:
        region, near, positions = pending.pop()
        if coords is not None and not positions.size:
            continue
        plane = best_plane(region, starts[near], stops[near])
        if plane is None:
            yield region, int(numbers[near[0]]) if near.size else None, positions
            continue
        mode, cut = plane
        below = (positions if coords is None else coords[mode][positions]) < cut
        pending.append((region.narrowed(mode, cut, region[mode][1]), near[stops[near, mode] > cut], positions[~below]))
        pending.append((region.narrowed(mode, region[mode][0], cut), near[starts[near, mode] < cut], positions[below]))


def best_plane(region: Box, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> tuple[int, int] | None:
    """The median face, in the mode where it cuts through the fewest boxes."""
    planes = []
    for mode, (start, stop) in enumerate(region):
        faces = np.sort(np.concatenate([starts[:, mode], stops[:, mode]]))
        faces = faces[(start < faces) & (faces < stop)]
        if faces.size:
            cut = int(faces[faces.size // 2])
            planes.append((np.count_nonzero((starts[:, mode] < cut) & (cut < stops[:, mode])), mode, cut))
    return min(planes)[1:] if planes else None


def _corners(boxes: Sequence[Box], order: int) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
    """The numbers, starts and stops of the boxes that have cells."""
    ranges = np.array(boxes, np.int64).reshape(len(boxes), order, 2)
    numbers = np.flatnonzero(np.all(ranges[..., 0] < ranges[..., 1], axis=1))
    return numbers, ranges[numbers, :, 0], ranges[numbers, :, 1]


def tiles(box: Box, most_cells: int) -> Iterator[Box]:
    if box.cells > most_cells:
        for half in range(2):
            yield from tiles(box.slab(half, half + 1, 2), most_cells)
    elif box.cells:
        yield box
