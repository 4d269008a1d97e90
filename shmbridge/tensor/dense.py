"""Define the dense tensor, which is either in one process's memory or still in its file."""

import copy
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
from shmbridge.tensor.cell_weights import as_cell_weights, check_spreads_over
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.part import DensePart, read_only
from shmbridge.tensor.sparse import SparseTensor, euclidean_norm

PIECE_CELLS = 1 << 20  # the most cells to read or convert at a time, so that a temporary copy takes 8 MiB at most
WORK_PER_PIECE = 2**22  # in the units in which `Threads` judges whether a thread is worth waking


@dataclass(frozen=True)
class Stored(ABC):
    """A Stored is an array in a file, from which any proc can read a box.

    It is sent to other procs by pickle, so it must keep no file open.
    """

    path: str
    shape: Shape
    dtype: np.dtype[Any]
    order: Literal["C", "F"]

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]:
        """Return the values in `box`, which counts from 0 and is not empty."""

    def pieces(self, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Read `box` a piece at a time, in the file's order. Yield the box and the values of each piece."""
        for piece in pieces_of(box, self.order):
            try:
                yield piece, self.read(piece)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self.path}: {error}") from None


def pieces_of(box: Box, order: Literal["C", "F"]) -> Iterator[Box]:
    """Cut `box` into boxes of at most `PIECE_CELLS` cells, which follow each other in an array of that `order`."""
    if box.cells > PIECE_CELLS:
        long_modes = [mode for mode, length in enumerate(box.lengths) if length > 1]
        slowest = long_modes[0] if order == "C" else long_modes[-1]
        for half in range(2):
            yield from pieces_of(box.slab(half, half + 1, 2, slowest), order)
    elif box.cells:
        yield box


def in_pieces(blocks: Iterable[DensePart]) -> Iterator[DensePart]:
    """Yield views of at most `PIECE_CELLS` cells that together cover the blocks, each in the order of its memory."""
    for block in blocks:
        for box in pieces_of(block.box, block.order):
            yield block.within(box)


def has_nan(values: NDArray[Any]) -> bool:
    """Return whether any value is NaN. The minimum tells, and needs no temporary array."""
    return bool(values.size and np.isnan(values.min()))


def order_of(array: NDArray[Any]) -> Literal["C", "F"]:
    """Return "F" if the array is contiguous only in Fortran's order, and otherwise "C"."""
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


class DenseTensor:
    """A DenseTensor is a read-only view of an `array` of any real type and order, with its labels.

    With `nan_is_missing`, every fit takes the cells that hold NaN as unknown, without being told. The masked cells of a
    masked array become such cells.

    If the array is still in its file, `stored` describes it, and each proc will read its own parts. Otherwise `stored`
    is None.

    `cell_weights` say how many times each cell's loss counts. They may have the length 1 in modes along which they are
    constant.
    """

    is_dense = True

    def __init__(
        self,
        array: ArrayLike | Stored,
        labels: Labels | PerMode | None = None,
        *,
        nan_is_missing: bool = False,
        cell_weights: ArrayLike | None = None,
    ) -> None:
        self.nan_is_missing = nan_is_missing or bool(np.ma.is_masked(array))
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            array = np.where(array.mask, np.nan, array.data)
        cells = array if isinstance(array, Stored) else read_only(np.asarray(array))
        if cells.dtype.kind not in "biuf":
            raise InputError(f"a dense tensor holds real numbers, found {cells.dtype}")
        self._cells = cells
        self.stored = cells if isinstance(cells, Stored) else None
        self.order = cells.order if isinstance(cells, Stored) else order_of(cells)
        self.shape = checked_shape(cells.shape)
        self.dtype = cells.dtype
        self.labels = Labels.of(self.shape, labels)
        self.missing_cells = np.empty((len(self.shape), 0), np.int64)  # none are listed, since NaN marks them
        self.own_missing = OwnMissing(self.missing_cells)
        self.cell_weights = _for_each_cell(cell_weights, self.shape)

    def with_cell_weights(self, weights: ArrayLike | None) -> "DenseTensor":
        """Return the same tensor with these weights for its cells, or with none. The values are shared."""
        weighted = copy.copy(self)
        weighted.cell_weights = _for_each_cell(weights, self.shape)
        return weighted

    @cached_property
    def array(self) -> NDArray[Any]:
        """Return the cells as one array. If the tensor is `stored`, this reads all of it."""
        if not isinstance(self._cells, Stored):
            return self._cells
        self._require_room(self.dtype)
        return read_only(np.asarray(self._cells.read(Box.whole(self.shape))))

    def _require_room(self, dtype: np.dtype[Any]) -> None:
        """Refuse to go on if there is no memory for a copy of the tensor with values of this type."""
        require_room(math.prod(self.shape) * dtype.itemsize, f"a dense {format_shape(self.shape)} tensor of {dtype}")

    def value_type(self, wanted: str = "float64") -> np.dtype[Any]:
        """Return the type of a part's values. Floats keep their precision, and integers take the `wanted` one."""
        if self.dtype.kind != "f":
            return np.dtype(wanted)
        return np.dtype(np.float32 if self.dtype.itemsize <= 4 else np.float64)

    def as_part(self, wanted: str) -> DensePart:
        """Return the tensor as one part. The array is copied unless it is contiguous and has the `value_type`."""
        dtype = self.value_type(wanted)
        if dtype != self.dtype:
            self._require_room(dtype)
        values = read_only(np.asarray(self.array, dtype, self.order))
        weights = self.cell_weights
        if weights is not None and not weights.flags[self.order]:
            self._require_room(weights.dtype)
            weights = read_only(np.asarray(weights, order=self.order))
        return DensePart(values, Box.whole(self.shape), cell_weights=weights)

    @property
    def nnz(self) -> int:
        """Count the cells that are not zero."""
        return int(np.count_nonzero(self.array))

    @property
    def values(self) -> Any:
        """Return the cells as a vector, in the order of memory."""
        return self.array.ravel("K")

    @property
    def norm(self) -> float:
        """Return the Frobenius norm."""
        return euclidean_norm(self.values)

    def to_sparse(self) -> SparseTensor:
        """Return the same tensor as a list of its nonzeros and its weighted zeros, and of its unknown cells."""
        is_unknown = np.isnan(self.array) if self.nan_is_missing else np.zeros(self.shape, bool)
        weights = self.cell_weights
        is_listed = self.array != 0 if weights is None else (self.array != 0) | (weights != 1)
        cells = np.nonzero(is_listed & ~is_unknown)
        listed = SparseTensor(cells, self.array[cells], self.shape, self.labels, missing_cells=np.nonzero(is_unknown))
        return listed if weights is None else listed.with_cell_weights(weights[cells])

    @property
    def has_unknown(self) -> bool:
        """Return whether the tensor itself marks some cells as missing. If it is `stored`, this reads all of it."""
        return self.nan_is_missing and has_nan(self.array)

    def __getitem__(self, key: Any) -> Any:
        return self.array[key]

    def __repr__(self) -> str:
        weights = "" if self.cell_weights is None else ", with cell weights"
        return f"<DenseTensor {format_shape(self.shape)}, {self.dtype}{weights}>"


def _for_each_cell(cell_weights: ArrayLike | None, shape: Shape) -> NDArray[Any] | None:
    """Return any weights as a read-only view that has this `shape`."""
    if cell_weights is None:
        return None
    weights = as_cell_weights(cell_weights)
    check_spreads_over(weights.shape, shape)
    return np.broadcast_to(weights, shape)


Tensor = SparseTensor | DenseTensor
