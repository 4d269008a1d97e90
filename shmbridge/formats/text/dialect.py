"""What the top of a text file says about the rest: where the entries start, and what separates their fields."""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import OTHER_TEXT, Block
from shmbridge.tensor.boxes.box import MAX_MODES

log = logging.getLogger(__name__)

MAX_HEADINGS = 10
BLANKS = " \t"
PADDING = " \t\xa0\"'"  # around a field, and no part of it
TABLE_HINT = "if this is a table, pick its columns by name or by number from 1, as in `modes='1,2'` `value=3`"
NUMERAL = re.compile(r"[-+\u2212]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str  # a space or a tab stands for any run of blanks
    order: int
    line: int  # the line that shows the order


def find_dialect(blocks: Iterator[Block]) -> tuple[Dialect, Block]:
    """Pass comments, titles and column names; return the dialect and the rest of the block with the first entry."""
    headings: list[tuple[int, str]] = []
    for block in blocks:
        lines = block.lines()
        for offset, line in enumerate(lines):
            number, text = block.first_line + offset, line.partition("#")[0].strip(" ")
            if "\0" in text:
                raise InputError(OTHER_TEXT)
            delimiter = _delimiter(text)
            fields = _fields(text, delimiter)
            if not any(fields):
                continue
            if not NUMERAL.fullmatch(fields[0]):
                headings.append((number, text))
                if len(headings) > MAX_HEADINGS:
                    raise _not_an_entry(*headings[0])
                continue
            if not 2 <= len(fields) <= MAX_MODES + 1:
                raise InputError(f"line {number}: expected 1 to {MAX_MODES} indices and a value, found {text!r:.80}")
            dialect = Dialect(delimiter, len(fields) - 1, number)
            if headings and delimiter != " " and (names := _named_columns(headings[-1][1], delimiter)) > len(fields):
                dialect = Dialect(delimiter, names - 1, headings[-1][0])  # an empty value must not pass for fewer modes
            _refuse_pandas_and_r_columns(headings, lines[offset : offset + 3], dialect)
            for heading in headings:
                _pass_heading(*heading, dialect)
            return dialect, Block("\n".join(lines[offset:]).encode(), number)
    raise _not_an_entry(*headings[0]) if headings else InputError("the file is empty: it holds no entries")


def _delimiter(text: str) -> str:
    for mark in "::", ";", "|":
        if mark in text:
            return mark
    if "," in text and len(text.partition(",")[0].split()) <= 1:  # otherwise the comma is inside the value
        return ","
    return next((blank for blank in "\t \xa0" if blank in text), " ")


def _fields(text: str, delimiter: str) -> list[str]:
    text = text.rstrip(delimiter + PADDING)
    pieces = re.split(r"[ \t]+", text.lstrip(PADDING)) if delimiter in BLANKS else text.split(delimiter)
    return [piece.strip(PADDING) for piece in pieces]


def _named_columns(heading: str, delimiter: str) -> int:
    return len(heading.rstrip(delimiter + PADDING).split(delimiter))


def _refuse_pandas_and_r_columns(headings: list[tuple[int, str]], lines: list[str], dialect: Dialect) -> None:
    """By default they write row numbers, and numbers as column names, which would pass for data."""
    delimiter, width = dialect.delimiter, dialect.order + 1
    rows = [_fields(line, delimiter) for line in lines if line.strip()]
    if not headings:
        if delimiter != " " and rows[0] == list(map(str, range(width))):
            raise InputError(
                f"line {dialect.line}: this may be column names; remove it, or write its value as {width - 1}.0"
            )
        return
    number, text = headings[-1]
    unnamed = text.startswith((delimiter, '""')) and _named_columns(text, delimiter) == width
    is_numbered = len(rows) > 1 and [row[0] for row in rows] == ["1", "2", "3"][: len(rows)]
    names = _fields(text, delimiter)
    one_short = len(names) == width - 1 and (text.startswith('"') or is_numbered)
    if unnamed or (one_short and not any(map(NUMERAL.fullmatch, names))):
        raise InputError(
            f"line {number}: the first column has no name, so it may be row numbers; remove or name that column, "
            "or put # before this line if it is a title"
        )


def _pass_heading(number: int, text: str, dialect: Dialect) -> None:
    """Skip a title or the column names, but never a damaged entry."""
    fields = _fields(text, dialect.delimiter)
    numbers = sum(bool(NUMERAL.fullmatch(field)) for field in fields)
    if 2 * numbers > len(fields) or 2 * numbers == len(fields) == dialect.order + 1:
        raise _not_an_entry(number, text)
    log.warning("skipped line %d as a heading: %.60r", number, text)


def _not_an_entry(number: int, text: str) -> InputError:
    return InputError(f"line {number}: expected numbers (the indices, then a value), found {text!r:.80}; {TABLE_HINT}")
