"""Check that a classic NetCDF file is as long as its header declares.

The NetCDF library does not check this, and reads zeros beyond the end of a file that was cut short.

One dimension of a file may be unlimited. A variable with that dimension is stored a slice at a time, and one slice of
each such variable makes up a *record*.
"""

import math
import os
from typing import BinaryIO, NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike

# This gives the bytes of one value by the code of its type: byte, char, short, int, float and double, and then the
# unsigned byte, short and int, and the signed and unsigned int64.
_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))
_WORD_BYTES = 4  # Tags and type codes have this size, and everything else is padded to a multiple of it.


class _Extent(NamedTuple):
    """An _Extent is the range of bytes that holds a variable's data, or its slice of the first record."""

    start: int
    size: int
    has_records: bool


class _Header:
    """A _Header parses a file's header, in the order of the format's grammar, and keeps what gives the file's size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_size = os.fstat(file.fileno()).st_size
        version = file.read(4)[3]  # It follows the letters CDF.
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        self.record_count = self._read_count()
        self._dimension_lengths = [self._read_dimension() for _ in range(self._read_list_length())]
        self._skip_attributes()
        self.extents = [self._read_variable() for _ in range(self._read_list_length())]

    def _require(self, size: int) -> None:
        """Refuse the file unless `size` more bytes follow."""
        if self._file.tell() + size > self.file_size:
            raise InputError("this NetCDF file is cut short: it ends inside its header")

    def _read_integer(self, size: int) -> int:
        self._require(size)
        return int.from_bytes(self._file.read(size), "big")

    def _read_count(self) -> int:
        return self._read_integer(self._count_bytes)

    def _read_item_bytes(self) -> int:
        """Read the code of a type, and return the bytes of one value of that type."""
        return _TYPE_BYTES[self._read_integer(_WORD_BYTES)]

    def _skip(self, size: int) -> None:
        """Skip `size` bytes and their padding."""
        self._require(_padded(size))
        self._file.seek(_padded(size), os.SEEK_CUR)

    def _skip_name(self) -> None:
        self._skip(self._read_count())

    def _read_list_length(self) -> int:
        """Read the beginning of a list of dimensions, attributes or variables, and return how many follow."""
        self._skip(_WORD_BYTES)  # the tag, which says what the list holds
        return self._read_count()

    def _read_dimension(self) -> int:
        """Return the length of the next dimension, which is 0 for the unlimited one."""
        self._skip_name()
        return self._read_count()

    def _skip_attributes(self) -> None:
        for _ in range(self._read_list_length()):
            self._skip_name()
            item_bytes = self._read_item_bytes()
            self._skip(item_bytes * self._read_count())

    def _read_variable(self) -> _Extent:
        self._skip_name()
        order = self._read_count()
        shape = [self._dimension_lengths[self._read_count()] for _ in range(order)]
        self._skip_attributes()
        item_bytes = self._read_item_bytes()
        self._read_count()  # The declared size is of no use, since it overflows at 4 GiB.
        start = self._read_integer(self._offset_bytes)
        fixed_lengths = [length for length in shape if length]
        return _Extent(start, item_bytes * math.prod(fixed_lengths), has_records=0 in shape)


def check_complete(path: PathLike) -> None:
    """Refuse a file that ends before the last value that its header declares."""
    with open(path, "rb") as file:
        try:
            header = _Header(file)
        except LookupError:
            raise InputError("the header of this NetCDF file is damaged") from None
    needed = _declared_size(header)
    if needed > header.file_size:
        raise InputError(f"this NetCDF file is cut short: it declares {needed:,} bytes, and has {header.file_size:,}")


def _declared_size(header: _Header) -> int:
    """Return the offset at which the last value of any variable ends."""
    slice_sizes = [extent.size for extent in header.extents if extent.has_records]
    # The slices in a record are padded, unless there is only one.
    record_bytes = slice_sizes[0] if len(slice_sizes) == 1 else sum(map(_padded, slice_sizes))
    ends = []
    for extent in header.extents:
        if not extent.has_records:
            ends.append(extent.start + extent.size)
        elif header.record_count:
            ends.append(extent.start + (header.record_count - 1) * record_bytes + extent.size)
    return max(ends, default=0)


def _padded(size: int) -> int:
    """Round `size` up to whole words."""
    return size + -size % _WORD_BYTES
