"""Compute the products of a dense MTTKRP on BLAS.

A box's modes fall into two groups, which makes it a matrix without a copy. That matrix times the Khatri-Rao product of
one group's factors is a *partial product*, which all modes of the other group share. `finish` turns a partial product
into one mode's MTTKRP.

Everything here but `multiply` takes CuPy's arrays too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows

Span = tuple[int, int]

# A function that takes a tile with its rows and columns in the matrix, and returns what to multiply in its place.
Prepare = Callable[[NDArray[Any], Span, Span], NDArray[Any]]

LONG_TILE = 2048  # the most columns in a tile, which bounds the Khatri-Rao rows that are formed at once
CACHED_CELLS = 1 << 16  # the cells of a tile that stays in a core's own cache
SHORT_TILE = 256  # the fewest columns to which a tile is cut for the cache's sake
SMALL_PRODUCT = 1 << 19  # the multiplications up to which BLAS takes its operands as they lie, without packing them
_ROW_STEP = 8  # a small product has a multiple of this many rows, which makes whole vectors


def best_split(lengths: Sequence[int]) -> int:
    """Return how many of the first modes to put in the first group, so that the partial products are smallest."""
    splits = range(1, max(len(lengths), 2))
    return min(splits, key=lambda k: math.prod(lengths[:k]) + math.prod(lengths[k:]))


class KhatriRao:
    """This is the Khatri-Rao product of some factors, in which the last factor's index varies fastest.

    Only the product of all factors but the last is stored. Rows are formed from it when they are asked for.
    """

    def __init__(self, factors: Sequence[Rows], scales: Rows) -> None:
        """`scales` multiply the product's columns, and set its type. With no factors, they are its only row."""
        converted = [factor.astype(scales.dtype, copy=False) for factor in factors]
        self._last = converted.pop() if converted else np.ones_like(scales)[None]
        self._leading = scales[None]
        for factor in converted:
            self._leading = (self._leading[:, None] * factor).reshape(-1, scales.size)

    def rows(self, start: int, stop: int) -> Rows:
        """Return the rows from `start` up to `stop`."""
        length, columns = self._last.shape
        first = start // length
        last = (stop - 1) // length
        if length <= stop - start:
            whole = (self._leading[first : last + 1, None] * self._last).reshape(-1, columns)
            return whole[start - first * length : stop - first * length]

        # Fewer rows than the last factor has come from one or two leading rows, and need only part of that factor.
        pieces = []
        for i in range(first, last + 1):
            offset = i * length
            pieces.append(self._leading[i] * self._last[max(start - offset, 0) : stop - offset])
        return np.concatenate(pieces)


def multiply(
    out: Rows, matrix: NDArray[Any], right: KhatriRao, rows: Span, columns: Span, prepare: Prepare | None
) -> None:
    """Set ``out[:, rows]`` to the transpose of ``matrix[rows, columns] @ right[columns]``, a tile at a time.

    The result is transposed because BLAS is up to five times faster when the long side of its output is contiguous.
    With `prepare`, each tile passes through that function first, and is small enough to stay in the cache.
    """
    first_row, end_row = rows
    first_column, end_column = columns
    height = end_row - first_row
    width = min(end_column - first_column, LONG_TILE)
    if prepare:
        width = min(width, max(SHORT_TILE, CACHED_CELLS // height))
        height = CACHED_CELLS // width
    for left_edge in range(first_column, end_column, width):
        tile_columns = left_edge, min(left_edge + width, end_column)
        weights = right.rows(*tile_columns)
        for top in range(first_row, end_row, height):
            tile_rows = top, min(top + height, end_row)
            tile = matrix[slice(*tile_rows), slice(*tile_columns)]
            if prepare:
                tile = prepare(tile, tile_rows, tile_columns)
            target = out[:, slice(*tile_rows)]
            if left_edge == first_column:
                _transposed_product(target, tile, weights)
            else:
                target += _transposed_product(np.empty_like(target), tile, weights)


def _transposed_product(out: Rows, tile: NDArray[Any], weights: Rows) -> Rows:
    """Set `out` to the transpose of ``tile @ weights``, and return it.

    If the tile's rows are contiguous, they go to BLAS as a batch of small products, which it does not pack first.
    """
    height = max(SMALL_PRODUCT // weights.size // _ROW_STEP * _ROW_STEP, _ROW_STEP)  # of one small product
    has_contiguous_rows = tile.strides[1] == tile.itemsize
    batched = 0  # rows
    if has_contiguous_rows and weights.size * _ROW_STEP <= SMALL_PRODUCT:
        batched = len(tile) // height * height
    if batched:
        batch = tile[:batched].reshape(-1, height, len(weights)).transpose(0, 2, 1)
        results = out[:, :batched].reshape(len(out), -1, height).transpose(1, 0, 2)
        np.matmul(weights.T, batch, out=results)
    np.matmul(weights.T, tile[batched:].T, out=out[:, batched:])
    return out


def multiply_whole(matrix: Any, right: KhatriRao, tile_cells: int) -> Any:
    """Return the transpose of ``matrix @ right``, from contiguous tiles of about `tile_cells`, as suits a GPU."""
    height, width = matrix.shape
    if matrix.flags.c_contiguous:
        step = max(tile_cells // width, 1)
        weights = right.rows(0, width).T
        tiles = (matrix[start : start + step].astype(weights.dtype, copy=False) for start in range(0, height, step))
        return np.concatenate([weights @ tile.T for tile in tiles], axis=1)
    step = max(tile_cells // height, 1)
    total = 0
    for start in range(0, width, step):
        weights = right.rows(start, min(start + step, width)).T
        total = total + weights @ matrix.T[start : start + step].astype(weights.dtype, copy=False)
    return total


def finish(partial: Rows, factors: Sequence[Rows], place: int) -> Rows:
    """Return the MTTKRP of one mode of a group, by contracting the partial product with the group's other factors.

    `partial` is components x the group's cells. `factors` are those of the group, and the mode is at `place` in them.
    """
    rank = len(partial)
    before = factors[:place]
    after = factors[place + 1 :]
    if after:
        weights = _transposed_khatri_rao(after, partial)
        partial = partial.reshape(rank, -1, weights.shape[1]) @ weights[:, :, None]
    if before:
        weights = _transposed_khatri_rao(before, partial)
        partial = weights[:, None] @ partial.reshape(rank, weights.shape[1], -1)
    return partial.reshape(rank, -1).T


def _transposed_khatri_rao(factors: Sequence[Rows], partial: Rows) -> Rows:
    """Return the factors' Khatri-Rao product as components x rows, with the type and the device of `partial`."""
    if len(factors) == 1:
        return factors[0].T.astype(partial.dtype, order="C")
    ones = np.ones_like(partial.reshape(len(partial), -1)[:, 0])
    length = math.prod(map(len, factors))
    return KhatriRao(factors, ones).rows(0, length).T.copy()
