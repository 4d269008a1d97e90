"""Answer questions about a set of boxes: whether they overlap, what they leave out, and which one holds a cell."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_part_count, format_shape
from shmbridge.tensor.sorting import compact_positions


class Plane(NamedTuple):
    """A Plane separates the cells whose index in `mode` is below `cut` from the others."""

    mode: int
    cut: int


class _Leaf(NamedTuple):
    """A _Leaf is a `region` of the index space that lies wholly inside one box, or outside all of them."""

    region: Box
    holder: int | None  # the number of that box
    positions: NDArray[np.intp]  # of the coordinates that lie in the region


def check_boxes(boxes: Sequence[Box], shape: Shape, base: int = 0) -> None:
    """Refuse boxes that leave the index space or share a cell. Their indices count from `base`."""
    checked_part_count(len(boxes))
    for number, box in enumerate(boxes):
        if not _is_inside(box, shape, base):
            raise InputError(f"box {number}, {box}, is not inside a {format_shape(shape)} tensor with base {base}")
    _check_disjoint(boxes, len(shape))


def _is_inside(box: Box, shape: Shape, base: int) -> bool:
    if len(box) != len(shape):
        return False
    return all(base <= start <= stop <= base + length for (start, stop), length in zip(box, shape, strict=True))


def _check_disjoint(boxes: Sequence[Box], order: int) -> None:
    numbers, starts, stops = _corners(boxes, order)
    # Sweep along the mode with the most distinct starts: each box is then compared only with those of its own layer.
    mode = np.argmax([np.unique(column).size for column in starts.T])
    by_start = np.argsort(starts[:, mode], kind="stable")
    numbers = numbers[by_start]
    starts = starts[by_start]
    stops = stops[by_start]
    for i, end in enumerate(np.searchsorted(starts[:, mode], stops[:, mode])):
        later = slice(i + 1, end)  # the later boxes that start before box i stops
        overlaps = np.all((starts[later] < stops[i]) & (starts[i] < stops[later]), axis=1)
        if overlaps.any():
            first, second = sorted((numbers[i], numbers[later][overlaps.argmax()]))
            raise InputError(f"boxes {first} and {second} overlap: {boxes[first]} and {boxes[second]}")


def gaps(boxes: Sequence[Box], shape: Shape) -> list[Box]:
    """Return disjoint boxes that cover exactly the cells outside `boxes`, which must be disjoint too."""
    if sum(box.cells for box in boxes) == Box.whole(shape).cells:
        return []
    return [leaf.region for leaf in _leaves(boxes, shape, None) if leaf.holder is None]


def holders(coords: NDArray[Any], boxes: Sequence[Box], shape: Shape) -> Iterator[tuple[int | None, NDArray[np.intp]]]:
    """Group the coordinates by the box that holds them. Yield each group's box number and its positions in `coords`.

    The number is None for coordinates outside every box. One box may have several groups.
    """
    return ((leaf.holder, leaf.positions) for leaf in _leaves(boxes, shape, coords))


def locate(coords: NDArray[Any], boxes: Sequence[Box], shape: Shape) -> list[NDArray[Any]]:
    """Return, for each box, the ascending positions of the coordinates in it. Refuse a coordinate that is in no box."""
    groups_by_box: list[list[NDArray[Any]]] = [[] for _ in boxes]
    for number, positions in holders(coords, boxes, shape):
        if number is None:
            raise InputError(f"the nonzero at {tuple(coords[:, positions[0]].tolist())} is in none of the boxes")
        groups_by_box[number].append(compact_positions(positions, coords.shape[1]))
    return [_merged(groups) for groups in groups_by_box]


def _merged(groups: list[NDArray[Any]]) -> NDArray[Any]:
    """Merge ascending arrays of positions. A box has several only where no straight cut could pass beside it."""
    if not groups:
        return np.empty(0, np.uint32)
    if len(groups) == 1:
        return groups[0]
    return np.sort(np.concatenate(groups))


def _leaves(boxes: Sequence[Box], shape: Shape, coords: NDArray[Any] | None) -> Iterator[_Leaf]:
    """Bisect the index space, as a k-d tree does, and yield each region once it is inside one box or none.

    If `coords` are given, regions that hold none of them are passed over.
    """
    numbers, starts, stops = _corners(boxes, len(shape))
    count = 0 if coords is None else coords.shape[1]
    # Each entry has a region, the rows of `starts` and `stops` whose boxes meet it, and its coordinates' positions.
    pending = [(Box.whole(shape), np.arange(numbers.size), np.arange(count))]
    while pending:
        region, meeting, positions = pending.pop()
        if coords is not None and not positions.size:
            continue
        plane = best_plane(region, starts[meeting], stops[meeting])
        if plane is None:
            holder = int(numbers[meeting[0]]) if meeting.size else None
            yield _Leaf(region, holder, positions)
            continue
        mode, cut = plane
        lower, upper = sides_of(region, plane)
        is_below = np.empty(0, bool) if coords is None else coords[mode][positions] < cut
        pending.append((upper, meeting[stops[meeting, mode] > cut], positions[~is_below]))
        pending.append((lower, meeting[starts[meeting, mode] < cut], positions[is_below]))


def best_plane(region: Box, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Plane | None:
    """Return the plane at which to bisect `region`, or None if no face of a box passes through it.

    `starts` and `stops` (boxes x modes) are the corners of the boxes that meet the region. Each mode offers the median
    of their faces, and the one that cuts through the fewest boxes is chosen.
    """
    offers = []
    for mode, (start, stop) in enumerate(region):
        faces = np.sort(np.concatenate([starts[:, mode], stops[:, mode]]))
        faces = faces[(start < faces) & (faces < stop)]
        if faces.size:
            cut = int(faces[faces.size // 2])
            boxes_cut = np.count_nonzero((starts[:, mode] < cut) & (cut < stops[:, mode]))
            offers.append((boxes_cut, Plane(mode, cut)))
    if not offers:
        return None
    _, plane = min(offers)
    return plane


def sides_of(region: Box, plane: Plane) -> tuple[Box, Box]:
    """Return the parts of `region` below the plane and above it."""
    start, stop = region[plane.mode]
    return region.with_range(plane.mode, start, plane.cut), region.with_range(plane.mode, plane.cut, stop)


def _corners(boxes: Sequence[Box], order: int) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
    """Return the numbers of the boxes that have cells, and their starts and their stops (boxes x modes)."""
    ranges = np.array(boxes, np.int64).reshape(len(boxes), order, 2)
    starts, stops = ranges[..., 0], ranges[..., 1]
    numbers = np.flatnonzero(np.all(starts < stops, axis=1))
    return numbers, starts[numbers], stops[numbers]


def tiles(box: Box, most_cells: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `most_cells` cells, by halving its longest mode again and again."""
    if box.cells > most_cells:
        for half in range(2):
            yield from tiles(box.slab(half, half + 1, 2), most_cells)
    elif box.cells:
        yield box
