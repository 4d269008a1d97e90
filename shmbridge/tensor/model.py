"""A CP model, and the report of the fit that made it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.tensor.box import Shape, checked_shape, format_shape
from shmbridge.tensor.part import read_only

Matrix = NDArray[np.float64]


class Model:
    """The sum over r of ``weights[r]`` times the outer product of column r of each factor. Its arrays are read-only.

    `report` holds what ``--json`` prints. On the other procs of a distributed fit, only proc 0 has the factors.
    """

    def __init__(
        self, weights: ArrayLike, factors: Iterable[ArrayLike] | None, report: Mapping[str, Any] | None = None
    ) -> None:
        self.weights = _finite_array(weights, "weights")
        if self.weights.ndim != 1 or not self.weights.size:
            raise InputError(f"a model's weights must be a non-empty vector, found shape {self.weights.shape}")
        self._factors = None if factors is None else tuple(_finite_array(factor, "factors") for factor in factors)
        if self._factors is not None:
            for mode, factor in enumerate(self._factors):
                if factor.ndim != 2 or factor.shape[1] != self.rank:
                    raise InputError(f"factor {mode} needs one column per weight ({self.rank}), found {factor.shape}")
            checked_shape(self.shape)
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

    def report_json(self) -> str:
        """A consumer's own figures may be numpy's."""
        return json.dumps(self.report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def check_shape(self, shape: Shape, role: str) -> None:
        if self.shape != shape:
            raise InputError(f"{role} has shape {format_shape(self.shape)}, but the tensor has {format_shape(shape)}")

    def __repr__(self) -> str:
        where = "held by proc 0" if self._factors is None else format_shape(self.shape)
        return f"<Model of rank {self.rank}, {where}>"


def _finite_array(values: ArrayLike, name: str) -> Matrix:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"a model's {name} must be finite real numbers")
    return read_only(array.astype(np.float64, copy=False))
