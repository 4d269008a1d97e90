"""This module computes the MTTKRP of a dense tensor by a dimension tree: two passes over the data serve all modes.

The modes fall into two groups, which makes a block a matrix in place. One pass multiplies that matrix by the Khatri-Rao
product of one group's factors. The result is a partial product, which is far smaller than the block, and from which
the MTTKRP of each mode of the other group follows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.dense import dimension_tree
from shmbridge.kernels.cpu.dense.dimension_tree import KhatriRao, Prepare, Span
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, Mttkrp, ratio_guard
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import DensePart, Matrix
from shmbridge.tensor.losses import EPS


class _DimensionTree:
    """A _DimensionTree views one block as a matrix, with the first group of modes down and the second across."""

    def __init__(self, block: DensePart, factors: Factors) -> None:
        split = dimension_tree.best_split(block.box.lengths)
        # Each group lists its modes from the slowest in memory to the fastest.
        self.first_group = [mode for mode in block.modes if mode < split]
        self.second_group = [mode for mode in block.modes if mode >= split]
        self.matrix = block.values.reshape(math.prod(block.box.lengths[:split]), -1, order=block.order)
        self.rows = [  # of each mode's window, which the block covers
            slice(start - first, stop - first)
            for (start, stop), first in zip(block.box, factors.window.starts, strict=True)
        ]
        self.partial_product: Rows = np.empty(0)  # components x the cells of the group whose turn it is

    def oriented_for(self, mode: int) -> tuple[NDArray[Any], list[int], list[int]]:
        """Return the matrix with the mode's group down its rows, then that group, and then the other."""
        if mode in self.first_group:
            return self.matrix, self.first_group, self.second_group
        return self.matrix.T, self.second_group, self.first_group

    def describe(self) -> str:
        return f"a dimension tree of modes {sorted(self.first_group)} and {sorted(self.second_group)}"


class DenseMttkrp(Mttkrp):
    """A DenseMttkrp is the MTTKRP of this proc's dense blocks.

    With `ratios`, the tensor in the product changes with every factor, so each mode takes a pass of its own.
    """

    def __init__(
        self, blocks: Sequence[DensePart], factors: Factors, data: Survey, ratios: bool, threads: Threads
    ) -> None:
        super().__init__(factors, data, ratios)
        self._threads = threads
        self._trees = [_DimensionTree(block, factors) for block in blocks]
        self.sums = [factors.allocate((1, length, factors.columns), self.dtype) for length in factors.window.lengths]
        self.plan_lines = [self._trees[0].describe()] if self._trees else []

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        rank = self._factors.rank
        scale = self._data.scale
        logs_by_tile: list[Any] = [NO_LOGS]
        for tree in self._trees:
            matrix, own_group, other_group = tree.oriented_for(mode)
            own_factors = self._factors_of(tree, own_group)
            other_factors = self._factors_of(tree, other_group)
            dtype = np.result_type(matrix.dtype, self.dtype) if scale == 1 else np.dtype(np.float64)
            if weights is not None:
                left = KhatriRao(own_factors, np.ones(rank))
                right = KhatriRao(other_factors, weights)
                to_ratios = partial(self._ratios_in_tile, left, right, logs_by_tile if mode == 0 else None)
                tree.partial_product = self._contract(matrix, right, dtype, to_ratios)
            elif mode == min(own_group):  # the group's later modes use the same partial product
                right = KhatriRao(other_factors, self._factors.device.xp.full(rank, scale, dtype))
                convert = None if matrix.dtype == dtype else partial(_converted, dtype)
                tree.partial_product = self._contract(matrix, right, dtype, convert)
            result = dimension_tree.finish(tree.partial_product, own_factors, own_group.index(mode))
            self.sums[mode][0, tree.rows[mode], :rank] += result
        if not (self._ratios and mode == 0):
            return NO_LOGS
        # Threads add their tiles' terms in any order. An exact sum does not depend on it.
        return np.array([math.fsum(terms) for terms in zip(*logs_by_tile, strict=True)])

    def _factors_of(self, tree: _DimensionTree, modes: list[int]) -> list[Rows]:
        """Return the factors of the `modes`, cut to the rows that the tree's block covers."""
        return [self._factors.of(mode)[tree.rows[mode], : self._factors.rank] for mode in modes]

    def _contract(self, matrix: NDArray[Any], right: KhatriRao, dtype: np.dtype[Any], prepare: Prepare | None) -> Any:
        """Return the transpose of ``matrix @ right``, with each tile of the matrix passed through `prepare` first.

        Threads split the matrix's longer side. If that is the side that is summed over, each has its own output.
        """
        rank = self._factors.rank
        height, width = matrix.shape
        tasks = min(self._threads.worth(matrix.size * max(rank, 8) // 4), max(height, width))
        if height >= width:
            outputs = np.empty((1, rank, height), dtype)
            pieces = [(outputs[0], rows, (0, width)) for rows in even_spans(0, height, tasks)]
        else:
            outputs = np.empty((tasks, rank, height), dtype)
            column_spans = even_spans(0, width, tasks)
            pieces = [(out, (0, height), columns) for out, columns in zip(outputs, column_spans, strict=True)]
        multiply = dimension_tree.multiply
        self._threads.run([partial(multiply, out, matrix, right, rows, cols, prepare) for out, rows, cols in pieces])
        return outputs[0] if len(outputs) == 1 else outputs.sum(axis=0)

    def _ratios_in_tile(
        self, left: KhatriRao, right: KhatriRao, logs: list[Any] | None, tile: NDArray[Any], rows: Span, columns: Span
    ) -> NDArray[Any]:
        """Return x / m for a tile x of the scaled data, where the model is m = left[rows] @ right[columns]ᵀ.

        If `logs` is a list, append the tile's Σ x log m and Σ x log(m + ε) to it.
        """
        data = self._data
        left_rows = left.rows(*rows)
        right_rows = right.rows(*columns)
        is_row_major = tile.strides[0] >= tile.strides[1]  # the model gets the same layout, for a fast division
        model = left_rows @ right_rows.T if is_row_major else (right_rows @ left_rows.T).T
        model += ratio_guard(data)
        values = np.multiply(tile, data.scale, dtype=np.float64)
        if logs is not None:
            logs.append([np.einsum("ij,ij", values, np.log(model + offset)) for offset in (0, EPS * data.scale)])
        values /= model
        return np.asarray(values)


def _converted(dtype: np.dtype[Any], tile: NDArray[Any], _rows: Span, _columns: Span) -> NDArray[Any]:
    return tile.astype(dtype)
