"""Define the bytes of every segment's header. docs/protocol.md explains each field, and a test compares the two."""

from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint32, c_uint64, sizeof
from enum import IntEnum
from typing import TypeVar

import numpy as np

from shmbridge.bridge.names import WriterId
from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import MAX_MODES

# The protocol fixes all of these values, and include/shmbridge.h has the same ones.
MAGIC = b"SHMBRIDG"  # the first bytes of every header
VERSION = 1  # of the protocol
ALIGNMENT = 64  # Arrays start at multiples of this many bytes, which is a cache line.
MESSAGE_BYTES = 1024  # the field that says why a round failed or a step was refused
REQUEST_BYTES = 2048  # the field for a fit's settings
LABEL_BYTES = 4096  # the field for a step's label: 1,024 characters of up to four bytes
MAX_ARRAYS = 1024  # in one table of arrays
MAX_ARRAY_DIMENSIONS = 3  # of an array in such a table
MAX_BUFFERS = 256  # the sets of parts that a producer may fill in turn
MAX_GHOSTS = 255  # on one side of a dense part; the header has one byte for each mode
CELL_WEIGHTS = 16  # This flag is added to the storage of a part that has weights, so that older consumers refuse it.

# Headers give the type of an array's elements by these codes.
ELEMENT_TYPES = {
    code: np.dtype(name)
    for code, name in enumerate(["int32", "uint32", "int64", "uint64", "float32", "float64", "uint8"], start=1)
}
TYPE_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}


class Kind(IntEnum):
    """A segment's Kind says which header it begins with. MODEL stands for any table of arrays."""

    CONTROL = 1
    PART = 2
    MODEL = 3
    STEPS = 4


class State(IntEnum):
    """A writer's State says how far the current round has come."""

    WRITING = 1  # The producer may change the parts, and has nothing on offer.
    READY = 2  # A round is on offer.
    RUNNING = 3  # A consumer has claimed the round.
    DONE = 4  # The result is complete.
    FAILED = 5  # The consumer failed or died, and another one may claim the round.


class Fault(IntEnum):
    """A Fault says what kind of error made a round fail."""

    BAD_INPUT = 1
    OTHER = 2


class TableContent(IntEnum):
    """These codes mark a table of arrays that holds no model. They go where a model has the code of its family."""

    LABELS = 3
    MISSING = 4


class Storage(IntEnum):
    """A part's Storage says how it is laid out: as a matrix of coordinates, dense, or dense with ghost cells."""

    MODES_BY_NNZ = 1
    NNZ_BY_MODES = 2
    DENSE_C = 3
    DENSE_FORTRAN = 4
    PADDED_C = 5
    PADDED_FORTRAN = 6


class Header(Structure):
    """Every record that starts a segment begins with this Header, which says what the segment is and whose."""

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
    """A ControlRecord is the whole of a control segment: one writer's state, and the round that it offers."""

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
    """A PartHeader gives a part's box, and the types and places of its coordinates and values."""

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
    """A QueueHeader holds the counters of a stream's queue. A ring of `entries` StepEntry records follows it."""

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
    """A StepEntry describes one step of a stream, and says which set of parts holds it."""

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
    """A ModelHeader begins a table of arrays. One ArrayEntry for each of the `arrays` follows it."""

    _fields_ = (("header", Header), ("family", c_uint32), ("arrays", c_uint32))


class ArrayEntry(Structure):
    """An ArrayEntry gives the name, type, shape and place of one array in a table."""

    _fields_ = (
        ("name", c_char * 24),
        ("type", c_uint32),
        ("dimensions", c_uint32),
        ("shape", c_uint64 * MAX_ARRAY_DIMENSIONS),
        ("offset", c_uint64),
    )


Record = TypeVar("Record", bound=Structure)


def aligned(offset: int) -> int:
    """Round `offset` up to a multiple of ALIGNMENT."""
    return -(-offset // ALIGNMENT) * ALIGNMENT


def new_header(kind: Kind, size: int, writer_id: WriterId) -> Header:
    """Return the common header for a segment of `size` bytes that belongs to the writer `writer_id`."""
    return Header(MAGIC, VERSION, kind, size, writer_id.run.encode(), writer_id.writer)


def as_message(text: str) -> bytes:
    """Encode `text` for a field of MESSAGE_BYTES, and cut it so that the closing NUL still fits."""
    return text.replace("\0", " ").encode(errors="replace")[: MESSAGE_BYTES - 1]


def expect(name: str, what: str, expected: object, found: object) -> None:
    """Raise InputError if a field of the segment `name` is not as expected. `what` names the field in the message."""
    if expected != found:
        raise InputError(f"segment {name}: expected {what} {expected}, found {found}")


def decode(record_type: type[Record], data: bytes, kind: Kind, size: int, name: str) -> Record:
    """Check a segment's common header, and return a copy of the record that the segment starts with.

    `data` holds the first bytes of the segment `name`, which has `size` bytes in all and should be of this `kind`.
    """
    if len(data) >= sizeof(Header):
        header = Header.from_buffer_copy(data)
        writer_id = WriterId.of(name)
        expect(name, "the magic number", MAGIC, header.magic)
        expect(name, "format version", VERSION, header.version)
        expect(name, "kind", kind.value, header.kind)
        expect(name, "run and writer", (writer_id.run.encode(), writer_id.writer), (header.run, header.writer))
        expect(name, "a size in bytes of", header.size, size)
    if len(data) < sizeof(record_type):
        raise InputError(f"segment {name}: expected at least {sizeof(record_type)} bytes, found {len(data)}")
    return record_type.from_buffer_copy(data)
