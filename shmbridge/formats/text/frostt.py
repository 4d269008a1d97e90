"""A tensor from text with one line per nonzero, as in FROSTT: each proc's share of it, and its index base."""

import logging
import os
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, spelled
from shmbridge.formats.missing.setting import as_missing
from shmbridge.formats.opening import split_name
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.sidecars import read_labels, read_own_missing
from shmbridge.formats.tables.times import unix_unit
from shmbridge.formats.text.blocks import blaming, blocks, line_at, line_start
from shmbridge.formats.text.dialect import Dialect, find_dialect
from shmbridge.formats.text.entries import Entries, Limits, read_entries
from shmbridge.formats.text.preamble import Preamble
from shmbridge.tensor import Shape, SparseTensor
from shmbridge.tensor.missing import Marked
from shmbridge.tensor.sorting import sort_in_place

log = logging.getLogger(__name__)


def _read_share(file: InputFile, team: Procs) -> SparseTensor:
    source, preamble = file.source, team.on_first(lambda: file.text[0])
    given = preamble.base if source.index_base is None else source.index_base
    highest = preamble.shape and tuple(length - (given == 0) for length in preamble.shape)
    read = _in_ranges if team.size > 1 and not (split_name(file.path)[2] or source.encoding) else _in_turns
    coords, values = read(file, Limits(given or 0, highest, allows_nan=source.missing is not None), team)
    entries = sum(team.gather_all(values.size))
    tops: Shape = tuple(np.max(team.gather_all(coords.max(axis=1, initial=0)), axis=0).tolist())
    has_zero = any(team.gather_all(coords.min(initial=1) == 0))
    starts_with_sizes = bool(values.size and values[0] == entries - 1 >= 10 and (coords[:, 0] == tops).all())
    with blaming(file.path):
        if not preamble.shape and source.index_base is None and len(tops) > 1:
            _refuse_unix_times(values, len(tops), team)
        if preamble.entries not in (None, entries):
            raise InputError(f"it declares {preamble.entries:,} entries, but holds {entries:,}")
        if not preamble.shape and team.gather_all(starts_with_sizes)[0]:
            raise InputError(
                "the first line looks like the shape and the number of entries, which FROSTT text does not have; "
                "put # before it, or move it down if it is an entry"
            )
        base, why = _base(preamble, source.index_base, has_zero, tops)
    log.info("read %s as %s text whose indices count from %d, %s", file.path, preamble.format, base, why)
    coords -= base
    shape = preamble.shape or tuple(top + 1 - base for top in tops)
    labels = team.on_first(lambda: read_labels(file.path, source.labels, shape, base, may_grow=not preamble.shape))
    with team.together():
        if source.missing is not None and (unknown := np.isnan(values)).any():
            unknown &= Marked(as_missing(source.missing, labels), labels.shape).contains(coords)
            coords, values = coords[:, ~unknown], values[~unknown]
        sort_in_place(coords, values, labels.shape)  # SparseTensor would sort a copy
        own = read_own_missing(file.path, labels.shape, with_cells=team.proc == 0)
        with blaming(file.path):
            return SparseTensor(coords, values, labels.shape, labels, missing_cells=own.cells, unlisted=own.unlisted)


def _in_turns(file: InputFile, limits: Limits, team: Procs) -> Entries:
    """Compressed text can only be read from its start, so every proc reads it all, and parses some of its blocks."""
    with team.together(), blaming(file.path):
        dialect, first = find_dialect(rest := file.text[1])
        return read_entries(islice(chain([first], rest), team.proc, None, team.size), dialect, limits)


def _in_ranges(file: InputFile, limits: Limits, team: Procs) -> Entries:
    """Each proc reads the lines that begin in its share of the bytes."""
    path = file.path

    def head() -> tuple[Dialect, int, int]:
        with blaming(path):
            dialect, first = find_dialect(file.text[1])
            return dialect, line_start(path, 0, first.first_line - 1), os.path.getsize(path)

    dialect, offset, size = team.on_first(head)
    with team.together(), blaming(path):
        start, stop = (line_start(path, offset + edge) if edge else offset for edge in own_span(size - offset, team))
        try:
            return read_entries(blocks(path, (start, stop)), dialect, limits)
        except InputError:  # only now is it worth counting the lines before
            return read_entries(blocks(path, (start, stop), line_at(path, start)), dialect, limits)


def are_unix_times(values: NDArray[Any]) -> bool:
    """Whether they vary, and all lie from 1990 to 2040 in seconds or in a finer unit."""
    lowest, highest = values.min(initial=np.inf), values.max(initial=0)
    return bool(lowest < highest and unix_unit(lowest) and unix_unit(lowest) == unix_unit(highest))


def _refuse_unix_times(values: NDArray[Any], order: int, team: Procs) -> None:
    """Rows such as ``user item rating time`` look like entries."""
    extremes = np.concatenate(team.gather_all(np.array([values.min(), values.max()]) if values.size else values))
    if are_unix_times(extremes) and all(team.gather_all(bool((values % 1 == 0).all()))):
        columns = spelled("modes", ",".join(map(str, range(1, max(order, 3))))) + f" `value={order}`" * (order > 2)
        raise InputError(
            "its last column looks like Unix times, and not like a tensor's values; "
            f"pick the columns by number, as in {columns}, or give `index_base` if they are the values"
        )


def _base(preamble: Preamble, asked: int | None, has_zero: bool, tops: Shape) -> tuple[int, str]:
    """With the reason for it."""
    if asked is not None:
        return asked, "as asked"
    if preamble.base is not None:
        return preamble.base, "as its header says"
    reaches_length = bool(preamble.shape) and any(np.equal(tops, preamble.shape or ()))
    if has_zero and reaches_length:
        raise InputError("it holds an index 0 and an index equal to its mode's length, so neither base fits its shape")
    if has_zero or reaches_length:
        return (0, "since one is 0") if has_zero else (1, "since one equals its mode's length")
    if preamble.format == "sptensor":
        raise InputError(
            "its indices could count from 0, as GenTen's do, or from 1, as pyttb's do; say which with `index_base`"
        )
    return 1, "since none is 0"


ENTRIES = FileReader(lambda file: True, read_share=_read_share, takes=("index_base", "encoding"), reads_once=True)
