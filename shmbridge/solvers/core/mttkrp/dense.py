"""Every mode's MTTKRP over this proc's dense blocks, by a dimension tree: two passes over the data serve all modes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu import dimension_tree
from shmbridge.kernels.cpu.dimension_tree import KhatriRao, Prepare, Span
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, Mttkrp
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import DensePart, Matrix
from shmbridge.tensor.losses import EPS


class _Tree:
    """One block as a matrix, whose rows run over the first group of modes and whose columns over the second."""

    def __init__(self, block: DensePart, factors: Factors) -> None:
        self.box, split = block.box, dimension_tree.best_split(block.box.lengths)
        self.groups = [[mode for mode in block.modes if (mode >= split) == side] for side in (False, True)]
        self.matrix = block.values.reshape(math.prod(block.box.lengths[:split]), -1, order=block.order)
        self.rows = [
            slice(start - first, stop - first)
            for (start, stop), first in zip(self.box, factors.window.starts, strict=True)
        ]
        self.partial: Rows = np.empty(0)


class DenseMttkrp(Mttkrp):
    """With `ratios`, the model changes between any two modes, so each takes its own pass."""

    def __init__(
        self, blocks: Sequence[DensePart], factors: Factors, data: Survey, ratios: bool, threads: Threads
    ) -> None:
        super().__init__(factors, data, ratios)
        self._threads, self._trees = threads, [_Tree(block, factors) for block in blocks]
        self.sums = [factors.allocate((1, length, factors.columns), self.dtype) for length in factors.window.lengths]
        self.words = [
            f"a dimension tree of modes {sorted(a)} and {sorted(b)}" for a, b in (t.groups for t in self._trees[:1])
        ]

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        logs: list[Any] = [NO_LOGS]
        for tree in self._trees:
            side = int(mode in tree.groups[1])
            own, others = (self._rows(tree, tree.groups[which]) for which in (side, 1 - side))
            matrix, rank, scale = tree.matrix.T if side else tree.matrix, self._factors.rank, self._data.scale
            dtype = np.result_type(matrix.dtype, self.dtype) if scale == 1 else np.dtype(np.float64)
            if weights is not None:
                left, right = KhatriRao(own, np.ones(rank)), KhatriRao(others, weights)
                divided = partial(self._divided, left, right, logs if mode == 0 else None)
                tree.partial = self._contract(matrix, right, dtype, divided)
            elif mode == min(tree.groups[side]):
                right = KhatriRao(others, self._factors.device.xp.full(rank, scale, dtype))
                cast = None if matrix.dtype == dtype else lambda tile, *_, dtype=dtype: tile.astype(dtype)
                tree.partial = self._contract(matrix, right, dtype, cast)
            result = dimension_tree.finish(tree.partial, own, tree.groups[side].index(mode))
            self.sums[mode][0, tree.rows[mode], :rank] += result
        if not (self._ratios and mode == 0):
            return NO_LOGS
        return np.array([math.fsum(terms) for terms in zip(*logs, strict=True)])  # in any order the same

    def _rows(self, tree: _Tree, modes: list[int]) -> list[Rows]:
        return [self._factors.of(mode)[tree.rows[mode], : self._factors.rank] for mode in modes]

    def _contract(self, matrix: NDArray[Any], right: KhatriRao, dtype: np.dtype[Any], prepare: Prepare | None) -> Any:
        """Threads split the longer side. If that is the one summed over, each has its own output."""
        rank, (height, width) = self._factors.rank, matrix.shape
        tasks = min(self._threads.worth(matrix.size * max(rank, 8) // 4), max(matrix.shape))
        if height >= width:
            outs = np.empty((1, rank, height), dtype)
            work = [(outs[0], rows, (0, width)) for rows in even_spans(0, height, tasks)]
        else:
            outs = np.empty((tasks, rank, height), dtype)
            work = [(out, (0, height), columns) for out, columns in zip(outs, even_spans(0, width, tasks), strict=True)]
        self._threads.run(
            [
                partial(dimension_tree.multiply, out, matrix, right, rows, columns, prepare)
                for out, rows, columns in work
            ]
        )
        return outs[0] if len(outs) == 1 else outs.sum(axis=0)

    def _divided(
        self, left: KhatriRao, right: KhatriRao, logs: list[Any] | None, tile: NDArray[Any], rows: Span, columns: Span
    ) -> NDArray[Any]:
        """The data over the model."""
        data, down, across = self._data, left.rows(*rows), right.rows(*columns)
        model = down @ across.T if tile.strides[0] >= tile.strides[1] else (across @ down.T).T
        model += max(data.largest * 1e-305, 1e-307)  # so that no ratio overflows
        values = np.multiply(tile, data.scale, dtype=np.float64)
        if logs is not None:
            logs.append([np.einsum("ij,ij", values, np.log(model + offset)) for offset in (0, EPS * data.scale)])
        values /= model
        return np.asarray(values)
