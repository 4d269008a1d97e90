"""Take sums of a CP model over a large dense box of one slice, where the box lies in memory."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.dense import dimension_tree
from shmbridge.kernels.cpu.dense.dimension_tree import CACHED_CELLS, KhatriRao
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.kernels.thresholds import MODEL_GUARD
from shmbridge.solvers.core.cells.stack import Stack, rows_in, spans_in
from shmbridge.solvers.core.cells.tile import model_sides
from shmbridge.tensor import Box, Coords, DensePart, Matrix

LEAST_BAND_ROWS = 16  # A thinner band of the matrix would not use BLAS well.
LEFT = 0  # the side whose modes run over the matrix's rows
RIGHT = 1  # the side whose modes run over its columns


class _PartialProduct(NamedTuple):
    """A _PartialProduct is the data times the Khatri-Rao product of one side's factors."""

    factor_rows: Matrix  # of that side, one below another. The product holds for as long as they stay the same
    product: Matrix


class Block:
    """A Block is a dense part of the one slice of a tensor whose mode 0 has length 1, such as a step of a stream.

    Unlike a Tile, it may be of any size, type and memory order, and is never copied. It is read as a matrix, whose rows
    run over the modes of the left side and whose columns run over those of the right. Mode 0 is on neither side.
    Its data x are the part's values times `scale`, and its other symbols are those of a Batch.
    """

    def __init__(self, part: DensePart, scale: float, threads: Threads) -> None:
        split = dimension_tree.best_split(part.box.lengths)
        self._part = part
        self._scale = scale
        self._threads = threads
        self._box = Box([(0, 1), *part.box])
        self._matrix = part.values.reshape(math.prod(part.box.lengths[:split]), -1, order=part.order)
        # Each side's modes in the stack's numbering, from the slowest in memory to the fastest.
        self._sides = (
            [mode + 1 for mode in part.modes if mode < split],
            [mode + 1 for mode in part.modes if mode >= split],
        )
        self._partial_products: dict[int, _PartialProduct] = {}  # by the side that each leaves open

    def values_at(self, coords: Coords) -> Matrix:
        """Return the unscaled values at some cells x modes, with zeros for cells that lie outside the block."""
        box = self._part.box
        coords = coords[:, 1:]
        is_inside = ((coords >= box.starts) & (coords < box.stops)).all(axis=1)
        values = np.zeros(len(coords))
        values[is_inside] = self._part.values_at(coords[is_inside].T)
        return values

    def add_mttkrp(self, sums: Matrix, stack: Stack, mode: int) -> None:
        """Add Σ x p over each slice of `mode` to `sums`, whose rows are those of the stack.

        One pass over the data serves all modes of a side, for as long as the other side's factors stay the same.
        """
        rows = rows_in(stack, self._box)
        side = self._side_for(mode, rows)
        modes = self._sides[side]
        side_rows = [rows[k] for k in modes]
        product = self._partial_products[side].product
        span = spans_in(stack, self._box)[mode]
        if mode == 0:  # any mode's MTTKRP gives that of the slice, once it is summed against that mode's own rows
            sums[span] += (dimension_tree.finish(product, side_rows, 0) * side_rows[0]).sum(axis=0)
        else:
            sums[span] += dimension_tree.finish(product, side_rows, modes.index(mode)) * rows[0]

    def allocation(self, sums: Matrix, stack: Stack, modes: int) -> float:
        """Do as `CellList.allocation` does. `modes` is either 1 or the number of all modes."""
        rows = rows_in(stack, self._box)
        left, right = self._model_sides(rows)
        by_row = np.empty_like(left)
        multiply = partial(self._multiply_ratios, left, right, by_row)
        by_column, x_log_m = zip(*self._threads.map(multiply, self._spans(len(left), stack.rank)), strict=True)
        counts_by_side = by_row * left, sum(by_column) * right
        spans = spans_in(stack, self._box)
        sums[spans[0]] += counts_by_side[LEFT].sum(axis=0)
        if modes > 1:
            for side, counts in zip(self._sides, counts_by_side, strict=True):
                counts = counts.reshape(*(len(rows[mode]) for mode in side), -1)
                for axis, mode in enumerate(side):
                    other_axes = tuple(other for other in range(len(side)) if other != axis)
                    sums[spans[mode]] += counts.sum(axis=other_axes)
        return float(sum(x_log_m))

    def squared_error(self, stack: Stack) -> float:
        """Return Σ (x - m)²."""
        left, right = self._model_sides(rows_in(stack, self._box))
        total = 0.0
        for band, values in self._bands(0, len(left)):
            total += np.square(values - left[band] @ right.T).sum()
        return total

    def _side_for(self, mode: int, rows: list[Matrix]) -> int:
        """Return the side whose partial product serves `mode`, having brought that product up to date."""
        # A side's product is made from the factors of the other side.
        inputs = [np.concatenate([rows[0][:0], *(rows[k] for k in modes)]) for modes in reversed(self._sides)]
        ready = [side for side, old in self._partial_products.items() if np.array_equal(old.factor_rows, inputs[side])]
        side = RIGHT if mode in self._sides[RIGHT] else LEFT
        if mode == 0 and ready:  # either side serves
            side = ready[0]
        if side not in ready:
            product = self._partial_product(side, [rows[k] for k in self._sides[1 - side]])
            self._partial_products[side] = _PartialProduct(inputs[side], product)
        return side

    def _partial_product(self, side: int, other_rows: list[Matrix]) -> Matrix:
        """Return the data times the Khatri-Rao product of the other side's rows, with a row for each component."""
        matrix = self._matrix if side == LEFT else self._matrix.T
        rank = other_rows[0].shape[1]
        others = KhatriRao(other_rows, np.full(rank, self._scale))
        product = np.empty((rank, len(matrix)))
        prepare = None if matrix.dtype == np.float64 else _as_float64
        columns = 0, matrix.shape[1]
        multiply = partial(dimension_tree.multiply, product, matrix, others, columns=columns, prepare=prepare)
        self._threads.map(multiply, self._spans(len(matrix), rank))
        return product

    def _multiply_ratios(
        self, left: Matrix, right: Matrix, by_row: Matrix, span: tuple[int, int]
    ) -> tuple[Matrix, float]:
        """Write Q `right` into `by_row`, and return Qᵀ `left` and Σ x log m, for Q = x / m in a `span` of the rows."""
        by_column = np.zeros_like(right)
        x_log_m = 0.0
        for band, values in self._bands(*span):
            model = left[band] @ right.T + MODEL_GUARD
            x_log_m += np.einsum("ij,ij", values, np.log(model))
            ratios = np.divide(values, model, out=model)
            by_row[band] = ratios @ right
            by_column += ratios.T @ left[band]
        return by_column, x_log_m

    def _model_sides(self, rows: list[Matrix]) -> tuple[Matrix, Matrix]:
        """Return `left` and `right` such that ``left @ right.T`` is the model of the matrix."""
        left, right = model_sides(rows, *self._sides)
        return left * rows[0], right

    def _bands(self, start: int, stop: int) -> Iterator[tuple[slice, Matrix]]:
        """Yield the matrix's rows from `start` to `stop` in bands that stay in the cache, each with its data x."""
        height = max(CACHED_CELLS // self._matrix.shape[1], LEAST_BAND_ROWS)
        for first in range(start, stop, height):
            band = slice(first, min(first + height, stop))
            yield band, self._matrix[band] * np.float64(self._scale)

    def _spans(self, length: int, rank: int) -> list[tuple[int, int]]:
        """Split so many rows among the threads that a pass at this `rank` is worth."""
        return even_spans(0, length, min(self._threads.worth(self._matrix.size * rank // 4), length))


def _as_float64(tile: NDArray[Any], _rows: tuple[int, int], _columns: tuple[int, int]) -> Matrix:
    return tile.astype(np.float64)
