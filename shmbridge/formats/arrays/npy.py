"""numpy's ``.npy`` files."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import Box, DenseTensor, Stored
from shmbridge.tensor.dense import order_of


@dataclass(frozen=True)
class RawArray(Stored):
    """An array's own bytes, from `offset` on. Several procs read these by collective MPI-IO."""

    offset: int

    def read(self, box: Box) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)[box.slices()]


def _read(file: InputFile) -> DenseTensor:
    try:
        mapped = np.load(file.path, "r")
    except (ValueError, EOFError) as error:
        raise InputError(f"this .npy file is cut short, or holds no real numbers: {error}") from None
    stored = RawArray(os.path.abspath(file.path), mapped.shape, mapped.dtype, order_of(mapped), mapped.offset)
    return DenseTensor(stored if file.source.in_place else np.load(file.path))  # a mapping would change with the file


NPY = FileReader(lambda file: file.start.startswith(np.lib.format.MAGIC_PREFIX), _read)
