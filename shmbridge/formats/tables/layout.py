"""Where a text table's rows begin, what separates their fields, and which columns were asked for."""

import codecs
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.tables.table import chosen_columns
from shmbridge.formats.text.blocks import NOT_TEXT
from shmbridge.formats.text.dialect import MAX_HEADINGS, NUMERAL
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

HEADER_WITHIN = 100  # lines
DELIMITERS = ",;\t| "
NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N", "NaN", "nan", "NAN"  # as programs write a gap

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_FIGURE = re.compile(r"[-+\u2212]?\.?\d")  # how a number or a date begins


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    example: str  # where a message can point for how many fields a row has
    body: memoryview
    first_line: int  # of the body

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Slowly, with their line numbers. Blank rows are passed over."""
        stream = io.TextIOWrapper(io.BytesIO(self.body), "utf-8", errors="replace", newline="")
        reader = csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        first = self.first_line
        try:
            for row in reader:
                if any(fields := [field.strip() for field in row]):
                    yield first, fields
                first = self.first_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"line {first}: a quote is not closed where its field ends ({error})") from None


class _Line(NamedTuple):
    number: int
    text: str
    start: int
    end: int

    @property
    def is_comment(self) -> bool:
        return self.text.split()[0] == "#"

    def fields(self, delimiter: str) -> list[str]:
        text = self.text.removeprefix("# ").strip(" ")  # as numpy.savetxt writes a header
        try:
            return [field.strip() for field in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
        except csv.Error:
            return []


def layout_with(data: bytes, modes: Sequence[str], value: str | None) -> tuple[Layout, list[int]]:
    """And the places of the modes' columns, and last the value's."""
    wanted = [name.strip() for name in [*modes, value] if name is not None]
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in wanted) and (layout := _without_header(data, wanted)):
        numbers = [str(place + 1) for place in range(len(layout.names))]
        return layout, chosen_columns(numbers, modes, value)
    loose = set(map(loosely, wanted))
    layout = find_layout(data, lambda names: len(loose.intersection(map(loosely, names))))
    return layout, chosen_columns(layout.names, modes, value)


def find_layout(data: bytes, score: Callable[[list[str]], int]) -> Layout:
    """The header is the first line, and the delimiter, whose names have the best `score`."""
    lines = _first_lines(data)

    def unlikeliness(choice: tuple[_Line, str]) -> tuple[int, ...]:
        line, delimiter = choice
        names = line.fields(delimiter)
        # A title can mention the columns too, but then with blanks between them.
        is_prose = delimiter == " " and any(mark in line.text for mark in DELIMITERS[:-1])
        return -score(names), delimiter == " ", is_prose, len(names) < 2, line.number

    header, delimiter = min(((line, mark) for line in lines for mark in DELIMITERS), key=unlikeliness)
    place = lines.index(header)
    if score(names := header.fields(delimiter)) and (below := _rows_among(lines[place + 1 :], delimiter)):
        _check_titles(_rows_among(lines[:place], delimiter), header, below[0], delimiter)
    return Layout(delimiter, names, f"on line {header.number}", _body(data, header.end, delimiter), header.number + 1)


def _first_lines(data: bytes) -> list[_Line]:
    if b"\0" in data[:4096]:
        raise InputError(NOT_TEXT)
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    found = enumerate(islice(_LINE.finditer(data[: 1 << 20], start), HEADER_WITHIN), start=1)
    lines = [_Line(number, line[0].decode(errors="replace").rstrip(), *line.span()) for number, line in found]
    if not (lines := [line for line in lines if line.text]):
        raise InputError("the file is empty: it holds no table")
    return lines


def _rows_among(lines: Sequence[_Line], delimiter: str) -> list[_Line]:
    return [line for line in lines if not line.is_comment and any(line.fields(delimiter))]


def _body(data: bytes, start: int, delimiter: str) -> memoryview:
    if delimiter == " ":
        return memoryview(re.sub(rb'("[^"]*")|[ \t]+', lambda match: match[1] or b" ", data[start:]))
    return memoryview(data)[start:]


def _check_titles(titles: list[_Line], header: _Line, first_row: _Line, delimiter: str) -> None:
    """What stands above the header is passed over, but never rows of the table, as after sorting the file."""

    def form(line: _Line) -> list[int]:
        """0 for a word, 1 for a date and 2 for a number. A title such as ``Year:`` has no form."""
        fields = [] if line.fields(delimiter)[0].endswith(":") else line.fields(delimiter)
        return [bool(_FIGURE.match(field)) * (1 + bool(NUMERAL.fullmatch(field))) for field in fields if field]

    usual = form(first_row)
    if len(usual) < 2 or not (alike := [line for line in titles if form(line) == usual]):
        return
    if any(usual) and (len(alike) > 1 or (delimiter != " " and len(usual) > 2)):
        raise InputError(
            f"line {alike[0].number} looks like a row, but the header is below it, on line {header.number}; "
            "move the header up, or put # and a blank before lines that are no rows"
        )
    log.warning("skipped %d line(s) above the header as titles, such as %.60r", len(alike), alike[0].text)


def _without_header(data: bytes, wanted: list[str]) -> Layout | None:
    """For columns that go by number, from 1. None if the header has these numbers as names."""
    lines = _first_lines(data)
    delimiter = _commonest_delimiter([line for line in lines if not line.is_comment] or lines)
    if not (rows := _rows_among(lines, delimiter)):
        raise InputError("the file is empty: it holds no table")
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
    return Layout(delimiter, names, "in most rows", _body(data, rows[first].start, delimiter), rows[first].number)


def _commonest_delimiter(lines: Sequence[_Line]) -> str:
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
    above = [
        field for field, column in zip(fields, columns, strict=False) if column and all(map(_FIGURE.match, column))
    ]
    return 2 * sum(field not in NO_VALUE and not _FIGURE.match(field) for field in above) > len(above)


def _has_numbers_as_names(line: _Line, table: list[list[str]], wanted: list[str], delimiter: str) -> bool:
    """Of the first row, which may be years, or the 0,1,2 that pandas writes above columns without names."""
    fields, numbers = table[0], list(map(int, wanted))
    has_wanted = set(wanted) <= set(fields)
    if has_wanted and max(numbers) > len(fields):
        return True
    counted = fields[not fields[0].isdecimal() :]
    if len(counted) < 2 or counted not in ([str(n + base) for n in range(len(counted))] for base in (0, 1)):
        return False
    has_words_below = any(
        not any(map(_FIGURE.match, column)) for column in list(zip(*table[1:], strict=False))[-len(counted) :]
    )
    if has_wanted and (0 in numbers or not fields[0] or has_words_below):
        return True
    if fields[0] != "1" and (has_wanted or (delimiter != " " and len(fields) > 2 and fields[0] in ("", "0"))):
        raise InputError(
            f"line {line.number}: {line.text!r:.80} may be the columns' names, or a row; if it is a row, move it down, "
            "and otherwise remove it and count the columns from 1"
        )
    return False
