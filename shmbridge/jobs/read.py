"""Reading a tensor file of any format, whole or a share to each proc."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrays import archive
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.label_files import read_labels
from shmbridge.formats.missing_file import as_missing, read_cells_beside
from shmbridge.formats.text import blocks as text
from shmbridge.formats.text.header import Header, are_unix_times, split_header
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of
from shmbridge.tensor.boxes.box import Shape
from shmbridge.tensor.dense import DenseTensor, Stored, Tensor
from shmbridge.tensor.missing import Holes
from shmbridge.tensor.models.fitted import Fitted
from shmbridge.tensor.sorting import sort_in_place
from shmbridge.tensor.sparse import SparseTensor

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """A file, and what the user says about it."""

    path: PathLike
    index_base: int | None = None
    modes: Iterable[str | int] | None = None
    value: str | int | None = None
    labels: PathLike | None = None
    missing: Any = None
    in_place: bool = False  # a .npy file is only mapped, to be read into parts later


def read(
    path: PathLike,
    index_base: int | None = None,
    *,
    modes: Iterable[str | int] | None = None,
    value: str | int | None = None,
    labels: PathLike | None = None,
    missing: Any = None,
    comm: Any = None,
) -> Tensor:
    """Read a tensor, in the format that its content shows, or a table whose columns `modes` and `value` make one.

    In a text table without a header, columns go by number, from 1.
    `index_base` overrides the file's header and evidence. `labels` is a folder of ``.map`` files. Cells that are
    `missing` may hold NaN. With an mpi4py `comm`, each proc gets a share, to pass to ``publish(share, comm=comm)``.
    """
    return read_tensor(Source(path, index_base, modes, value, labels, missing, comm is not None), comm)


def read_tensor(source: Source, comm: Any = None) -> Tensor:
    with team_of(comm) as team, team.verb("read"):
        if isinstance(tensor := read_content(source, team), Fitted):
            raise InputError(f"{source.path} holds a model, not a tensor")
        if not any(team.gather_all(_has_nonzero(tensor.values))):
            raise InputError(f"{source.path}: the tensor is all zeros")
    return tensor


def read_content(source: Source, team: Team) -> Tensor | Fitted:
    path = source.path
    log.info("reading %s", path, extra={"transient": True})
    if source.index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {source.index_base!r}")
    if source.value is not None and source.modes is None:
        raise InputError("value (--value) names a table's column, so it needs modes (--modes) too")
    with team.together(), text.blaming(path):
        if team.size > 1 and os.path.exists(path) and not os.path.isfile(path):
            raise InputError("several procs can share only a regular file; from a pipe, each would miss lines")
        content = _read_table(source) or _read_binary(path, source.in_place)
        if content is None:
            header, rest = split_header(text.blocks(path))
            content = _read_number_list(source, header, rest)
    if content is None:
        return _read_entries(source, header, rest, team)
    with team.together():
        if source.index_base is not None:
            raise InputError(f"{path} is not text with indices, so index_base (--index-base) does not apply")
        if source.labels is not None or content.labels.are_plain:
            content.labels = read_labels(path, source.labels, content.shape, content.labels.base)
    return _share_of(content, team) if isinstance(content, SparseTensor) and team.size > 1 else content


def _read_table(source: Source) -> SparseTensor | None:
    from shmbridge.formats.tables.files import PARQUET_MAGIC, read_table  # consumers never need pyarrow

    if source.modes is not None:
        return read_table(source.path, source.modes, source.value)
    if text.first_bytes(source.path).startswith(PARQUET_MAGIC):
        raise InputError("this is a table: name the columns that make the modes, with modes (--modes a,b,c)")
    return None


def _read_binary(path: PathLike, in_place: bool) -> Tensor | Fitted | None:
    from shmbridge.formats.arrays.splatt import is_splatt, read_splatt

    start = text.first_bytes(path)
    if start.startswith(archive.MAGIC):
        return archive.read_archive(path)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            mapped = np.load(path, "r")
        except (ValueError, EOFError) as error:
            raise InputError(f"this .npy file is cut short, or holds no real numbers: {error}") from None
        tensor = DenseTensor(mapped if in_place else np.load(path))
        if in_place:
            tensor.stored = Stored(os.path.abspath(path), mapped.offset, mapped.dtype, tensor.shape, tensor.order)
        return tensor
    if is_splatt(start):
        entries, shape = read_splatt(path)
        return SparseTensor(*entries, shape, missing_cells=read_cells_beside(path, shape))
    return None


def _read_number_list(source: Source, header: Header, rest: Iterator[text.Block]) -> DenseTensor | Fitted | None:
    from shmbridge.formats.text.number_lists import read_dense, read_ktensor

    if not (header.shape and (header.is_dense or header.format == "ktensor")):
        return None
    allows_nan = source.missing is not None
    content = DenseTensor(read_dense(header, rest, allows_nan)) if header.is_dense else read_ktensor(header.shape, rest)
    content.labels.base = 1
    return content


def _read_entries(source: Source, header: Header, rest: Iterator[text.Block], team: Team) -> SparseTensor:
    from shmbridge.formats.text.entries import Limits
    from shmbridge.formats.text.frostt import read_entries

    given = header.base if source.index_base is None else source.index_base
    highest = header.shape and tuple(length - (given == 0) for length in header.shape)
    with team.together(), text.blaming(source.path):
        limits = Limits(given or 0, highest, allows_nan=source.missing is not None)
        coords, values = read_entries(rest, limits, team.proc, team.size)
    entries = sum(team.gather_all(values.size))
    tops: Shape = tuple(np.max(team.gather_all(coords.max(axis=1, initial=0)), axis=0).tolist())
    has_zero = any(team.gather_all(coords.min(initial=1) == 0))
    starts_with_sizes = team.broadcast(
        bool(values.size and values[0] == entries - 1 >= 10 and (coords[:, 0] == tops).all())
    )
    is_bare = not header.shape and source.index_base is None and len(tops) > 1
    holds_times = is_bare and _are_whole_unix_times(values, team)
    with text.blaming(source.path):
        if holds_times:
            raise InputError(
                f"its last column looks like Unix times, and not like a tensor's values; {_as_a_table(len(tops))}, "
                "or give --index-base if they are the values"
            )
        if header.entries not in (None, entries):
            raise InputError(f"it declares {header.entries:,} entries, but holds {entries:,}")
        if starts_with_sizes and not header.shape:
            raise InputError(
                "the first line looks like the shape and the number of entries, which FROSTT text does not have; "
                "put # before it, or move it down if it is an entry"
            )
        base, why = _base(header, source.index_base, has_zero, tops)
    log.info("read %s as %s text whose indices count from %d, %s", source.path, header.format, base, why)
    coords -= base
    with team.together():
        shape = header.shape or tuple(top + 1 - base for top in tops)
        labels = read_labels(source.path, source.labels, shape, base, may_grow=not header.shape)
        if source.missing is not None and (unknown := np.isnan(values)).any():
            unknown &= Holes(as_missing(source.missing, labels), labels.shape).contains(coords)
            coords, values = coords[:, ~unknown], values[~unknown]
        sort_in_place(coords, values, labels.shape)  # SparseTensor would sort a copy
        missing = None if team.proc else read_cells_beside(source.path, labels.shape)
        with text.blaming(source.path):
            return SparseTensor(coords, values, labels.shape, labels, missing_cells=missing)


def _are_whole_unix_times(values: Any, team: Team) -> bool:
    """Of all the procs' values together."""
    extremes = np.concatenate(team.gather_all(np.array([values.min(), values.max()]) if values.size else values))
    return are_unix_times(extremes) and all(team.gather_all(bool((values % 1 == 0).all())))


def _as_a_table(columns: int) -> str:
    """`columns` stand before the times."""
    modes = ",".join(map(str, range(1, max(columns, 3))))
    return f"pick the columns by number, as in --modes {modes}" + f" --value {columns}" * (columns > 2)


def _base(header: Header, asked: int | None, has_zero: bool, tops: Shape) -> tuple[int, str]:
    """With the reason for it."""
    if asked is not None:
        return asked, "as asked"
    if header.base is not None:
        return header.base, "as its header says"
    reaches_length = bool(header.shape) and any(np.equal(tops, header.shape or ()))
    if has_zero and reaches_length:
        raise InputError("it holds an index 0 and an index equal to its mode's length, so neither base fits its shape")
    if has_zero or reaches_length:
        return (0, "since one is 0") if has_zero else (1, "since one equals its mode's length")
    if header.format == "sptensor":
        raise InputError(
            "its indices could count from 0, as GenTen's do, or from 1, as pyttb's do; say which with --index-base"
        )
    return 1, "since none is 0"


def _has_nonzero(values: Any) -> bool:
    """Stops at the first, so that a mapped file is not read."""
    return any(values[start : start + 2**16].any() for start in range(0, values.size, 2**16))


def _share_of(tensor: SparseTensor, team: Team) -> SparseTensor:
    some = slice(tensor.nnz * team.proc // team.size, tensor.nnz * (team.proc + 1) // team.size)
    entries, missing = (tensor.coords[:, some].copy(), tensor.values[some].copy()), tensor.missing_cells
    return SparseTensor(*entries, tensor.shape, tensor.labels, missing_cells=None if team.proc else missing)
