"""A dense tensor held by one process."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.part import DensePart, read_only
from shmbridge.tensor.sparse import SparseTensor, euclidean_norm


class Stored(NamedTuple):
    """Where a file holds an array's bytes."""

    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: Shape
    order: Literal["C", "F"]

    def mapped(self) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)


class DenseTensor:
    """A read-only view of an `array` of any real type and order, with its labels."""

    is_dense = True

    def __init__(self, array: ArrayLike, labels: Labels | PerMode | None = None) -> None:
        if np.ma.is_masked(array):
            raise InputError("some entries are masked; pass x.astype(float).filled(numpy.nan), and missing='nan'")
        self.array = read_only(np.asarray(array))
        if self.array.dtype.kind not in "biuf":
            raise InputError(f"a dense tensor holds real numbers, found {self.array.dtype}")
        self.shape = checked_shape(self.array.shape)
        self.labels = Labels.of(self.shape, labels)
        self.missing_cells = np.empty((len(self.shape), 0), np.int64)  # it says so with NaN
        self.stored: Stored | None = None  # if `array` only maps a file, from which each proc will read its own parts

    @property
    def order(self) -> Literal["C", "F"]:
        return "F" if self.array.flags.f_contiguous and not self.array.flags.c_contiguous else "C"

    def value_type(self, wanted: str = "float64") -> np.dtype[Any]:
        """As parts hold them. Floats keep their precision, and integers take the `wanted` one."""
        return np.dtype(wanted if self.array.dtype.kind != "f" else "f4" if self.array.itemsize <= 4 else "f8")

    def as_part(self, wanted: str) -> DensePart:
        """Without a copy, if it is contiguous and of such a type."""
        return DensePart(read_only(np.asarray(self.array, self.value_type(wanted), self.order)), Box.whole(self.shape))

    @property
    def nnz(self) -> int:
        return int(np.count_nonzero(self.array))

    @property
    def values(self) -> Any:
        """As a vector, in the order of memory."""
        return self.array.ravel("K")

    @property
    def norm(self) -> float:
        return euclidean_norm(self.values)

    def to_sparse(self) -> SparseTensor:
        cells = np.nonzero(self.array)
        return SparseTensor(cells, self.array[cells], self.shape, self.labels)

    def __getitem__(self, key: Any) -> Any:
        return self.array[key]

    def __repr__(self) -> str:
        return f"<DenseTensor {format_shape(self.shape)}, {self.array.dtype}>"


Tensor = SparseTensor | DenseTensor
