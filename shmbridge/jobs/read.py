"""Reading a tensor file of any format, whole or a share to each proc."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from shmbridge.errors import InputError, spelled
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.foreign import FOREIGN
from shmbridge.formats.opening import Pipe, located
from shmbridge.formats.reader import OPTIONS, ZIP, FileReader, InputFile, Source
from shmbridge.formats.readers import READERS, reader_for
from shmbridge.formats.sidecars import read_labels
from shmbridge.formats.text.blocks import blaming
from shmbridge.limits import available_address_space, available_memory
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of
from shmbridge.tensor import Box, DenseTensor, Fitted, SparseTensor, Tensor

log = logging.getLogger(__name__)


def read(
    path: PathLike,
    index_base: int | None = None,
    *,
    modes: Iterable[str | int] | None = None,
    value: str | int | None = None,
    aggregate: str | None = None,
    timezone: str | None = None,
    variable: str | None = None,
    encoding: str | None = None,
    labels: PathLike | None = None,
    missing: Any = None,
    comm: Any = None,
) -> Tensor:
    """Read a tensor, in the format that its content shows, or a table whose columns `modes` and `value` make one.

    In a text table without a header, columns go by number, from 1. A cell's rows are added, or averaged if `aggregate`
    is "mean". A column of times takes a bin, as in ``date:day``, which follows the clock of `timezone`. `variable`
    picks one of a file's arrays or sheets. `index_base` overrides the file's header and evidence. `labels` is a folder
    of ``.map`` files. Cells that are `missing` may hold NaN. With an mpi4py `comm`, each proc gets a share, to pass to
    ``publish(share, comm=comm)``.
    """
    in_place = comm is not None
    source = Source(path, index_base, modes, value, labels, missing, in_place, variable, encoding, timezone, aggregate)
    return read_tensor(source, comm)


def read_tensor(source: Source, comm: Any = None) -> Tensor:
    with team_of(comm) as team, team.verb("read"):
        if isinstance(tensor := read_content(source, team), Fitted):
            raise InputError(f"{source.path} holds a model, not a tensor")
        with team.together():
            has_nonzero = _has_nonzero(tensor)
        if not any(team.gather_all(has_nonzero)):
            raise InputError(f"{source.path}: the tensor is all zeros")
    return tensor


def read_content(source: Source, team: Team) -> Tensor | Fitted:
    path = source.path
    log.info("reading %s", path, extra={"transient": True})
    if source.index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {source.index_base!r}")
    if source.value is not None and source.modes is None:
        raise InputError("`value` names a table's column, so it needs `modes` too")
    if source.aggregate is not None and source.modes is None:
        raise InputError("`aggregate` combines a table's rows, so it needs `modes` and `value` too")
    if team.size > 1:
        source = source._replace(room=_memory_of(team))
    with ExitStack() as held:
        with team.together(), blaming(path):
            if team.size > 1 and (str(path) == "-" or (os.path.exists(path) and not _is_in_place(path))):
                raise InputError("several procs can share only a regular file; from a pipe, each would miss lines")
            path = held.enter_context(located(path))
            file = InputFile(source._replace(path=path, in_place=source.in_place and not isinstance(path, Pipe)))
            number = 0 if team.proc else READERS.index(_reader_for(file))
        return _read_by(READERS[team.broadcast(number)], file, team)


def _memory_of(team: Team) -> float:
    """Return the bytes that all procs can allocate together. Those of one host share its memory."""
    by_host = dict(team.gather_all((os.uname().nodename, available_memory())))
    return min(sum(by_host.values()), sum(team.gather_all(available_address_space())))


def _is_in_place(path: PathLike) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)


def _reader_for(file: InputFile) -> FileReader:
    pipe = file.path if isinstance(file.path, Pipe) else None
    if pipe and file.start.startswith(ZIP):  # whose contents are listed at its end
        pipe.keep()
    reader = reader_for(file)
    if pipe and not reader.reads_once:
        pipe.keep()
    given = (name for name in OPTIONS if getattr(file.source, name) is not None)
    if reader is not FOREIGN and (refused := next((name for name in given if name not in reader.takes), None)):
        raise InputError(f"{spelled(refused)} does not apply to this kind of file")
    return reader


def _read_by(reader: FileReader, file: InputFile, team: Team) -> Tensor | Fitted:
    source, path = file.source, file.path
    if reader.read_share:
        return reader.read_share(file, team)
    content = (team.size > 1 and reader.read_slices and reader.read_slices(file, team)) or _read_and_share(
        reader, file, team
    )
    if source.labels is not None or content.labels.are_plain:
        content.labels = team.on_first(lambda: read_labels(path, source.labels, content.shape, content.labels.base))
    return content


def _read_and_share(reader: FileReader, file: InputFile, team: Team) -> Tensor | Fitted:
    """Proc 0 reads a sparse tensor for all. Anything else, each reads for itself."""
    with team.together():
        content = None if team.proc else _read_whole(reader, file)
    if team.size > 1 and team.broadcast(isinstance(content, SparseTensor)):
        return team.scatter(
            [_share_of(content, proc, team.size) for proc in range(team.size)]
            if isinstance(content, SparseTensor)
            else []
        )
    with team.together():
        return content or _read_whole(reader, file)


def _read_whole(reader: FileReader, file: InputFile) -> Tensor | Fitted:
    assert reader.read
    with blaming(file.path):
        if isinstance(content := reader.read(file), DenseTensor) and content.stored and not file.source.in_place:
            return DenseTensor(content.array, content.labels, nan_is_missing=content.nan_is_missing)
    return content


def _has_nonzero(x: Tensor) -> bool:
    if isinstance(x, DenseTensor) and x.stored:  # the first one ends the reading
        return any(values.any() for _, values in x.stored.pieces(Box.whole(x.shape)))
    return bool(x.values.any())


def _share_of(tensor: SparseTensor, proc: int, procs: int) -> SparseTensor:
    some, missing = slice(tensor.nnz * proc // procs, tensor.nnz * (proc + 1) // procs), tensor.missing_cells
    entries = tensor.coords[:, some], tensor.values[some]
    return SparseTensor(
        *entries, tensor.shape, tensor.labels, missing_cells=None if proc else missing, unlisted=tensor.unlisted
    )
