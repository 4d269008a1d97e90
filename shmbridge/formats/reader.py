"""What a reader is, and what it is given."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from shmbridge.formats.atomic import PathLike
from shmbridge.formats.opening import first_bytes, members_of
from shmbridge.formats.text.blocks import Block, blocks
from shmbridge.formats.text.preamble import Preamble, split_preamble
from shmbridge.limits import require_room
from shmbridge.tensor import Fitted, Labels, Matrix, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import format_shape

T = TypeVar("T")

ZIP = b"PK\x03\x04"


class Source(NamedTuple):
    """A file, and what the user says about it."""

    path: PathLike
    index_base: int | None = None
    modes: Iterable[str | int] | None = None
    value: str | int | None = None
    labels: PathLike | None = None
    missing: Any = None
    in_place: bool = False  # a dense tensor stays in its file if it can, to be read into parts later
    variable: str | None = None
    encoding: str | None = None
    timezone: str | None = None
    aggregate: str | None = None
    stream: int | str | None = None  # the mode along which a tensor that stays in place is read, a step at a time
    room: float | None = None  # the bytes of memory that all readers have together, if there are several


class InputFile:
    """What the readers see of a source. They share one look at its text, since a pipe can be read only once."""

    def __init__(self, source: Source) -> None:
        self.source, self.path, self.start = source, source.path, first_bytes(source.path)

    def require_room(self, labels: Labels, dtype: np.dtype[Any]) -> None:
        """Refuse a dense tensor of the shape of `labels` if as much of it as is held at once exceeds the memory."""
        size = math.prod(labels.shape) * dtype.itemsize
        purpose = f"a dense {format_shape(labels.shape)} tensor"
        if self.source.in_place and self.source.stream is not None:
            steps = labels.shape[labels.mode_meant(self.source.stream)]
            size = size // steps + 8 * steps  # one step, and at least a number in the model for each
            purpose = f"a stream of {purpose}"
        require_room(size, purpose, self.source.room)

    @cached_property
    def members(self) -> list[str]:
        """If it is a zip archive, as NumPy's, Excel's and PyTorch's files are."""
        if self.start.startswith(ZIP):
            with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(self.path) as archive:
                return members_of(archive)
        return []

    @cached_property
    def text(self) -> tuple[Preamble, Iterator[Block]]:
        return split_preamble(blocks(self.path, encoding=self.source.encoding))


class Procs(Protocol):
    """As much of `parallel.team.Team` as a reader needs."""

    proc: int
    size: int

    def any(self, flag: object) -> bool: ...

    def sum(self, array: Matrix) -> Matrix: ...

    def broadcast(self, value: T) -> T: ...

    def gather(self, value: T) -> list[T]: ...

    def gather_all(self, value: T) -> list[T]: ...

    def swap(self, values: Mapping[int, T]) -> dict[int, T]: ...

    def on_first(self, action: Callable[[], T]) -> T: ...

    def together(self) -> AbstractContextManager[None]: ...


def own_span(count: int, team: Procs) -> tuple[int, int]:
    """This proc's equal run of so many things. The first proc's is not empty, unless all are."""
    return -(-count * team.proc // team.size), -(-count * (team.proc + 1) // team.size)


class FileReader(NamedTuple):
    """One format. It gives `read` or `read_share`."""

    recognises: Callable[[InputFile], bool]
    # The caller names the file in errors, adds labels from .map files, and cuts a sparse tensor into shares.
    # Of a dense tensor that is `Stored`, each proc later reads only its own boxes.
    read: Callable[[InputFile], Tensor | Fitted] | None = None
    read_share: Callable[[InputFile, Procs], Tensor] | None = None  # collective, and does all of that itself
    # Beside `read`, for several procs: each one's share of a sparse tensor, or None if this file is not made for that.
    read_slices: Callable[[InputFile, Procs], SparseTensor | None] | None = None
    holds_models: bool = False
    holds_labels: bool = False  # so that `load_model` seeks none beside the file
    takes: tuple[str, ...] = ()  # of `OPTIONS`; the others are refused
    reads_once: bool = False  # and through `InputFile.text`, so that a pipe needs no copy


OPTIONS = "index_base", "modes", "variable", "encoding", "timezone"
