"""Create and view the segments of parts. Each holds a header, any coordinates, the values, and any cell weights."""

import math
from collections.abc import Sequence
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmbridge.bridge import segment
from shmbridge.bridge.layout import (
    CELL_WEIGHTS,
    ELEMENT_TYPES,
    TYPE_CODES,
    Kind,
    PartHeader,
    Storage,
    aligned,
    decode,
    new_header,
)
from shmbridge.bridge.names import WriterId
from shmbridge.errors import InputError
from shmbridge.tensor import Box, DensePart, Part
from shmbridge.tensor.boxes.box import MAX_MODES

# These give the storage of a dense part by numpy's name for its order, without ghost cells and with them.
_DENSE = {"C": Storage.DENSE_C, "F": Storage.DENSE_FORTRAN}
_PADDED = {"C": Storage.PADDED_C, "F": Storage.PADDED_FORTRAN}

_MAX_DENSE_LENGTH = 2**48  # No address space holds so long a mode, so only a corrupt header declares one.


@dataclass(frozen=True)
class PartLayout:
    """A PartLayout says how a producer stores its parts."""

    index_dtype: DTypeLike
    value_dtype: DTypeLike = np.float64
    base: int = 0  # the first index of every mode
    interleaved: bool = False  # whether coordinates lie in memory as nnz x modes, and not as modes x nnz
    sorted_by: tuple[int, ...] | None = None  # if the entries are sorted, the modes from the slowest to the fastest
    dense: str | None = None  # "C" or "F" for the order of dense parts, which have no coordinates
    ghosts: tuple[int, ...] = ()  # for each mode, how many cells a dense part has on either side of its box
    has_weights: bool = False  # whether an array of cell weights follows the values

    def _storage(self) -> Storage:
        if not self.dense:
            return Storage.NNZ_BY_MODES if self.interleaved else Storage.MODES_BY_NNZ
        return _PADDED[self.dense] if any(self.ghosts) else _DENSE[self.dense]

    def header(self, box: Box, nnz: int) -> PartHeader:
        """Return the header for a part with `nnz` entries in `box`. In its common header, only the size is set."""
        index = np.dtype(self.index_dtype)
        value = np.dtype(self.value_dtype)
        header = PartHeader(
            storage=self._storage() | (CELL_WEIGHTS if self.has_weights else 0),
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
        coords_bytes = 0 if self.dense else nnz * len(box) * index.itemsize
        header.values_offset = aligned(header.coords_offset + coords_bytes)
        value_count = math.prod(_lengths_with_ghosts(box, self.ghosts)) if any(self.ghosts) else nnz
        array_bytes = value_count * value.itemsize
        last_offset = _weights_offset(header, array_bytes) if self.has_weights else header.values_offset
        header.header.size = last_offset + array_bytes
        return header

    def check(self, boxes: list[Box]) -> None:
        """Raise InputError unless parts with these boxes can have this layout."""
        index = np.dtype(self.index_dtype)
        value = np.dtype(self.value_dtype)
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
    """Create the segment `name` with this header, and return a part whose arrays are writable views of it."""
    header.header = new_header(Kind.PART, header.header.size, WriterId.of(name))
    memory = segment.create(name, header.header.size)
    memory[: sizeof(header)] = np.frombuffer(bytes(header), np.uint8)
    part = wrap_part(memory, name)
    if part.cell_weights is not None:  # A weight that the producer forgets must count once, and not hide its cell.
        part.cell_weights[...] = 1
    return part


def wrap_part(memory: segment.Memory, name: str) -> Part | DensePart:
    """Return a part whose arrays are views of `memory`, which maps the segment `name`.

    Only the header is checked, so this takes no longer for a larger part.
    """
    header = decode(PartHeader, memory[: sizeof(PartHeader)].tobytes(), Kind.PART, memory.size, name)
    order = header.order
    if not min(Storage) <= _storage_of(header) <= max(Storage):
        raise InputError(
            f"segment {name}: expected a storage from 1 to 6, or with cell weights from 17 to 22, "
            f"found {header.storage}"
        )
    if not 1 <= order <= MAX_MODES:
        raise InputError(f"segment {name}: expected 1 to {MAX_MODES} modes, found {order}")
    box = Box(zip(header.starts[:order], header.stops[:order], strict=True))
    if _storage_of(header) >= Storage.DENSE_C:
        return _wrap_dense(memory, name, header, box)
    return _wrap_sparse(memory, name, header, box)


def _wrap_sparse(memory: segment.Memory, name: str, header: PartHeader, box: Box) -> Part:
    """Check the fields that describe a sparse part, and return views of its coordinates, values and any weights."""
    order = header.order
    nnz = header.nnz
    index = ELEMENT_TYPES.get(header.index_type)
    value = ELEMENT_TYPES.get(header.value_type)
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
    weights = _weights_after(values, memory, name, header)
    if weights is not None and np.may_share_memory(coords, weights):
        raise InputError(f"segment {name}: expected the coordinates and cell weights apart, found them overlapping")
    is_interleaved = _storage_of(header) == Storage.NNZ_BY_MODES
    coords = coords.reshape(nnz, order).T if is_interleaved else coords.reshape(order, nnz)
    return Part(coords, values, box, header.base, sorted_by, weights)


def _wrap_dense(memory: segment.Memory, name: str, header: PartHeader, box: Box) -> DensePart:
    """Check the fields that describe a dense part, and return views of its cells without and with any ghosts."""
    value = ELEMENT_TYPES.get(header.value_type)
    if value is None or not _is_value_type(value):
        raise InputError(f"segment {name}: expected value type 5 or 6, found {header.value_type}")
    if not all(0 <= length < _MAX_DENSE_LENGTH for length in box.lengths) or header.nnz != box.cells:
        raise InputError(f"segment {name}: expected a value for each cell of the box {box}, found {header.nnz}")
    if header.values_offset < sizeof(PartHeader):
        raise InputError(f"segment {name}: expected the header and the values apart, found them overlapping")
    storage = _storage_of(header)
    ghosts = header.ghosts[: len(box)] if storage in _PADDED.values() else [0] * len(box)
    lengths = _lengths_with_ghosts(box, ghosts)
    is_c_order = storage in (Storage.DENSE_C, Storage.PADDED_C)
    cells = segment.view(memory, name, "values", header.values_offset, value, math.prod(lengths))
    cells = cells.reshape(lengths, order="C" if is_c_order else "F")
    interior = tuple(slice(count, count + length) for count, length in zip(ghosts, box.lengths, strict=True))
    weights = _weights_after(cells, memory, name, header)
    if weights is not None:
        weights = weights.reshape(lengths, order="C" if is_c_order else "F")[interior]
    return DensePart(cells[interior], box, header.base, cells if any(ghosts) else None, weights)


def _storage_of(header: PartHeader) -> int:
    """Return the code of the part's storage, without the flag for cell weights."""
    return int(header.storage & ~CELL_WEIGHTS)


def _weights_offset(header: PartHeader, values_bytes: int) -> int:
    return aligned(header.values_offset + values_bytes)


def _weights_after(values: NDArray[Any], memory: segment.Memory, name: str, header: PartHeader) -> NDArray[Any] | None:
    """Return a flat view of the cell weights that follow all of the part's `values`, or None if it has none."""
    if not header.storage & CELL_WEIGHTS:
        return None
    offset = _weights_offset(header, values.nbytes)
    return segment.view(memory, name, "cell weights", offset, values.dtype, values.size)


def _lengths_with_ghosts(box: Box, ghosts: Sequence[int]) -> list[int]:
    return [length + 2 * count for length, count in zip(box.lengths, ghosts, strict=True)]


def _is_index_type(dtype: np.dtype[Any]) -> bool:
    return dtype in TYPE_CODES and dtype.kind in "iu" and dtype.itemsize >= 4


def _is_value_type(dtype: np.dtype[Any]) -> bool:
    return dtype in TYPE_CODES and dtype.kind == "f"
