"""Turn boxes that may overlap into disjoint ones, and into a k-d tree that tells which cells they hold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.boxes.ranges import START, STOP, Ranges, cell_counts, cells_of, joined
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
        has_cells = (ranges[..., START] < ranges[..., STOP]).all(axis=1)
        ranges = joined(ranges[has_cells])
        largest_first = ranges[np.argsort(-cell_counts(ranges), kind="stable")]
        if cell_counts(largest_first[KEPT_BOXES:]).sum() > MAX_LEFT_OVER:
            raise InputError(
                f"the missing boxes beyond the {KEPT_BOXES:,} largest may hold {MAX_LEFT_OVER:,} cells at most"
            )
        self.left_over = cells_of(largest_first[KEPT_BOXES:])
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
        starts, stops = meeting[..., START], meeting[..., STOP]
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
