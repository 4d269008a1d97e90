"""The bytes of every header. docs/protocol.md explains each field, and a test holds the two together."""

from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint32, c_uint64, sizeof
from enum import IntEnum
from typing import TypeVar

import numpy as np

from shmbridge.bridge.names import Home
from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import MAX_MODES

MAGIC = b"SHMBRIDG"
VERSION = 1
ALIGNMENT = 64
MESSAGE_BYTES = 1024
REQUEST_BYTES = 2048
LABEL_BYTES = 4096
MAX_ARRAYS = 1024
MAX_BUFFERS = 256
MAX_GHOSTS = 255
ELEMENT_TYPES = {
    code: np.dtype(name)
    for code, name in enumerate(["int32", "uint32", "int64", "uint64", "float32", "float64", "uint8"], start=1)
}
TYPE_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}


class Kind(IntEnum):
    CONTROL = 1
    PART = 2
    MODEL = 3
    STEPS = 4


class State(IntEnum):
    WRITING = 1
    READY = 2
    RUNNING = 3
    DONE = 4
    FAILED = 5


class Fault(IntEnum):
    BAD_INPUT = 1
    OTHER = 2


class Extra(IntEnum):
    """Tables that hold no model. They share their codes with the families of models."""

    LABELS = 3
    MISSING = 4


class Storage(IntEnum):
    MODES_BY_NNZ = 1
    NNZ_BY_MODES = 2
    DENSE_C = 3
    DENSE_FORTRAN = 4
    PADDED_C = 5
    PADDED_FORTRAN = 6


class Header(Structure):
    _fields_ = (
        ("magic", c_char * 8),
        ("version", c_uint32),
        ("kind", c_uint32),
        ("size", c_uint64),
        ("run", c_char * 32),
        ("writer", c_uint32),
        ("reserved", c_uint32),
    )


class ControlRecord(Structure):
    _fields_ = (
        ("header", Header),
        ("state", c_uint32),
        ("closed", c_uint32),
        ("round", c_uint64),
        ("ticket", c_uint64),
        ("generation", c_uint64),
        ("created", c_int64),
        ("has_guess", c_uint32),
        ("result_writer", c_uint32),
        ("fault", c_uint32),
        ("failed_proc", c_int32),
        ("parts", c_uint32),
        ("order", c_uint32),
        ("base", c_int64),
        ("has_labels", c_uint32),
        ("buffers", c_uint32),
        ("shape", c_int64 * MAX_MODES),
        ("message", c_char * MESSAGE_BYTES),
        ("request", c_char * REQUEST_BYTES),
    )


class PartHeader(Structure):
    _fields_ = (
        ("header", Header),
        ("storage", c_uint32),
        ("reserved", c_uint32),
        ("index_type", c_uint32),
        ("value_type", c_uint32),
        ("order", c_uint32),
        ("sorted", c_uint32),
        ("base", c_int64),
        ("nnz", c_uint64),
        ("coords_offset", c_uint64),
        ("values_offset", c_uint64),
        ("sorted_by", c_uint8 * MAX_MODES),
        ("starts", c_int64 * MAX_MODES),
        ("stops", c_int64 * MAX_MODES),
        ("ghosts", c_uint8 * MAX_MODES),
    )


class QueueHeader(Structure):
    _fields_ = (
        ("header", Header),
        ("entries", c_uint64),
        ("pushed", c_uint64),
        ("steps", c_uint64),
        ("wanted", c_uint64),
        ("taken", c_uint64),
        ("modelled", c_uint64),
        ("model", c_uint64),
        ("model_writer", c_uint64),
    )


class StepEntry(Structure):
    _fields_ = (
        ("step", c_uint64),
        ("generation", c_uint64),
        ("labels", c_uint64),
        ("parts", c_uint32),
        ("order", c_uint32),
        ("base", c_int64),
        ("shape", c_int64 * MAX_MODES),
        ("label", c_char * LABEL_BYTES),
        ("refusal", c_char * MESSAGE_BYTES),
    )


class ModelHeader(Structure):
    _fields_ = (("header", Header), ("family", c_uint32), ("arrays", c_uint32))


class ArrayEntry(Structure):
    _fields_ = (
        ("name", c_char * 24),
        ("type", c_uint32),
        ("dimensions", c_uint32),
        ("shape", c_uint64 * 3),
        ("offset", c_uint64),
    )


Record = TypeVar("Record", bound=Structure)


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def new_header(kind: Kind, size: int, home: Home) -> Header:
    return Header(MAGIC, VERSION, kind, size, home.run.encode(), home.writer)


def as_message(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace")[: MESSAGE_BYTES - 1]


def expect(name: str, what: str, expected: object, found: object) -> None:
    if expected != found:
        raise InputError(f"segment {name}: expected {what} {expected}, found {found}")


def decode(record_type: type[Record], data: bytes, kind: Kind, size: int, name: str) -> Record:
    """The record at the start of a segment of `size` bytes, once its common header has been checked."""
    if len(data) >= sizeof(Header):
        header, home = Header.from_buffer_copy(data), Home.of(name)
        expect(name, "the magic number", MAGIC, header.magic)
        expect(name, "format version", VERSION, header.version)
        expect(name, "kind", kind.value, header.kind)
        expect(name, "run and writer", (home.run.encode(), home.writer), (header.run, header.writer))
        expect(name, "a size in bytes of", header.size, size)
    if len(data) < sizeof(record_type):
        raise InputError(f"segment {name}: expected at least {sizeof(record_type)} bytes, found {len(data)}")
    return record_type.from_buffer_copy(data)
