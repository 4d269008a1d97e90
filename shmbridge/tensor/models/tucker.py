"""A Tucker model."""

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

_WORK_CELLS = 1 << 20  # of the core's slices that predictions hold at a time


class TuckerModel(Compressed):
    """The `core`, multiplied along each mode by that mode's factor. Its arrays are read-only."""

    def __init__(
        self,
        core: ArrayLike | None,
        factors: Iterable[ArrayLike] = (),
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        self.report, self._core = dict(report or {}), None
        if core is not None:
            self._core = finite_array(np.asarray(core, order="C"), "core")
            self._factors = tuple(finite_array(factor, "factors") for factor in factors)
            shapes = [factor.shape for factor in self._factors]
            if [shape[1:] for shape in shapes] != [(rank,) for rank in self._core.shape] or not self._core.size:
                raise InputError(
                    f"a core of shape {self._core.shape} needs a factor for each mode, with that many columns; "
                    f"found {shapes!r:.200}"
                )
            self.labels = Labels.of(checked_shape(self.shape), labels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        core, factors = np.asarray(arrays.get("core", ())), list(map(np.asarray, numbered(arrays, "factor")))
        ranks = tuple(factor.shape[1] for factor in factors if factor.ndim == 2)
        return cls(core.reshape(ranks) if core.shape == in_three_dimensions(ranks) else core, factors, report=report)

    def arrays(self) -> dict[str, Matrix]:
        return {"core": self.core} | {f"factor_{mode}": factor for mode, factor in enumerate(self.factors)}

    @property
    def core(self) -> Matrix:
        if self._core is None:
            raise held_elsewhere()
        return self._core

    @property
    def factors(self) -> tuple[Matrix, ...]:
        if self._core is None:
            raise held_elsewhere()
        return self._factors

    @property
    def ranks(self) -> Shape:
        return self.core.shape

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "TuckerModel":
        return TuckerModel(self.core.transpose(modes), factors)

    def _expanded(self, rows: Sequence[Matrix], /) -> Matrix:
        return multiplied(self.core, dict(enumerate(rows)))

    def _combined(self, rows: Sequence[Matrix], /) -> Matrix:
        """The widest mode goes first, in one product of matrices."""
        first, *others = sorted(range(len(rows)), key=lambda mode: -self.ranks[mode])
        core = self.core.transpose(first, *others).reshape(self.ranks[first], -1)
        values, step = np.empty(len(rows[0])), max(_WORK_CELLS // core.shape[1], 1)
        for some in (slice(start, start + step) for start in range(0, values.size, step)):
            left = rows[first][some] @ core
            for mode in others:
                left = np.einsum("cr,crk->ck", rows[mode][some], left.reshape(len(left), self.ranks[mode], -1))
            values[some] = left[:, 0]
        return values

    def __repr__(self) -> str:
        if self._core is None:
            return "<TuckerModel, held by proc 0>"
        return f"<TuckerModel of ranks {', '.join(map(str, self.ranks))}, {format_shape(self.shape)}{self._outcome()}>"


def in_three_dimensions(shape: Shape) -> Shape:
    """As a segment holds an array that has more: with the first ones merged."""
    return shape if len(shape) <= 3 else (math.prod(shape[:-2]), *shape[-2:])


def multiplied(array: NDArray[Any], matrices: Mapping[int, Matrix]) -> Matrix:
    """Along each of these axes, by its matrix from the left. Those that shrink it most go first."""
    for axis in sorted(matrices, key=lambda axis: np.divide(*matrices[axis].shape)):
        before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        view, matrix = array.reshape(math.prod(before), length, math.prod(after)), matrices[axis]
        array = (view[..., 0] @ matrix.T if view.shape[2] == 1 else matrix @ view).reshape(*before, len(matrix), *after)
    return array


def unfolded(array: Matrix, axis: int) -> Matrix:
    """With a row for each index of `axis`."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def folded(matrix: Matrix, axis: int, shape: Sequence[int]) -> Matrix:
    """The inverse of `unfolded`, for an array whose other axes are as in `shape`."""
    return np.moveaxis(matrix.reshape(len(matrix), *shape[:axis], *shape[axis + 1 :]), 0, axis)


def upright(columns: Matrix) -> Matrix:
    """The signs that make each lean positive."""
    return np.where(np.einsum("ir,ir->r", columns, np.abs(columns)) < 0, -1.0, 1.0)


def in_standard_form(core: Matrix, factors: Sequence[Matrix]) -> tuple[Matrix, list[Matrix]]:
    """Orthonormal factors are rotated so that each column leans positive, and carries more than the next."""
    rotated = []
    for mode, factor in enumerate(factors):
        slices = unfolded(core, mode)
        rotation = np.linalg.eigh(slices @ slices.T)[1][:, ::-1]
        rotated.append(factor @ rotation)
        rotated[-1] *= (signs := upright(rotated[-1]))
        core = multiplied(core, {mode: (rotation * signs).T})
    return core, rotated
