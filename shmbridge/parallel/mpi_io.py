"""Read and write each proc's own piece of a file by MPI-IO. Importing this module starts MPI.

Each proc first opens the file in Python, so that the usual faults get the usual messages, on all procs together.
"""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.npy import RawArray
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.parallel.team import Team
from shmbridge.tensor import DensePart
from shmbridge.tensor.chunks import chunks

_VALUES_PER_READ = 1 << 20  # this bounds the buffers, and keeps MPI's counts small

# ROMIO, the usual implementation of MPI-IO, gathers the procs' scattered pieces into large reads. If the pieces have
# this many bytes each, that only adds copies and waits, and the hints turn it off.
_LONG_STRETCH_BYTES = 1 << 15
_DIRECT_READ_HINTS = {"romio_cb_read": "disable", "romio_ds_read": "disable"}


def read_part(team: Team, comm: MPI.Intracomm, stored: RawArray, part: DensePart) -> None:
    """Fill each proc's part with its box of the `stored` array, as `Team.read_part` describes. This is collective."""
    with ExitStack() as cleanup:
        with team.together(), naming_in_errors(stored.path):
            python_file = cleanup.enter_context(open(stored.path, "rb"))
            _check_readable(python_file, stored)
        shortest_stretch = min(team.gather_all(_stretch_bytes(stored, part)))
        hints = MPI.Info.Create(_DIRECT_READ_HINTS if shortest_stretch >= _LONG_STRETCH_BYTES else None)
        cleanup.callback(hints.Free)
        file = MPI.File.Open(comm, _name_for_mpi(python_file), MPI.MODE_RDONLY, hints)

        # Through this view of the file, the proc sees only the values in its own box.
        value_type = MPI.BYTE.Create_contiguous(stored.dtype.itemsize).Commit()
        cleanup.callback(value_type.Free)
        box_type = value_type  # for an empty part, which no subarray can describe
        if part.nnz:
            order = MPI.ORDER_C if stored.order == "C" else MPI.ORDER_FORTRAN
            box_type = value_type.Create_subarray(stored.shape, part.box.lengths, part.box.starts, order).Commit()
            cleanup.callback(box_type.Free)
        file.Set_view(stored.offset, value_type, box_type)

        values = part.flat
        buffer = np.empty(min(_VALUES_PER_READ, part.nnz), stored.dtype)  # the part may have another type than the file
        most_values = max(team.gather_all(part.nnz))  # reads are collective, so every proc makes equally many
        for chunk in chunks(most_values, _VALUES_PER_READ):
            target = values[chunk]
            file.Read_all([buffer.view(np.uint8), target.size, value_type])
            target[:] = buffer[: target.size]
        file.Close()


def write_at(team: Team, comm: MPI.Intracomm, path: str, pieces: Sequence[tuple[int, NDArray[np.uint8]]]) -> str | None:
    """Write each proc's pieces of bytes at their offsets, as `Team.write_at` describes. This is collective."""
    with ExitStack() as cleanup:
        with team.together(), naming_in_errors(path):
            python_file = cleanup.enter_context(open(path, "r+b"))
        file = MPI.File.Open(comm, _name_for_mpi(python_file), MPI.MODE_RDWR)
        cleanup.callback(file.Close)
        try:
            for offset, data in pieces:
                status = MPI.Status()
                file.Write_at(offset, data, status)
                if status.Get_count() != data.size:
                    return "the file system is full, or has failed"
            os.fsync(python_file.fileno())
        except MPI.Exception as error:
            return MPI.Get_error_string(error.Get_error_class())
        except OSError as error:
            return error.strerror
    return None


def _check_readable(file: IO[bytes], stored: RawArray) -> None:
    """Refuse a file that does not hold all of the array, and an array whose lengths MPI cannot count."""
    end_of_array = stored.offset + stored.dtype.itemsize * np.prod(stored.shape)
    if os.fstat(file.fileno()).st_size < end_of_array:
        raise InputError("the file has been cut short")
    if max(stored.shape) >= 2**31:
        raise InputError("several procs can read only modes shorter than 2^31")


def _name_for_mpi(file: IO[bytes]) -> str:
    """Return a name of the open file that has no colon, which MPI would take to end the name of a file system."""
    return f"/proc/self/fd/{file.fileno()}" if ":" in file.name else file.name


def _stretch_bytes(stored: RawArray, part: DensePart) -> float:
    """Return the length of each contiguous stretch of the file that the part holds, or infinity for an empty part."""
    modes = range(len(stored.shape))
    fastest_first = reversed(modes) if stored.order == "C" else modes
    lengths = part.box.lengths
    size = stored.dtype.itemsize
    for mode in fastest_first:
        size *= lengths[mode]
        if lengths[mode] < stored.shape[mode]:
            break
    return size or math.inf
