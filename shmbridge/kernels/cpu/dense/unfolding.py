"""Multiply by a dense array's unfolding along one axis, a tile at a time, so that the array is never copied whole.

A parameter `xp` is the module, numpy or CuPy, that the arrays belong to.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any  # numpy's or CuPy's


class ColumnTile(NamedTuple):
    """A tile is some columns of an unfolding."""

    view: Array  # of the array, with the axes that make the rows first
    row_axes: int  # how many axes make the rows
    place: tuple[Any, ...]  # the slices that select these columns, which also say where their product goes

    def matrix(self, dtype: np.dtype[Any], scale: float) -> Array:
        """Return the tile as a matrix of this type, times `scale`. It is copied only if it must be."""
        matrix = self.view.reshape(math.prod(self.view.shape[: self.row_axes]), -1)
        if scale == 1:
            return matrix.astype(dtype, copy=False)
        return (matrix.astype(float) * scale).astype(dtype)


def in_three(array: Array, axis: int) -> Array:
    """Return a view with three axes: all that are slower in memory than `axis`, `axis` itself, and all faster ones."""
    if not array.flags.c_contiguous:
        axis = array.ndim - 1 - axis
        array = array.T
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def fiber_tiles(array: Array, axis: int, cells: int) -> list[ColumnTile]:
    """Cut the unfolding that has a row for each index of `axis` into tiles of about so many `cells`.

    A tile's `place` selects from the `in_three` view of `array`, or of an array with another length on that axis.
    """
    view = in_three(array, axis)
    before, length, after = view.shape
    columns = max(cells // length, 4 * length)
    places: list[tuple[Any, ...]] = []
    if before > 1 and after * length < cells // 16:
        # One matrix of the view would be too small for BLAS, so a tile takes several.
        for matrices in _even_slices(before, max(columns // after, 1)):
            places.append((matrices,))
    else:
        for i in range(before):
            for some_columns in _even_slices(after, columns):
                places.append((slice(i, i + 1), slice(None), some_columns))
    return [ColumnTile(view[place].transpose(1, 0, 2), 1, place) for place in places]


def slice_tiles(array: Array, axis: int, cells: int) -> list[ColumnTile]:
    """Cut the unfolding that has a column for each index of `axis` into tiles of about so many `cells`.

    The other axes go down the rows, in C order.
    """
    view = np.moveaxis(array, axis, -1)
    rows = array.size // array.shape[axis]
    slices = _even_slices(array.shape[axis], max(cells // rows, rows))
    return [ColumnTile(view[..., columns], array.ndim - 1, (columns,)) for columns in slices]


def gram(tiles: Sequence[ColumnTile], size: int, dtype: np.dtype[Any], scale: float, xp: Any) -> Array:
    """Return the sum of M Mᵀ over the tiles' matrices M, which have `size` rows. The sum is kept in float64."""
    total = xp.zeros((size, size))
    for tile in tiles:
        matrix = tile.matrix(dtype, scale)
        total += matrix @ matrix.T
    return total


def triangle(matrices: Iterable[Array], size: int, xp: Any) -> Array:
    """Return the R of the QR factorisation of the `matrices`, which have `size` columns, one below the other.

    RᵀR is their Gram matrix, but R keeps the digits that forming a Gram matrix loses.
    """
    result = xp.zeros((0, size))
    for matrix in matrices:
        result = xp.linalg.qr(xp.concatenate([result, matrix]), mode="r")
    return result


def project(tiles: Sequence[tuple[ColumnTile, Array]], basis: Array, scale: float, measure: bool) -> float:
    """Write Uᵀ M to the array that is paired with each tile, where U is `basis` and M is the tile's matrix.

    With `measure`, return the sum of ‖U Uᵀ M - M‖² over the tiles. Otherwise return 0.
    """
    left_over = 0.0
    for tile, target in tiles:
        matrix = tile.matrix(basis.dtype, scale)
        coefficients = basis.T @ matrix
        target[...] = coefficients.reshape(target.shape)
        if measure:
            residual = basis @ coefficients
            residual -= matrix
            left_over += float(residual.ravel() @ residual.ravel())
    return left_over


def _even_slices(length: int, longest: int) -> list[slice]:
    """Cut ``range(length)`` into the fewest nearly equal slices that have at most `longest` elements."""
    count = -(-length // longest)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]
