"""Read and write SPLATT's binary format for sparse tensors.

A file begins with the widths of its indices and values. Then come the number of modes, the shape and the number of
entries, each as wide as an index. One array of 0-based indices for each mode follows, and last the values.
"""

import os
import struct
from itertools import product
from typing import Any, BinaryIO

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.sidecars import read_own_missing
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.tensor import Shape, SparseTensor
from shmbridge.tensor.boxes.box import checked_order, checked_shape

_WIDTHS = struct.Struct("=iQQ")  # the kind of file, the bytes of an index, and the bytes of a value
_COORDINATE_KIND = 0  # SPLATT's code for a list of entries, which is the only kind that we read
_SIGNATURES = [_WIDTHS.pack(_COORDINATE_KIND, index, value) for index, value in product((4, 8), repeat=2)]


def _read(path: PathLike, team: Procs | None = None) -> SparseTensor:
    """Read the whole tensor, or with a `team` only this proc's equal share of the entries."""
    with open(path, "rb") as file:
        _, index_bytes, value_bytes = _WIDTHS.unpack(file.read(_WIDTHS.size))
        index_type = np.dtype(f"u{index_bytes}")
        shape, nnz = _read_sizes(file, index_type)
        coords_offset = file.tell()
        values_offset = coords_offset + len(shape) * nnz * index_bytes
        expected_size = values_offset + nnz * value_bytes
        size = os.fstat(file.fileno()).st_size
        if size != expected_size:
            raise InputError(f"its {nnz:,} entries take {expected_size:,} bytes, but the file has {size:,}")

        start, stop = own_span(nnz, team) if team else (0, nnz)
        coords = np.empty((len(shape), stop - start), index_type)
        for mode, indices in enumerate(coords):
            file.seek(coords_offset + (mode * nnz + start) * index_bytes)
            file.readinto(indices.data)
        file.seek(values_offset + start * value_bytes)
        values = np.fromfile(file, f"f{value_bytes}", stop - start)
    is_first_proc = not team or team.proc == 0
    own = read_own_missing(path, shape, with_cells=is_first_proc)
    return SparseTensor(coords, values, shape, missing_cells=own.cells, unlisted=own.unlisted)


def _read_sizes(file: BinaryIO, index_type: np.dtype[Any]) -> tuple[Shape, int]:
    """Read the part of the header that follows the widths, and return the shape and the number of entries."""
    found = np.fromfile(file, index_type, 1)
    order = checked_order(int(found[0]) if found.size else 0)
    sizes = np.fromfile(file, index_type, order + 1).tolist()
    if len(sizes) < order + 1:
        raise InputError("the file ends inside its header")
    *lengths, nnz = sizes
    return checked_shape(lengths), nnz


def _read_slices(file: InputFile, team: Procs) -> SparseTensor:
    with team.together(), naming_in_errors(file.path):
        return _read(file.path, team)


def write_splatt(tensor: SparseTensor, file: BinaryIO) -> None:
    """Write `tensor` to an open file, with 32-bit indices if those can hold its shape and its number of entries."""
    index_type = np.dtype(np.uint32 if max(*tensor.shape, tensor.nnz) < 2**32 else np.uint64)
    file.write(_WIDTHS.pack(_COORDINATE_KIND, index_type.itemsize, tensor.values.itemsize))
    sizes = [len(tensor.shape), *tensor.shape, tensor.nnz]
    file.write(np.asarray(sizes, index_type).data)
    for indices in tensor.coords:
        file.write(np.asarray(indices, index_type).data)
    file.write(tensor.values.data)


SPLATT = FileReader(lambda file: file.start in _SIGNATURES, lambda file: _read(file.path), read_slices=_read_slices)
