"""SPLATT's binary tensors: the widths, the sizes, one array of 0-based indices per mode, and the values."""

import os
import struct
from typing import BinaryIO

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.sidecars import read_own_missing
from shmbridge.formats.text.blocks import blaming
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.boxes.box import checked_order, checked_shape

_WIDTHS = struct.Struct("=iQQ")  # 0 for coordinates, then the bytes of an index and of a value
_STARTS = [_WIDTHS.pack(0, index, value) for index in (4, 8) for value in (4, 8)]


def _read(path: PathLike, team: Procs | None = None) -> SparseTensor:
    """All of it, or this proc's slice."""
    with open(path, "rb") as file:
        _, index_bytes, value_bytes = _WIDTHS.unpack(file.read(_WIDTHS.size))
        index = np.dtype(f"u{index_bytes}")
        order = checked_order(int(np.fromfile(file, index, 1).sum()))
        if len(sizes := np.fromfile(file, index, order + 1).tolist()) <= order:
            raise InputError("the file ends inside its header")
        shape, nnz = checked_shape(sizes[:-1]), sizes[-1]
        expected, size = file.tell() + nnz * (order * index_bytes + value_bytes), os.fstat(file.fileno()).st_size
        if size != expected:
            raise InputError(f"its {nnz:,} entries take {expected:,} bytes, but the file has {size:,}")
        first, (start, stop) = file.tell(), own_span(nnz, team) if team else (0, nnz)
        coords = np.empty((order, stop - start), index)
        for mode, indices in enumerate(coords):
            file.seek(first + (mode * nnz + start) * index_bytes)
            file.readinto(indices.data)
        file.seek(first + order * nnz * index_bytes + start * value_bytes)
        values = np.fromfile(file, f"f{value_bytes}", stop - start)
    own = read_own_missing(path, shape, with_cells=not (team and team.proc))
    return SparseTensor(coords, values, shape, missing_cells=own.cells, unlisted=own.unlisted)


def _read_slices(file: InputFile, team: Procs) -> SparseTensor:
    with team.together(), blaming(file.path):
        return _read(file.path, team)


def write_splatt(tensor: SparseTensor, file: BinaryIO) -> None:
    index = np.dtype(np.uint32 if max(*tensor.shape, tensor.nnz) < 2**32 else np.uint64)
    file.write(_WIDTHS.pack(0, index.itemsize, tensor.values.itemsize))
    for array in [len(tensor.shape), *tensor.shape, tensor.nnz], *tensor.coords:
        file.write(np.asarray(array, index).data)
    file.write(tensor.values.data)


SPLATT = FileReader(lambda file: file.start in _STARTS, lambda file: _read(file.path), read_slices=_read_slices)
