"""Parse lines of ``i1 ... iN value`` into coordinates and values. pyarrow does it, in blocks on several threads."""

import mmap
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import arrow_csv, pa, pc
from shmbridge.formats.text.blocks import TextBlock
from shmbridge.formats.text.dialect import BLANKS, PADDING, TABLE_HINT, Dialect
from shmbridge.formats.text.fields import NO_COMMA, Fields
from shmbridge.tensor import Shape
from shmbridge.tensor.boxes.box import MAX_INDEX
from shmbridge.tensor.labels.numerals import usual_mark

# The most threads that parse at once. One thread reads and decompresses the text, and it cannot feed more.
MAX_THREADS = 8
# A float64 holds every whole number below this exactly.
_EXACT_IN_FLOAT = 2**53


class Entries(NamedTuple):
    """Entries are the coordinates and values of a sparse tensor, with the indices as the file writes them."""

    coords: NDArray[Any]  # A row for each mode, and a column for each entry.
    values: NDArray[np.float64]


class Limits(NamedTuple):
    """Limits say which indices and values an entry may have."""

    lowest: int = 0
    highest: Shape | None = None  # The highest index of each mode, if the file declares its shape.
    allows_nan: bool = False


def read_entries(blocks: Iterator[TextBlock], dialect: Dialect, limits: Limits) -> Entries:
    """Return the entries of these blocks, in the order of their lines."""
    pieces = [
        Entries(_in_own_pages(coords), _in_own_pages(values))
        for coords, values in _parse_blocks(blocks, dialect, limits)
    ]
    pa.default_memory_pool().release_unused()
    return _joined(pieces)


def _in_own_pages(array: NDArray[Any]) -> NDArray[Any]:
    """Copy an array into pages of its own. They go back to the system when it is freed, whereas the heap's do not."""
    size = array.nbytes + 1  # a mapping cannot be empty
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    copy = np.frombuffer(pages, array.dtype, array.size).reshape(array.shape)
    copy[:] = array
    return copy


def _joined(pieces: list[Entries]) -> Entries:
    """Concatenate the pieces. The list is emptied along the way, so that the entries are never held twice."""
    order = len(pieces[0].coords)
    count = sum(piece.values.size for piece in pieces)
    index_type = np.result_type(*{piece.coords.dtype for piece in pieces})
    coords = np.empty((order, count), index_type)
    values = np.empty(count)
    stop = count
    while pieces:
        start = stop - pieces[-1].values.size
        coords[:, start:stop], values[start:stop] = pieces.pop()
        stop = start
    return Entries(coords, values)


def _parse_blocks(blocks: Iterator[TextBlock], dialect: Dialect, limits: Limits) -> Iterator[Entries]:
    """Yield the entries of each block in turn. An empty piece comes first, since a proc may get no block at all."""
    if limits.highest and len(limits.highest) != dialect.order:
        expected = f"{len(limits.highest)} indices, as declared, and a value"
        raise InputError(f"line {dialect.line}: expected {expected}, found {dialect.order + 1} fields")
    yield Entries(np.empty((dialect.order, 0), np.int32), np.empty(0))
    threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Entries]] = deque()
        for block in blocks:
            if block.data:  # the last is usually empty, and taking it apart would load pandas
                pending.append(pool.submit(_parse_block, block, dialect, limits))
            if len(pending) > threads:  # bounds the text in memory, and stops soon after a bad line
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _parse_block(block: TextBlock, dialect: Dialect, limits: Limits) -> Entries:
    """Return the entries of one block, with 32-bit indices if those are enough."""
    coords, values = _parse_clean(block, dialect, limits) or _parse_untidy(block, dialect, limits)
    if coords.max(initial=0) <= np.iinfo(np.int32).max:
        coords = coords.astype(np.int32)
    return Entries(coords, values)


def _parse_clean(block: TextBlock, dialect: Dialect, limits: Limits) -> Entries | None:
    """Parse a block in one fast call. Return None if it holds anything but plain, finite entries within the limits."""
    if not dialect.delimiter.isascii():
        return None
    # Arrow takes only a single character as the delimiter.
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
    # `to_numpy` would load pandas.
    columns: list[NDArray[Any]] = [np.from_dlpack(column.combine_chunks()) for column in table.columns]
    *index_columns, values = columns
    if not values.size:
        return None
    coords = np.stack(index_columns)
    highest = limits.highest or MAX_INDEX - 1
    are_in_range = limits.lowest <= coords.min() and all(coords.max(axis=1) <= highest)
    return Entries(coords, values) if are_in_range and np.isfinite(values).all() else None


def _parse_untidy(block: TextBlock, dialect: Dialect, limits: Limits) -> Entries:
    """Parse a block step by step. This copes with comments, padding and decimal commas, and names a bad line."""
    lines = pc.replace_substring_regex(pa.array(block.lines()), r"#.*|^\s*(//|%).*", "")
    lines = pc.utf8_rtrim(lines, PADDING + dialect.delimiter)  # so a row of empty cells is blank
    is_filled = pc.greater(pc.binary_length(lines), 0)
    line_numbers = block.first_line + np.flatnonzero(np.asarray(is_filled))
    *index_columns, value_column = _split_into_columns(Fields(lines.filter(is_filled), line_numbers.item), dialect)
    coords = np.stack([_indices(column, mode, dialect, limits) for mode, column in enumerate(index_columns)])
    expected = "a number as the value"
    values = value_column.with_decimal_points(dialect.delimiter, expected).numbers(expected)
    value_column.require_finite(values, limits.allows_nan, "a finite value")
    return Entries(coords, values)


def _split_into_columns(lines: Fields, dialect: Dialect) -> list[Fields]:
    """Split whole lines into a column for each mode and one for the values, without padding."""
    if dialect.delimiter in BLANKS:
        rows = pc.ascii_split_whitespace(pc.utf8_ltrim(lines.texts, PADDING))
    else:
        rows = pc.split_pattern(lines.texts, dialect.delimiter)
    if dialect.delimiter == ",":
        lines.refuse(r"""(^|,) *["'][^"',]*\d,\d""", NO_COMMA)  # a quoted "1,5" would be split in two
    width = dialect.order + 1
    lines.require(pc.equal(pc.list_value_length(rows), width), f"{width} fields, as on line {dialect.line}")
    return [Fields(pc.utf8_trim(pc.list_element(rows, column), PADDING), lines.line_of) for column in range(width)]


def _indices(fields: Fields, mode: int, dialect: Dialect, limits: Limits) -> NDArray[np.int64]:
    """Return the column of one mode as indices, which must be whole and within the limits."""
    highest = limits.highest[mode] if limits.highest else MAX_INDEX - 1
    expected = f"a whole index from {limits.lowest} to {highest if limits.highest else '2^62'}"
    try:
        indices = np.asarray(pc.cast(fields.texts, pa.int64()))
    except pa.ArrowInvalid:  # numpy.savetxt writes 1.0e+00
        if usual_mark(dialect.delimiter) == ",":
            fields.refuse(r"^\d{1,3}\.\d{3}$", "no thousands separator")
        hint = "" if limits.highest else f"; {TABLE_HINT}"
        floats = fields.numbers(expected, hint)
        fields.require((floats == np.floor(floats)) & (np.abs(floats) < _EXACT_IN_FLOAT), expected, hint)
        indices = floats.astype(np.int64)
    fields.require((limits.lowest <= indices) & (indices <= highest), expected)
    return indices
