"""Write and read the segments that are tables of named arrays: models, labels and missing cells.

"ArrayEntry" in docs/protocol.md lists the arrays of each. In this module, `name` is always a segment's name, and `key`
is the name of an array in it.
"""

import json
import math
from collections.abc import Mapping
from ctypes import sizeof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.bridge import layout, segment
from shmbridge.bridge.layout import (
    ELEMENT_TYPES,
    MAX_ARRAY_DIMENSIONS,
    MAX_ARRAYS,
    TYPE_CODES,
    ArrayEntry,
    Kind,
    ModelHeader,
    TableContent,
)
from shmbridge.bridge.names import WriterId
from shmbridge.errors import InputError
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.tensor import Fitted, Labels, Missing, Model, Shape
from shmbridge.tensor.missing import OwnMissing, Unlisted
from shmbridge.tensor.models.tucker import in_three_dimensions

Arrays = dict[str, NDArray[Any]]


def write_model(name: str, model: Fitted) -> None:
    """Create a segment that holds `model` and its report."""
    report = _byte_array(model.report_json().encode())
    arrays = model.arrays() | {"report": report}
    if "stream_state" in arrays:  # A stream's model brings its labels, since no single step has them all.
        arrays["labels"] = _byte_array(model.labels.json())
    _write_table(name, family_of(model).code, arrays)


def begin_model(name: str, model: Model, shapes: Mapping[str, Shape]) -> None:
    """Create a segment with the small arrays and the report of `model`, and room for matrices of these `shapes`.

    Several procs then write their own rows of the matrices, through `writable_arrays`.
    """
    arrays: Arrays = model.small_arrays() | {"report": _byte_array(model.report_json().encode())}
    _write_table(name, family_of(model).code, arrays, blanks=shapes)


def writable_arrays(name: str, model: Fitted) -> Arrays:
    """Return writable views of the arrays in a segment that `begin_model` has created."""
    return _view_arrays(segment.attach(name, writable=True), name, family_of(model).code)


def read_model(name: str) -> Fitted:
    return unwrap_model(segment.attach(name), name)


def unwrap_model(memory: segment.Memory, name: str) -> Fitted:
    """Return the model in `memory`, which maps the segment `name`."""
    header = layout.decode(ModelHeader, memory[: sizeof(ModelHeader)].tobytes(), Kind.MODEL, memory.size, name)
    # If the code is unknown, take any family. Reading the arrays then reports the mismatch.
    family = next((family for family in FAMILIES if family.code == header.family), FAMILIES[0])
    # Views hold their space in /dev/shm for as long as the model lives. Where that space is scarce, copy the arrays.
    if segment.is_worth_keeping_mapped(memory.size):
        arrays = _view_arrays(memory, name, family.code)
    else:
        arrays = _copy_arrays(memory, name, family.code)
    model_type: type[Fitted] = family.model_type
    try:
        report = json.loads(arrays.pop("report").tobytes()) if "report" in arrays else {}
        model = model_type.from_arrays(arrays, report)
        if "labels" in arrays:
            model.labels = Labels.from_json(model.shape, arrays["labels"].tobytes())
        return model
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"segment {name} holds no valid model: {error}") from None


def write_labels(name: str, labels: Labels) -> None:
    _write_table(name, TableContent.LABELS, {"labels": _byte_array(labels.json())})


def read_labels(name: str) -> bytes:
    """Return a segment's labels as JSON. They are not parsed here, since that takes longer than attaching should."""
    arrays = _copy_arrays(segment.attach(name), name, TableContent.LABELS)
    return arrays["labels"].tobytes() if "labels" in arrays else b""


def write_missing(name: str, asked: Missing | None, own: OwnMissing) -> None:
    """Create a segment with the missing cells that a request `asked` for, and those that are the tensor's `own`."""
    missing = own.combined_with(asked)  # The tensor's own cells come first.
    arrays: Arrays = {}
    if missing.cells.size:
        arrays["cells"] = missing.cells
    if missing.boxes.size:
        arrays["boxes"] = missing.boxes
    if missing.unlisted:
        arrays["unlisted"] = np.ones(1, np.uint8)
    if missing.nan:
        arrays["nan"] = np.ones(1, np.uint8)
    if own.cells.size:
        arrays["own_cells"] = np.array([own.cells.shape[1]], np.int64)
    if own.unlisted != Unlisted.ZEROS:
        arrays["own_unlisted"] = _byte_array(own.unlisted.encode())
    _write_table(name, TableContent.MISSING, arrays)


def read_missing(name: str) -> tuple[Missing, OwnMissing]:
    """Return the missing cells that the request asked for, and those that are the tensor's own."""
    arrays = _copy_arrays(segment.attach(name), name, TableContent.MISSING)
    cells = Missing(arrays.get("cells")).cells
    cell_count = cells.shape[1]
    own_count = np.ravel(arrays.get("own_cells", 0)).tolist()  # a list of one number, if the segment is sound
    if len(own_count) != 1 or own_count[0] not in range(cell_count + 1):
        raise InputError(
            f"segment {name}: expected own_cells to count up to {cell_count} cells, found {own_count!r:.80}"
        )
    own_cells, asked_cells = np.hsplit(cells, [int(own_count[0])])

    own_unlisted = Unlisted.ZEROS
    if "own_unlisted" in arrays:
        own_unlisted = Unlisted.named(arrays["own_unlisted"].tobytes().decode(errors="replace"))
    # The flag `unlisted` is also set if the tensor itself says so, and then it is not the request's.
    asks_unlisted = bool(np.any(arrays.get("unlisted", 0))) and own_unlisted != Unlisted.UNKNOWN
    asks_nan = bool(np.any(arrays.get("nan", 0)))
    asked = Missing(asked_cells, arrays.get("boxes", ()), unlisted=asks_unlisted, nan=asks_nan)
    return asked, OwnMissing(own_cells, own_unlisted)


def _byte_array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)


def _write_table(name: str, family: int, arrays: Mapping[str, NDArray[Any]], blanks: Mapping[str, Shape] = {}) -> None:
    """Create a segment that holds `arrays`, followed by float64 zeros in each of the shapes in `blanks`.

    `family` is the code of a family of models, or a TableContent.
    """
    arrays = {key: array.reshape(in_three_dimensions(array.shape)) for key, array in arrays.items()}
    described = [(key, array.dtype, array.shape) for key, array in arrays.items()]
    described += [(key, np.dtype(float), shape) for key, shape in blanks.items()]

    entries = []
    size = sizeof(ModelHeader) + len(described) * sizeof(ArrayEntry)
    for key, dtype, shape in described:
        offset = layout.aligned(size)
        entries.append(ArrayEntry(key.encode(), TYPE_CODES[dtype], len(shape), shape, offset))
        size = offset + dtype.itemsize * math.prod(shape)
    header = ModelHeader(layout.new_header(Kind.MODEL, size, WriterId.of(name)), family, len(entries))
    directory = bytes(header) + b"".join(map(bytes, entries))

    memory = segment.create(name, size)
    memory[: len(directory)] = _byte_array(directory)
    for entry, array in zip(entries, arrays.values(), strict=False):  # The entries of the blanks are left over.
        _view_array(memory, name, entry)[...] = array


def _copy_arrays(memory: segment.Memory, name: str, family: int) -> Arrays:
    """Return copies of a table's arrays by name. Refuse a table whose code is not `family`."""
    return {key: array.copy() for key, array in _view_arrays(memory, name, family).items()}


def _view_arrays(memory: segment.Memory, name: str, family: int) -> Arrays:
    """Return views of a table's arrays by name. Refuse a table whose code is not `family`."""
    directory = memory[: sizeof(ModelHeader) + MAX_ARRAYS * sizeof(ArrayEntry)].tobytes()
    header = layout.decode(ModelHeader, directory, Kind.MODEL, memory.size, name)
    layout.expect(name, "family", int(family), header.family)
    if sizeof(header) + header.arrays * sizeof(ArrayEntry) > len(directory):
        raise InputError(f"segment {name}: expected at most {MAX_ARRAYS} arrays that fit, found {header.arrays}")
    entries = (ArrayEntry * header.arrays).from_buffer_copy(directory, sizeof(header))
    return {entry.name.decode(errors="replace"): _view_array(memory, name, entry) for entry in entries}


def _view_array(memory: segment.Memory, name: str, entry: ArrayEntry) -> NDArray[Any]:
    """Check `entry`, and return a view of the array that it describes."""
    shape = entry.shape[: entry.dimensions]
    if entry.type not in ELEMENT_TYPES or not 1 <= entry.dimensions <= MAX_ARRAY_DIMENSIONS or max(shape) > memory.size:
        raise InputError(f"segment {name}: array {entry.name!r} has type {entry.type} and shape {shape}")
    dtype = ELEMENT_TYPES[entry.type]
    flat = segment.view(memory, name, f"array {entry.name!r}", entry.offset, dtype, math.prod(shape))
    return flat.reshape(shape)
