"""Read a tensor from a file of any format, whole or as a share for each proc."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.foreign import FOREIGN
from shmbridge.formats.missing.setting import says_unlisted
from shmbridge.formats.opening import Pipe, readable_path
from shmbridge.formats.reader import OPTIONS, ZIP, FileReader, InputFile, Source
from shmbridge.formats.readers import READERS, reader_for
from shmbridge.formats.sidecars import read_labels
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.formats.weighting import with_cell_weights
from shmbridge.limits import available_address_space, available_memory
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of
from shmbridge.tensor import Box, DenseTensor, Fitted, SparseTensor, Tensor
from shmbridge.tensor.cell_weights import means_no_weights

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
    cell_weights: Any = None,
    comm: Any = None,
) -> Tensor:
    """Read a sparse or dense tensor from a file, in the format that its content shows.

    A table, such as a CSV file, becomes a tensor if you say which columns make the `modes`::

        x = sb.read("taxi.csv.gz", modes=["timestamp:day", "timestamp:hour"], value="value")

    A file that is not valid, holds a model, or is all zeros raises InputError.

    Args:
        path: The file, which may be compressed. "-" reads standard input.
        index_base: What the indices of a text format count from, 0 or 1. This overrides the file's header, and what
            its indices suggest.
        modes: The columns of a table that make the modes. In a text table without a header, columns go by number,
            from 1. A column of times takes a bin, as in ``date:day``.
        value: The column with the values. Without it, each cell counts its rows.
        aggregate: Whether the values of one cell's rows are added ("sum", the default) or averaged ("mean").
        timezone: The clock that bins of times follow.
        variable: The array or the sheet to read, if the file has several.
        encoding: The encoding of text that is not UTF-8.
        labels: A folder of ``.map`` files with the labels of the modes.
        missing: The cells that a fit will take as missing, as for `decompose`. Those may hold NaN.
        cell_weights: How many times each cell's loss counts. For a table, this names a column. Otherwise it is a
            file with a tensor of the same cells, another array of the same file, or an array or a tensor in memory.
        comm: An mpi4py communicator whose procs read together. Each gets a share of the tensor, to pass to
            ``publish(share, comm=comm)``.
    """
    source = Source(
        path,
        index_base=index_base,
        modes=modes,
        value=value,
        labels=labels,
        missing=missing,
        in_place=comm is not None,
        variable=variable,
        encoding=encoding,
        timezone=timezone,
        aggregate=aggregate,
        cell_weights=cell_weights,
    )
    return read_tensor(source, comm)


def read_tensor(source: Source, comm: Any = None) -> Tensor:
    """Return this proc's share of the tensor in `source`. Refuse a model, and a tensor that is all zeros."""
    with team_of(comm) as team, team.operation("read"):
        content = read_content(source, team)
        if isinstance(content, Fitted):
            raise InputError(f"{source.path} holds a model, not a tensor")
        with team.together():
            has_nonzero = _has_nonzero(content)
        if not any(team.gather_all(has_nonzero)):
            raise InputError(f"{source.path}: the tensor is all zeros")
    return content


def read_content(source: Source, team: Team) -> Tensor | Fitted:
    """Return the model in `source`, or this proc's share of the tensor in it. This is collective."""
    log.info("reading %s", source.path, extra={"transient": True})
    _check_options(source)
    if team.size > 1:
        source = source._replace(room=_memory_of(team))
    with ExitStack() as open_files:
        with team.together(), naming_in_errors(source.path):
            _check_shareable(source.path, team)
            path = open_files.enter_context(readable_path(source.path))
            in_place = source.in_place and not isinstance(path, Pipe)
            file = InputFile(source._replace(path=path, in_place=in_place))
            reader_number = READERS.index(_choose_reader(file)) if team.proc == 0 else 0
        reader = READERS[team.broadcast(reader_number)]  # A reader holds functions, so only its number is sent.
        content = _read_with(reader, file, team)
        if source.cell_weights is None or source.modes is not None:  # A table's reader has seen to its weights.
            return content
        return _with_weights_beside(content, file.source, reader, team)


def weighted(x: Tensor, given: Any, only_listed: bool = False) -> Tensor:
    """Return `x` with the `given` cell weights, as `with_cell_weights` does. They may also be the path of a file."""
    if not _is_name(given):
        return with_cell_weights(x, given, only_listed)
    # A tensor that was made in Python has the base 0 too, so only the base 1 says how the user's text counts.
    weights = _read_weights(Source(given, base_of_data=x.labels.base or None))
    if isinstance(weights, SparseTensor) and weights.labels.base > x.labels.base and _may_count_from_0(weights, x):
        raise InputError(
            f"the indices in {given} could count from 0 or from 1; "
            "pass the weights as sb.read(path, index_base=...) returns them"
        )
    return with_cell_weights(x, weights, only_listed)


def _may_count_from_0(weights: SparseTensor, x: Tensor) -> bool:
    """Tell whether weights that were read as counting from 1 would also fit in `x` if they counted from 0."""
    highest = weights.coords.max(axis=1, initial=0).tolist()
    return weights.shape != x.shape and all(index + 1 < length for index, length in zip(highest, x.shape, strict=False))


def _is_name(given: Any) -> bool:
    """Tell whether the setting `cell_weights` names a file or an array in one."""
    return isinstance(given, str | os.PathLike) and not means_no_weights(given)


def _with_weights_beside(content: Tensor | Fitted, source: Source, reader: FileReader, team: Team) -> Tensor:
    """Return this proc's share of a tensor with the cell weights of its `source`. Each proc reads all of those."""
    if isinstance(content, Fitted):
        raise InputError(f"`cell_weights` applies to a tensor, and {source.path} holds a model")
    given = source.cell_weights
    if _is_name(given):
        with team.together():
            if "variable" in reader.takes and not os.path.exists(given):
                of_weights = Source(source.path, variable=os.fspath(given))
            else:
                of_weights = Source(given, base_of_data=content.labels.base if "index_base" in reader.takes else None)
            _check_shareable(of_weights.path, team)
            given = _read_weights(of_weights)
    only_listed = source.only_listed or says_unlisted(source.missing)
    return with_cell_weights(content, given, only_listed, team)


def _read_weights(source: Source) -> Tensor:
    """Read a whole tensor of cell weights on this proc. Unlike data, a list of them may be all zeros."""
    try:
        weights = read_content(source, Team())
    except InputError as error:
        raise InputError(f"`cell_weights`: {error}") from None
    if isinstance(weights, Fitted):
        raise InputError(f"`cell_weights`: {source.path} holds a model, not a tensor")
    return weights


def _check_shareable(path: PathLike, team: Team) -> None:
    if team.size > 1 and _can_be_read_only_once(path):
        raise InputError("several procs can share only a regular file; from a pipe, each would miss lines")


def _check_options(source: Source) -> None:
    """Refuse the options that are wrong whatever the file holds."""
    if source.index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {source.index_base!r}")
    if source.value is not None and source.modes is None:
        raise InputError("`value` names a table's column, so it needs `modes` too")
    if source.aggregate is not None and source.modes is None:
        raise InputError("`aggregate` combines a table's rows, so it needs `modes` and `value` too")


def _memory_of(team: Team) -> float:
    """Return the bytes that all procs can allocate together. The procs of one host share its memory."""
    memory_by_host = dict(team.gather_all((os.uname().nodename, available_memory())))
    address_space = sum(team.gather_all(available_address_space()))
    return min(sum(memory_by_host.values()), address_space)


def _can_be_read_only_once(path: PathLike) -> bool:
    """Tell whether `path` is standard input, a pipe or a device, and not a regular file or a folder."""
    if str(path) == "-":
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _choose_reader(file: InputFile) -> FileReader:
    """Return the reader for the format of `file`, and refuse the options that do not apply to that format.

    If `file` is a pipe that will have to be read more than once, a copy of it is kept.
    """
    pipe = file.path if isinstance(file.path, Pipe) else None
    if pipe and file.start.startswith(ZIP):  # A zip archive lists its contents at its end.
        pipe.keep()
    reader = reader_for(file)
    if pipe and not reader.reads_once:
        pipe.keep()
    if reader is not FOREIGN:  # That reader refuses the whole file, with a more useful message.
        for name in OPTIONS:
            if getattr(file.source, name) is not None and name not in reader.takes:
                raise InputError(f"{as_keyword(name)} does not apply to this kind of file")
    return reader


def _read_with(reader: FileReader, file: InputFile, team: Team) -> Tensor | Fitted:
    """Read `file` in the most parallel way that `reader` offers, and add any labels from ``.map`` files."""
    if reader.read_share:
        return reader.read_share(file, team)
    slices = reader.read_slices(file, team) if team.size > 1 and reader.read_slices else None
    content = slices or _read_and_share(reader, file, team)
    folder = file.source.labels
    if folder is not None or content.labels.are_plain:
        content.labels = team.on_first(lambda: read_labels(file.path, folder, content.shape, content.labels.base))
    return content


def _read_and_share(reader: FileReader, file: InputFile, team: Team) -> Tensor | Fitted:
    """Read `file` on proc 0. If it holds a sparse tensor, share that out. Otherwise let each proc read it too."""
    with team.together():
        content = _read_whole(reader, file) if team.proc == 0 else None
    if team.size > 1 and team.broadcast(isinstance(content, SparseTensor)):
        shares = []
        if isinstance(content, SparseTensor):  # as it is on proc 0 alone
            shares = [_share_of(content, proc, team.size) for proc in range(team.size)]
        return team.scatter(shares)
    with team.together():
        return content or _read_whole(reader, file)


def _read_whole(reader: FileReader, file: InputFile) -> Tensor | Fitted:
    """Read `file` on this proc. A dense tensor is loaded into memory, unless the source lets it stay in its file."""
    assert reader.read
    with naming_in_errors(file.path):
        content = reader.read(file)
        if isinstance(content, DenseTensor) and content.stored and not file.source.in_place:
            return DenseTensor(content.array, content.labels, nan_is_missing=content.nan_is_missing)
    return content


def _has_nonzero(x: Tensor) -> bool:
    if isinstance(x, DenseTensor) and x.stored:  # The file is read only as far as its first nonzero.
        return any(values.any() for _, values in x.stored.pieces(Box.whole(x.shape)))
    return bool(x.values.any())


def _share_of(tensor: SparseTensor, proc: int, procs: int) -> SparseTensor:
    """Return the equal run of the nonzeros that goes to `proc`. Proc 0 also gets all of the missing cells."""
    start = tensor.nnz * proc // procs
    stop = tensor.nnz * (proc + 1) // procs
    return SparseTensor(
        tensor.coords[:, start:stop],
        tensor.values[start:stop],
        tensor.shape,
        tensor.labels,
        missing_cells=tensor.missing_cells if proc == 0 else None,
        unlisted=tensor.unlisted,
        cell_weights=None if tensor.cell_weights is None else tensor.cell_weights[start:stop],
    )
