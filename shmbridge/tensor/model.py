"""A CP model, and the report of the fit that made it."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.tensor.box import Box, Shape, checked_shape, format_shape
from shmbridge.tensor.labels import Labels, PerMode
from shmbridge.tensor.lookup import cells_named
from shmbridge.tensor.part import read_only
from shmbridge.tensor.tiling import check_boxes

Matrix = NDArray[np.float64]

_CHUNK = 1 << 16


class Model:
    """The sum over r of ``weights[r]`` times the outer product of column r of each factor. Its arrays are read-only.

    `report` holds what ``--json`` prints. On the other procs of a distributed fit, only proc 0 has the factors.
    """

    def __init__(
        self,
        weights: ArrayLike,
        factors: Iterable[ArrayLike] | None,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        self.weights = _finite_array(weights, "weights")
        if self.weights.ndim != 1 or not self.weights.size:
            raise InputError(f"a model's weights must be a non-empty vector, found shape {self.weights.shape}")
        self._factors = None if factors is None else tuple(_finite_array(factor, "factors") for factor in factors)
        if self._factors is not None:
            for mode, factor in enumerate(self._factors):
                if factor.ndim != 2 or factor.shape[1] != self.rank:
                    raise InputError(f"factor {mode} needs one column per weight ({self.rank}), found {factor.shape}")
            self.labels = Labels.of(checked_shape(self.shape), labels)
        self.report = dict(report or {})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """The inverse of `arrays`."""
        factors: list[ArrayLike] = []
        while (name := f"factor_{len(factors)}") in arrays:
            factors.append(arrays[name])
        if "weights" not in arrays or not factors:
            raise InputError(f"a model needs the arrays weights, factor_0, factor_1, ...; found {list(arrays)!r:.200}")
        return cls(arrays["weights"], factors, report)

    def arrays(self) -> dict[str, Matrix]:
        """The arrays under the names that files and segments give them."""
        return {"weights": self.weights} | {f"factor_{mode}": factor for mode, factor in enumerate(self.factors)}

    @property
    def factors(self) -> tuple[Matrix, ...]:
        if self._factors is None:
            raise ShmBridgeError("only proc 0 holds the factors; call x.broadcast(model) on every proc to copy them")
        return self._factors

    @property
    def rank(self) -> int:
        return self.weights.size

    @property
    def shape(self) -> Shape:
        return tuple(len(factor) for factor in self.factors)

    @property
    def fit(self) -> float | None:
        """One minus the relative error, after ALS."""
        return self.report.get("fit")

    @property
    def loss(self) -> float | None:
        """The loss summed over every cell, after APR or GCP."""
        return self.report.get("loss")

    @property
    def history(self) -> list[dict[str, Any]]:
        return list(self.report.get("history", ()))

    @property
    def stop_reason(self) -> str | None:
        return self.report.get("stop_reason")

    def predict(self, cells: Any = None, /, **by_name: Any) -> Any:
        """The model's values at `cells`: an index, a label or an array of them for each mode, as numpy would take them.

        Keywords, or a table with a column for each mode, always give labels.
        """
        coords = cells_named(self.labels, cells, by_name)
        flat, values = coords.reshape(len(coords), -1), np.empty(coords.shape[1:])
        step = max(_CHUNK // self.rank, 1)
        for start in range(0, values.size, step):
            rows = math.prod(map(partial(np.take, axis=0), self.factors, flat[:, start : start + step]))
            values.reshape(-1)[start : start + step] = rows @ self.weights
        return values if values.ndim else float(values)

    def total(self, box: Iterable[Iterable[int]] | None = None, /, **by_name: Any) -> float:
        """The sum of the model over a box: by default everything, narrowed by keywords as for `Labels.box`."""
        ranges = self.labels.box(by_name) if box is None else Box(box)
        check_boxes([ranges], self.shape)
        sums = (factor[start:stop].sum(axis=0) for factor, (start, stop) in zip(self.factors, ranges, strict=True))
        return float(self.weights @ math.prod(sums))

    def normalized(self) -> "Model":
        """The same tensor as the solvers return it: unit columns, fixed signs, and the largest weight first."""
        peaks = np.array([np.abs(factor).max(axis=0) for factor in self.factors])
        peaked = [factor / np.where(peak > 0, peak, 1) for factor, peak in zip(self.factors, peaks, strict=True)]
        weights, order, scales = standard_form(
            np.array(list(map(column_moments, peaked))), self.weights * peaks.prod(0)
        )
        factors = [(factor * scale)[:, order] for factor, scale in zip(peaked, scales, strict=True)]
        return Model(weights[order], factors, self.report, self.labels)

    def report_json(self) -> str:
        """A consumer's own figures may be numpy's."""
        return json.dumps(self.report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def check_shape(self, shape: Shape, role: str) -> None:
        if self.shape != shape:
            raise InputError(f"{role} has shape {format_shape(self.shape)}, but the tensor has {format_shape(shape)}")

    def __repr__(self) -> str:
        where = "held by proc 0" if self._factors is None else format_shape(self.shape)
        return f"<Model of rank {self.rank}, {where}>"


def leading(column: Matrix, count: int) -> list[int]:
    """The indices of the largest entries in size, without those under a hundredth of the first."""
    sizes = np.abs(column)
    return [index for index in np.argsort(-sizes, kind="stable")[:count].tolist() if sizes[index] > sizes.max() / 100]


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


def _finite_array(values: ArrayLike, name: str) -> Matrix:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"a model's {name} must be finite real numbers")
    return read_only(array.astype(np.float64, copy=False))
