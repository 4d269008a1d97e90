"""A dense tensor in one process's memory, or still in its file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.limits import require_room
from shmbridge.tensor.boxes.box import Box, Shape, checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.part import DensePart, read_only
from shmbridge.tensor.sparse import SparseTensor, euclidean_norm

PIECE_CELLS = 1 << 20


@dataclass(frozen=True)
class Stored(ABC):
    """An array in a file, of which any proc can read a box. It travels by pickle, so it keeps nothing open."""

    path: str
    shape: Shape
    dtype: np.dtype[Any]
    order: Literal["C", "F"]

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]:
        """The cells of a box that counts from 0, and is not empty."""

    def pieces(self, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Read `box` a little at a time, in the file's order."""
        for piece in pieces_of(box, self.order):
            try:
                yield piece, self.read(piece)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self.path}: {error}") from None


def pieces_of(box: Box, order: Literal["C", "F"]) -> Iterator[Box]:
    """Cut `box` into small boxes, which follow each other in an array of that order."""
    if box.cells > PIECE_CELLS:
        long_modes = [mode for mode, length in enumerate(box.lengths) if length > 1]
        for half in 0, 1:
            yield from pieces_of(box.slab(half, half + 1, 2, long_modes[0 if order == "C" else -1]), order)
    elif box.cells:
        yield box


def in_pieces(blocks: Iterable[DensePart]) -> Iterator[DensePart]:
    return (block.within(box) for block in blocks for box in pieces_of(block.box, block.order))


def has_nan(values: NDArray[Any]) -> bool:
    return bool(values.size and np.isnan(values.min()))


def order_of(array: NDArray[Any]) -> Literal["C", "F"]:
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


class DenseTensor:
    """A read-only view of an `array` of any real type and order, with its labels.

    With `nan_is_missing`, or for the masked cells of a masked array, no fit needs to be told that those are unknown.
    """

    is_dense = True

    def __init__(
        self, array: ArrayLike | Stored, labels: Labels | PerMode | None = None, *, nan_is_missing: bool = False
    ) -> None:
        self.nan_is_missing = nan_is_missing or bool(np.ma.is_masked(array))
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            array = np.where(array.mask, np.nan, array.data)
        self._cells = cells = array if isinstance(array, Stored) else read_only(np.asarray(array))
        if cells.dtype.kind not in "biuf":
            raise InputError(f"a dense tensor holds real numbers, found {cells.dtype}")
        self.stored = cells if isinstance(cells, Stored) else None  # then each proc will read its own parts
        self.order = cells.order if isinstance(cells, Stored) else order_of(cells)
        self.shape, self.dtype = checked_shape(cells.shape), cells.dtype
        self.labels = Labels.of(self.shape, labels)
        self.missing_cells = np.empty((len(self.shape), 0), np.int64)  # it says so with NaN
        self.own_missing = OwnMissing(self.missing_cells)

    @cached_property
    def array(self) -> NDArray[Any]:
        """The cells as one array. If the tensor is `stored`, this reads all of it."""
        if not isinstance(self._cells, Stored):
            return self._cells
        self._require_room(self.dtype)
        return read_only(np.asarray(self._cells.read(Box.whole(self.shape))))

    def _require_room(self, dtype: np.dtype[Any]) -> None:
        require_room(math.prod(self.shape) * dtype.itemsize, f"a dense {format_shape(self.shape)} tensor of {dtype}")

    def value_type(self, wanted: str = "float64") -> np.dtype[Any]:
        """Return the type of a part's values. Floats keep their precision, and integers take the `wanted` one."""
        return np.dtype(wanted if self.dtype.kind != "f" else "f4" if self.dtype.itemsize <= 4 else "f8")

    def as_part(self, wanted: str) -> DensePart:
        """Return the tensor as one part, which is no copy if it is contiguous and has the `value_type`."""
        dtype = self.value_type(wanted)
        if dtype != self.dtype:
            self._require_room(dtype)
        return DensePart(read_only(np.asarray(self.array, dtype, self.order)), Box.whole(self.shape))

    @property
    def nnz(self) -> int:
        return int(np.count_nonzero(self.array))

    @property
    def values(self) -> Any:
        """The cells as a vector, in the order of memory."""
        return self.array.ravel("K")

    @property
    def norm(self) -> float:
        return euclidean_norm(self.values)

    def to_sparse(self) -> SparseTensor:
        unknown = np.isnan(self.array) & self.nan_is_missing
        cells = np.nonzero((self.array != 0) & ~unknown)
        return SparseTensor(cells, self.array[cells], self.shape, self.labels, missing_cells=np.nonzero(unknown))

    @property
    def has_unknown(self) -> bool:
        """Whether the tensor itself marks some cells as missing. If it is `stored`, this reads all of it."""
        return self.nan_is_missing and has_nan(self.array)

    def __getitem__(self, key: Any) -> Any:
        return self.array[key]

    def __repr__(self) -> str:
        return f"<DenseTensor {format_shape(self.shape)}, {self.dtype}>"


Tensor = SparseTensor | DenseTensor
