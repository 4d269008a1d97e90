"""This module views a share's nonzeros as a tree, like a compressed sparse fiber (CSF) format but without a copy.

Each level of the tree is a mode, and the entries are the leaves. A node is a run of entries that agree in its level
and in all levels above it. A fiber is a node just above the leaves. The tree stores only where each fiber starts.
If the stored order of the entries makes too many nodes, it also stores a permutation that sorts them.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import padded
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Part
from shmbridge.tensor.sorting import compact_positions, sorting_order

# The unit of cost is one multiplication.
NODE_COST = 100  # to visit a node, besides its arithmetic
CACHED_LOOKUP_COST = 40  # to read an entry through the permutation, if the entries fit in the last cache
UNCACHED_LOOKUP_COST = 400  # the same, if they come from memory
CACHED_ENTRIES = 1 << 19  # about as many as fit in the last cache

LEAST_SORTING_GAIN = 2  # sorting is tried only if it could make a walk this many times cheaper
CUTS_PER_SPAN = 64  # candidates for each cut between threads, which balances them to a few percent
_CHUNK = 1 << 16  # entries at a time, so that temporaries stay small


class Tree(NamedTuple):
    """A Tree is one way to walk a share's nonzeros."""

    part: Part
    modes: tuple[int, ...]  # the mode of each level, from the top down
    order: NDArray[Any] | None  # the positions of the part's entries in the walk, or None to walk them as stored
    starts: NDArray[np.int64]  # where each fiber starts in the walk, and then the end
    depths: NDArray[np.uint8]  # for each fiber, the first level at which it differs from the fiber before
    nodes: list[int]  # how many each level has

    @property
    def fiber_count(self) -> int:
        return self.depths.size

    @property
    def entry_count(self) -> int:
        return self.nodes[-1]

    def cost(self, ranks: Sequence[int]) -> int:
        """Estimate the cost of one walk. A node's work is the product of the ranks of its level and those below."""
        level_ranks = [ranks[mode] for mode in self.modes]
        level_ranks[-1] = padded(level_ranks[-1])
        inner_nodes = enumerate(self.nodes[:-1])
        inner_cost = sum(count * (math.prod(level_ranks[level:]) + NODE_COST) for level, count in inner_nodes)
        entry_cost = level_ranks[-1]
        if self.order is not None:
            entry_cost += _lookup_cost(self.entry_count)
        return inner_cost + self.entry_count * entry_cost

    def spans(self, count: int, fiber_cost: int, entry_cost: int) -> list[tuple[int, int]]:
        """Cut the fibers into up to `count` ranges that cost about the same."""
        candidates = np.unique(np.linspace(0, self.fiber_count, CUTS_PER_SPAN * count).astype(np.int64))
        cost_before = candidates * fiber_cost + self.starts[candidates] * entry_cost
        even_costs = np.linspace(cost_before[0], cost_before[-1], count + 1)[1:-1]
        cuts = candidates[np.searchsorted(cost_before, even_costs)]
        return list(pairwise(sorted({0, *cuts.tolist(), self.fiber_count})))

    def describe(self) -> str:
        levels = ", ".join(f"{mode} ({count:,})" for mode, count in zip(self.modes, self.nodes, strict=True))
        how = "as stored" if self.order is None else "through a sorted list"
        return f"a tree of the modes {levels}, {how}"


def tree_of(share: Share, ranks: Sequence[int]) -> Tree:
    """Return the cheaper of two trees: that of the entries as stored, and that of the entries sorted.

    A node costs more the nearer it is to the top. So the sorted tree begins with the modes that use the fewest indices.
    """
    part = share.part
    modes = tuple(range(len(ranks)))
    stored_tree = _build_tree(part, part.sorted_by or modes, share.entries, None)
    cost_of_leaves_if_sorted = share.nnz * (padded(ranks[stored_tree.modes[-1]]) + _lookup_cost(share.nnz))
    if stored_tree.cost(ranks) <= LEAST_SORTING_GAIN * cost_of_leaves_if_sorted:
        return stored_tree

    start, stop = share.entries
    coords = part.coords[:, start:stop]
    shortest_first = tuple(sorted(modes, key=lambda mode: _count_distinct(coords[mode], part.box[mode])))
    if shortest_first == part.sorted_by:
        return stored_tree
    index_limits = tuple(part.box.stops[mode] for mode in shortest_first)
    order = sorting_order((coords[mode] for mode in shortest_first), index_limits)
    order += start
    sorted_tree = _build_tree(part, shortest_first, (0, share.nnz), compact_positions(order, part.nnz))
    return min(stored_tree, sorted_tree, key=lambda tree: tree.cost(ranks))


def _lookup_cost(entry_count: int) -> int:
    return CACHED_LOOKUP_COST if entry_count <= CACHED_ENTRIES else UNCACHED_LOOKUP_COST


def _count_distinct(indices: NDArray[Any], index_range: tuple[int, int]) -> int:
    """Count the distinct `indices`, which all lie in `index_range`."""
    lowest, limit = index_range
    is_used = np.zeros(limit - lowest, bool)
    for start in range(0, indices.size, _CHUNK):
        is_used[indices[start : start + _CHUNK].astype(np.int64) - lowest] = True
    return int(np.count_nonzero(is_used))


def _build_tree(part: Part, modes: tuple[int, ...], span: tuple[int, int], order: NDArray[Any] | None) -> Tree:
    """Find the fibers in this `span` of the `order`, or with None of the part's entries as they are stored.

    Any order of the entries gives a valid tree. A sorted one has the fewest nodes.
    """
    first, end = span
    starts = [np.array([first])]
    depths = [np.zeros(1, np.uint8)]
    for start in range(first, end - 1, _CHUNK):
        stop = min(start + _CHUNK + 1, end)  # chunks overlap by one entry, so that all neighbours are compared
        positions = slice(start, stop) if order is None else order[start:stop]
        # For each pair of neighbours: whether they agree in all levels so far, and in how many from the top.
        agrees = np.ones(stop - start - 1, bool)
        shared_levels = np.zeros(stop - start - 1, np.uint8)
        for mode in modes[:-1]:
            indices = part.coords[mode][positions]
            agrees &= indices[1:] == indices[:-1]
            shared_levels += agrees
        fiber_ends = np.flatnonzero(~agrees)
        starts.append(start + 1 + fiber_ends)
        depths.append(shared_levels[fiber_ends])
    starts.append(np.array([end]))

    # A fiber begins a new node at its depth and at every level below.
    fibers_by_depth = np.sum([np.bincount(chunk, minlength=len(modes)) for chunk in depths], axis=0)
    inner_nodes = fibers_by_depth.cumsum()[:-1].tolist()
    return Tree(part, modes, order, np.concatenate(starts), np.concatenate(depths), [*inner_nodes, end - first])
