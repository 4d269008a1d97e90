"""Model segments, for results and initial guesses: a table of named arrays."""

import json
import math
from ctypes import sizeof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.bridge import segment
from shmbridge.bridge.layout import (
    ELEMENT_TYPES,
    MAX_ARRAYS,
    TYPE_CODES,
    ArrayEntry,
    Kind,
    ModelHeader,
    aligned,
    decode,
    expect,
    new_header,
)
from shmbridge.bridge.names import Home
from shmbridge.errors import InputError
from shmbridge.tensor.model import Model

CP_FAMILY = 1


def write_model(name: str, model: Model) -> None:
    arrays: dict[str, NDArray[Any]] = {**model.arrays()}
    arrays["report"] = np.frombuffer(model.report_json().encode(), np.uint8)
    entries, size = [], sizeof(ModelHeader) + len(arrays) * sizeof(ArrayEntry)
    for key, array in arrays.items():
        entries.append(ArrayEntry(key.encode(), TYPE_CODES[array.dtype], array.ndim, array.shape, aligned(size)))
        size = aligned(size) + array.nbytes
    header = ModelHeader(new_header(Kind.MODEL, size, Home.of(name)), CP_FAMILY, len(entries))
    table = bytes(header) + b"".join(map(bytes, entries))
    memory = segment.create(name, size)
    memory[: len(table)] = np.frombuffer(table, np.uint8)
    for entry, array in zip(entries, arrays.values(), strict=True):
        _array(memory, name, entry)[...] = array


def read_model(name: str) -> Model:
    """A private copy, so that the segment's space can be given back."""
    return unwrap_model(segment.attach(name), name)


def unwrap_model(memory: segment.Memory, name: str) -> Model:
    table = memory[: sizeof(ModelHeader) + MAX_ARRAYS * sizeof(ArrayEntry)].tobytes()
    header = decode(ModelHeader, table, Kind.MODEL, memory.size, name)
    expect(name, "model family", CP_FAMILY, header.family)
    if sizeof(header) + header.arrays * sizeof(ArrayEntry) > len(table):
        raise InputError(f"segment {name}: expected at most {MAX_ARRAYS} arrays that fit, found {header.arrays}")
    entries = (ArrayEntry * header.arrays).from_buffer_copy(table, sizeof(header))
    arrays = {entry.name.decode(errors="replace"): _array(memory, name, entry) for entry in entries}
    try:
        report = json.loads(arrays.pop("report").tobytes()) if "report" in arrays else {}
        return Model.from_arrays({key: array.copy() for key, array in arrays.items()}, report)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"segment {name} holds no valid model: {error}") from None


def _array(memory: segment.Memory, name: str, entry: ArrayEntry) -> NDArray[Any]:
    shape = entry.shape[: entry.dimensions]
    if entry.type not in ELEMENT_TYPES or not 1 <= entry.dimensions <= 3 or max(shape) > memory.size:
        raise InputError(f"segment {name}: array {entry.name!r} has type {entry.type} and shape {shape}")
    flat = segment.view(
        memory, name, f"array {entry.name!r}", entry.offset, ELEMENT_TYPES[entry.type], math.prod(shape)
    )
    return flat.reshape(shape)
