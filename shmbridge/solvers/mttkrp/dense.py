"""Every mode's MTTKRP over this proc's dense blocks, by a dimension tree: two passes over the data serve all modes."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu import dimension_tree
from shmbridge.kernels.cpu.dimension_tree import KhatriRao, Prepare, Span
from shmbridge.kernels.cpu.matrices import Rows, zeros
from shmbridge.kernels.losses import EPS
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.devices import blocks_on
from shmbridge.solvers.survey import Survey
from shmbridge.tensor.part import DensePart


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


class DenseMttkrp:
    """Used as `Mttkrp` is. With `ratios`, the model changes between any two modes, so each takes its own pass."""

    def __init__(
        self, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool, threads: Threads
    ) -> None:
        self._factors, self._data, self._ratios, self._threads = factors, data, ratios, threads
        if factors.device.is_gpu and "blocks" not in tensor.uploaded:
            tensor.uploaded["blocks"] = blocks_on(factors.device, tensor)
        self._trees = [_Tree(block, factors) for block in tensor.uploaded.get("blocks", tensor.blocks)]
        dtype = np.dtype(np.float64) if ratios else factors.dtype
        self.weights, self.logs = zeros((1, factors.columns), dtype), np.zeros(2)
        self.sums = [factors.device.zeros((1, *factors.of(mode).shape), dtype) for mode in range(len(factors.shape))]
        self.words = [
            f"a dimension tree of modes {sorted(a)} and {sorted(b)}" for a, b in (t.groups for t in self._trees[:1])
        ]

    def __call__(self, mode: int) -> Any:
        logs: list[Any] = [np.zeros(2)]
        for tree in self._trees:
            side = int(mode in tree.groups[1])
            own, others = (self._rows(tree, tree.groups[which]) for which in (side, 1 - side))
            if self._ratios or mode == min(tree.groups[side]):
                tree.partial = self._contract(
                    tree.matrix.T if side else tree.matrix, own, others, logs if mode == 0 else None
                )
            result = dimension_tree.finish(tree.partial, own, tree.groups[side].index(mode))
            self.sums[mode][0, tree.rows[mode], : self._factors.rank] += result
        if self._ratios and mode == 0:
            self.logs = np.array([math.fsum(terms) for terms in zip(*logs, strict=True)])  # in any order the same
        return self.sums[mode]

    def refresh(self) -> None:
        """Nothing is kept between iterations."""

    def _rows(self, tree: _Tree, modes: list[int]) -> list[Rows]:
        return [self._factors.of(mode)[tree.rows[mode], : self._factors.rank] for mode in modes]

    def _contract(self, matrix: NDArray[Any], own: list[Rows], others: list[Rows], logs: list[Any] | None) -> Any:
        """Threads split the longer side. If that is the one summed over, each has its own output."""
        rank, scale, (height, width) = self._factors.rank, self._data.scale, matrix.shape
        dtype = np.result_type(matrix.dtype, self.weights.dtype) if scale == 1 else np.dtype(np.float64)
        if (device := self._factors.device).is_gpu:
            return dimension_tree.multiply_whole(
                matrix, KhatriRao(others, device.xp.full(rank, scale, dtype)), device.tile_cells
            )
        if self._ratios:
            right = KhatriRao(others, self.weights[0, :rank])
            prepare: Prepare | None = partial(self._divided, KhatriRao(own, np.ones(rank)), right, logs)
        else:
            right = KhatriRao(others, np.full(rank, scale, dtype))
            prepare = None if matrix.dtype == dtype else lambda tile, *_: tile.astype(dtype)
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
