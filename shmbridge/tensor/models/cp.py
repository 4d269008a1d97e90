"""A CP model."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.models.diagnostics import Diagnostics
from shmbridge.tensor.models.fitted import Fitted, Matrix, finite_array, held_elsewhere, numbered, over_cells

CP = "CP"  # the name of this family of models


class Model(Fitted):
    """The sum over r of ``weights[r]`` times the outer product of column r of each factor. Its arrays are read-only."""

    stream_state = b""  # with which the stream that made it can go on
    offsets: Matrix | None = None  # added to every value. They have the tensor's shape, but 1 for the centred mode

    def __init__(
        self,
        weights: ArrayLike,
        factors: Iterable[ArrayLike] | None,
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
        variances: Iterable[ArrayLike] = (),
    ) -> None:
        """`variances` are those of the factors' entries, from a fit with the prior for missing cells."""
        self.weights = finite_array(weights, "weights")
        if self.weights.ndim != 1 or not self.weights.size:
            raise InputError(f"a model's weights must be a non-empty vector, found shape {self.weights.shape}")
        self._factors = None if factors is None else tuple(finite_array(factor, "factors") for factor in factors)
        if self._factors is not None:
            for mode, factor in enumerate(self._factors):
                if factor.ndim != 2 or factor.shape[1] != self.rank:
                    raise InputError(f"factor {mode} needs one column per weight ({self.rank}), found {factor.shape}")
            self.labels = Labels.of(checked_shape(self.shape), labels)
        self.variances = tuple(finite_array(matrix, "variances") for matrix in variances)
        shapes = [[matrix.shape for matrix in each] for each in (self.variances, self._factors or ())]
        if self.variances and (shapes[0] != shapes[1] or min(matrix.min() for matrix in self.variances) < 0):
            raise InputError("a model's variances have the shapes of its factors, and are not negative")
        self.report, self._diagnosis = dict(report or {}), dict[str, Any]()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        if "weights" not in arrays or not (factors := numbered(arrays, "factor")):
            raise InputError(f"a model needs the arrays weights, factor_0, factor_1, ...; found {list(arrays)!r:.200}")
        model = cls(arrays["weights"], factors, report=report, variances=numbered(arrays, "variance"))
        model.stream_state = np.asarray(arrays["stream_state"]).tobytes() if "stream_state" in arrays else b""
        if "offsets" in arrays:
            shape = Box.whole(model.shape).narrowed(int(np.ravel(arrays.get("offsets_mode", 0))[0]), 0, 1).lengths
            model.offsets = finite_array(np.reshape(arrays["offsets"], shape), "offsets")
        return model

    def arrays(self) -> dict[str, Matrix]:
        by_mode = {"factor": self.factors, "variance": self.variances}.items()
        arrays: dict[str, Any] = {"weights": self.weights}
        arrays |= {f"{name}_{mode}": each for name, some in by_mode for mode, each in enumerate(some)}
        if self.offsets is not None:
            arrays |= {"offsets": self.offsets, "offsets_mode": np.array([self.centred_mode])}
        return arrays | ({"stream_state": np.frombuffer(self.stream_state, np.uint8)} if self.stream_state else {})

    @property
    def factors(self) -> tuple[Matrix, ...]:
        if self._factors is None:
            raise held_elsewhere()
        return self._factors

    @property
    def rank(self) -> int:
        return self.weights.size

    @property
    def centred_mode(self) -> int | None:
        return None if self.offsets is None else int(np.argmax(np.not_equal(self.offsets.shape, self.shape)))

    def values_at(self, coords: NDArray[np.int64]) -> Matrix:
        values = super().values_at(coords)
        return values if self.offsets is None else np.asarray(values + self._by_fiber(self.offsets, coords))

    def _by_fiber(self, table: Matrix, coords: NDArray[np.int64]) -> Matrix:
        """Return each cell's entry of a `table` that is shaped like the offsets. A new index gets its mode's mean."""
        for mode, (indices, length) in enumerate(zip(coords, self.shape, strict=True)):
            if table.shape[mode] > 1 and indices.max(initial=0) == length:
                table = np.concatenate([table, table.mean(axis=mode, keepdims=True)], axis=mode)
        places = (indices * (length > 1) for indices, length in zip(coords, table.shape, strict=True))
        return np.asarray(table[tuple(places)])

    def _offset_deviation_at(self, coords: NDArray[np.int64]) -> Matrix | float:
        """Return how far the offsets vary over the modes in which a cell has a new index."""
        is_new = coords.reshape(len(coords), -1) == np.array(self.shape)[:, None]
        if self.offsets is None or not is_new.any():
            return 0.0
        centred = self.offsets - self.offsets.mean()  # or a baseline would take the digits
        variances = self._by_fiber(centred**2, coords) - self._by_fiber(centred, coords) ** 2
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    def _baseline(self, key: Any) -> Any:
        return 0.0 if self.offsets is None else np.broadcast_to(self.offsets, self.shape)[key]

    @property
    def diagnostics(self) -> Diagnostics | None:
        """As its fit measured them."""
        figures = self._diagnosis or (self.report if self.is_ours else {})
        return Diagnostics(self, figures) if "explained" in figures else None

    def diagnosed(self, figures: Mapping[str, Any]) -> "Model":
        """With other `diagnostics` than its report has."""
        model = copy.copy(self)
        model._diagnosis = dict(figures)
        return model

    def rearranged(self, modes: Sequence[int], factors: Sequence[Matrix]) -> "Model":
        return Model(self.weights, factors)

    def _combined(self, rows: Sequence[Matrix], /) -> Matrix:
        return np.asarray(math.prod(rows) @ self.weights)

    def _deviation_at(self, coords: NDArray[np.int64]) -> Matrix:
        """The entries are taken to be independent. Those of a new row vary as their column does."""
        variances = self.variances or [np.zeros_like(factor) for factor in self.factors]
        moments = [np.hstack([f * f, f * f + v]) for f, v in zip(self.factors, variances, strict=True)]
        largest = np.abs(self.weights).max() or 1.0

        def new_row(mode: int) -> Matrix:
            return np.append(self.factors[mode].mean(axis=0) ** 2, moments[mode][:, self.rank :].mean(axis=0))

        def variance(rows: Sequence[Matrix]) -> Matrix:
            plain, expected = np.hsplit(np.prod(rows, axis=0), 2)
            return np.asarray((expected - plain).clip(0) @ (self.weights / largest) ** 2)

        of_factors = largest * np.sqrt(over_cells(coords, moments, new_row, variance))
        return np.asarray(np.hypot(of_factors, self._offset_deviation_at(coords)))

    def _expanded(self, rows: Sequence[Matrix], /) -> Matrix:
        lengths = list(map(len, rows))
        split = min(range(len(rows)), key=lambda k: math.prod(lengths[:k]) + math.prod(lengths[k:]))
        values = np.empty((math.prod(lengths[:split]), math.prod(lengths[split:])))  # too many cells fail at once
        left, right = khatri_rao(rows[:split], self.weights), khatri_rao(rows[split:], np.ones(self.rank))
        return np.matmul(left, right.T, out=values)

    def products(self, other: "Model") -> Matrix:
        """For each mode, the inner products of this model's columns with the other's."""
        return np.array([ours.T @ theirs for ours, theirs in zip(self.factors, other.factors, strict=True)])

    def normalized(self) -> "Model":
        """The same tensor as the solvers return it: unit columns, fixed signs, and the largest weight first."""
        peaks = np.array([np.abs(factor).max(axis=0) for factor in self.factors])
        peaked = [factor / np.where(peak > 0, peak, 1) for factor, peak in zip(self.factors, peaks, strict=True)]
        weights, order, scales = standard_form(
            np.array(list(map(column_moments, peaked))), self.weights * peaks.prod(0)
        )
        factors = [(factor * scale)[:, order] for factor, scale in zip(peaked, scales, strict=True)]
        stretches = scales / np.where(peaks > 0, peaks, 1)
        variances = [
            (matrix * stretch**2)[:, order] for matrix, stretch in zip(self.variances, stretches, strict=False)
        ]
        model = Model(weights[order], factors, report=self.report, labels=self.labels, variances=variances)
        model.mean, model._diagnosis, model.stream_state = self.mean, self._diagnosis, self.stream_state
        model.offsets = self.offsets
        return model

    def __repr__(self) -> str:
        where = "held by proc 0" if self._factors is None else format_shape(self.shape)
        return f"<Model of rank {self.rank}, {where}{self._outcome()}>"


def khatri_rao(factors: Iterable[NDArray[Any]], weights: Matrix) -> Matrix:
    product = weights[None]
    for factor in factors:
        product = (product[:, None] * factor).reshape(-1, weights.size)
    return product


def column_moments(rows: Matrix) -> Matrix:
    """The sums of a² and of a |a| down each column. Both add up over pieces of a factor."""
    return np.array([np.einsum("ir,ir->r", rows, rows), np.einsum("ir,ir->r", rows, np.abs(rows))])


def standard_form(moments: Matrix, weights: ArrayLike) -> tuple[Matrix, NDArray[np.intp], Matrix]:
    """From each mode's `column_moments`: the new weights, their descending order, and each mode's column scales.

    Every column is turned to lean positive. Signs flip in pairs, so the one that leans least may have to stay negative.
    Of equals, that is one which was negative, so a factor without negative entries gets none.
    """
    squares = np.where(moments[:, 0] > 0, moments[:, 0], 1)
    leanings = moments[:, 1] / squares
    signs = np.where(leanings < 0, -1, 1)
    weights = np.sqrt(moments[:, 0]).prod(axis=0) * weights * signs.prod(axis=0)
    signs[(np.abs(leanings).round(9) - 1e-10 * (leanings < 0)).argmin(axis=0), np.arange(weights.size)] *= np.where(
        weights < 0, -1, 1
    )
    return np.abs(weights), np.argsort(-np.abs(weights), kind="stable"), signs / np.sqrt(squares)
