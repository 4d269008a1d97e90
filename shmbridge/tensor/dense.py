"""A dense tensor held by one process."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.errors import InputError
from shmbridge.tensor.box import checked_shape, format_shape
from shmbridge.tensor.labels import Labels, PerMode
from shmbridge.tensor.part import read_only
from shmbridge.tensor.sparse import SparseTensor, euclidean_norm


class DenseTensor:
    """A read-only view of an `array` of any real type and order, with its labels."""

    def __init__(self, array: ArrayLike, labels: Labels | PerMode | None = None) -> None:
        self.array = read_only(np.asarray(array))
        if self.array.dtype.kind not in "biuf":
            raise InputError(f"a dense tensor holds real numbers, found {self.array.dtype}")
        self.shape = checked_shape(self.array.shape)
        self.labels = Labels.of(self.shape, labels)

    @property
    def nnz(self) -> int:
        return int(np.count_nonzero(self.array))

    @property
    def values(self) -> Any:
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
