"""Read a sparse tensor from text with one line per nonzero, as in FROSTT. Each proc reads a share of the lines."""

import logging
import os
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.missing.setting import as_missing
from shmbridge.formats.opening import split_name
from shmbridge.formats.reader import FileReader, InputFile, Procs, Source, own_span
from shmbridge.formats.sidecars import read_labels, read_own_missing
from shmbridge.formats.tables.times import unix_ticks_per_second
from shmbridge.formats.text.blocks import blocks, line_number_at, line_start, naming_in_errors
from shmbridge.formats.text.dialect import Dialect, find_dialect
from shmbridge.formats.text.entries import Entries, Limits, read_entries
from shmbridge.formats.text.preamble import Preamble
from shmbridge.tensor import Shape, SparseTensor
from shmbridge.tensor.missing import Marked
from shmbridge.tensor.sorting import sort_in_place

log = logging.getLogger(__name__)

# With fewer entries than this below it, a first line may look like the shape and their number by chance.
_MIN_ENTRIES_BELOW_SIZES = 10


def _read_share(file: InputFile, team: Procs) -> SparseTensor:
    """Return this proc's share of the tensor. All procs call this together."""
    source = file.source
    preamble = team.on_first(lambda: file.text[0])
    can_seek = not (split_name(file.path)[2] or source.encoding)  # the bytes are neither compressed nor transcoded
    read = _read_own_bytes if team.size > 1 and can_seek else _read_own_blocks
    coords, values = read(file, _limits(file, preamble), team)

    entries = sum(team.gather_all(values.size))
    highest: Shape = tuple(np.max(team.gather_all(coords.max(axis=1, initial=0)), axis=0).tolist())
    has_zero = any(team.gather_all(coords.min(initial=1) == 0))
    with naming_in_errors(file.path):
        if not preamble.shape and source.index_base is None and len(highest) > 1:
            _refuse_unix_times(values, len(highest), team)
        if preamble.entries not in (None, entries):
            raise InputError(f"it declares {preamble.entries:,} entries, but holds {entries:,}")
        if not preamble.shape:
            _refuse_line_of_sizes(Entries(coords, values), entries, highest, team)
        base, reason = _index_base(preamble, source, has_zero, highest)
    log.info("read %s as %s text whose indices count from %d, %s", file.path, preamble.format, base, reason)

    coords -= base
    shape = preamble.shape or tuple(index + 1 - base for index in highest)
    labels = team.on_first(lambda: read_labels(file.path, source.labels, shape, base, may_grow=not preamble.shape))
    with team.together():
        if source.missing is not None and np.isnan(values).any():
            is_left_out = np.isnan(values)
            is_left_out &= Marked(as_missing(source.missing, labels), labels.shape).contains(coords)
            coords = coords[:, ~is_left_out]
            values = values[~is_left_out]
        sort_in_place(coords, values, labels.shape)  # SparseTensor would sort a copy
        own = read_own_missing(file.path, labels.shape, with_cells=team.proc == 0)
        with naming_in_errors(file.path):
            return SparseTensor(coords, values, labels.shape, labels, missing_cells=own.cells, unlisted=own.unlisted)


def _limits(file: InputFile, preamble: Preamble) -> Limits:
    """Return the limits on the entries. While the index base is unknown, they allow for both 0 and 1."""
    source = file.source
    base, _ = _stated_base(preamble, source)
    highest = preamble.shape
    if preamble.shape and base == 0:
        highest = tuple(length - 1 for length in preamble.shape)
    return Limits(base or 0, highest, allows_nan=source.missing is not None)


def _read_own_blocks(file: InputFile, limits: Limits, team: Procs) -> Entries:
    """Read all of the text, and parse the blocks that are this proc's turn. Compressed text allows no other way."""
    with team.together(), naming_in_errors(file.path):
        _, text = file.text
        dialect, first_block = find_dialect(text)
        own_blocks = islice(chain([first_block], text), team.proc, None, team.size)
        return read_entries(own_blocks, dialect, limits)


def _read_own_bytes(file: InputFile, limits: Limits, team: Procs) -> Entries:
    """Read only the lines that begin in this proc's share of the bytes."""
    path = file.path

    def read_head() -> tuple[Dialect, int, int]:
        """Return the dialect, the offset of the first entry, and the size of the file."""
        with naming_in_errors(path):
            _, text = file.text
            dialect, first_block = find_dialect(text)
            return dialect, line_start(path, 0, line_ends=first_block.first_line - 1), os.path.getsize(path)

    dialect, first_entry, size = team.on_first(read_head)

    def next_line(bytes_after_first_entry: int) -> int:
        return line_start(path, first_entry + bytes_after_first_entry) if bytes_after_first_entry else first_entry

    with team.together(), naming_in_errors(path):
        start, stop = map(next_line, own_span(size - first_entry, team))
        try:
            return read_entries(blocks(path, (start, stop)), dialect, limits)
        except InputError:
            # The message has the wrong line number. Only now is it worth counting the lines before, to fail again.
            return read_entries(blocks(path, (start, stop), line_number_at(path, start)), dialect, limits)


def are_unix_times(values: NDArray[Any]) -> bool:
    """Tell whether the values vary, and are all Unix times from 1990 to 2040, in seconds or in one finer unit."""
    lowest = values.min(initial=np.inf)
    highest = values.max(initial=0)
    unit = unix_ticks_per_second(lowest)
    return bool(lowest < highest and unit and unit == unix_ticks_per_second(highest))


def _refuse_unix_times(values: NDArray[Any], order: int, team: Procs) -> None:
    """Refuse values that are Unix times, since a table of ``user item rating time`` looks like a tensor's entries."""
    own_extremes = np.array([values.min(), values.max()]) if values.size else values
    if not are_unix_times(np.concatenate(team.gather_all(own_extremes))):
        return
    are_whole = bool((values % 1 == 0).all())
    if not all(team.gather_all(are_whole)):
        return
    if order > 2:  # the column before the times is likely to be the value
        columns = as_keyword("modes", ",".join(map(str, range(1, order)))) + f" `value={order}`"
    else:
        columns = as_keyword("modes", "1,2")
    raise InputError(
        "its last column looks like Unix times, and not like a tensor's values; "
        f"pick the columns by number, as in {columns}, or give `index_base` if they are the values"
    )


def _refuse_line_of_sizes(share: Entries, entries: int, highest: Shape, team: Procs) -> None:
    """Refuse a file whose first entry has the `highest` index of every mode, and the number of the other `entries`."""
    others = entries - 1
    is_line_of_sizes = False
    if share.values.size and others >= _MIN_ENTRIES_BELOW_SIZES:
        is_line_of_sizes = bool(share.values[0] == others and (share.coords[:, 0] == highest).all())
    if team.gather_all(is_line_of_sizes)[0]:  # the first proc has the first line
        raise InputError(
            "the first line looks like the shape and the number of entries, which FROSTT text does not have; "
            "put # before it, or move it down if it is an entry"
        )


def _stated_base(preamble: Preamble, source: Source) -> tuple[int | None, str]:
    """Return the index base and the reason for it. The base is None if only the indices themselves can show it."""
    if source.index_base is not None:
        return source.index_base, "as asked"
    if preamble.base is not None:
        return preamble.base, "as its header says"
    return source.base_of_data, "as the data's do"


def _index_base(preamble: Preamble, source: Source, has_zero: bool, highest: Shape) -> tuple[int, str]:
    """Return the number from which the indices count, and the reason for it as the end of a message."""
    base, reason = _stated_base(preamble, source)
    if base is not None:
        return base, reason
    reaches_length = any(np.equal(highest, preamble.shape)) if preamble.shape else False
    if has_zero and reaches_length:
        raise InputError("it holds an index 0 and an index equal to its mode's length, so neither base fits its shape")
    if has_zero:
        return 0, "since one is 0"
    if reaches_length:
        return 1, "since one equals its mode's length"
    if preamble.format == "sptensor":
        raise InputError(
            "its indices could count from 0, as GenTen's do, or from 1, as pyttb's do; say which with `index_base`"
        )
    return 1, "since none is 0"


# This reader takes any file, so it must be the last in the table of readers.
ENTRIES = FileReader(lambda file: True, read_share=_read_share, takes=("index_base", "encoding"), reads_once=True)
