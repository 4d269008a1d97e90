"""A share's nonzeros as a tree over them in place: where its fibers start, and their order if another is better."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import padded
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Part
from shmbridge.tensor.sorting import narrowed, sorting_order

NODE_COST = 100  # of a visit, in multiplications
NEAR_DETOUR, FAR_DETOUR = 40, 400  # of reading an entry through the order, from the last cache or from memory
CACHED_ENTRIES = 1 << 19
_CHUNK = 1 << 16


class Tree(NamedTuple):
    part: Part
    modes: tuple[int, ...]  # of the levels
    order: NDArray[Any] | None  # of the part's entries, if not as they are stored
    starts: NDArray[np.int64]  # of the fibers in that order, and then the end
    depths: NDArray[np.uint8]  # of the fibers
    nodes: list[int]  # on each level

    def cost(self, ranks: Sequence[int]) -> int:
        """Of one walk."""
        sizes = [ranks[mode] for mode in self.modes[:-1]] + [padded(ranks[self.modes[-1]])]
        inner = sum(count * (math.prod(sizes[level:]) + NODE_COST) for level, count in enumerate(self.nodes[:-1]))
        detour = 0 if self.order is None else NEAR_DETOUR if self.nodes[-1] <= CACHED_ENTRIES else FAR_DETOUR
        return inner + self.nodes[-1] * (sizes[-1] + detour)

    def spans(self, count: int, fiber_cost: int, entry_cost: int) -> list[tuple[int, int]]:
        """Up to `count` runs of its fibers that cost about the same."""
        marks = np.unique(np.linspace(0, self.depths.size, 64 * count).astype(np.int64))
        costs = marks * fiber_cost + self.starts[marks] * entry_cost
        cuts = marks[np.searchsorted(costs, np.linspace(costs[0], costs[-1], count + 1)[1:-1])]
        return list(pairwise(sorted({0, *cuts.tolist(), self.depths.size})))

    def __str__(self) -> str:
        levels = ", ".join(f"{mode} ({count:,})" for mode, count in zip(self.modes, self.nodes, strict=True))
        return f"a tree of the modes {levels}, " + ("as stored" if self.order is None else "through a sorted list")


def tree_of(share: Share, ranks: Sequence[int]) -> Tree:
    """The levels near the root cost most for each node, so the modes with the fewest indices suit them."""
    part, modes = share.part, range(len(ranks))
    stored = _tree(part, part.sorted_by or tuple(modes), share.entries, None)
    least = stored._replace(nodes=[0] * (len(ranks) - 1) + [share.nnz], order=np.empty(0)).cost(ranks)
    if stored.cost(ranks) <= 2 * least:
        return stored
    coords = part.coords[:, slice(*share.entries)]
    by_length = tuple(sorted(modes, key=lambda mode: np.count_nonzero(_indices_in(coords[mode], part.box[mode]))))
    if by_length == part.sorted_by:
        return stored
    order = sorting_order((coords[mode] for mode in by_length), tuple(part.box.stops[mode] for mode in by_length))
    order += share.entries[0]
    sorted_ = _tree(part, by_length, (0, share.nnz), narrowed(order, part.nnz))
    return min(stored, sorted_, key=lambda tree: tree.cost(ranks))


def _indices_in(indices: NDArray[Any], span: tuple[int, int]) -> NDArray[np.bool_]:
    is_used = np.zeros(span[1] - span[0], bool)
    for start in range(0, indices.size, _CHUNK):
        is_used[indices[start : start + _CHUNK].astype(np.int64) - span[0]] = True
    return is_used


def _tree(part: Part, modes: tuple[int, ...], span: tuple[int, int], order: NDArray[Any] | None) -> Tree:
    """Any order of the entries gives a tree. A sorted one has the fewest nodes."""
    starts, depths = [np.array(span[:1])], [np.zeros(1, np.uint8)]
    for start in range(span[0], span[1] - 1, _CHUNK):
        some = slice(start, min(start + _CHUNK + 1, span[1]))
        is_same, agreeing = np.ones(some.stop - start - 1, bool), np.zeros(some.stop - start - 1, np.uint8)
        for mode in modes[:-1]:
            indices = part.coords[mode][some if order is None else order[some]]
            is_same &= indices[1:] == indices[:-1]
            agreeing += is_same
        starts.append(start + 1 + (new := np.flatnonzero(~is_same)))
        depths.append(agreeing[new])
    nodes = np.sum([np.bincount(some, minlength=len(modes)) for some in depths], axis=0).cumsum()[:-1].tolist()
    return Tree(
        part, modes, order, np.concatenate([*starts, span[1:]]), np.concatenate(depths), [*nodes, span[1] - span[0]]
    )
