"""A sparse tensor held by one process."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_order, checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.lookup import look_up
from shmbridge.tensor.missing import Missing, OwnMissing, Unlisted
from shmbridge.tensor.part import Part, read_only
from shmbridge.tensor.sorting import sorting_order, steps_between

log = logging.getLogger(__name__)

_CHUNK = 1 << 16


class SparseTensor:
    """0-based `coords` (modes x nnz) and their `values`, kept sorted and with duplicates summed.

    The arguments are never changed, and are shared if they need no conversion.
    Without a `shape`, each mode ends at its largest index. `labels` has a list or None for each mode, or its name.
    `missing_cells` (modes x count) are unknown, and not zeros, in every fit. The other cells that it does not list are
    as `unlisted` says: "zeros", "unknown", or "in doubt", and then least squares needs to be told by ``missing=``.
    """

    is_dense = False

    def __init__(
        self,
        coords: ArrayLike,
        values: ArrayLike,
        shape: Iterable[int] | None = None,
        labels: Labels | PerMode | None = None,
        *,
        missing_cells: ArrayLike | None = None,
        unlisted: str = "zeros",
    ) -> None:
        coords, values = _checked_arrays(coords, values)
        self.shape = _shape_around(coords, shape)
        self.labels, entries = Labels.of(self.shape, labels), values.size
        coords, values = summed(np.ascontiguousarray(coords, index_dtype(self.shape)), values, self.shape)
        if values.size < entries:
            summary = f"{entries:,} entries became {values.size:,} nonzeros"
            log.warning("duplicates were summed: %s", summary, extra={"every_proc": True})
        if not np.isfinite(values).all():
            bad = np.isfinite(values).argmin()
            raise InputError(f"values must be finite, found {values[bad]} at {tuple(coords[:, bad].tolist())}")
        self.coords, self.values = read_only(coords), read_only(values)
        (missing := Missing(missing_cells)).check(self.shape)
        self.missing_cells = read_only(missing.cells.reshape(len(self.shape), -1))
        self.unlisted = Unlisted.named(unlisted)

    @property
    def own_missing(self) -> OwnMissing:
        return OwnMissing(self.missing_cells, self.unlisted)

    @property
    def nnz(self) -> int:
        return self.values.size

    @property
    def norm(self) -> float:
        return euclidean_norm(self.values)

    def as_part(self) -> Part:
        return Part(self.coords, self.values, Box.whole(self.shape), sorted_by=tuple(range(len(self.shape))))

    def __getitem__(self, key: Any) -> Any:
        """The value at one index per mode, or the values at arrays of them."""
        part = self.as_part()
        return look_up(key, self.shape, [part.box], lambda _: part)

    __iter__ = None  # or Python would iterate by `__getitem__`

    def __repr__(self) -> str:
        missing = f", {self.missing_cells.shape[1]:,} missing cells" * bool(self.missing_cells.size)
        return f"<SparseTensor {format_shape(self.shape)}, {self.nnz:,} nonzeros{missing}>"


def euclidean_norm(values: NDArray[Any]) -> float:
    """Without overflow, and without a copy of the whole."""
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not 0 < largest < math.inf:
        return largest
    chunks = (np.divide(values[i : i + _CHUNK], largest, dtype=np.float64) for i in range(0, values.size, _CHUNK))
    return largest * math.sqrt(sum(float(chunk @ chunk) for chunk in chunks))


def index_dtype(shape: Shape, base: int = 0) -> type[np.signedinteger[Any]]:
    return np.int32 if max(shape) + abs(base) < 2**31 else np.int64


def _checked_arrays(raw_coords: ArrayLike, raw_values: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    if np.ma.is_masked(raw_coords) or np.ma.is_masked(raw_values):
        raise InputError("some entries are masked; leave them out of coords and values")
    try:
        coords, values = np.asarray(raw_coords), np.asarray(raw_values)
    except ValueError as error:
        raise InputError(f"coords and values must be rectangular arrays: {error}") from None
    if coords.ndim != 2 or values.ndim != 1 or coords.shape[1] != values.size:
        raise InputError(f"coords must be modes x nnz and values nnz long, found {coords.shape} and {values.shape}")
    checked_order(len(coords))
    if coords.dtype.kind not in "iuf" or values.dtype.kind not in "biuf":
        raise InputError(f"coords must be integers and values real, found {coords.dtype} and {values.dtype}")
    if coords.dtype.kind == "f" and not (whole := np.isfinite(coords) & (coords == np.floor(coords))).all():
        raise InputError(f"indices must be whole numbers, found {coords[~whole][0]}")
    return coords, np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def _shape_around(coords: NDArray[Any], lengths: Iterable[int] | None) -> Shape:
    if (lowest := coords.min(initial=0)) < 0:
        raise InputError(f"indices must not be negative, found {lowest}")
    needed = tuple(int(top) + 1 for top in coords.max(axis=1, initial=0))
    shape = checked_shape(needed if lengths is None else lengths)
    if len(shape) != len(needed):
        raise InputError(f"coords must be modes x nnz: they have {len(needed)} rows for a shape of {len(shape)} modes")
    for mode, (need, length) in enumerate(zip(needed, shape, strict=True)):
        if need > length:
            raise InputError(f"index {need - 1} is outside mode {mode}, of length {length} (indices start at 0)")
    return shape


def summed(coords: NDArray[Any], values: NDArray[Any], shape: Shape) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the entries sorted, with one for each coordinate. `values` may have a row for each entry."""
    if (steps := steps_between(coords)).min(initial=1) < 0:
        order = sorting_order(coords, shape)
        coords, values = coords.take(order, axis=1), values[order]
        steps = steps_between(coords)
    if steps.all():
        return coords, values
    starts = np.flatnonzero(np.append(True, steps != 0))
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        return coords.take(starts, axis=1), np.add.reduceat(values, starts, dtype=np.float64)
