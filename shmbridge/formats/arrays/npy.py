"""Read and write numpy's ``.npy`` files."""

import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import Box, DenseTensor, Labels, Stored
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.dense import order_of


@dataclass(frozen=True)
class RawArray(Stored):
    """A RawArray lies in its file just as it would in memory, from the byte `offset` on.

    So several procs can read it by collective MPI-IO.
    """

    offset: int

    def read(self, box: Box) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)[box.slices()]


def _read(file: InputFile) -> DenseTensor:
    """Return the file's array. It stays in the file if the source allows that, and is otherwise read into memory."""
    try:
        mapped = np.load(file.path, mmap_mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(f"this .npy file is cut short, or holds no real numbers: {error}") from None
    file.require_room(Labels(mapped.shape), mapped.dtype)
    if not file.source.in_place:
        return DenseTensor(np.load(file.path))  # The mapping will not do, since it would change with the file.
    stored = RawArray(os.path.abspath(file.path), mapped.shape, mapped.dtype, order_of(mapped), mapped.offset)
    return DenseTensor(stored)


def write_npy(x: DenseTensor, file: BinaryIO) -> None:
    """Write `x` to an open file. If its cells are `stored` and not in memory, write them a piece at a time."""
    if not x.stored:
        np.save(file, x.array)
        return
    _require_disk_space(x, file)
    header = {"descr": np.lib.format.dtype_to_descr(x.dtype), "fortran_order": x.order == "F", "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, header)
    for _, values in x.stored.pieces(Box.whole(x.shape)):
        file.write(np.ravel(values, x.order).data)


def _require_disk_space(x: DenseTensor, file: BinaryIO) -> None:
    """Refuse to write more than the disk holds. The data that a model of a sparse tensor predicts can be vast."""
    space = os.fstatvfs(file.fileno())
    has_limit = space.f_blocks > 0
    free = space.f_bavail * space.f_frsize
    size = Box.whole(x.shape).cells * x.dtype.itemsize
    if has_limit and size > free:
        gigabytes = Decimal(size) / 10**9  # The size can overflow a float.
        raise InputError(
            f"{format_shape(x.shape)} cells take {gigabytes:.3g} GB, and the disk has {free / 1e9:.3g} GB "
            "free; write a part of them, as a slice of the model"
        )


NPY = FileReader(lambda file: file.start.startswith(np.lib.format.MAGIC_PREFIX), _read)
