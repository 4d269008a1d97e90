"""The layout of a text table whose columns go by number, and which may have no header to show it."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from shmbridge.errors import InputError
from shmbridge.formats.tables.files.layout import (
    EMPTY,
    FIGURE,
    NO_VALUE,
    Layout,
    Line,
    body_from,
    first_lines,
    rows_among,
)
from shmbridge.formats.text.dialect import MAX_HEADINGS, NUMERAL
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)


def layout_by_numbers(data: bytes, wanted: list[str]) -> Layout | None:
    """They count from 1. None if the header has these numbers as names."""
    lines = first_lines(data)
    delimiter = _commonest_delimiter([line for line in lines if not line.is_comment] or lines)
    if not (rows := rows_among(lines, delimiter)):
        raise InputError(EMPTY)
    table = [row.fields(delimiter) for row in rows]
    first, width = 0, Counter(map(len, reversed(table))).most_common(1)[0][0]
    while first < MAX_HEADINGS and _is_heading(table[first], table[max(first + 1, len(table) // 2) :]):
        if set(wanted) <= set(table[first]):
            return None
        first += 1
    if _has_numbers_as_names(rows[first], table[first:], wanted, delimiter):
        return None
    if outside := [number for number in wanted if not 1 <= int(number) <= width]:
        raise InputError(f"expected columns from 1 to {width}, or the names in a header; found {outside[0]}")
    for heading in rows[:first]:
        log.warning("skipped line %d as a heading: %.60r", heading.number, heading.text)
    filled = max([*map(int, wanted), *(_filled_width(fields) for fields in table[first:] if len(fields) == width)])
    names = table[first - 1][:filled] if first and _filled_width(table[first - 1]) <= width else []
    if len(set(map(loosely, filter(None, names)))) < filled:
        log.info("read the table without a header, from line %d, with %r between fields", rows[first].number, delimiter)
        names = [f"column {place + 1}" for place in range(filled)]
    names += [""] * (width - filled)  # rows may lack these
    return Layout(delimiter, names, "in most rows", body_from(data, rows[first].start, delimiter), rows[first].number)


def _commonest_delimiter(lines: Sequence[Line]) -> str:
    """The one that gives most lines one width. Each may also be part of a field, a blank above all."""
    if all(all(map(NUMERAL.fullmatch, words := line.text.split(" "))) and words[1:] for line in lines[-3:]):
        return " "  # any commas are decimal

    def merit(delimiter: str) -> tuple[int, ...]:
        widths = Counter(width for line in lines if (width := len(line.fields(delimiter))) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        may_be_decimal = len(re.findall(r"\d,\d", lines[-1].text)) * (delimiter == ",")
        return min(2 * count, len(lines) + 1), delimiter != " ", count, width - may_be_decimal

    return max("\t;|, ", key=merit)


def _filled_width(fields: Sequence[str]) -> int:
    return max(place + 1 for place, field in enumerate(fields) if field)


def _is_heading(fields: list[str], later: list[list[str]]) -> bool:
    """A title has one field. Column names are words, above columns of numbers or dates."""
    if not later:
        return False
    if _filled_width(fields) == 1 < min(map(_filled_width, later)):
        return True
    if any(field and field in column for field, *column in zip(fields, *later, strict=False)):
        return False
    columns = ([field for field in column if field not in NO_VALUE] for column in zip(*later, strict=False))
    above = [field for field, column in zip(fields, columns, strict=False) if column and all(map(FIGURE.match, column))]
    return 2 * sum(field not in NO_VALUE and not FIGURE.match(field) for field in above) > len(above)


def _has_numbers_as_names(line: Line, table: list[list[str]], wanted: list[str], delimiter: str) -> bool:
    """Of the first row, which may be years, or the 0,1,2 that pandas writes above columns without names."""
    fields, numbers = table[0], list(map(int, wanted))
    has_wanted = set(wanted) <= set(fields)
    if has_wanted and max(numbers) > len(fields):
        return True
    counted = fields[not fields[0].isdecimal() :]
    if len(counted) < 2 or counted not in ([str(n + base) for n in range(len(counted))] for base in (0, 1)):
        return False
    has_words_below = any(
        not any(map(FIGURE.match, column)) for column in list(zip(*table[1:], strict=False))[-len(counted) :]
    )
    if has_wanted and (0 in numbers or not fields[0] or has_words_below):
        return True
    if fields[0] != "1" and (has_wanted or (delimiter != " " and len(fields) > 2 and fields[0] in ("", "0"))):
        raise InputError(
            f"line {line.number}: {line.text!r:.80} may be the columns' names, or a row; if it is a row, move it down, "
            "and otherwise remove it and count the columns from 1"
        )
    return False
