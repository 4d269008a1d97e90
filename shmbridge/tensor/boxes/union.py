"""Turn boxes that may overlap into disjoint ones, and into a k-d tree that tells which cells they hold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.boxes.tiling import Plane, best_plane, sides_of

# These limits bound the time and the memory that a user's boxes can take.
KEPT_BOXES = 1024  # only so many, the largest, go into the tree; the cells of the others are listed one by one
MAX_LEFT_OVER = 50_000_000  # cells that may be listed in that way
MAX_NODES = 40_000  # in the tree, which can grow much faster than the number of boxes where they cross

# The numbers of the first three nodes. Every path through the tree ends at one of the two leaves.
_OUTSIDE = 0
_INSIDE = 1
_ROOT = 2

# The places of a node's two children.
_BELOW = 0
_ABOVE = 1

Ranges = NDArray[np.int64]  # boxes x modes x 2, where the last axis holds a start and a stop
_START = 0
_STOP = 1


class _Node(NamedTuple):
    """A _Node of the tree passes a cell on to one of its two children, by the side of its plane that the cell is on."""

    plane: Plane
    children: list[int]  # their numbers


class BoxUnion:
    """A BoxUnion is the set of the cells that lie in any of some boxes.

    It holds them as disjoint `boxes`, and as `left_over` cells (modes x count) if it was given more than `KEPT_BOXES`.
    A left-over cell may be listed twice, or lie in one of the boxes too.
    """

    def __init__(self, ranges: Ranges, shape: Shape) -> None:
        has_cells = (ranges[..., _START] < ranges[..., _STOP]).all(axis=1)
        ranges = _joined(ranges[has_cells])
        sizes = _lengths(ranges).prod(axis=1, dtype=float)
        largest_first = ranges[np.argsort(-sizes, kind="stable")]
        self.left_over = _cells_of(largest_first[KEPT_BOXES:])
        nodes, self.boxes = _tree(largest_first[:KEPT_BOXES], shape)
        self._modes = np.array([node.plane.mode for node in nodes])
        self._cuts = np.array([node.plane.cut for node in nodes])
        self._children = np.array([node.children for node in nodes]).ravel()  # those of node n are at 2n and 2n + 1

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        """Mark the cells (modes x count) that lie in one of the `boxes`. The `left_over` cells are not looked at."""
        inside = np.zeros(coords.shape[1], bool)
        if not self.boxes:
            return inside
        # All cells go down the tree together, a level at a time, and each drops out when it reaches a leaf.
        positions = np.arange(coords.shape[1])
        nodes = np.full(positions.size, _ROOT)
        while positions.size:
            is_above = coords[self._modes[nodes], positions] >= self._cuts[nodes]
            nodes = self._children[2 * nodes + is_above]
            inside[positions[nodes == _INSIDE]] = True
            goes_on = nodes >= _ROOT
            positions = positions[goes_on]
            nodes = nodes[goes_on]
        return inside


def _tree(ranges: Ranges, shape: Shape) -> tuple[list[_Node], list[Box]]:
    """Bisect the index space until each region is inside a box or outside all of them.

    Return the nodes of the tree, and the regions that are inside.
    """
    edge = Plane(mode=0, cut=0)  # every cell is above it, so the root's upper child stands for the whole space
    root = _Node(edge, [_OUTSIDE, _OUTSIDE])
    nodes = [_Node(edge, [_OUTSIDE, _OUTSIDE]), _Node(edge, [_INSIDE, _INSIDE]), root]
    inside = []
    # Each entry has a region, the boxes that meet it, and the node and the side from which the region is reached.
    pending = [(Box.whole(shape), ranges, root, _ABOVE)]
    while pending:
        region, meeting, parent, side = pending.pop()
        starts, stops = meeting[..., _START], meeting[..., _STOP]
        covers_region = ((starts <= region.starts) & (region.stops <= stops)).all(axis=1)
        if covers_region.any():
            parent.children[side] = _INSIDE
            inside.append(region)
            continue
        plane = best_plane(region, starts, stops)
        if plane is None:
            continue
        node = _Node(plane, [_OUTSIDE, _OUTSIDE])
        parent.children[side] = len(nodes)
        nodes.append(node)
        if len(nodes) > MAX_NODES:
            raise InputError(f"the missing boxes cross in more than {MAX_NODES:,} places; list cells instead")
        lower, upper = sides_of(region, plane)
        pending.append((lower, meeting[starts[:, plane.mode] < plane.cut], node, _BELOW))
        pending.append((upper, meeting[stops[:, plane.mode] > plane.cut], node, _ABOVE))
    return nodes, inside


def _lengths(ranges: Ranges) -> NDArray[np.int64]:
    return ranges[..., _STOP] - ranges[..., _START]


def _joined(ranges: Ranges) -> Ranges:
    """Return the boxes without repeats, and with any that continue each other along one mode joined into one."""
    ranges = np.unique(ranges, axis=0)
    if not len(ranges):
        return ranges
    for mode in range(ranges.shape[1]):
        # After this sort, boxes that agree in all other modes follow each other, in the order of their starts.
        other_modes = np.delete(ranges, mode, axis=1).reshape(len(ranges), -1)
        order = np.lexsort([ranges[:, mode, _START], *other_modes.T])
        ranges = ranges[order]
        other_modes = other_modes[order]
        agrees = (other_modes[1:] == other_modes[:-1]).all(axis=1)
        continues = agrees & (ranges[1:, mode, _START] == ranges[:-1, mode, _STOP])
        # The first box of each chain is kept, and gets the stop of the last.
        is_first = np.append(True, ~continues)
        is_last = np.append(~continues, True)
        stops = ranges[is_last, mode, _STOP]
        ranges = ranges[is_first]
        ranges[:, mode, _STOP] = stops
    return ranges


def _cells_of(ranges: Ranges) -> NDArray[np.int64]:
    """Return the coordinates (modes x count) of every cell of every box."""
    lengths = _lengths(ranges)
    if lengths.prod(axis=1, dtype=float).sum() > MAX_LEFT_OVER:
        raise InputError(
            f"the missing boxes beyond the {KEPT_BOXES:,} largest may hold {MAX_LEFT_OVER:,} cells at most"
        )
    counts = lengths.prod(axis=1)
    # Number the cells within each box. A cell's indices are the digits of its number, with the lengths as the bases.
    numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    cells = np.empty((ranges.shape[1], numbers.size), np.int64)
    for mode, indices in enumerate(cells):
        numbers, indices[:] = np.divmod(numbers, np.repeat(lengths[:, mode], counts))
        indices += np.repeat(ranges[:, mode, _START], counts)
    return cells
