"""What every kind of model has: labels, the report of the fit that made it, and predictions."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.tensor.box import Box, Shape, format_shape
from shmbridge.tensor.labels import Labels
from shmbridge.tensor.lookup import BadIndexError, cells_named
from shmbridge.tensor.part import read_only
from shmbridge.tensor.tiling import check_boxes

Matrix = NDArray[np.float64]


class Fitted:
    """`report` holds what ``--json`` prints. After a fit on several procs, only proc 0 has the arrays and labels."""

    report: dict[str, Any]
    labels: Labels

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """A matrix for each mode, with a row for each index."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Matrix]:
        """Under the names that files and segments give them."""
        raise NotImplementedError

    def _values_at(self, coords: NDArray[np.int64]) -> Matrix:
        raise NotImplementedError

    def _expanded(self, rows: Sequence[Matrix], /) -> Matrix:
        """The values at every combination of these rows of the factors, in C order."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return tuple(len(factor) for factor in self.factors)

    @property
    def fit(self) -> float | None:
        """One minus the relative error, after ALS or hierarchical Tucker."""
        return self.report.get("fit")

    @property
    def loss(self) -> float | None:
        """The loss summed over every observed cell, after APR or GCP."""
        return self.report.get("loss")

    @property
    def history(self) -> list[dict[str, Any]]:
        return list(self.report.get("history", ()))

    @property
    def is_ours(self) -> bool:
        """Whether shmbridge wrote the report. Another consumer's may hold anything."""
        return "shmbridge" in self.report

    @property
    def stop_reason(self) -> str | None:
        return self.report.get("stop_reason")

    def predict(self, cells: Any = None, /, **by_name: Any) -> Any:
        """The model's values at `cells`: an index, a label or an array of them for each mode, as numpy would take them.

        Keywords, or a table with a column for each mode, always give labels.
        """
        step = max(2**16 // max(factor.shape[1] for factor in self.factors), 1)
        coords = cells_named(self.labels, cells, by_name)
        flat, values = coords.reshape(len(coords), -1), np.empty(coords.shape[1:])
        for start in range(0, values.size, step):
            values.reshape(-1)[start : start + step] = self._values_at(flat[:, start : start + step])
        return values if values.ndim else float(values)

    def __getitem__(self, key: Any) -> Any:
        """An element or a slice, by numpy's basic indexing. It needs room for the slice, not the tensor."""
        given = list(key) if isinstance(key, tuple) else [key]
        gap = next((place for place, index in enumerate(given) if index is Ellipsis), len(given))
        given[gap : gap + 1] = [slice(None)] * (len(self.shape) - len(given) + (gap < len(given)))
        if len(given) != len(self.shape) or not all(map(_is_basic, given)):
            raise BadIndexError(
                f"expected an integer or a slice for up to {len(self.shape)} modes; predict takes arrays"
            )
        try:
            rows = [factor[index] for factor, index in zip(self.factors, given, strict=True)]
        except (IndexError, TypeError) as error:
            raise BadIndexError(str(error)) from None
        values = self._expanded([np.atleast_2d(some) for some in rows]).reshape([len(r) for r in rows if r.ndim == 2])
        return values if values.ndim else float(values)

    __iter__ = None  # or Python would iterate by `__getitem__`

    def _box(self, ranges: Iterable[Iterable[int]] | None, by_name: Mapping[str, Any]) -> Box:
        check_boxes([box := Box.whole(self.shape) if ranges is None else Box(ranges)], self.shape)
        return box.meet(self.labels.box(by_name))

    def report_json(self) -> str:
        """A consumer's own figures may be numpy's."""
        return json.dumps(self.report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))

    def check_shape(self, shape: Shape, role: str) -> None:
        if self.shape != shape:
            raise InputError(f"{role} has shape {format_shape(self.shape)}, but the tensor has {format_shape(shape)}")


def _is_basic(index: object) -> bool:
    return isinstance(index, int | np.integer | slice) and not isinstance(index, bool)


def finite_array(values: ArrayLike, name: str) -> Matrix:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"a model's {name} must be finite real numbers")
    return read_only(array.astype(np.float64, copy=False))


def held_elsewhere() -> ShmBridgeError:
    return ShmBridgeError("only proc 0 holds the factors; call x.broadcast(model) on every proc to copy them")


def numbered(arrays: Mapping[str, ArrayLike], prefix: str) -> list[ArrayLike]:
    """``prefix_0``, ``prefix_1`` and so on."""
    found: list[ArrayLike] = []
    while (name := f"{prefix}_{len(found)}") in arrays:
        found.append(arrays[name])
    return found
