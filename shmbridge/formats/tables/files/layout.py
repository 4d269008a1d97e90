"""Where a text table's rows begin, and what separates their fields, as its header shows."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import NAME_THE_ENCODING
from shmbridge.formats.text.dialect import NUMERAL
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

HEADER_WITHIN = 100  # lines
DELIMITERS = ",;\t| "
EMPTY = "the file is empty: it holds no table"
NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N", "NaN", "nan", "NAN"  # as programs write a gap

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
FIGURE = re.compile(r"[-+\u2212]?\.?\d")  # how a number or a date begins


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


class Line(NamedTuple):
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


def layout_by_names(data: bytes, wanted: Iterable[str]) -> Layout:
    """The header is the first line, and the delimiter, that give the most of the `wanted` names."""
    lines, loose = first_lines(data), set(map(loosely, wanted))

    def score(names: list[str]) -> int:
        return len(loose.intersection(map(loosely, names)))

    def unlikeliness(choice: tuple[Line, str]) -> tuple[int, ...]:
        line, delimiter = choice
        names = line.fields(delimiter)
        # A title can mention the columns too, but then with blanks between them.
        is_prose = delimiter == " " and any(mark in line.text for mark in DELIMITERS[:-1])
        return -score(names), delimiter == " ", is_prose, len(names) < 2, line.number

    header, delimiter = min(((line, mark) for line in lines for mark in DELIMITERS), key=unlikeliness)
    place = lines.index(header)
    if score(names := header.fields(delimiter)) and (below := rows_among(lines[place + 1 :], delimiter)):
        _check_titles(rows_among(lines[:place], delimiter), header, below[0], delimiter)
    return Layout(
        delimiter, names, f"on line {header.number}", body_from(data, header.end, delimiter), header.number + 1
    )


def first_lines(data: bytes) -> list[Line]:
    if b"\0" in data[:4096]:
        raise InputError(NAME_THE_ENCODING)
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    found = enumerate(islice(_LINE.finditer(data[: 1 << 20], start), HEADER_WITHIN), start=1)
    lines = [Line(number, line[0].decode(errors="replace").rstrip(), *line.span()) for number, line in found]
    if not (lines := [line for line in lines if line.text]):
        raise InputError(EMPTY)
    return lines


def rows_among(lines: Sequence[Line], delimiter: str) -> list[Line]:
    return [line for line in lines if not line.is_comment and any(line.fields(delimiter))]


def body_from(data: bytes, start: int, delimiter: str) -> memoryview:
    if delimiter == " ":
        return memoryview(re.sub(rb'("[^"]*")|[ \t]+', lambda match: match[1] or b" ", data[start:]))
    return memoryview(data)[start:]


def _check_titles(titles: list[Line], header: Line, first_row: Line, delimiter: str) -> None:
    """What stands above the header is passed over, but never rows of the table, as after sorting the file."""

    def form(line: Line) -> list[int]:
        """0 for a word, 1 for a date and 2 for a number. A title such as ``Year:`` has no form."""
        fields = [] if line.fields(delimiter)[0].endswith(":") else line.fields(delimiter)
        return [bool(FIGURE.match(field)) * (1 + bool(NUMERAL.fullmatch(field))) for field in fields if field]

    usual = form(first_row)
    if len(usual) < 2 or not (alike := [line for line in titles if form(line) == usual]):
        return
    if any(usual) and (len(alike) > 1 or (delimiter != " " and len(usual) > 2)):
        raise InputError(
            f"line {alike[0].number} looks like a row, but the header is below it, on line {header.number}; "
            "move the header up, or put # and a blank before lines that are no rows"
        )
    log.warning("skipped %d line(s) above the header as titles, such as %.60r", len(alike), alike[0].text)
