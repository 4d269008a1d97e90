"""Lines of ``i1 ... iN value`` to coordinates and values. pyarrow parses them, in blocks on several threads."""

import mmap
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import arrow_csv, pa, pc
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.dialect import BLANKS, PADDING, TABLE_HINT, Dialect
from shmbridge.formats.text.fields import NO_COMMA, Fields
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import MAX_INDEX
from shmbridge.tensor.labels.numerals import usual_mark

Entries = tuple[NDArray[Any], NDArray[np.float64]]

MAX_THREADS = 8  # one thread decompresses, and cannot feed more


class Limits(NamedTuple):
    lowest: int = 0
    highest: Shape | None = None  # index in each mode, where a header declares the shape
    allows_nan: bool = False


def read_entries(blocks: Iterator[Block], dialect: Dialect, limits: Limits) -> Entries:
    """The entries as they are written."""
    pieces = [(_paged(coords), _paged(values)) for coords, values in _parse_blocks(blocks, dialect, limits)]
    pa.default_memory_pool().release_unused()
    return _joined(pieces)


def _paged(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in pages of its own, which go back to the system with it. The heap would keep them."""
    pages = mmap.mmap(-1, array.nbytes + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    copy = np.frombuffer(pages, array.dtype, array.size).reshape(array.shape)
    copy[:] = array
    return copy


def _joined(pieces: list[Entries]) -> Entries:
    """Empties `pieces` as it goes, so that the entries are never held twice."""
    stop, index_type = sum(values.size for _, values in pieces), np.result_type(*{c.dtype for c, _ in pieces})
    coords, values = np.empty((len(pieces[0][0]), stop), index_type), np.empty(stop)
    while pieces:
        start = stop - pieces[-1][1].size
        coords[:, start:stop], values[start:stop] = pieces.pop()
        stop = start
    return coords, values


def _parse_blocks(blocks: Iterator[Block], dialect: Dialect, limits: Limits) -> Iterator[Entries]:
    if limits.highest and len(limits.highest) != dialect.order:
        expected = f"{len(limits.highest)} indices, as declared, and a value"
        raise InputError(f"line {dialect.line}: expected {expected}, found {dialect.order + 1} fields")
    yield np.empty((dialect.order, 0), np.int32), np.empty(0)  # a share may hold nothing else
    threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Entries]] = deque()
        for block in blocks:
            if block.data:  # the last is usually empty, and taking it apart would load pandas
                pending.append(pool.submit(_parse_block, block, dialect, limits))
            if len(pending) > threads:  # bounds the text in memory, and stops soon after a bad line
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _parse_block(block: Block, dialect: Dialect, limits: Limits) -> Entries:
    """A clean block takes one call; any other is taken apart, which also finds the line to blame."""
    coords, values = _parse_clean(block, dialect, limits) or _parse_untidy(block, dialect, limits)
    return coords.astype(np.int32) if coords.max(initial=0) < 2**31 else coords, values


def _parse_clean(block: Block, dialect: Dialect, limits: Limits) -> Entries | None:
    if not dialect.delimiter.isascii():
        return None
    data = block.data.replace(b"::", b":") if dialect.delimiter == "::" else block.data
    types = {f"i{mode}": pa.int64() for mode in range(dialect.order)} | {"value": pa.float64()}
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(block.data) + 1),
            arrow_csv.ParseOptions(delimiter=dialect.delimiter[0], quote_char=False),
            arrow_csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    arrays: list[NDArray[Any]] = [np.from_dlpack(c.combine_chunks()) for c in table.columns]  # to_numpy loads pandas
    *columns, values = arrays
    coords = np.stack(columns)
    in_range = values.size and limits.lowest <= coords.min() and all(coords.max(1) <= (limits.highest or MAX_INDEX - 1))
    return (coords, values) if in_range and np.isfinite(values).all() else None


def _parse_untidy(block: Block, dialect: Dialect, limits: Limits) -> Entries:
    lines = pc.replace_substring_regex(pa.array(block.lines()), r"#.*|^\s*(//|%).*", "")
    lines = pc.utf8_rtrim(lines, PADDING + dialect.delimiter)  # so a row of empty cells is blank
    filled = pc.greater(pc.binary_length(lines), 0)
    line_numbers = block.first_line + np.flatnonzero(np.asarray(filled))
    rows = Fields(lines.filter(filled), line_numbers.item)
    if dialect.delimiter in BLANKS:
        split = pc.ascii_split_whitespace(pc.utf8_ltrim(rows.texts, PADDING))
    else:
        split = pc.split_pattern(rows.texts, dialect.delimiter)
    if dialect.delimiter == ",":
        rows.refuse(r"""(^|,) *["'][^"',]*\d,\d""", NO_COMMA)
    width = dialect.order + 1
    rows.require(pc.equal(pc.list_value_length(split), width), f"{width} fields, as on line {dialect.line}")
    *columns, last = (Fields(pc.utf8_trim(pc.list_element(split, k), PADDING), rows.line_of) for k in range(width))
    coords = np.stack([_indices(column, mode, dialect, limits) for mode, column in enumerate(columns)])
    expected = "a number as the value"
    values = last.with_points(dialect.delimiter, expected).numbers(expected)
    last.require(np.isfinite(values) | (np.isnan(values) & limits.allows_nan), "a finite value")
    return coords, values


def _indices(fields: Fields, mode: int, dialect: Dialect, limits: Limits) -> NDArray[np.int64]:
    highest = limits.highest[mode] if limits.highest else MAX_INDEX - 1
    expected = f"a whole index from {limits.lowest} to {highest if limits.highest else '2^62'}"
    try:
        column = np.asarray(pc.cast(fields.texts, pa.int64()))
    except pa.ArrowInvalid:  # numpy.savetxt writes 1.0e+00
        if usual_mark(dialect.delimiter) == ",":
            fields.refuse(r"^\d{1,3}\.\d{3}$", "no thousands separator")
        hint = "" if limits.highest else f"; {TABLE_HINT}"
        floats = fields.numbers(expected, hint)
        fields.require((floats == np.floor(floats)) & (np.abs(floats) < 2**53), expected, hint)
        column = floats.astype(np.int64)
    fields.require((limits.lowest <= column) & (column <= highest), expected)
    return column
