"""numpy's ``.npy`` files."""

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
    """An array's own bytes, from `offset` on. Several procs read these by collective MPI-IO."""

    offset: int

    def read(self, box: Box) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)[box.slices()]


def _read(file: InputFile) -> DenseTensor:
    try:
        mapped = np.load(file.path, "r")
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(f"this .npy file is cut short, or holds no real numbers: {error}") from None
    file.require_room(Labels(mapped.shape), mapped.dtype)
    stored = RawArray(os.path.abspath(file.path), mapped.shape, mapped.dtype, order_of(mapped), mapped.offset)
    return DenseTensor(stored if file.source.in_place else np.load(file.path))  # a mapping would change with the file


def write_npy(x: DenseTensor, file: BinaryIO) -> None:
    """One that is `stored` goes a piece at a time."""
    if not x.stored:
        np.save(file, x.array)
        return
    whole, room = Box.whole(x.shape), os.fstatvfs(file.fileno())
    if room.f_blocks and (size := whole.cells * x.dtype.itemsize) > (free := room.f_bavail * room.f_frsize):
        raise InputError(
            f"{format_shape(x.shape)} cells take {Decimal(size) / 10**9:.3g} GB, and the disk has {free / 1e9:.3g} GB "
            "free; write a part of them, as a slice of the model"
        )
    header = {"descr": np.lib.format.dtype_to_descr(x.dtype), "fortran_order": x.order == "F", "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, header)
    for _, values in x.stored.pieces(whole):
        file.write(np.ravel(values, x.order).data)


NPY = FileReader(lambda file: file.start.startswith(np.lib.format.MAGIC_PREFIX), _read)
