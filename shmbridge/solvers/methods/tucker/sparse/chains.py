"""Chains of products with a sparse tensor. Y is its unfolding along one mode, times the factors of all the others.

Y has a row for each index and a column for each cell of a core's slice. It is never formed.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from shmbridge.kernels.cpu import chains
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, in_blocks, zeros
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.methods.tucker.sparse.bases import Bases
from shmbridge.solvers.methods.tucker.sparse.trees import Tree, tree_of
from shmbridge.tensor import Matrix

QUEUE_BYTES = 1 << 13  # of a level's sums that wait for their parent, if that holds at least four
LONG_FIBERS = 4  # entries on average, from which their sums are worth keeping

_NO_ORDER = np.empty(0, np.uint32)


class Chains:
    """With this proc's nonzeros, times `scale`. Up to `budget` bytes go to the sums of fibers, and of more threads."""

    def __init__(self, tensor: DistributedTensor, bases: Bases, scale: float, threads: Threads, budget: int) -> None:
        self._bases, self._threads, self._walks = bases, threads, list[_Walk]()
        with tensor.team.together():
            for share in tensor.walked:
                self._walks.append(_Walk(tree_of(share, bases.ranks), bases, scale, threads, budget))
                budget -= self._walks[-1].fiber_sums.nbytes
        self.plan = [str(walk.tree) + ", keeping its fibers' sums" * bool(walk.fiber_sums.size) for walk in self._walks]
        count, work = max((w.tasks for w in self._walks), default=1), max((w.cells for w in self._walks), default=0)
        cells = [bases.of(mode).size for mode in range(len(tensor.shape))]
        self._copies = [min(count, 1 + budget // max(8 * size, 1)) for size in cells]
        size = max(copies * size for copies, size in zip(self._copies, cells, strict=True))
        require_memory(tensor.team, 8 * (2 * count * work + size), "the threads' cores and sums")
        self._sums, self._work = zeros((size,)), [(zeros((work,)), zeros((work,))) for _ in range(count)]

    def note_change(self, mode: int) -> None:
        """Of that mode's factor."""
        for walk in self._walks:
            walk.knows_fibers &= mode != walk.tree.modes[-1]

    def core(self) -> Matrix:
        """The tensor times every factor."""
        total = np.zeros(self._bases.ranks)
        for walk in self._walks:
            count = walk.run(chains.CORE, [self._sums[:0].reshape(0, 1)] * walk.tasks, self._work)
            total += walk.as_core([sums for sums, _ in self._work[:count]])
        return total

    def rows(self, mode: int, core: Matrix) -> Matrix:
        """Y times the transposed unfolding of `core`, as copies x rows x columns that add up to it.

        The caller leaves them zero.
        """
        shape = self._copies[mode], *self._bases.of(mode).shape
        sums = self._sums[: math.prod(shape)].reshape(shape)
        for walk in self._walks:
            stored = walk.as_stored(core)
            for _, folded in self._work[: len(sums)]:
                folded[: stored.size] = stored
            walk.run(walk.tree.modes.index(mode), list(sums[: walk.tasks]), self._work)
        return sums


class _Walk:
    def __init__(self, tree: Tree, bases: Bases, scale: float, threads: Threads, budget: int) -> None:
        self.tree, self._flat, self._scale, self._threads, modes = tree, bases.flat, scale, threads, tree.modes
        self.tasks, self._leaves = threads.worth(tree.cost(bases.ranks)), bases.of(modes[-1])
        self._shifts = [-start - tree.part.base for start in bases.window.starts]
        self._ranks, columns, fibers = [bases.ranks[mode] for mode in modes], bases.widths[modes[-1]], tree.depths.size
        self._lanes = lanes = min(columns, 8)
        sizes = [math.prod(self._ranks[level:-1]) * columns // lanes for level in range(len(modes))]
        queues = [1, *(np.clip(QUEUE_BYTES // (8 * lanes * size), 4, chains.LONGEST_QUEUE) for size in sizes[1:])]
        *places, rows = accumulate(map(operator.mul, sizes, queues), initial=0)
        firsts = [bases.firsts[mode] + self._shifts[mode] * bases.widths[mode] for mode in modes]
        strides = [bases.widths[mode] for mode in modes]
        self._levels = np.column_stack([modes, self._ranks, firsts, strides, sizes, places, queues])
        self.cells = int(rows) * lanes  # of a thread's work
        keeps = LONG_FIBERS * fibers <= tree.nodes[-1] and 8 * columns * fibers <= budget // 2
        self.fiber_sums, self.knows_fibers = zeros((fibers * keeps, columns)), False
        self._costs = (tree.cost(bases.ranks) - tree.nodes[-1] * columns) // fibers, columns  # of a fiber, and an entry
        self._spans: dict[tuple[int, bool], list[tuple[int, int]]] = {}
        self._constants = in_blocks(self._leaves) | {"LANES": lanes, "PERMUTED": tree.order is not None}
        self._constants["FAR"] = sum(bases.of(mode).nbytes for mode in modes[-2:]) > CACHED_BYTES

    def as_stored(self, core: Matrix) -> Matrix:
        """Flat, as the kernel has it."""
        modes, columns = self.tree.modes, self._leaves.shape[1]
        stored = np.zeros((*self._ranks[-2::-1], columns))
        stored[..., : self._ranks[-1]] = core.transpose(*modes[-2::-1], modes[-1])
        return stored.reshape(-1, columns // self._lanes, self._lanes).transpose(1, 0, 2).ravel()

    def as_core(self, works: Sequence[Matrix]) -> Matrix:
        """The sum of those that the kernel has left, with the modes in their own order."""
        modes, columns = self.tree.modes, self._leaves.shape[1]
        total = reduce(np.add, (work[: math.prod(self._ranks[:-1]) * columns] for work in works))
        stored = total.reshape(columns // self._lanes, -1, self._lanes).transpose(1, 0, 2)
        core = stored.reshape(*self._ranks[-2::-1], columns)[..., : self._ranks[-1]]
        return core.transpose(np.argsort([*modes[-2::-1], modes[-1]]))

    def run(self, target: int, outputs: Sequence[Matrix], works: Sequence[tuple[Matrix, Matrix]]) -> int:
        """On up to a thread for each of the `outputs`. Returns how many it took."""
        tree, memory = self.tree, chains.IGNORE
        if self.fiber_sums.size and target < len(tree.modes) - 1:
            memory, self.knows_fibers = chains.READ if self.knows_fibers else chains.WRITE, True
        if (key := (len(outputs), memory == chains.READ)) not in self._spans:
            self._spans[key] = tree.spans(len(outputs), self._costs[0], self._costs[1] * (memory != chains.READ))
        given = (
            *(self.fiber_sums, self._flat, self._leaves, self._levels, tree.part.coords, tree.part.values),
            *(_NO_ORDER if tree.order is None else tree.order, tree.starts, tree.depths),
        )
        how = target, memory, self._shifts[tree.modes[-1]], self._shifts[tree.modes[target]], self._scale
        tasks = zip(outputs, works, self._spans[key], strict=False)
        calls = [chains.chain.bind(out, *work, *given, span, *how, **self._constants) for out, work, span in tasks]
        return len(self._threads.run(calls))
