"""A proc's cells beside a model, a few at a time: lists of a sparse tensor's, and tiles of a dense one's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Box, DensePart, Mask, Matrix
from shmbridge.tensor.boxes.tiling import tiles
from shmbridge.tensor.models.cp import khatri_rao
from shmbridge.tensor.part import Run

ENTRIES = 1 << 16  # in a batch's arrays, so that they stay in the cache
TILE_CELLS = 1 << 15


class Batch:
    """Terms have the shape of the `values`."""

    values: Matrix
    weights: Matrix  # 0 for a hidden cell, and for a sampled one the cells that it stands for
    model: Matrix

    def add_by_slice(self, out: Matrix, terms: Matrix) -> None:
        """`out` has a number for each row of the stack."""
        raise NotImplementedError

    def by_component(self, terms: Matrix) -> Matrix:
        """The sum of the terms times each component's values."""
        raise NotImplementedError

    def core(self, terms: Matrix, stack: Matrix) -> Matrix:
        """Their product with each mode's matrix in another `stack`, flat."""
        raise NotImplementedError


class Entries(Batch):
    def __init__(self, cells: Cells, factors: Factors) -> None:
        self._rows, self.values, self.weights = cells
        self._rank, self._components = factors.rank, factors.stack.take(cells.rows[0], axis=0)
        for rows in cells.rows[1:]:
            self._components *= factors.stack.take(rows, axis=0)
        self.model = self._components @ np.ones(factors.columns)

    def add_by_slice(self, out: Matrix, terms: Matrix) -> None:
        for rows in self._rows:
            np.add.at(out, rows, terms)

    def by_component(self, terms: Matrix) -> Matrix:
        return np.asarray(terms @ self._components)[: self._rank]

    def core(self, terms: Matrix, stack: Matrix) -> Matrix:
        half, width = len(self._rows) // 2, stack.shape[1]
        total, step = np.zeros(width ** len(self._rows)), max(ENTRIES // width ** (len(self._rows) - half), 64)
        for some in (slice(first, first + step) for first in range(0, terms.size, step)):
            sides = [terms[None, some], np.ones((1, terms[some].size))]
            for mode, rows in enumerate(self._rows[:, some]):
                columns = np.ascontiguousarray(stack.take(rows, axis=0).T)
                sides[mode >= half] = (sides[mode >= half][:, None] * columns).reshape(-1, rows.size)
            total += (sides[0] @ sides[1].T).ravel()
        return total


class Tile(Batch):
    def __init__(self, block: DensePart, box: Box, factors: Factors, mask: Mask | None) -> None:
        self.values = np.array(block.within(box).values, float, order="C")
        self.weights = np.ones(box.lengths)
        if mask:
            coords = np.indices(box.lengths).reshape(len(box), -1) + np.array(box.starts)[:, None]
            self.weights *= ~mask.hides(coords).reshape(box.lengths)
        self._spans = [slice(start + by, stop + by) for (start, stop), by in zip(box, factors.shifts(), strict=True)]
        rows, half = [factors.stack[span, : factors.rank] for span in self._spans], len(box) // 2
        self._left, self._right = (khatri_rao(some, np.ones(factors.rank)) for some in (rows[:half], rows[half:]))
        self.model = (self._left @ self._right.T).reshape(box.lengths)

    def add_by_slice(self, out: Matrix, terms: Matrix) -> None:
        for span in self._spans:
            terms = terms.reshape(span.stop - span.start, -1)
            out[span] += np.einsum("ij->i", terms)
            terms = np.einsum("ij->j", terms)

    def by_component(self, terms: Matrix) -> Matrix:
        return np.asarray(np.einsum("ir,ir->r", self._left, terms.reshape(len(self._left), -1) @ self._right))

    def core(self, terms: Matrix, stack: Matrix) -> Matrix:
        for span in self._spans:
            terms = terms.reshape(span.stop - span.start, -1).T @ stack[span]
        return terms.ravel()


def batches_of(tensor: DistributedTensor, factors: Factors) -> Sequence[Callable[[], Batch]]:
    """Of this proc's stored entries. Each is made when it is called."""
    step = max(ENTRIES // factors.columns, 256)
    runs = [
        Run(share.part, first, min(first + step, share.entries[1]))
        for share in tensor.shares
        for first in range(*share.entries, step)
    ]
    of_entries = [partial(lambda run: Entries(Cells.of(run, factors, None), factors), run) for run in runs]
    boxes = [(block, box) for block in tensor.blocks for box in tiles(block.box, TILE_CELLS)]
    return [*of_entries, *(partial(Tile, *each, factors, tensor.mask) for each in boxes)]


def in_pieces(cells: Cells, factors: Factors) -> Iterator[Callable[[], Batch]]:
    for some in (slice(first, first + 4096) for first in range(0, cells.values.size, 4096)):
        yield partial(Entries, Cells(cells.rows[:, some], cells.values[some], cells.weights[some]), factors)


def shared_out(batches: Sequence[Callable[[], Batch]], threads: Threads) -> list[Sequence[Callable[[], Batch]]]:
    """Split the batches into one run for each thread that is worth waking."""
    return [batches[slice(*span)] for span in threads.spans(0, len(batches), 2**18)]
