"""Part segments: a header, any coordinates, and the values."""

import math
from collections.abc import Sequence
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmbridge.bridge import segment
from shmbridge.bridge.layout import (
    ELEMENT_TYPES,
    TYPE_CODES,
    Kind,
    PartHeader,
    Storage,
    aligned,
    decode,
    new_header,
)
from shmbridge.bridge.names import Home
from shmbridge.errors import InputError
from shmbridge.tensor import Box, DensePart, Part
from shmbridge.tensor.boxes.box import MAX_MODES

_DENSE = {"C": Storage.DENSE_C, "F": Storage.DENSE_FORTRAN}
_PADDED = {"C": Storage.PADDED_C, "F": Storage.PADDED_FORTRAN}


@dataclass(frozen=True)
class PartLayout:
    """How a producer stores its parts."""

    index_dtype: DTypeLike
    value_dtype: DTypeLike = np.float64
    base: int = 0
    interleaved: bool = False  # nnz x modes in memory
    sorted_by: tuple[int, ...] | None = None
    dense: str | None = None  # "C" or "F"; then there are no coordinates
    ghosts: tuple[int, ...] = ()  # cells on each side of a dense part, by mode

    def header(self, box: Box, nnz: int) -> PartHeader:
        """Everything but the common header, of which only the size is set."""
        index, value = np.dtype(self.index_dtype), np.dtype(self.value_dtype)
        sparse = Storage.NNZ_BY_MODES if self.interleaved else Storage.MODES_BY_NNZ
        header = PartHeader(
            storage=(_PADDED if any(self.ghosts) else _DENSE)[self.dense] if self.dense else sparse,
            index_type=TYPE_CODES.get(index, 0),
            value_type=TYPE_CODES.get(value, 0),
            order=len(box),
            sorted=self.sorted_by is not None,
            sorted_by=self.sorted_by or (),
            base=self.base,
            nnz=nnz,
            starts=box.starts,
            stops=box.stops,
            ghosts=self.ghosts,
            coords_offset=aligned(sizeof(PartHeader)),
        )
        header.values_offset = aligned(header.coords_offset + nnz * len(box) * index.itemsize * (not self.dense))
        stored = math.prod(_padded(box, self.ghosts)) if any(self.ghosts) else nnz
        header.header.size = header.values_offset + stored * value.itemsize
        return header

    def check(self, boxes: list[Box]) -> None:
        index, value = np.dtype(self.index_dtype), np.dtype(self.value_dtype)
        if not (_is_index_type(index) and _is_value_type(value)):
            raise InputError(f"parts hold 32- or 64-bit integers and floats, found {index} indices and {value} values")
        if self.dense is not None and (self.dense not in _DENSE or self.interleaved or self.sorted_by):
            raise InputError(
                f"dense parts are in order 'C' or 'F', and neither interleaved nor sorted; found {self.dense!r}"
            )
        if any(self.ghosts) and not self.dense:
            raise InputError("only dense parts have ghosts")
        limits = np.iinfo(index.name)
        for box in boxes:
            if box.cells and not limits.min <= min(box.starts) <= max(box.stops) - 1 <= limits.max:
                raise InputError(f"{index} cannot hold the indices of box {box}")
            if any(self.ghosts) and len(self.ghosts) != len(box):
                raise InputError(f"ghosts is one number, or one for each of the {len(box)} modes; found {self.ghosts}")
            if self.sorted_by is not None and sorted(self.sorted_by) != list(range(len(box))):
                raise InputError(f"sorted_by must list each of the {len(box)} modes once, found {self.sorted_by}")


def create_part(name: str, header: PartHeader) -> Part | DensePart:
    """A new segment, as writable views."""
    header.header = new_header(Kind.PART, header.header.size, Home.of(name))
    memory = segment.create(name, header.header.size)
    memory[: sizeof(header)] = np.frombuffer(bytes(header), np.uint8)
    return wrap_part(memory, name)


def wrap_part(memory: segment.Memory, name: str) -> Part | DensePart:
    """Views of a mapped segment. The checks take no longer for a larger part."""
    header = decode(PartHeader, memory[: sizeof(PartHeader)].tobytes(), Kind.PART, memory.size, name)
    order, nnz = header.order, header.nnz
    index, value = ELEMENT_TYPES.get(header.index_type), ELEMENT_TYPES.get(header.value_type)
    if not min(Storage) <= header.storage <= max(Storage):
        raise InputError(f"segment {name}: expected a storage from 1 to 6, found {header.storage}")
    if not 1 <= order <= MAX_MODES:
        raise InputError(f"segment {name}: expected 1 to {MAX_MODES} modes, found {order}")
    box = Box(zip(header.starts[:order], header.stops[:order], strict=True))
    if header.storage >= Storage.DENSE_C:
        return _wrap_dense(memory, name, header, box)
    if index is None or value is None or not (_is_index_type(index) and _is_value_type(value)):
        found = f"{header.index_type} and {header.value_type}"
        raise InputError(f"segment {name}: expected index type 1 to 4 and value type 5 or 6, found {found}")
    sorted_by = tuple(header.sorted_by[:order]) if header.sorted else None
    if sorted_by and sorted(sorted_by) != list(range(order)):
        raise InputError(f"segment {name}: expected each mode once in the sort order, found {sorted_by}")

    coords = segment.view(memory, name, "coordinates", header.coords_offset, index, order * nnz)
    values = segment.view(memory, name, "values", header.values_offset, value, nnz)
    if np.may_share_memory(coords, values) or min(header.coords_offset, header.values_offset) < sizeof(PartHeader):
        raise InputError(f"segment {name}: expected the header, coordinates and values apart, found them overlapping")
    coords = coords.reshape(nnz, order).T if header.storage == Storage.NNZ_BY_MODES else coords.reshape(order, nnz)
    return Part(coords, values, box, header.base, sorted_by)


def _wrap_dense(memory: segment.Memory, name: str, header: PartHeader, box: Box) -> DensePart:
    if (value := ELEMENT_TYPES.get(header.value_type)) is None or not _is_value_type(value):
        raise InputError(f"segment {name}: expected value type 5 or 6, found {header.value_type}")
    if not all(0 <= length < 2**48 for length in box.lengths) or header.nnz != box.cells:
        raise InputError(f"segment {name}: expected a value for each cell of the box {box}, found {header.nnz}")
    if header.values_offset < sizeof(PartHeader):
        raise InputError(f"segment {name}: expected the header and the values apart, found them overlapping")
    ghosts = header.ghosts[: len(box)] if header.storage in _PADDED.values() else [0] * len(box)
    lengths, is_c = _padded(box, ghosts), header.storage in (_DENSE["C"], _PADDED["C"])
    cells = segment.view(memory, name, "values", header.values_offset, value, math.prod(lengths))
    cells = cells.reshape(lengths, order="C" if is_c else "F")
    interior = tuple(slice(count, count + length) for count, length in zip(ghosts, box.lengths, strict=True))
    return DensePart(cells[interior], box, header.base, cells if any(ghosts) else None)


def _padded(box: Box, ghosts: Sequence[int]) -> list[int]:
    return [length + 2 * count for length, count in zip(box.lengths, ghosts, strict=True)]


def _is_index_type(dtype: np.dtype[Any]) -> bool:
    return dtype in TYPE_CODES and dtype.kind in "iu" and dtype.itemsize >= 4


def _is_value_type(dtype: np.dtype[Any]) -> bool:
    return dtype in TYPE_CODES and dtype.kind == "f"
