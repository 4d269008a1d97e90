"""Treat the arrays in an uncompressed ``.npz`` file as ranges of bytes, so that each proc reads or writes its own.

A zip archive keeps one CRC-32 for each whole member. Each proc computes the checksums of its own pieces, and these are
combined into that of the whole, so that no proc needs to see all of the bytes.
"""

import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrays.npy import RawArray
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.reader import Procs
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.tensor import Shape

# A member's local zip header ends with the lengths of its name and of its extra field, which lie before its data.
_LOCAL_HEADER = struct.Struct("<26xHH")

# CRC-32 computes with polynomials over GF(2), and keeps the coefficient of x^k in bit 31 - k.
_CRC_POLYNOMIAL = 0xEDB88320  # the modulus, without its term x^32
_ONE = 1 << 31
_X_TO_THE_8 = 1 << 23


class PieceChecksum(NamedTuple):
    """A PieceChecksum is the CRC-32 of one piece of a member's array, with that piece's place."""

    start: int  # only puts an array's pieces in order, so it may count bytes or elements
    size: int  # in bytes
    crc: int


class Member(NamedTuple):
    """A Member is one uncompressed array in an archive. Its bytes are numpy's header and then the array's data."""

    info: zipfile.ZipInfo
    header: bytes
    array: RawArray

    def crc_of(self, pieces: Iterable[PieceChecksum]) -> int:
        """Return the CRC-32 of the whole member, from `pieces` that make up its array, in any order.

        If the bytes B follow the bytes A, and B has n of them, then crc(AB) = crc(A) * x^(8n) + crc(B), as
        polynomials modulo CRC-32's own.
        """
        crc = zlib.crc32(self.header)
        for piece in sorted(pieces):
            crc = _crc_product(_crc_shift(piece.size), crc) ^ piece.crc
        return crc


def _raw_members(path: str) -> dict[str, Member]:
    """Return the archive's members that can be read as ranges of bytes, by the names that numpy gives them."""
    found = {}
    with open(path, "rb", buffering=0) as file, zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with suppress(ValueError, SyntaxError, TokenError, struct.error):  # These come from a damaged header.
                if member := _raw_member(path, file, info):
                    found[info.filename.removesuffix(".npy")] = member
    return found


def _raw_member(path: str, file: BinaryIO, info: zipfile.ZipInfo) -> Member | None:
    """Locate one member in the open `file`. Return None unless it is an uncompressed, complete array of numbers."""
    file.seek(info.header_offset)
    name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = file.seek(name_bytes + extra_bytes, os.SEEK_CUR)
    if info.compress_type != zipfile.ZIP_STORED or npy.read_magic(file) != (1, 0):
        return None
    shape, is_fortran, dtype = npy.read_array_header_1_0(file)
    array = RawArray(path, shape, dtype, "F" if is_fortran else "C", offset=file.tell())
    header = os.pread(file.fileno(), array.offset - start, start)
    if dtype.kind not in "iuf" or info.file_size != len(header) + dtype.itemsize * np.prod(shape):
        return None
    return Member(info, header, array)


def members_for_all(path: PathLike | None, team: Procs) -> dict[str, Member]:
    """Return the members that can be read as ranges of bytes, in the archive at proc 0's `path`.

    All procs call this together. They get no members unless the file is an archive, and all of them see the same file.
    """
    found: dict[str, Member] = {}
    fingerprint = None
    with suppress(OSError, zipfile.BadZipFile):
        if path and team.proc == 0 and os.path.isfile(path):
            found = _raw_members(os.path.abspath(path))
            fingerprint = _fingerprint(path)
    found, fingerprint = team.broadcast((found, fingerprint))
    if not found:
        return {}
    any_member = next(iter(found.values()))
    sees_another_file = _fingerprint(any_member.array.path) != fingerprint
    return {} if team.any(sees_another_file) else found


def _fingerprint(path: PathLike) -> tuple[int, int] | None:
    """Return a file's size and time of change, or None if it is absent. Every node sees the same values."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None


def read_spans(member: Member, spans: Sequence[tuple[int, int]], team: Procs) -> NDArray[Any]:
    """Read this proc's `spans` of a member's flat array, and return them joined. Each is a start and a stop.

    All procs call this together. Their spans must make up the whole array, whose checksum is then verified.
    """
    stored = member.array
    values = np.empty(sum(stop - start for start, stop in spans), stored.dtype)
    own_pieces = []
    filled = 0
    with team.together(), naming_in_errors(stored.path), open(stored.path, "rb") as file:
        for start, stop in spans:
            target = values[filled : filled + stop - start].view(np.uint8).data
            filled += stop - start
            file.seek(stored.offset + start * values.itemsize)
            size = file.readinto(target) if start < stop else 0
            own_pieces.append(PieceChecksum(start, size, zlib.crc32(target)))
    all_pieces = list(chain.from_iterable(team.gather(own_pieces)))
    if team.on_first(lambda: member.crc_of(all_pieces) != member.info.CRC):
        raise InputError(f"{stored.path}: Bad CRC-32 for file {member.info.filename!r}")
    return values


def planned(path: str, shapes: Mapping[str, Shape]) -> list[Member]:
    """Lay out float64 arrays of these names and `shapes` at the start of a new archive. Nothing is written.

    Each member says where its data go. Once the procs have written those, call `complete`.
    """
    dtype = np.dtype(float)
    members = []
    end = 0
    for name, shape in shapes.items():
        header = _npy_header(shape, dtype)
        info = zipfile.ZipInfo(f"{name}.npy")
        info.file_size = len(header) + dtype.itemsize * math.prod(shape)
        info.compress_size = info.file_size
        info.header_offset = end
        info.CRC = 0  # `complete` fills this in.
        info.external_attr = 0o600 << 16  # the permissions that zipfile gives a member
        start = end + len(info.FileHeader(zip64=True))
        members.append(Member(info, header, RawArray(path, shape, dtype, "C", offset=start + len(header))))
        end = start + info.file_size
    return members


def _npy_header(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    """Return numpy's header for an array in C order."""
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def complete(file: BinaryIO, written: Mapping[Member, Iterable[PieceChecksum]], others: Mapping[str, Any]) -> None:
    """Make `file` a valid archive, once the data of the `planned` members are in it.

    `written` gives the pieces of each such member. Write their headers, append the arrays in `others`, and end with
    the zip directory.
    """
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
def _crc_shift(size: int) -> int:
    """Return x^(8 * size) modulo CRC-32's polynomial, by repeated squaring."""
    result = _ONE
    power = _X_TO_THE_8
    while size:
        if size % 2:
            result = _crc_product(result, power)
        power = _crc_product(power, power)
        size //= 2
    return result


def _crc_product(a: int, b: int) -> int:
    """Return the product of the polynomials `a` and `b` over GF(2), modulo CRC-32's polynomial."""
    product = 0
    for bit in reversed(range(32)):  # from the lowest power of `a` to the highest
        if (a >> bit) & 1:
            product ^= b
        # Multiply b by x, and reduce it if that gives a term x^32.
        overflows = b & 1
        b >>= 1
        if overflows:
            b ^= _CRC_POLYNOMIAL
    return product
