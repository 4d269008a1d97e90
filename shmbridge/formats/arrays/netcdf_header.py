"""How long a classic NetCDF file must be. The library does not tell, and reads zeros beyond the end of one."""

import math
import os
from typing import BinaryIO, NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike

_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))  # by the code of each type


class _Extent(NamedTuple):
    """Where a variable's data lie. Of one that has records, this is the first."""

    start: int
    size: int
    has_records: bool


class _Header:
    """Reads the fields in the order of the format's grammar."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_size = os.fstat(file.fileno()).st_size
        version = file.read(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        self.records = self._count()
        self._lengths = [self._dimension() for _ in self._list()]
        self._skip_attributes()
        self.extents = [self._variable() for _ in self._list()]

    def _require(self, size: int) -> None:
        if self._file.tell() + size > self.file_size:
            raise InputError("this NetCDF file is cut short: it ends inside its header")

    def _integer(self, size: int) -> int:
        self._require(size)
        return int.from_bytes(self._file.read(size), "big")

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _skip(self, size: int) -> None:
        self._require(_padded(size))
        self._file.seek(_padded(size), os.SEEK_CUR)

    def _list(self) -> range:
        self._skip(4)  # the tag
        return range(self._count())

    def _dimension(self) -> int:
        self._skip(self._count())  # the name
        return self._count()

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())  # the name
            item_bytes = _TYPE_BYTES[self._integer(4)]
            self._skip(item_bytes * self._count())

    def _variable(self) -> _Extent:
        self._skip(self._count())  # the name
        shape = [self._lengths[self._count()] for _ in range(self._count())]
        self._skip_attributes()
        item_bytes = _TYPE_BYTES[self._integer(4)]
        self._count()  # the size, which overflows at 4 GiB
        start = self._integer(self._offset_bytes)
        # The dimension of the records has the length 0 here.
        return _Extent(start, item_bytes * math.prod(filter(None, shape)), has_records=0 in shape)


def check_complete(path: PathLike) -> None:
    """Refuse a file that ends before the last value that its header declares."""
    with open(path, "rb") as file:
        try:
            header = _Header(file)
        except LookupError:
            raise InputError("the header of this NetCDF file is damaged") from None
    sizes = [extent.size for extent in header.extents if extent.has_records]
    record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))  # a lone variable is not padded
    ends = [
        extent.start + extent.size + (record_bytes * (header.records - 1) if extent.has_records else 0)
        for extent in header.extents
        if header.records or not extent.has_records
    ]
    if (needed := max(ends, default=0)) > header.file_size:
        raise InputError(f"this NetCDF file is cut short: it declares {needed:,} bytes, and has {header.file_size:,}")


def _padded(size: int) -> int:
    return size + -size % 4
