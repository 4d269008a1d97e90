"""Segments that are a table of named arrays: models, labels and missing cells."""

import json
import math
from collections.abc import Mapping
from ctypes import sizeof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.bridge import layout, segment
from shmbridge.bridge.layout import ELEMENT_TYPES, MAX_ARRAYS, TYPE_CODES, ArrayEntry, Extra, Kind, ModelHeader
from shmbridge.bridge.names import Home
from shmbridge.errors import InputError
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.tensor import Fitted, Labels, Missing, Model, Shape
from shmbridge.tensor.missing import OwnMissing, Unlisted
from shmbridge.tensor.models.tucker import in_three_dimensions

Arrays = dict[str, NDArray[Any]]


def write_model(name: str, model: Fitted) -> None:
    """A stream's model has its labels with it, since no tensor has them all."""
    texts = {"report": model.report_json().encode()}
    texts |= {"labels": model.labels.json()} if "stream_state" in (arrays := model.arrays()) else {}
    _write(name, family_of(model).code, arrays | {key: np.frombuffer(text, np.uint8) for key, text in texts.items()})


def begin_model(name: str, model: Model, shapes: Mapping[str, Shape]) -> None:
    """With room for matrices of these `shapes`, which several procs then fill in."""
    arrays: Arrays = {"weights": model.weights, "report": np.frombuffer(model.report_json().encode(), np.uint8)}
    _write(name, family_of(model).code, arrays, shapes)


def to_fill(name: str, model: Fitted) -> Arrays:
    return _views(segment.attach(name, writable=True), name, family_of(model).code)


def read_model(name: str) -> Fitted:
    return unwrap_model(segment.attach(name), name)


def unwrap_model(memory: segment.Memory, name: str) -> Fitted:
    header = layout.decode(ModelHeader, memory[: sizeof(ModelHeader)].tobytes(), Kind.MODEL, memory.size, name)
    family = next((family for family in FAMILIES if family.code == header.family), FAMILIES[0])
    # Mapped, it keeps its space for as long as the model lives. So where that is scarce, it is copied.
    arrays = (_views if segment.can_spare(memory.size) else _unwrap)(memory, name, family.code)
    model_type: type[Fitted] = family.model_type
    try:
        model = model_type.from_arrays(arrays, json.loads(arrays.pop("report").tobytes()) if "report" in arrays else {})
        if "labels" in arrays:
            model.labels = Labels.from_json(model.shape, arrays["labels"].tobytes())
        return model
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"segment {name} holds no valid model: {error}") from None


def write_labels(name: str, labels: Labels) -> None:
    _write(name, Extra.LABELS, {"labels": np.frombuffer(labels.json(), np.uint8)})


def read_labels(name: str) -> bytes:
    """As JSON, which takes longer to parse than attaching should."""
    return _unwrap(segment.attach(name), name, Extra.LABELS).get("labels", np.empty(0)).tobytes()


def write_missing(name: str, asked: Missing | None, own: OwnMissing) -> None:
    missing = own.beside(asked)
    arrays: Arrays = {"cells": missing.cells, "boxes": missing.boxes}
    arrays |= {flag: np.ones(int(getattr(missing, flag)), np.uint8) for flag in ("unlisted", "nan")}
    arrays |= {"own_cells": np.array([own.cells.shape[1]], np.int64)} if own.cells.size else {}
    if own.unlisted != Unlisted.ZEROS:
        arrays["own_unlisted"] = np.frombuffer(own.unlisted.encode(), np.uint8)
    _write(name, Extra.MISSING, {key: array for key, array in arrays.items() if array.size})


def read_missing(name: str) -> tuple[Missing, OwnMissing]:
    """Return what was asked for, and what the tensor itself says."""
    arrays = _unwrap(segment.attach(name), name, Extra.MISSING)
    flags = {flag: bool(np.any(arrays.get(flag, 0))) for flag in ("unlisted", "nan")}
    cells, own = Missing(arrays.get("cells")).cells, np.ravel(arrays.get("own_cells", 0)).tolist()
    if len(own) != 1 or own[0] not in range(cells.shape[1] + 1):
        raise InputError(f"segment {name}: expected own_cells to count up to {cells.shape[1]} cells, found {own!r:.80}")
    own_cells, asked_cells = np.hsplit(cells, [int(own[0])])
    unlisted = Unlisted.ZEROS
    if "own_unlisted" in arrays:
        unlisted = Unlisted.named(arrays["own_unlisted"].tobytes().decode(errors="replace"))
    flags["unlisted"] &= unlisted != Unlisted.UNKNOWN  # then it is the tensor's own
    return Missing(asked_cells, arrays.get("boxes", ()), **flags), OwnMissing(own_cells, unlisted)


def _write(name: str, family: int, arrays: Mapping[str, NDArray[Any]], blanks: Mapping[str, Shape] = {}) -> None:
    arrays = {key: array.reshape(in_three_dimensions(array.shape)) for key, array in arrays.items()}
    described = [(key, array.dtype, array.shape) for key, array in arrays.items()]
    described += [(key, np.dtype(float), shape) for key, shape in blanks.items()]
    entries, size = [], sizeof(ModelHeader) + len(described) * sizeof(ArrayEntry)
    for key, dtype, shape in described:
        entries.append(ArrayEntry(key.encode(), TYPE_CODES[dtype], len(shape), shape, layout.aligned(size)))
        size = layout.aligned(size) + dtype.itemsize * math.prod(shape)
    header = ModelHeader(layout.new_header(Kind.MODEL, size, Home.of(name)), family, len(entries))
    table = bytes(header) + b"".join(map(bytes, entries))
    memory = segment.create(name, size)
    memory[: len(table)] = np.frombuffer(table, np.uint8)
    for entry, array in zip(entries, arrays.values(), strict=False):
        _array(memory, name, entry)[...] = array


def _unwrap(memory: segment.Memory, name: str, family: int) -> Arrays:
    return {key: array.copy() for key, array in _views(memory, name, family).items()}


def _views(memory: segment.Memory, name: str, family: int) -> Arrays:
    table = memory[: sizeof(ModelHeader) + MAX_ARRAYS * sizeof(ArrayEntry)].tobytes()
    header = layout.decode(ModelHeader, table, Kind.MODEL, memory.size, name)
    layout.expect(name, "family", int(family), header.family)
    if sizeof(header) + header.arrays * sizeof(ArrayEntry) > len(table):
        raise InputError(f"segment {name}: expected at most {MAX_ARRAYS} arrays that fit, found {header.arrays}")
    entries = (ArrayEntry * header.arrays).from_buffer_copy(table, sizeof(header))
    return {entry.name.decode(errors="replace"): _array(memory, name, entry) for entry in entries}


def _array(memory: segment.Memory, name: str, entry: ArrayEntry) -> NDArray[Any]:
    shape = entry.shape[: entry.dimensions]
    if entry.type not in ELEMENT_TYPES or not 1 <= entry.dimensions <= 3 or max(shape) > memory.size:
        raise InputError(f"segment {name}: array {entry.name!r} has type {entry.type} and shape {shape}")
    flat = segment.view(
        memory, name, f"array {entry.name!r}", entry.offset, ELEMENT_TYPES[entry.type], math.prod(shape)
    )
    return flat.reshape(shape)
