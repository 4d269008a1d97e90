"""Find the layout of a text table whose columns the user picks by number. Such a table may have no header."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from shmbridge.errors import InputError
from shmbridge.formats.tables.files.layout import (
    EMPTY_FILE,
    NO_VALUE,
    NUMERIC_START,
    Line,
    UnparsedBatch,
    body_from,
    first_lines,
    rows_among,
)
from shmbridge.formats.text.dialect import MAX_HEADINGS, NUMERAL
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

# The delimiters that are tried. The first wins a tie, so those that are rare inside a field come first.
_DELIMITERS_RAREST_FIRST = "\t;|, "

Row = list[str]


def layout_by_numbers(data: bytes, wanted: list[str]) -> UnparsedBatch | None:
    """Return the layout of a table whose `wanted` columns are numbers from 1.

    Return None if the table's header has those numbers as its names, since they then pick the columns by name.
    """
    lines = first_lines(data)
    delimiter = _likeliest_delimiter([line for line in lines if not line.is_comment] or lines)
    lines = rows_among(lines, delimiter)
    if not lines:
        raise InputError(EMPTY_FILE)
    rows = [line.fields(delimiter) for line in lines]
    [(width, _)] = Counter(map(len, reversed(rows))).most_common(1)  # a tie goes to the later rows

    headings = 0
    while headings < MAX_HEADINGS:
        later_rows = rows[max(headings + 1, len(rows) // 2) :]  # the second half is unlikely to hold headings
        if not _is_heading(rows[headings], later_rows):
            break
        if set(wanted) <= set(rows[headings]):
            return None
        headings += 1
    first_line = lines[headings]
    data_rows = rows[headings:]
    if _has_numbers_as_names(first_line, data_rows, wanted, delimiter):
        return None
    for number in wanted:
        if not 1 <= int(number) <= width:
            raise InputError(f"expected columns from 1 to {width}, or the names in a header; found {number}")
    for heading in lines[:headings]:
        log.warning("skipped line %d as a heading: %.60r", heading.number, heading.text)

    # The columns up to the last one that is wanted or filled need names. A row may lack those that come after.
    filled_widths = [_filled_width(row) for row in data_rows if len(row) == width]
    named = max([*map(int, wanted), *filled_widths])
    names = _names_in_header(rows[headings - 1], named, width) if headings else None
    if names is None:
        log.info("read the table without a header, from line %d, with %r between fields", first_line.number, delimiter)
        names = [f"column {number}" for number in range(1, named + 1)]
    names += [""] * (width - named)
    return UnparsedBatch(
        delimiter, names, "in most rows", body_from(data, first_line.start, delimiter), first_line.number
    )


def _names_in_header(header: Row, count: int, width: int) -> list[str] | None:
    """Return the first `count` fields of a heading, if they are distinct names and it fits rows of this `width`."""
    names = header[:count]
    distinct = {loosely(name) for name in names if name}
    return names if _filled_width(header) <= width and len(distinct) == count else None


def _likeliest_delimiter(lines: Sequence[Line]) -> str:
    """Return the delimiter that gives the most lines the same number of fields.

    Any of them may also occur inside a field, and a blank most of all. So a blank wins only if no other delimiter
    suits more than half of the lines.
    """
    if all(map(_is_numbers_between_blanks, lines[-3:])):
        return " "  # any commas are decimal

    def merits(delimiter: str) -> tuple[int, ...]:
        """Return what speaks for a delimiter, the weightiest first."""
        widths = [len(line.fields(delimiter)) for line in lines]
        lines_by_width = Counter(width for width in widths if width > 1)
        width, count = lines_by_width.most_common(1)[0] if lines_by_width else (0, 0)
        support = min(2 * count, len(lines) + 1)  # every majority counts the same
        if delimiter == ",":
            width -= len(re.findall(r"\d,\d", lines[-1].text))  # these may be decimal commas
        return support, delimiter != " ", count, width

    return max(_DELIMITERS_RAREST_FIRST, key=merits)


def _is_numbers_between_blanks(line: Line) -> bool:
    words = line.text.split(" ")
    return len(words) > 1 and all(map(NUMERAL.fullmatch, words))


def _filled_width(row: Row) -> int:
    """Count a row's fields, up to the last one that is not empty."""
    return max(position + 1 for position, field in enumerate(row) if field)


def _is_heading(row: Row, later_rows: list[Row]) -> bool:
    """Tell whether a row is a title, which has one field, or a header, which has words above numbers or dates."""
    if not later_rows:
        return False
    if _filled_width(row) == 1 and min(map(_filled_width, later_rows)) > 1:
        return True
    above_figures = []
    for field, *below in zip(row, *later_rows, strict=False):
        if field and field in below:  # a column's name does not recur in that column
            return False
        filled = [text for text in below if text not in NO_VALUE]
        if filled and all(map(NUMERIC_START.match, filled)):
            above_figures.append(field)
    words = [field for field in above_figures if field not in NO_VALUE and not NUMERIC_START.match(field)]
    return 2 * len(words) > len(above_figures)


def _has_numbers_as_names(first_line: Line, rows: list[Row], wanted: list[str], delimiter: str) -> bool:
    """Tell whether the first of the `rows` is a header made of numbers. Refuse it if that cannot be told.

    Such names may be years, or the 0,1,2 that pandas writes above columns without names.
    """
    fields, *rows_below = rows
    numbers = list(map(int, wanted))
    has_wanted = set(wanted) <= set(fields)
    if has_wanted and max(numbers) > len(fields):  # they cannot be the columns' numbers
        return True
    names = fields if fields[0].isdecimal() else fields[1:]  # the first column may be an index, with another name
    if not _counts_up(names):
        return False
    columns_below = list(zip(*rows_below, strict=False))[-len(names) :]
    has_words_below = any(not any(map(NUMERIC_START.match, column)) for column in columns_below)
    if has_wanted and (0 in numbers or not fields[0] or has_words_below):
        return True
    may_be_from_pandas = delimiter != " " and len(fields) > 2 and fields[0] in ("", "0")
    if fields[0] != "1" and (has_wanted or may_be_from_pandas):
        raise InputError(
            f"line {first_line.number}: {first_line.text!r:.80} may be the columns' names, or a row; "
            "if it is a row, move it down, and otherwise remove it and count the columns from 1"
        )
    return False


def _counts_up(fields: Row) -> bool:
    """Tell whether there are at least two fields, and they are 0, 1, 2, ... or 1, 2, 3, ..."""
    if len(fields) < 2:
        return False
    from_zero = [str(number) for number in range(len(fields) + 1)]
    return fields in (from_zero[:-1], from_zero[1:])
