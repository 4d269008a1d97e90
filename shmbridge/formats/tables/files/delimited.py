"""Read a table from text as people save it, with any delimiter and perhaps with titles above the header."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.arrow import arrow_texts, as_numpy, pa, pc
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.files.batch_parser import LineWarnings, parse_columns
from shmbridge.formats.tables.files.layout import NO_VALUE, UnparsedBatch, body_from, layout_by_names
from shmbridge.formats.tables.files.numbered_columns import layout_by_numbers
from shmbridge.formats.tables.query import Columns, Query
from shmbridge.formats.tables.row_weights import VALID_WEIGHT, are_valid
from shmbridge.formats.tables.tally import Tally
from shmbridge.formats.tables.totals import TOTAL_WORDS
from shmbridge.formats.text.blocks import TextBlock, blocks, count_of
from shmbridge.formats.text.fields import Fields
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.numerals import decimal_marks, usual_mark

# The least text that is parsed at a time. It is a little under `BLOCK_BYTES`, so that a full block is one batch.
BATCH_BYTES = 3 << 20
# The ways to write numbers. Each is a decimal mark, and a thousands separator or none.
_NUMBER_STYLES = (".", ""), (",", ""), (".", ","), (",", ".")
# The top of a file with :: between its fields, as MovieLens has: any comments, perhaps a header, and then a row.
_DOUBLE_COLONS = re.compile(rb"\A(?:[#%].*\n)*+(?:.*::.*\n)?\d+::[^,;\t\n]*::")

OpenText = Callable[[], Iterator[TextBlock]]  # Each call gives the text from its start.
Marks = dict[int, list[str]]  # The decimal marks that suit each column of numbers, by its position.


class _NeedsMarksError(Exception):
    """Some values or weights are not plain numbers, so the whole column has to show what its commas and points are."""


def from_text(open_text: OpenText, query: Query) -> SparseTensor:
    """Return the tensor of a table in text. That takes one pass, or up to three if the values are not plain."""
    table = _TextTable(open_text, query)
    try:
        return table.tensor(marks=None)
    except _NeedsMarksError:
        return table.tensor(table.possible_decimal_marks())


class _TextTable:
    """A text table has found its layout, and can pass over its rows as often as is needed."""

    def __init__(self, open_text: OpenText, query: Query) -> None:
        self._open_text = open_text
        self._query = query
        head = next(_in_batches(open_text())).data
        wanted = [name.strip() for name in query.wanted_names]
        without_bins = [name.rpartition(":")[0] or name for name in wanted]
        are_numbers = all(re.fullmatch(r"[0-9]{1,9}", name) for name in without_bins)
        numbered = layout_by_numbers(head, without_bins) if are_numbers else None
        if numbered:
            self._layout = numbered
            self._names_in_query = [str(number) for number in range(1, len(numbered.names) + 1)]
        else:
            self._layout = layout_by_names(head, {*wanted, *without_bins})
            self._names_in_query = self._layout.names

    def tensor(self, marks: Marks | None) -> SparseTensor:
        """Return the tensor, given the decimal `marks` that the numbers may have. Without those they must be plain."""
        names = self._layout.names
        columns = self._find_columns()
        used = columns.positions
        all_unused = [position for position, name in enumerate(names) if name and position not in used]
        tally = Tally(columns.keys, self._query)
        warnings = LineWarnings()
        for batch in self._batches():
            # Unused columns are worth parsing only if they may mark a row as a total.
            may_mark_totals = columns.value is not None and all_unused and _mentions_totals(batch.body)
            unused = all_unused if may_mark_totals else []
            texts = parse_columns(batch, used, unused, warnings)
            values = None
            weights = None
            if columns.value is not None:
                values, _ = _numbers(texts, columns.value, batch, marks)
            if columns.weight is not None:
                weights, fields = _numbers(texts, columns.weight, batch, marks)
                fields.require(are_valid(weights), VALID_WEIGHT)
            key_texts = [texts[key.position] for key in columns.keys]
            tally.add(key_texts, values, weights, {names[position]: texts[position] for position in unused})
        warnings.log()
        return tally.tensor()

    def possible_decimal_marks(self) -> Marks:
        """Pass over all the values and weights, and return the decimal marks that suit the whole of each column."""
        columns = self._find_columns()
        numeric = {columns.value, columns.weight}
        styles = {position: list(_NUMBER_STYLES) for position in numeric if position is not None}
        for batch in self._batches():
            texts = parse_columns(batch, columns.positions, [], LineWarnings())  # the last pass logs the warnings
            for position, so_far in styles.items():
                fields = _value_fields(texts[position], position, batch)
                styles[position] = [style for style in so_far if fields.are_written_with(*style)]
        return {position: _marks_of(suiting, self._layout.delimiter) for position, suiting in styles.items()}

    def _find_columns(self) -> Columns:
        return self._query.find_columns(self._names_in_query, self._layout.names)

    def _batches(self) -> Iterator[UnparsedBatch]:
        """Yield the layout once for each batch of rows, with that batch as its body."""
        for block in _in_batches(self._open_text()):
            if block.first_line == 1:
                yield self._layout  # its body is the first batch, from below the header
            else:
                body = body_from(block.data, 0, self._layout.delimiter)
                yield self._layout._replace(body=body, first_line=block.first_line)


def _in_batches(text: Iterator[TextBlock]) -> Iterator[TextBlock]:
    """Yield the text in batches. If the first shows that :: is the delimiter, that becomes a tab in all of them."""
    has_double_colons = None
    for batch in _joined_blocks(text):
        if has_double_colons is None:
            has_double_colons = bool(_DOUBLE_COLONS.match(batch.data))
        yield batch._replace(data=batch.data.replace(b"::", b"\t")) if has_double_colons else batch


def _joined_blocks(text: Iterator[TextBlock]) -> Iterator[TextBlock]:
    """Join blocks until they have `BATCH_BYTES` and do not end inside quotes. Even an empty file gives one block."""
    waiting: list[TextBlock] = []
    size = 0
    quotes = 0

    def joined() -> TextBlock:
        return TextBlock(b"".join(block.data for block in waiting), waiting[0].first_line)

    for block in text:
        if waiting and not block.data:
            continue
        if size >= BATCH_BYTES and quotes % 2 == 0:
            yield joined()
            waiting.clear()
            size = 0
            quotes = 0
        waiting.append(block)
        size += len(block.data)
        quotes += count_of(b'"', block.data)
    if waiting:
        yield joined()


def _value_fields(column: Any, position: int, batch: UnparsedBatch) -> Fields:
    """Return the fields of a column of numbers, with "NaN" for every way to write an empty one."""
    trimmed = pc.utf8_trim_whitespace(column)

    def line_of(row: int) -> int:
        """Find the first line with this row's value. Arrow keeps no line numbers, so the batch is parsed again."""
        text = trimmed[row].as_py()
        return next(line for line, fields in batch.rows() if position < len(fields) and fields[position] == text)

    texts = pc.if_else(pc.is_in(trimmed, arrow_texts(*NO_VALUE)), arrow_texts("NaN")[0], trimmed)
    return Fields(texts, line_of, f" in the column {batch.names[position]!r}")


def _marks_of(styles: list[tuple[str, str]], delimiter: str) -> list[str]:
    """Return the decimal marks that a column may have, if all its numbers are written in each of these `styles`."""
    return decimal_marks(lambda mark, thousands: (mark, thousands) in styles, delimiter)


def _numbers(
    texts: dict[int, Any], position: int, batch: UnparsedBatch, marks: Marks | None
) -> tuple[NDArray[np.float64], Fields]:
    """Return one of a batch's columns as numbers and as fields, given the decimal `marks` if those are known."""
    fields = _value_fields(texts[position], position, batch)
    delimiter = batch.delimiter
    if marks is not None:
        values = fields.with_decimal_points(delimiter, "a number", marks[position]).numbers("a number")
    elif _are_plain(fields, delimiter):
        values = fields.numbers("a number")
    else:
        raise _NeedsMarksError
    is_empty = as_numpy(pc.equal(fields.texts, arrow_texts("NaN")[0]))
    fields.require(np.isfinite(values) | is_empty, "a finite number, or an empty field")
    return values, fields


def _are_plain(fields: Fields, delimiter: str) -> bool:
    """Tell whether the fields can be read as they are. Where decimal commas are usual, a point may group thousands."""
    if not fields.are_written_with(".", ""):
        return False
    return usual_mark(delimiter) == "." or fields.are_written_with(",", "")


def _mentions_totals(body: memoryview) -> bool:
    """Tell whether a word for a total occurs in the text, which Arrow searches as one string without a copy."""
    offsets = np.array([0, len(body)], np.int64)
    text = pa.Array.from_buffers(pa.large_string(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(body)])
    return bool(pc.match_substring_regex(text, TOTAL_WORDS, ignore_case=True)[0].as_py())


def _read(file: InputFile) -> SparseTensor:
    open_text = partial(blocks, file.path, encoding=file.source.encoding)
    return from_text(open_text, Query.of(file.source))


TABLE = FileReader(lambda file: file.source.modes is not None, _read, takes=("modes", "timezone", "encoding"))
