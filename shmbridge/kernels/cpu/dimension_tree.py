"""The products of a dense MTTKRP, on BLAS. A box's modes fall into two groups, which makes it a matrix in place.

All but `multiply` take CuPy's arrays too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows

Span = tuple[int, int]
Prepare = Callable[[NDArray[Any], Span, Span], NDArray[Any]]  # a tile, its rows and its columns

LONG_TILE, CACHED_CELLS, SMALL_PRODUCT = 2048, 1 << 16, 1 << 19


def best_split(lengths: Sequence[int]) -> int:
    """How many modes make the first group, for the smallest partial products."""
    return min(range(1, max(len(lengths), 2)), key=lambda k: math.prod(lengths[:k]) + math.prod(lengths[k:]))


class KhatriRao:
    """The Khatri-Rao product of some factors, the last one fastest. Only the rows that are asked for are formed."""

    def __init__(self, factors: Sequence[Rows], scales: Rows) -> None:
        """`scales` multiply its columns, and set its type."""
        *slower, self._last = [factor.astype(scales.dtype, copy=False) for factor in factors] or [
            np.ones_like(scales)[None]
        ]
        self._slower = scales[None]
        for factor in slower:
            self._slower = (self._slower[:, None] * factor).reshape(-1, scales.size)

    def rows(self, start: int, stop: int) -> Rows:
        length = len(self._last)
        first, last = start // length, (stop - 1) // length
        if length <= stop - start:
            whole = (self._slower[first : last + 1, None] * self._last).reshape(-1, self._last.shape[1])
            return whole[start - first * length : stop - first * length]
        pieces = (
            self._slower[i] * self._last[max(start - i * length, 0) : stop - i * length] for i in {first: 0, last: 0}
        )
        return np.concatenate(list(pieces))


def multiply(
    out: Rows, matrix: NDArray[Any], right: KhatriRao, rows: Span, columns: Span, prepare: Prepare | None
) -> None:
    """Set ``out[:, rows]`` to the transpose of ``matrix[rows, columns] @ right[columns]``.

    BLAS is up to five times faster with the long side of its output contiguous. Tiles to `prepare` stay in the cache.
    """
    height, width = rows[1] - rows[0], min(columns[1] - columns[0], LONG_TILE)
    if prepare:
        width = min(width, max(256, CACHED_CELLS // height))
        height = CACHED_CELLS // width
    for first in range(*columns, width):
        across = first, min(first + width, columns[1])
        weights = right.rows(*across)
        for top in range(*rows, height):
            down = top, min(top + height, rows[1])
            tile, target = matrix[slice(*down), slice(*across)], out[:, slice(*down)]
            tile = prepare(tile, down, across) if prepare else tile
            if first == columns[0]:
                _product(target, tile, weights)
            else:
                target += _product(np.empty_like(target), tile, weights)


def _product(out: Rows, tile: NDArray[Any], weights: Rows) -> Rows:
    """Long rows go in a stack of small products, which BLAS takes as they lie, without packing them first."""
    height = max(SMALL_PRODUCT // weights.size // 8 * 8, 8)
    stacked = (
        len(tile) // height * height if tile.strides[1] == tile.itemsize and weights.size * 8 <= SMALL_PRODUCT else 0
    )
    if stacked:
        stack = tile[:stacked].reshape(-1, height, len(weights)).transpose(0, 2, 1)
        np.matmul(weights.T, stack, out=out[:, :stacked].reshape(len(out), -1, height).transpose(1, 0, 2))
    np.matmul(weights.T, tile[stacked:].T, out=out[:, stacked:])
    return out


def multiply_whole(matrix: Any, right: KhatriRao, tile_cells: int) -> Any:
    """What `multiply` gives for all of `matrix`, in tiles of whole rows of memory, which suits a GPU."""
    if matrix.flags.c_contiguous:
        step, weights = max(tile_cells // matrix.shape[1], 1), right.rows(0, matrix.shape[1]).T
        tiles = (
            matrix[start : start + step].astype(weights.dtype, copy=False) for start in range(0, len(matrix), step)
        )
        return np.concatenate([weights @ tile.T for tile in tiles], axis=1)
    step, total = max(tile_cells // len(matrix), 1), 0
    for start in range(0, matrix.shape[1], step):
        weights = right.rows(start, min(start + step, matrix.shape[1])).T
        total = total + weights @ matrix.T[start : start + step].astype(weights.dtype, copy=False)
    return total


def finish(partial: Rows, factors: Sequence[Rows], place: int) -> Rows:
    """From a group's partial product (components x rows) to the MTTKRP of the mode at `place` among its `factors`."""
    rank, before, after = len(partial), factors[:place], factors[place + 1 :]
    if after:
        weights = _columns(after, partial)
        partial = partial.reshape(rank, -1, weights.shape[1]) @ weights[:, :, None]
    if before:
        weights = _columns(before, partial)
        partial = weights[:, None] @ partial.reshape(rank, weights.shape[1], -1)
    return partial.reshape(rank, -1).T


def _columns(factors: Sequence[Rows], partial: Rows) -> Rows:
    rows = KhatriRao(factors, np.ones_like(partial.reshape(len(partial), -1)[:, 0])).rows(
        0, math.prod(map(len, factors))
    )
    return rows.T.copy()
