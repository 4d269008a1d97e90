"""Define the record that describes the reader of a file format, and the things that a reader is given."""

import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from shmbridge.formats.atomic import PathLike
from shmbridge.formats.opening import first_bytes, members_of
from shmbridge.formats.text.blocks import TextBlock, blocks
from shmbridge.formats.text.preamble import Preamble, split_preamble
from shmbridge.limits import require_room
from shmbridge.tensor import Fitted, Labels, Matrix, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import format_shape

T = TypeVar("T")

ZIP = b"PK\x03\x04"  # the first bytes of a zip archive
# These fields of a Source apply to some formats only. A FileReader lists those that it takes.
OPTIONS = "index_base", "modes", "variable", "encoding", "timezone"


class Source(NamedTuple):
    """A Source is a file to read, with the user's options for it. `shmbridge.read` explains those."""

    path: PathLike
    index_base: int | None = None
    modes: Iterable[str | int] | None = None
    value: str | int | None = None
    labels: PathLike | None = None
    missing: Any = None
    in_place: bool = False  # whether a dense tensor may stay in its file, to be read into parts later
    variable: str | None = None
    encoding: str | None = None
    timezone: str | None = None
    aggregate: str | None = None
    cell_weights: Any = None
    only_listed: bool = False  # whether the fit will take the unlisted cells as unknown, whatever `missing` says
    base_of_data: int | None = None  # in a file of cell weights, what indices count from unless its header says
    stream: int | str | None = None  # the mode along which a tensor that stays in place is read, a step at a time
    room: float | None = None  # if several procs read the file, the bytes of memory that they have together


class InputFile:
    """An InputFile is what readers are given: a Source, and what has been read of it to tell its format.

    All readers share one InputFile, and so one look at the content, since a pipe can be read only once.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path
        self.start = first_bytes(source.path)

    def require_room(self, labels: Labels, dtype: np.dtype[Any]) -> None:
        """Refuse a dense tensor of the shape of `labels` if it does not fit in memory. Of a stream, one step must."""
        size = math.prod(labels.shape) * dtype.itemsize
        purpose = f"a dense {format_shape(labels.shape)} tensor"
        if self.source.in_place and self.source.stream is not None:
            steps = labels.shape[labels.mode_meant(self.source.stream)]
            size = size // steps + 8 * steps  # The model also holds at least one float64 for each step.
            purpose = f"a stream of {purpose}"
        require_room(size, purpose, self.source.room)

    @cached_property
    def members(self) -> list[str]:
        """Return the names inside the file if it is a sound zip archive, as NumPy's, Excel's and PyTorch's are."""
        if self.start.startswith(ZIP):
            with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(self.path) as archive:
                return members_of(archive)
        return []

    @cached_property
    def text(self) -> tuple[Preamble, Iterator[TextBlock]]:
        """Return the preamble of a text file, and the blocks of lines after it, which can be iterated only once."""
        return split_preamble(blocks(self.path, encoding=self.source.encoding))


class Procs(Protocol):
    """Procs is the part of `parallel.team.Team` that readers use. This layer may not import Team itself."""

    proc: int  # this proc's number, from 0
    size: int  # how many procs there are

    def any(self, flag: object) -> bool: ...

    def sum(self, array: Matrix) -> Matrix: ...

    def broadcast(self, value: T) -> T: ...

    def gather(self, value: T) -> list[T]: ...

    def gather_all(self, value: T) -> list[T]: ...

    def swap(self, values: Mapping[int, T]) -> dict[int, T]: ...

    def on_first(self, action: Callable[[], T]) -> T: ...

    def together(self) -> AbstractContextManager[None]: ...


def together(team: Procs | None) -> AbstractContextManager[None]:
    """Return a context in which all procs fail if one does. Without a `team`, it does nothing."""
    return team.together() if team else nullcontext()


def own_span(count: int, team: Procs) -> tuple[int, int]:
    """Divide `count` items evenly among the procs, and return the start and stop of this proc's run of them.

    Proc p of P starts at ceil(count * p / P). Rounding up ensures that proc 0 gets an item if there is any.
    """

    def start_of(proc: int) -> int:
        return (count * proc + team.size - 1) // team.size

    return start_of(team.proc), start_of(team.proc + 1)


class FileReader(NamedTuple):
    """A FileReader says how to recognise and read one file format. It must have either `read` or `read_share`."""

    recognises: Callable[[InputFile], bool]
    # This reads the whole file on one proc. The caller names the file in errors, adds labels from .map files, and cuts
    # a sparse tensor into shares. If a dense tensor is `Stored`, each proc later reads only its own boxes of it.
    read: Callable[[InputFile], Tensor | Fitted] | None = None
    # All procs call this together, and each gets its share. It does for itself all that the caller does for `read`.
    read_share: Callable[[InputFile, Procs], Tensor] | None = None
    # Several procs try this before `read`. Each gets its share of a sparse tensor, or None if the file does not suit.
    read_slices: Callable[[InputFile, Procs], SparseTensor | None] | None = None
    holds_models: bool = False  # whether such a file can hold a model
    holds_labels: bool = False  # whether it has a place for labels, so that `load_model` seeks none beside it
    takes: tuple[str, ...] = ()  # the `OPTIONS` that apply to this format; the others are refused
    reads_once: bool = False  # whether it reads only through `InputFile.text`, so that a pipe needs no copy
