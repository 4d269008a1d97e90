"""Products with a dense array's unfolding along one axis, a tile at a time, so that it is never copied whole."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any  # numpy's or CuPy's


class Tile(NamedTuple):
    """Columns of the unfolding, as a view whose first `height` axes make its rows, and where their product goes."""

    view: Array
    height: int
    place: tuple[Any, ...]

    def matrix(self, dtype: np.dtype[Any], scale: float) -> Array:
        matrix = self.view.reshape(math.prod(self.view.shape[: self.height]), -1)
        return matrix.astype(dtype, copy=False) if scale == 1 else (matrix.astype(float) * scale).astype(dtype)


def in_three(array: Array, axis: int) -> Array:
    """A view with the axes before and after `axis` merged, as memory has them."""
    if not array.flags.c_contiguous:
        array, axis = array.T, array.ndim - 1 - axis
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def fiber_tiles(array: Array, axis: int, cells: int) -> list[Tile]:
    """With a row for each index of `axis`. A `place` is in the `in_three` view of an array that is shorter there."""
    view = in_three(array, axis)
    before, length, after = view.shape
    columns = max(cells // length, 4 * length)
    if before > 1 and after * length < cells // 16:  # single matrices would be too small for BLAS
        places: Iterable[tuple[Any, ...]] = ((some,) for some in _slices(before, max(columns // after, 1)))
    else:
        places = ((slice(i, i + 1), slice(None), some) for i in range(before) for some in _slices(after, columns))
    return [Tile(view[place].transpose(1, 0, 2), 1, place) for place in places]


def slice_tiles(array: Array, axis: int, cells: int) -> list[Tile]:
    """With a column for each index of `axis`, and the other axes in C order down the rows."""
    view, rows = np.moveaxis(array, axis, -1), array.size // array.shape[axis]
    return [
        Tile(view[..., some], array.ndim - 1, (some,)) for some in _slices(view.shape[-1], max(cells // rows, rows))
    ]


def gram(tiles: Sequence[Tile], size: int, dtype: np.dtype[Any], scale: float, xp: Any) -> Array:
    total = xp.zeros((size, size))
    for tile in tiles:
        matrix = tile.matrix(dtype, scale)
        total += matrix @ matrix.T
    return total


def triangle(matrices: Iterable[Array], size: int, xp: Any) -> Array:
    """The R of the QR factorisation of these, stacked: a root of the Gram matrix that keeps every digit."""
    result = xp.zeros((0, size))
    for matrix in matrices:
        result = xp.linalg.qr(xp.concatenate([result, matrix]), mode="r")
    return result


def project(tiles: Sequence[tuple[Tile, Array]], basis: Array, scale: float, measure: bool) -> float:
    """Write each tile's coefficients in `basis` to its target. With `measure`, return the sum of squares left over."""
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


def _slices(length: int, step: int) -> list[slice]:
    """Of about `step` each, and equal."""
    count = -(-length // step)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]
