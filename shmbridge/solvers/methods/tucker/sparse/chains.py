"""This module multiplies a sparse tensor by a factor along every mode, or every mode but one: a TTM chain.

For a mode n, let Y be the unfolding along n of the tensor times the transposed factors of all other modes. Y has a row
for each index of n, and a column for each cell of a slice of the core. It is too large to form, so only its products
are computed, each by one walk over the tree of the nonzeros.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import CACHED_BYTES, in_blocks, zeros
from shmbridge.kernels.cpu.nonzeros import chains
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.methods.tucker.sparse.bases import Bases
from shmbridge.solvers.methods.tucker.sparse.trees import Tree, tree_of
from shmbridge.tensor import Matrix

# On each level, the sums of sibling nodes wait in a queue, and are added to their parent together.
QUEUE_BYTES = 1 << 13  # so that a queue stays in the first cache
SHORTEST_QUEUE = 4  # sums, however large they are
MOST_LANES = 8  # columns of the last level that the kernel takes as one vector
LONG_FIBER = 4  # entries in the average fiber, from which the fibers' sums are worth keeping

_NO_ORDER = np.empty(0, np.uint32)  # stands in for the permutation of a tree that has none


class _Scratch(NamedTuple):
    """A _Scratch is one thread's flat arrays for the kernel. Each has a tensor for every level, the top one first."""

    sums: Matrix  # over subtrees, on the way up; the top one is the thread's term of the core
    cores: Matrix  # a given core times the factor rows of the nodes above, on the way down


class _Level(NamedTuple):
    """A _Level describes one level of a tree to the kernel. The fields are the columns of its table `levels`."""

    mode: int
    rank: int
    first: int  # where the factor row of the stored index 0 would begin, in the flat array of all factors
    stride: int  # from one factor row to the next
    size: int  # of this level's tensor, in vectors
    place: int  # where that tensor begins in the scratch arrays, in vectors
    queue: int  # how many such tensors may wait for their parent


class Chains:
    """Chains compute this proc's terms of the products of a sparse tensor with the current `Bases`."""

    def __init__(self, tensor: DistributedTensor, bases: Bases, scale: float, threads: Threads, budget: int) -> None:
        """Prepare the products of the nonzeros times `scale`. Collective.

        Up to `budget` bytes go to speed: first to the sums of fibers, and then to private outputs for more threads.
        """
        self._bases = bases
        self._walks: list[_TreeWalk] = []
        with tensor.team.together():
            for share in tensor.mttkrp_shares:
                walk = _TreeWalk(tree_of(share, bases.ranks), bases, scale, threads, budget)
                self._walks.append(walk)
                budget -= walk.fiber_sums.nbytes
        self.plan = [walk.describe() for walk in self._walks]

        tasks = max((walk.tasks for walk in self._walks), default=1)
        scratch_size = max((walk.scratch_size for walk in self._walks), default=0)
        factor_sizes = [bases.of(mode).size for mode in range(len(tensor.shape))]
        self._copies = [min(tasks, 1 + budget // max(8 * size, 1)) for size in factor_sizes]  # of each mode's output
        output_size = max(copies * size for copies, size in zip(self._copies, factor_sizes, strict=True))
        require_memory(tensor.team, 8 * (2 * tasks * scratch_size + output_size), "the threads' cores and sums")
        self._output = zeros((output_size,))  # the modes take turns
        self._scratch = [_Scratch(zeros((scratch_size,)), zeros((scratch_size,))) for _ in range(tasks)]

    def note_change(self, mode: int) -> None:
        """Take note that the mode's factor has changed. The fibers' sums depend on that of a tree's last level."""
        for walk in self._walks:
            if mode == walk.tree.modes[-1]:
                walk.fiber_sums_are_current = False

    def core(self) -> Matrix:
        """Return the tensor times every transposed factor. Its unfolding along a mode with the factor U is Uᵀ Y."""
        total = np.zeros(self._bases.ranks)
        no_output = self._output[:0].reshape(0, 1)
        for walk in self._walks:
            tasks = walk.run(chains.CORE, [no_output] * walk.tasks, self._scratch)
            total += walk.core_from([scratch.sums for scratch in self._scratch[:tasks]])
        return total

    def rows(self, mode: int, core: Matrix) -> Matrix:
        """Return Y Gᵀ, where G is the unfolding of `core` along the mode, as copies x rows x columns that add up to it.

        The result is a view of the one output, which the caller must leave as zeros before the next call.
        """
        copies = self._copies[mode]
        shape = copies, *self._bases.of(mode).shape
        outputs = self._output[: math.prod(shape)].reshape(shape)
        for walk in self._walks:
            flat_core = walk.in_kernel_layout(core)
            for scratch in self._scratch[:copies]:
                scratch.cores[: flat_core.size] = flat_core
            walk.run(walk.tree.modes.index(mode), list(outputs[: walk.tasks]), self._scratch)
        return outputs


class _TreeWalk:
    """A _TreeWalk calls the kernel for one tree, and converts cores to and from the kernel's layout.

    In that layout, the last level's padded columns are cut into blocks of a few lanes. The axes of a core are then the
    blocks, the other levels from the last to the first, and the lanes.
    """

    def __init__(self, tree: Tree, bases: Bases, scale: float, threads: Threads, budget: int) -> None:
        self.tree = tree
        self._factors = bases.flat
        self._leaf_factor = bases.of(tree.modes[-1])
        self._scale = scale
        self._threads = threads
        self._shifts = [-start - tree.part.base for start in bases.window.starts]  # from stored indices to rows
        self._ranks = [bases.ranks[mode] for mode in tree.modes]  # by level
        self._columns = columns = bases.widths[tree.modes[-1]]
        self._lanes = min(columns, MOST_LANES)
        self._core_axes = [*reversed(tree.modes[:-1]), tree.modes[-1]]  # the modes, as the kernel's layout has them

        levels = self._describe_levels(bases)
        self._levels = np.array(levels, np.int64)
        self.scratch_size = sum(level.size * level.queue for level in levels) * self._lanes

        cost = tree.cost(bases.ranks)
        self.tasks = threads.worth(cost)
        self._fiber_cost = (cost - tree.entry_count * columns) // tree.fiber_count  # besides that of its entries
        self._spans: dict[tuple[int, bool], list[tuple[int, int]]] = {}  # remembered by `_spans_for`

        # A fiber's sum is that of its values times their rows of the last level's factor.
        fibers_are_long = LONG_FIBER * tree.fiber_count <= tree.entry_count
        keeps_sums = fibers_are_long and 8 * columns * tree.fiber_count <= budget // 2
        self.fiber_sums = zeros((tree.fiber_count if keeps_sums else 0, columns))
        self.fiber_sums_are_current = False

        self._constants = in_blocks(self._leaf_factor) | {
            "LANES": self._lanes,
            "PERMUTED": tree.order is not None,
            "FAR": sum(bases.of(mode).nbytes for mode in tree.modes[-2:]) > CACHED_BYTES,
        }

    def describe(self) -> str:
        words = self.tree.describe()
        return f"{words}, keeping its fibers' sums" if self.fiber_sums.size else words

    def in_kernel_layout(self, core: Matrix) -> Matrix:
        """Return a flat copy of the core, as the kernel reads it."""
        padded_core = np.zeros((*reversed(self._ranks[:-1]), self._columns))
        padded_core[..., : self._ranks[-1]] = core.transpose(self._core_axes)
        return padded_core.reshape(-1, self._columns // self._lanes, self._lanes).transpose(1, 0, 2).ravel()

    def core_from(self, sums: Sequence[Matrix]) -> Matrix:
        """Return the total of the cores that the kernel has left in these scratch arrays, as an ordinary core."""
        size = math.prod(self._ranks[:-1]) * self._columns
        total = reduce(np.add, (each[:size] for each in sums))
        blocks_last = total.reshape(self._columns // self._lanes, -1, self._lanes).transpose(1, 0, 2)
        padded_core = blocks_last.reshape(*reversed(self._ranks[:-1]), self._columns)
        return padded_core[..., : self._ranks[-1]].transpose(np.argsort(self._core_axes))

    def run(self, target: int, outputs: Sequence[Matrix], scratches: Sequence[_Scratch]) -> int:
        """Walk the tree with up to one task for each of the `outputs`, and return how many tasks there were.

        The `target` is the level whose rows are wanted, or `chains.CORE`.
        """
        tree = self.tree
        use_of_sums = chains.IGNORE
        if self.fiber_sums.size and target < len(tree.modes) - 1:  # the last level's own rows need every entry
            use_of_sums = chains.READ if self.fiber_sums_are_current else chains.WRITE
            self.fiber_sums_are_current = True
        spans = self._spans_for(len(outputs), reads_sums=use_of_sums == chains.READ)
        calls = [
            chains.chain.bind(
                out,
                scratch.sums,
                scratch.cores,
                self.fiber_sums,
                self._factors,
                self._leaf_factor,
                self._levels,
                tree.part.coords,
                tree.part.values,
                _NO_ORDER if tree.order is None else tree.order,
                tree.starts,
                tree.depths,
                span,
                target,
                use_of_sums,
                self._shifts[tree.modes[-1]],
                self._shifts[tree.modes[target]],
                self._scale,
                **self._constants,
            )
            for out, scratch, span in zip(outputs, scratches, spans, strict=False)
        ]
        self._threads.run(calls)
        return len(calls)

    def _spans_for(self, count: int, reads_sums: bool) -> list[tuple[int, int]]:
        """Return up to `count` ranges of fibers of equal cost. Entries cost nothing if their fibers' sums are known."""
        if (count, reads_sums) not in self._spans:
            entry_cost = 0 if reads_sums else self._columns
            self._spans[count, reads_sums] = self.tree.spans(count, self._fiber_cost, entry_cost)
        return self._spans[count, reads_sums]

    def _describe_levels(self, bases: Bases) -> list[_Level]:
        levels = []
        place = 0
        for level, mode in enumerate(self.tree.modes):
            size = math.prod(self._ranks[level:-1]) * self._columns // self._lanes
            fitting = QUEUE_BYTES // (8 * self._lanes * size)
            queue = 1 if level == 0 else min(max(fitting, SHORTEST_QUEUE), chains.LONGEST_QUEUE)
            stride = bases.widths[mode]
            first = bases.offsets[mode] + self._shifts[mode] * stride
            levels.append(_Level(mode, self._ranks[level], first, stride, size, place, queue))
            place += size * queue
        return levels
