"""The union of boxes that may overlap, as disjoint boxes and a tree that tells which cells they hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.boxes.tiling import best_plane

KEPT_BOXES = 1024  # the smallest of any more are listed cell by cell
MAX_LEFT_OVER, MAX_NODES = 50_000_000, 40_000
_OUTSIDE, _INSIDE = 0, 1  # the tree's two leaves, which lead to themselves

Ranges = NDArray[np.int64]  # boxes x modes x (start, stop)


class Union:
    """The cells of `ranges` are those of `boxes` and the `left_over` ones (modes x count), which may repeat."""

    def __init__(self, ranges: Ranges, shape: Shape) -> None:
        ranges = _joined(ranges[(ranges[..., 0] < ranges[..., 1]).all(axis=1)])
        ranges = ranges[np.argsort(-np.diff(ranges).prod(axis=(1, 2), dtype=float), kind="stable")]
        self.left_over = _cells_of(ranges[KEPT_BOXES:])
        self.boxes: list[Box] = []
        nodes = [[0, 0, _OUTSIDE, _OUTSIDE], [0, 0, _INSIDE, _INSIDE], [0, 0, 0, 0]]  # mode, cut, below, from there on
        pending = [(Box.whole(shape), ranges[:KEPT_BOXES], nodes[2], 3)]  # every index is from 0 on
        while pending:
            region, near, parent, side = pending.pop()
            starts, stops = near[..., 0], near[..., 1]
            if ((starts <= region.starts) & (region.stops <= stops)).all(axis=1).any():
                parent[side] = _INSIDE
                self.boxes.append(region)
            elif plane := best_plane(region, starts, stops):
                (mode, cut), parent[side] = plane, len(nodes)
                nodes.append([mode, cut, _OUTSIDE, _OUTSIDE])
                pending.append((region.narrowed(mode, region[mode][0], cut), near[starts[:, mode] < cut], nodes[-1], 2))
                pending.append((region.narrowed(mode, cut, region[mode][1]), near[stops[:, mode] > cut], nodes[-1], 3))
            if len(nodes) > MAX_NODES:
                raise InputError(f"the missing boxes cross in more than {MAX_NODES:,} places; list cells instead")
        self._modes, self._cuts, *children = np.array(nodes).T
        self._children = np.stack(children, axis=1).ravel()

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        inside = np.zeros(coords.shape[1], bool)
        positions = np.arange(coords.shape[1] if self.boxes else 0)
        nodes = np.full(positions.size, 2)
        while positions.size:
            nodes = self._children[2 * nodes + (coords[self._modes[nodes], positions] >= self._cuts[nodes])]
            inside[positions[nodes == _INSIDE]] = True
            positions, nodes = positions[nodes > _INSIDE], nodes[nodes > _INSIDE]
        return inside


def _joined(ranges: Ranges) -> Ranges:
    """Boxes that continue each other along one mode become one."""
    ranges = np.unique(ranges, axis=0)
    for mode in range(ranges.shape[1] if len(ranges) else 0):
        others = np.delete(ranges, mode, axis=1).reshape(len(ranges), -1)
        order = np.lexsort([ranges[:, mode, 0], *others.T])
        ranges, others = ranges[order], others[order]
        continues = (others[1:] == others[:-1]).all(axis=1) & (ranges[1:, mode, 0] == ranges[:-1, mode, 1])
        stops = ranges[np.append(~continues, True), mode, 1]
        ranges = ranges[np.append(True, ~continues)]
        ranges[:, mode, 1] = stops
    return ranges


def _cells_of(ranges: Ranges) -> NDArray[np.int64]:
    lengths = np.diff(ranges)[..., 0]
    if lengths.prod(axis=1, dtype=float).sum() > MAX_LEFT_OVER:
        raise InputError(
            f"the missing boxes beyond the {KEPT_BOXES:,} largest may hold {MAX_LEFT_OVER:,} cells at most"
        )
    counts = lengths.prod(axis=1)
    numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    cells = np.empty((ranges.shape[1], numbers.size), np.int64)
    for mode, indices in enumerate(cells):
        numbers, indices[:] = np.divmod(numbers, np.repeat(lengths[:, mode], counts))
        indices += np.repeat(ranges[:, mode, 0], counts)
    return cells
