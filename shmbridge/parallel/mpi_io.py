"""Each proc's piece of a file, by MPI-IO. Importing this module starts MPI."""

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
from shmbridge.formats.text.blocks import blaming
from shmbridge.parallel.team import Team
from shmbridge.tensor import DensePart

_CHUNK = 1 << 20  # values at a time, which bounds the buffers and keeps counts small

# ROMIO gathers the procs' scattered pieces into large reads. For pieces this long, that only adds copies and waits.
LONG_RUN, _DIRECT = 1 << 15, {"romio_cb_read": "disable", "romio_ds_read": "disable"}


def read_part(team: Team, comm: MPI.Intracomm, stored: RawArray, part: DensePart) -> None:
    with ExitStack() as held:
        with team.together(), blaming(stored.path):
            plain = held.enter_context(open(stored.path, "rb"))
            if os.fstat(plain.fileno()).st_size < stored.offset + stored.dtype.itemsize * np.prod(stored.shape):
                raise InputError("the file has been cut short")
            if max(stored.shape) >= 2**31:
                raise InputError("several procs can read only modes shorter than 2^31")
        hints = MPI.Info.Create(_DIRECT if min(team.gather_all(_run_bytes(stored, part))) >= LONG_RUN else None)
        held.callback(hints.Free)
        file = MPI.File.Open(comm, _name_of(plain), MPI.MODE_RDONLY, hints)
        value = view = MPI.BYTE.Create_contiguous(stored.dtype.itemsize).Commit()
        held.callback(value.Free)
        if part.nnz:
            order = MPI.ORDER_C if stored.order == "C" else MPI.ORDER_FORTRAN
            view = value.Create_subarray(stored.shape, part.box.lengths, part.box.starts, order).Commit()
            held.callback(view.Free)
        file.Set_view(stored.offset, value, view)
        values, buffer = part.flat, np.empty(min(_CHUNK, part.nnz), stored.dtype)
        for start in range(0, max(team.gather_all(part.nnz)), _CHUNK):
            target = values[start : start + _CHUNK]
            file.Read_all([buffer.view(np.uint8), target.size, value])
            target[:] = buffer[: target.size]
        file.Close()


def write_at(team: Team, comm: MPI.Intracomm, path: str, pieces: Sequence[tuple[int, NDArray[np.uint8]]]) -> str | None:
    with ExitStack() as held:
        with team.together(), blaming(path):
            plain = held.enter_context(open(path, "r+b"))
        file = MPI.File.Open(comm, _name_of(plain), MPI.MODE_RDWR)
        held.callback(file.Close)
        try:
            for offset, data in pieces:
                file.Write_at(offset, data, status := MPI.Status())
                if status.Get_count() != data.size:
                    return "the file system is full, or has failed"
            os.fsync(plain.fileno())
        except MPI.Exception as error:
            return MPI.Get_error_string(error.Get_error_class())
        except OSError as error:
            return error.strerror
    return None


def _name_of(file: IO[bytes]) -> str:
    """MPI takes a colon to end the name of a file system."""
    return f"/proc/self/fd/{file.fileno()}" if ":" in file.name else file.name


def _run_bytes(stored: RawArray, part: DensePart) -> float:
    """Of each stretch of the file that the part holds."""
    size = stored.dtype.itemsize
    for length, whole in list(zip(part.box.lengths, stored.shape, strict=True))[:: -1 if stored.order == "C" else 1]:
        size *= length
        if length < whole:
            break
    return size or math.inf
