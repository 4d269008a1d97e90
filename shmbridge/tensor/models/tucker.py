"""This module has the Tucker model, and the unfoldings and mode products from which it is made."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Shape, checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.models.compressed import Compressed
from shmbridge.tensor.models.fitted import Matrix, finite_array, held_elsewhere, numbered

# Each cell of a prediction needs a slice of the core. This many entries of such slices, or 8 MB, are held at a time.
_SLICE_ENTRIES = 1 << 20


class TuckerModel(Compressed):
    """A TuckerModel is a small dense `core`, multiplied along each mode by that mode's factor.

    With three modes, whose factors are A, B and C, its value at a cell is

        m[i, j, k] = sum over p, q and r of core[p, q, r] * A[i, p] * B[j, q] * C[k, r]

    Its arrays are read-only.
    """

    def __init__(
        self,
        core: ArrayLike | None,
        factors: Iterable[ArrayLike] = (),
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        """Make a model from a `core` and `factors`. Factor k has ``core.shape[k]`` columns, and a row for each index.

        `labels` has a list of labels or None for each mode, or is a dict of those by the modes' names. `report` may
        hold any figures that JSON can. `core` is None only on a proc that does not hold the arrays.

        An InputError is raised if shapes disagree or a number is not finite.
        """
        self.report = dict(report or {})
        self._core = None
        if core is not None:
            self._core = finite_array(np.asarray(core, order="C"), "core")
            self._factors = tuple(finite_array(factor, "factors") for factor in factors)
            self._check_shapes()
            self.labels = Labels.of(checked_shape(self.shape), labels)

    def _check_shapes(self) -> None:
        shapes = [factor.shape for factor in self.factors]
        are_matrices = all(len(shape) == 2 for shape in shapes)
        if not (are_matrices and tuple(columns for _, columns in shapes) == self.ranks and self.core.size):
            raise InputError(
                f"a core of shape {self.ranks} needs a factor for each mode, with that many columns; "
                f"found {shapes!r:.200}"
            )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """Return the model that has these arrays, which are named as `arrays` names them."""
        core = np.asarray(arrays.get("core", ()))
        factors = [np.asarray(factor) for factor in numbered(arrays, "factor")]
        ranks = tuple(factor.shape[1] for factor in factors if factor.ndim == 2)
        if core.shape == in_three_dimensions(ranks):  # a core from shared memory has its first axes merged
            core = core.reshape(ranks)
        return cls(core, factors, report=report)

    def arrays(self) -> dict[str, Matrix]:
        """Return the model's arrays by name: ``core``, then ``factor_0``, ``factor_1`` and so on."""
        return {"core": self.core} | {f"factor_{mode}": factor for mode, factor in enumerate(self.factors)}

    @property
    def core(self) -> Matrix:
        """Return the core, which has an axis for each mode. An entry weighs one column of each factor together."""
        if self._core is None:
            raise held_elsewhere()
        return self._core

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """Return a matrix for each mode, with a row for each index and as many columns as the mode's rank."""
        if self._core is None:
            raise held_elsewhere()
        return self._factors

    @property
    def ranks(self) -> Shape:
        """Return the rank of each mode, which is the shape of the core."""
        return self.core.shape

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "TuckerModel":
        """Return a model with other `factors`, and with the core's axes in the order of `modes`."""
        return TuckerModel(self.core.transpose(modes), factors)

    def _values_on_grid(self, rows: Sequence[Matrix], /) -> Matrix:
        return multiplied(self.core, dict(enumerate(rows)))

    def _values_from_rows(self, rows: Sequence[Matrix], /) -> Matrix:
        # The mode of the highest rank goes first. It takes one product of matrices, and leaves the least to do.
        first, *others = sorted(range(len(rows)), key=lambda mode: -self.ranks[mode])
        core = self.core.transpose(first, *others).reshape(self.ranks[first], -1)
        batch_cells = max(_SLICE_ENTRIES // core.shape[1], 1)
        values = np.empty(len(rows[0]))
        for start in range(0, values.size, batch_cells):
            batch = slice(start, start + batch_cells)
            remaining = rows[first][batch] @ core  # for each cell, the core over the modes that are still to do
            for mode in others:
                by_rank = remaining.reshape(len(remaining), self.ranks[mode], -1)
                remaining = np.einsum("cr,crk->ck", rows[mode][batch], by_rank)
            values[batch] = remaining[:, 0]
        return values

    def __repr__(self) -> str:
        if self._core is None:
            return "<TuckerModel, held by proc 0>"
        return f"<TuckerModel of ranks {', '.join(map(str, self.ranks))}, {format_shape(self.shape)}{self._outcome()}>"


def in_three_dimensions(shape: Shape) -> Shape:
    """Return the shape that an array has in a segment, where its first axes are merged until at most three remain."""
    return shape if len(shape) <= 3 else (math.prod(shape[:-2]), *shape[-2:])


def multiplied(array: NDArray[Any], matrices: Mapping[int, Matrix]) -> Matrix:
    """Return the mode product of an array with a matrix along each of some axes. `matrices` has them by axis.

    Along an axis with the matrix M, result[..., i, ...] = sum over j of M[i, j] * array[..., j, ...].
    """

    def growth(axis: int) -> float:
        new_length, old_length = matrices[axis].shape
        return float(np.divide(new_length, old_length))

    for axis in sorted(matrices, key=growth):  # shrinking the array first saves the most work
        matrix = matrices[axis]
        before = array.shape[:axis]
        after = array.shape[axis + 1 :]
        stacked = array.reshape(math.prod(before), array.shape[axis], math.prod(after))
        # With nothing after the axis, one product of matrices replaces a stack of products with vectors.
        product = stacked[..., 0] @ matrix.T if stacked.shape[2] == 1 else matrix @ stacked
        array = product.reshape(*before, len(matrix), *after)
    return array


def unfolded(array: Matrix, axis: int) -> Matrix:
    """Return an array as a matrix with a row for each index of `axis`. The other axes make the columns, in C order."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def folded(matrix: Matrix, axis: int, shape: Sequence[int]) -> Matrix:
    """Return the array that `unfolded` turns into this `matrix`. Its axes other than `axis` are as in `shape`."""
    return np.moveaxis(matrix.reshape(len(matrix), *shape[:axis], *shape[axis + 1 :]), 0, axis)


def upright(columns: Matrix) -> Matrix:
    """Return the sign that makes each column a lean positive, which means that the sum of a |a| is not negative."""
    return np.where(np.einsum("ir,ir->r", columns, np.abs(columns)) < 0, -1.0, 1.0)


def in_standard_form(core: Matrix, factors: Sequence[Matrix]) -> tuple[Matrix, list[Matrix]]:
    """Return the core and the factors of the same tensor in the form of the HOSVD. The factors must be orthonormal.

    Each factor is rotated by the eigenvectors of G G', where G is the core unfolded in that mode. The core's slices
    are then orthogonal, with the largest first. Each column is given the sign that makes it lean positive.
    """
    new_factors = []
    for mode, factor in enumerate(factors):
        slices = unfolded(core, mode)
        _, ascending_vectors = np.linalg.eigh(slices @ slices.T)
        rotation = ascending_vectors[:, ::-1]
        rotated = factor @ rotation
        signs = upright(rotated)
        rotated *= signs
        new_factors.append(rotated)
        core = multiplied(core, {mode: (rotation * signs).T})
    return core, new_factors
