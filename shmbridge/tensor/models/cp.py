"""A CP model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.models.fitted import Fitted, Matrix, finite_array, held_elsewhere, numbered


class Model(Fitted):
    """The sum over r of ``weights[r]`` times the outer product of column r of each factor. Its arrays are read-only."""

    def __init__(
        self,
        weights: ArrayLike,
        factors: Iterable[ArrayLike] | None,
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        self.weights = finite_array(weights, "weights")
        if self.weights.ndim != 1 or not self.weights.size:
            raise InputError(f"a model's weights must be a non-empty vector, found shape {self.weights.shape}")
        self._factors = None if factors is None else tuple(finite_array(factor, "factors") for factor in factors)
        if self._factors is not None:
            for mode, factor in enumerate(self._factors):
                if factor.ndim != 2 or factor.shape[1] != self.rank:
                    raise InputError(f"factor {mode} needs one column per weight ({self.rank}), found {factor.shape}")
            self.labels = Labels.of(checked_shape(self.shape), labels)
        self.report = dict(report or {})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        if "weights" not in arrays or not (factors := numbered(arrays, "factor")):
            raise InputError(f"a model needs the arrays weights, factor_0, factor_1, ...; found {list(arrays)!r:.200}")
        return cls(arrays["weights"], factors, report=report)

    def arrays(self) -> dict[str, Matrix]:
        return {"weights": self.weights} | {f"factor_{mode}": factor for mode, factor in enumerate(self.factors)}

    @property
    def factors(self) -> tuple[Matrix, ...]:
        if self._factors is None:
            raise held_elsewhere()
        return self._factors

    @property
    def rank(self) -> int:
        return self.weights.size

    def _values_at(self, coords: NDArray[np.int64]) -> Matrix:
        return np.asarray(math.prod(map(partial(np.take, axis=0), self.factors, coords)) @ self.weights)

    def _expanded(self, rows: Sequence[Matrix], /) -> Matrix:
        lengths = list(map(len, rows))
        split = min(range(len(rows)), key=lambda k: math.prod(lengths[:k]) + math.prod(lengths[k:]))
        values = np.empty((math.prod(lengths[:split]), math.prod(lengths[split:])))  # too many cells fail at once
        left, right = _khatri_rao(rows[:split], self.weights), _khatri_rao(rows[split:], np.ones(self.rank))
        return np.matmul(left, right.T, out=values)

    def normalized(self) -> "Model":
        """The same tensor as the solvers return it: unit columns, fixed signs, and the largest weight first."""
        peaks = np.array([np.abs(factor).max(axis=0) for factor in self.factors])
        peaked = [factor / np.where(peak > 0, peak, 1) for factor, peak in zip(self.factors, peaks, strict=True)]
        weights, order, scales = standard_form(
            np.array(list(map(column_moments, peaked))), self.weights * peaks.prod(0)
        )
        factors = [(factor * scale)[:, order] for factor, scale in zip(peaked, scales, strict=True)]
        model = Model(weights[order], factors, report=self.report, labels=self.labels)
        model.mean = self.mean
        return model

    def __repr__(self) -> str:
        where = "held by proc 0" if self._factors is None else format_shape(self.shape)
        return f"<Model of rank {self.rank}, {where}>"


def _khatri_rao(factors: Sequence[Matrix], weights: Matrix) -> Matrix:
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
    """
    squares = np.where(moments[:, 0] > 0, moments[:, 0], 1)
    leanings = moments[:, 1] / squares
    signs = np.where(leanings < 0, -1, 1)
    weights = np.sqrt(moments[:, 0]).prod(axis=0) * weights * signs.prod(axis=0)
    signs[np.abs(leanings).round(9).argmin(axis=0), np.arange(weights.size)] *= np.where(weights < 0, -1, 1)
    return np.abs(weights), np.argsort(-np.abs(weights), kind="stable"), signs / np.sqrt(squares)
