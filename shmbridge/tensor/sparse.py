"""Define the sparse tensor that one process holds, and check the arrays from which it is made."""

import copy
import logging
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_order, checked_shape, format_shape
from shmbridge.tensor.cell_weights import as_cell_weights
from shmbridge.tensor.chunks import chunks
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.lookup import look_up
from shmbridge.tensor.missing import Missing, OwnMissing, Unlisted
from shmbridge.tensor.part import Part, read_only
from shmbridge.tensor.sorting import sorting_order, steps_between

log = logging.getLogger(__name__)


class SparseTensor:
    """A SparseTensor holds 0-based `coords` (modes x nnz) and their `values`, sorted and with duplicates summed.

    The arguments are never changed, and are shared if they need no conversion. Without a `shape`, each mode ends at its
    largest index. `labels` has a list or None for each mode, either in order or in a dict under the modes' names.

    Every fit takes the `missing_cells` (modes x count) as unknown, and not as zeros. `unlisted` says what the other
    cells without an entry are: "zeros", "unknown" or "in doubt". If they are in doubt, a least-squares fit must be told
    by ``missing=`` how to take them.

    `cell_weights` has a number for each entry, which says how many times its loss counts. Other cells count once.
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
        cell_weights: ArrayLike | None = None,
    ) -> None:
        coords, values = _checked_arrays(coords, values)
        self.shape = _shape_around(coords, shape)
        self.labels = Labels.of(self.shape, labels)
        entries = values.size
        coords = np.ascontiguousarray(coords, index_dtype(self.shape))
        self.cell_weights: NDArray[Any] | None = None
        if cell_weights is None:
            coords, values = summed(coords, values, self.shape)
        else:
            weights = _one_for_each(cell_weights, entries)
            coords, (values, weights), steps = _sorted(coords, [values, weights], self.shape)
            if not steps.all():  # No one weight would suit a sum of duplicates.
                raise InputError("entries with cell weights must be in different cells; merge the duplicates first")
            self.cell_weights = read_only(weights)
        if values.size < entries:
            summary = f"{entries:,} entries became {values.size:,} nonzeros"
            log.warning("duplicates were summed: %s", summary, extra={"every_proc": True})
        if not np.isfinite(values).all():
            bad = np.isfinite(values).argmin()
            raise InputError(f"values must be finite, found {values[bad]} at {tuple(coords[:, bad].tolist())}")
        self.coords = read_only(coords)
        self.values = read_only(values)
        missing = Missing(missing_cells)
        missing.check(self.shape)
        self.missing_cells = read_only(missing.cells.reshape(len(self.shape), -1))
        self.unlisted = Unlisted.named(unlisted)

    @property
    def own_missing(self) -> OwnMissing:
        """Return what the tensor itself says of its missing cells."""
        return OwnMissing(self.missing_cells, self.unlisted)

    @property
    def nnz(self) -> int:
        return self.values.size

    @property
    def norm(self) -> float:
        """Return the Frobenius norm."""
        return euclidean_norm(self.values)

    def as_part(self) -> Part:
        """Return the whole tensor as one part, without a copy."""
        modes = tuple(range(len(self.shape)))
        return Part(self.coords, self.values, Box.whole(self.shape), sorted_by=modes, cell_weights=self.cell_weights)

    def with_cell_weights(self, weights: ArrayLike | None) -> "SparseTensor":
        """Return the same tensor with these weights for its entries, or with none. The other arrays are shared."""
        weighted = copy.copy(self)
        weighted.cell_weights = None if weights is None else _one_for_each(weights, self.nnz)
        return weighted

    def __getitem__(self, key: Any) -> Any:
        """Return the value at one index per mode, or the values at arrays of indices."""
        part = self.as_part()
        return look_up(key, self.shape, [part.box], lambda _: part)

    __iter__ = None  # or Python would iterate by `__getitem__`

    def __repr__(self) -> str:
        missing = f", {self.missing_cells.shape[1]:,} missing cells" if self.missing_cells.size else ""
        weights = "" if self.cell_weights is None else ", with cell weights"
        return f"<SparseTensor {format_shape(self.shape)}, {self.nnz:,} nonzeros{missing}{weights}>"


def _one_for_each(cell_weights: ArrayLike, entries: int) -> NDArray[Any]:
    weights = as_cell_weights(cell_weights)
    if weights.shape != (entries,):
        raise InputError(f"expected a cell weight for each of the {entries:,} entries, found the shape {weights.shape}")
    return read_only(np.ascontiguousarray(weights))


def euclidean_norm(values: NDArray[Any]) -> float:
    """Return the 2-norm of a vector x as m sqrt(sum((x / m)^2)), where m is the largest magnitude in x.

    The scaling keeps the squares from overflowing or vanishing. The vector is never copied whole.
    """
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not 0 < largest < math.inf:
        return largest
    scaled_chunks = (np.divide(values[chunk], largest, dtype=np.float64) for chunk in chunks(values.size))
    return largest * math.sqrt(sum(float(scaled @ scaled) for scaled in scaled_chunks))


def index_dtype(shape: Shape, base: int = 0) -> type[np.signedinteger[Any]]:
    """Return the narrower of int32 and int64 that holds every index of this shape, counted from `base`."""
    return np.int32 if max(shape) + abs(base) < 2**31 else np.int64


def _checked_arrays(raw_coords: ArrayLike, raw_values: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the coordinates and the values as arrays, or refuse them. The values become float32 or float64."""
    if np.ma.is_masked(raw_coords) or np.ma.is_masked(raw_values):
        raise InputError("some entries are masked; leave them out of coords and values")
    try:
        coords = np.asarray(raw_coords)
        values = np.asarray(raw_values)
    except ValueError as error:
        raise InputError(f"coords and values must be rectangular arrays: {error}") from None
    if coords.ndim != 2 or values.ndim != 1 or coords.shape[1] != values.size:
        raise InputError(f"coords must be modes x nnz and values nnz long, found {coords.shape} and {values.shape}")
    checked_order(len(coords))
    if coords.dtype.kind not in "iuf" or values.dtype.kind not in "biuf":
        raise InputError(f"coords must be integers and values real, found {coords.dtype} and {values.dtype}")
    if coords.dtype.kind == "f":
        is_whole = np.isfinite(coords) & (coords == np.floor(coords))
        if not is_whole.all():
            raise InputError(f"indices must be whole numbers, found {coords[~is_whole][0]}")
    value_type = np.float32 if values.dtype == np.float32 else np.float64
    return coords, np.ascontiguousarray(values, value_type)


def _shape_around(coords: NDArray[Any], lengths: Iterable[int] | None) -> Shape:
    """Return `lengths` as a shape, if that holds all of `coords`. Without them, return the smallest shape that does."""
    lowest = coords.min(initial=0)
    if lowest < 0:
        raise InputError(f"indices must not be negative, found {lowest}")
    needed = tuple(int(highest) + 1 for highest in coords.max(axis=1, initial=0))
    shape = checked_shape(needed if lengths is None else lengths)
    if len(shape) != len(needed):
        raise InputError(f"coords must be modes x nnz: they have {len(needed)} rows for a shape of {len(shape)} modes")
    for mode, (need, length) in enumerate(zip(needed, shape, strict=True)):
        if need > length:
            raise InputError(f"index {need - 1} is outside mode {mode}, of length {length} (indices start at 0)")
    return shape


def summed(coords: NDArray[Any], values: NDArray[Any], shape: Shape) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the coordinates sorted and without repeats, and the sum of the values at each."""
    coords, (sums,) = merged(coords, [values], [np.add], shape)
    return coords, sums


def merged(
    coords: NDArray[Any], arrays: list[NDArray[Any]], operations: list[np.ufunc], shape: Shape
) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    """Return the coordinates sorted and without repeats, and each of the `arrays` reduced there by its operation."""
    coords, arrays, steps = _sorted(coords, arrays, shape)
    if steps.all():
        return coords, arrays
    starts = np.flatnonzero(np.append(True, steps != 0))  # of the runs of equal coordinates
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        reduced = [
            operation.reduceat(array, starts, dtype=np.float64)
            for operation, array in zip(operations, arrays, strict=True)
        ]
    return coords.take(starts, axis=1), reduced


def distinct(coords: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Return the coordinates sorted and without repeats."""
    cells, _ = summed(coords, np.zeros(coords.shape[1]), shape)
    return cells


def _sorted(
    coords: NDArray[Any], arrays: list[NDArray[Any]], shape: Shape
) -> tuple[NDArray[Any], list[NDArray[Any]], NDArray[Any]]:
    """Return the sorted coordinates, the `arrays` in the same order, and the `steps_between` those coordinates.

    Nothing is copied if they are sorted already.
    """
    steps = steps_between(coords)
    if steps.min(initial=1) >= 0:
        return coords, arrays, steps
    order = sorting_order(coords, shape)
    coords = coords.take(order, axis=1)
    return coords, [array.take(order, axis=0) for array in arrays], steps_between(coords)
