"""Find from the top of a text file where its entries start, and what separates their fields."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import NAME_THE_ENCODING, TextBlock
from shmbridge.tensor.boxes.box import MAX_MODES

log = logging.getLogger(__name__)

# The most lines of titles and column names that may come before the data. More suggest another kind of file.
MAX_HEADINGS = 10
BLANKS = " \t"
PADDING = " \t\xa0\"'"  # These characters may stand around a field, and are no part of it.
TABLE_HINT = "if this is a table, pick its columns by name or by number from 1, as in `modes='1,2'` `value=3`"
# A field that is meant as a number, whatever its commas and points turn out to be.
NUMERAL = re.compile(r"[-+\u2212]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)

# R numbers its rows like this. Three rows that begin so are taken as a sign of row numbers.
_FIRST_ROW_NUMBERS = ["1", "2", "3"]


class Dialect(NamedTuple):
    """A Dialect says how a file writes its entries, each of which is `order` indices and a value."""

    delimiter: str  # A space or a tab stands for any run of blanks.
    order: int
    line: int  # The number of the line that shows the order, for messages.


class _Heading(NamedTuple):
    """A heading is a line above the first entry: a title, or the names of the columns."""

    number: int
    text: str


def find_dialect(blocks: Iterator[TextBlock]) -> tuple[Dialect, TextBlock]:
    """Skip comments and headings. Return the dialect, and the current block from the first entry on."""
    headings: list[_Heading] = []
    for block in blocks:
        lines = block.lines()
        for offset, line in enumerate(lines):
            number = block.first_line + offset
            text = line.partition("#")[0].strip(" ")
            if "\0" in text:
                raise InputError(NAME_THE_ENCODING)
            delimiter = _delimiter(text)
            fields = _fields(text, delimiter)
            if not any(fields):
                continue
            if not NUMERAL.fullmatch(fields[0]):
                headings.append(_Heading(number, text))
                if len(headings) > MAX_HEADINGS:
                    raise _not_an_entry(headings[0])
                continue
            if not 2 <= len(fields) <= MAX_MODES + 1:
                raise InputError(f"line {number}: expected 1 to {MAX_MODES} indices and a value, found {text!r:.80}")
            dialect = Dialect(delimiter, len(fields) - 1, number)
            if headings:
                dialect = _widened_to_header(dialect, headings[-1])
                _refuse_row_numbers(headings[-1], lines[offset : offset + len(_FIRST_ROW_NUMBERS)], dialect)
            else:
                _refuse_column_numbers(line, dialect)
            for heading in headings:
                _skip_heading(heading, dialect)
            return dialect, TextBlock("\n".join(lines[offset:]).encode(), number)
    if headings:
        raise _not_an_entry(headings[0])
    raise InputError("the file is empty: it holds no entries")


def _delimiter(text: str) -> str:
    """Guess what separates the fields of one line."""
    for mark in "::", ";", "|":
        if mark in text:
            return mark
    if "," in text and len(text.partition(",")[0].split()) <= 1:  # otherwise the comma is inside the value
        return ","
    return next((blank for blank in "\t \xa0" if blank in text), " ")


def _fields(text: str, delimiter: str) -> list[str]:
    """Split a line into its fields, without their padding and without empty fields at the end."""
    text = text.rstrip(delimiter + PADDING)
    pieces = re.split(r"[ \t]+", text.lstrip(PADDING)) if delimiter in BLANKS else text.split(delimiter)
    return [piece.strip(PADDING) for piece in pieces]


def _column_count(header: _Heading, delimiter: str) -> int:
    """Count the columns of a header, up to the last one that has a name."""
    return len(header.text.rstrip(delimiter + PADDING).split(delimiter))


def _widened_to_header(dialect: Dialect, header: _Heading) -> Dialect:
    """Take the order from the header if it has more columns than the first entry.

    Otherwise a first entry whose value is empty would pass for an entry of fewer modes.
    """
    if dialect.delimiter == " ":  # the words of a title would count as columns
        return dialect
    order = _column_count(header, dialect.delimiter) - 1
    return Dialect(dialect.delimiter, order, header.number) if order > dialect.order else dialect


def _refuse_column_numbers(first_line: str, dialect: Dialect) -> None:
    """Refuse a first line such as ``0,1,2``, which pandas writes above columns without names."""
    column_numbers = [str(column) for column in range(dialect.order + 1)]
    if dialect.delimiter != " " and _fields(first_line, dialect.delimiter) == column_numbers:
        raise InputError(
            f"line {dialect.line}: this may be column names; remove it, or write its value as {dialect.order}.0"
        )


def _refuse_row_numbers(header: _Heading, first_lines: list[str], dialect: Dialect) -> None:
    """Refuse a first column without a name. By default pandas and R write row numbers there, which pass for indices."""
    delimiter = dialect.delimiter
    width = dialect.order + 1
    has_empty_first_name = header.text.startswith((delimiter, '""')) and _column_count(header, delimiter) == width

    # R's write.table gives that column no field in the header at all, and quotes the other names.
    names = _fields(header.text, delimiter)
    is_one_name_short = len(names) == width - 1 and not any(map(NUMERAL.fullmatch, names))
    first_column = [_fields(line, delimiter)[0] for line in first_lines if line.strip()]
    are_rows_numbered = len(first_column) > 1 and first_column == _FIRST_ROW_NUMBERS[: len(first_column)]
    is_from_r = is_one_name_short and (header.text.startswith('"') or are_rows_numbered)

    if has_empty_first_name or is_from_r:
        raise InputError(
            f"line {header.number}: the first column has no name, so it may be row numbers; "
            "remove or name that column, or put # before this line if it is a title"
        )


def _skip_heading(heading: _Heading, dialect: Dialect) -> None:
    """Warn that a heading is skipped. Refuse it if it has so many numbers that it may be a damaged entry."""
    fields = _fields(heading.text, dialect.delimiter)
    numbers = sum(1 for field in fields if NUMERAL.fullmatch(field))
    words = len(fields) - numbers
    is_as_wide_as_an_entry = len(fields) == dialect.order + 1
    if numbers > words or (numbers == words and is_as_wide_as_an_entry):
        raise _not_an_entry(heading)
    log.warning("skipped line %d as a heading: %.60r", heading.number, heading.text)


def _not_an_entry(heading: _Heading) -> InputError:
    found = f"found {heading.text!r:.80}"
    return InputError(f"line {heading.number}: expected numbers (the indices, then a value), {found}; {TABLE_HINT}")
