"""The arrays of a plain ``.npz`` file as ranges of its bytes, which several procs can read or write apart."""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.npy import RawArray
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.reader import Procs
from shmbridge.formats.text.blocks import blaming
from shmbridge.tensor import Shape

_NAME_LENGTHS = struct.Struct("<26xHH")  # in a member's own header
_POLYNOMIAL = 0xEDB88320  # CRC-32's, with the lowest power in the highest bit


class Checked(NamedTuple):
    """Some of a member's bytes."""

    start: int
    size: int
    crc: int


class Member(NamedTuple):
    info: zipfile.ZipInfo
    header: bytes  # numpy's
    array: RawArray

    def crc_of(self, pieces: Iterable[Checked]) -> int:
        """From pieces that make up its array."""
        crc = zlib.crc32(self.header)
        for piece in sorted(pieces):
            crc = _times(_shift_by(piece.size), crc) ^ piece.crc
        return crc


def _raw_members(path: str) -> dict[str, Member]:
    """By the names that numpy gives them. Those of other kinds are left out."""
    found = {}
    with open(path, "rb", buffering=0) as file, zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with suppress(ValueError, SyntaxError, TokenError, struct.error):
                file.seek(info.header_offset)
                start = file.seek(sum(_NAME_LENGTHS.unpack(file.read(_NAME_LENGTHS.size))), os.SEEK_CUR)
                if info.compress_type == zipfile.ZIP_STORED and npy.read_magic(file) == (1, 0):
                    shape, is_fortran, dtype = npy.read_array_header_1_0(file)
                    array = RawArray(path, shape, dtype, "F" if is_fortran else "C", file.tell())
                    header = os.pread(file.fileno(), array.offset - start, start)
                    if dtype.kind in "iuf" and info.file_size == len(header) + dtype.itemsize * np.prod(shape):
                        found[info.filename.removesuffix(".npy")] = Member(info, header, array)
    return found


def members_for_all(path: PathLike | None, team: Procs) -> dict[str, Member]:
    """Those of proc 0's `path`, if that is an archive which every proc can read."""
    found, status = {}, None
    with suppress(OSError, zipfile.BadZipFile):
        if path and not team.proc and os.path.isfile(path):
            found, status = _raw_members(os.path.abspath(path)), _identity(path)
    found, status = team.broadcast((found, status))
    return {} if not found or team.any(_identity(next(iter(found.values())).array.path) != status) else found


def _identity(path: PathLike) -> tuple[int, int] | None:
    """As every node sees it."""
    with suppress(OSError):
        return (status := os.stat(path)).st_size, status.st_mtime_ns
    return None


def read_spans(member: Member, spans: Sequence[tuple[int, int]], team: Procs) -> NDArray[Any]:
    """This proc's `spans` of the flat array, joined. All procs' spans make up the whole, whose checksum is verified."""
    raw, pieces = member.array, []
    values = np.empty(sum(stop - start for start, stop in spans), raw.dtype)
    with team.together(), blaming(raw.path), open(raw.path, "rb") as file:
        for (start, stop), out in zip(spans, np.split(values, np.cumsum([b - a for a, b in spans])), strict=False):
            file.seek(raw.offset + start * values.itemsize)
            size = file.readinto(out.view(np.uint8).data) if start < stop else 0
            pieces.append(Checked(start, size, zlib.crc32(out.view(np.uint8).data)))
    everyones = [piece for theirs in team.gather(pieces) for piece in theirs]
    if team.on_first(lambda: member.crc_of(everyones) != member.info.CRC):
        raise InputError(f"{raw.path}: Bad CRC-32 for file {member.info.filename!r}")
    return values


def planned(path: str, shapes: Mapping[str, Shape]) -> list[Member]:
    """Matrices of float64, at the start of a new archive."""
    members, end = [], 0
    for name, shape in shapes.items():
        npy.write_array_header_1_0(
            text := io.BytesIO(), {"descr": np.dtype(float).str, "fortran_order": False, "shape": shape}
        )
        info, header = zipfile.ZipInfo(f"{name}.npy"), text.getvalue()
        info.file_size = info.compress_size = len(header) + 8 * shape[0] * shape[1]
        info.header_offset, info.CRC, info.external_attr = end, 0, 0o600 << 16
        start = end + len(info.FileHeader(zip64=True))
        members.append(Member(info, header, RawArray(path, shape, np.dtype(float), "C", start + len(header))))
        end = start + info.file_size
    return members


def complete(file: BinaryIO, written: Mapping[Member, Iterable[Checked]], others: Mapping[str, Any]) -> None:
    """Make an archive around the `planned` arrays, once they are written."""
    for member, pieces in written.items():
        member.info.CRC = member.crc_of(pieces)
        file.seek(member.info.header_offset)
        file.write(member.info.FileHeader(zip64=True) + member.header)
        file.seek(member.info.file_size - len(member.header), os.SEEK_CUR)
    with zipfile.ZipFile(file, "w") as archive:
        archive.filelist += [member.info for member in written]
        for name, value in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                npy.write_array(stream, np.asarray(value), allow_pickle=False)


@lru_cache
def _shift_by(size: int) -> int:
    """What multiplies a checksum when so many bytes follow: x to the power of their bits."""
    result, power = 1 << 31, 1 << 23
    while size:
        result = _times(result, power) if size % 2 else result
        size, power = size // 2, _times(power, power)
    return result


def _times(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
