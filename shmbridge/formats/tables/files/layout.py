"""Find where a text table's rows begin and what separates their fields, by looking for its header."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import islice, product
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import NAME_THE_ENCODING
from shmbridge.formats.text.dialect import NUMERAL
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

# The header is sought among this many lines, which leaves room for the titles and notes above it in a report.
HEADER_WITHIN = 100
# Those lines are sought among this many bytes, in case the file has no line ends.
_HEAD_BYTES = 1 << 20
# A NUL among this many bytes shows that the file is UTF-16, or is not text.
_SNIFFED_BYTES = 4096
# The delimiters that are tried. The first wins a tie, and a blank stands for any run of blanks.
_DELIMITERS = ",;\t| "

EMPTY_FILE = "the file is empty: it holds no table"
NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N", "NaN", "nan", "NAN"  # How programs write a gap.
NUMERIC_START = re.compile(r"[-+\u2212]?\.?\d")  # How a number or a date begins.

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_QUOTES_OR_BLANKS = re.compile(
    rb"""
    (?=["\t ])                                                # This only speeds up the search.
    (?: (?P<quoted> (?<![^\t \r\n]) (?:"[^"]*")+ )            # Only a quote that begins a field opens it.
      | (?P<between> (?<=[^\r\n]) [\t ]++ (?=[^\r\n]) )       # These blanks separate two fields.
      | [\t ]+                                                # These begin or end a line.
    )
    """,
    re.VERBOSE,
)


class UnparsedBatch(NamedTuple):
    """An UnparsedBatch is some rows of a text table, with what is needed to parse them."""

    delimiter: str
    names: list[str]  # The name of each column, or "" for a column without one.
    width_shown: str  # Where the number of fields was seen, as words for a message such as "on line 3".
    body: memoryview
    first_line: int  # The number of the body's first line.

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the fields of each row that is not blank. Python parses them, slowly."""
        stream = io.TextIOWrapper(io.BytesIO(self.body), "utf-8", errors="replace", newline="")
        reader = csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = self.first_line
        try:
            for row in reader:
                fields = [field.strip() for field in row]
                if any(fields):
                    yield line, fields
                line = self.first_line + reader.line_num  # a quoted field may span several lines
        except csv.Error as error:
            raise InputError(f"line {line}: a quote is not closed where its field ends ({error})") from None


class Line(NamedTuple):
    """A Line is one near the top of a file that is not blank. `start` and `end` are its offsets in the bytes."""

    number: int
    text: str
    start: int
    end: int

    @property
    def is_comment(self) -> bool:
        return self.text.split()[0] == "#"

    def fields(self, delimiter: str) -> list[str]:
        """Return the line's fields if it had this delimiter, or no fields if it cannot be parsed so."""
        text = self.text.removeprefix("# ").strip(" ")  # numpy.savetxt writes a header as a comment
        try:
            fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            return []
        return [field.strip() for field in fields]


class _FieldKind(Enum):
    WORD = auto()
    DATE = auto()  # Anything that begins like a number, but is not one.
    NUMBER = auto()


def layout_by_names(data: bytes, wanted: Iterable[str]) -> UnparsedBatch:
    """Return the layout of a table, whose header is the line that has the most `wanted` names under some delimiter."""
    lines = first_lines(data)
    loosely_wanted = set(map(loosely, wanted))

    def count_wanted(names: list[str]) -> int:
        return len(loosely_wanted.intersection(map(loosely, names)))

    def penalties(choice: tuple[Line, str]) -> tuple[int, ...]:
        """Return what speaks against a line and a delimiter as the header's, the weightiest first."""
        line, delimiter = choice
        names = line.fields(delimiter)
        # A title can mention the columns too, but then with blanks between them.
        is_split_at_blanks = delimiter == " "
        is_prose = is_split_at_blanks and any(mark in line.text for mark in _DELIMITERS if mark != " ")
        return -count_wanted(names), is_split_at_blanks, is_prose, len(names) < 2, line.number

    header, delimiter = min(product(lines, _DELIMITERS), key=penalties)
    names = header.fields(delimiter)
    position = lines.index(header)
    rows_below = rows_among(lines[position + 1 :], delimiter)
    if count_wanted(names) and rows_below:
        _check_titles(rows_among(lines[:position], delimiter), header, rows_below[0], delimiter)
    body = body_from(data, header.end, delimiter)
    return UnparsedBatch(delimiter, names, f"on line {header.number}", body, header.number + 1)


def first_lines(data: bytes) -> list[Line]:
    """Return the lines that may be the header. Refuse a file that is empty or is not text."""
    if b"\0" in data[:_SNIFFED_BYTES]:
        raise InputError(NAME_THE_ENCODING)
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    matches = islice(_LINE.finditer(data[:_HEAD_BYTES], start), HEADER_WITHIN)
    lines = []
    for number, match in enumerate(matches, start=1):
        text = match[0].decode(errors="replace").rstrip()
        if text:
            lines.append(Line(number, text, match.start(), match.end()))
    if not lines:
        raise InputError(EMPTY_FILE)
    return lines


def rows_among(lines: Sequence[Line], delimiter: str) -> list[Line]:
    """Return the lines that are not comments, and have a field that is not empty."""
    return [line for line in lines if not line.is_comment and any(line.fields(delimiter))]


def body_from(data: bytes, start: int, delimiter: str) -> memoryview:
    """Return the bytes from `start` on.

    If blanks separate the fields, one is left between two fields, and none at either end of a line. Arrow would take
    any other for an empty field.
    """
    if delimiter == " ":
        return memoryview(_QUOTES_OR_BLANKS.sub(_without_spare_blanks, data[start:]))
    return memoryview(data)[start:]


def _without_spare_blanks(match: re.Match[bytes]) -> bytes:
    if match.lastgroup == "between":
        return b" "
    return match["quoted"] or b""


def _check_titles(titles: list[Line], header: Line, first_row: Line, delimiter: str) -> None:
    """Refuse lines above the header that are clearly rows, as after sorting the file. Warn of those that may be."""
    row_kinds = _field_kinds(first_row, delimiter)
    if len(row_kinds) < 2:
        return
    like_rows = [line for line in titles if _field_kinds(line, delimiter) == row_kinds]
    if not like_rows:
        return
    has_figures = any(kind is not _FieldKind.WORD for kind in row_kinds)
    is_beyond_chance = len(like_rows) > 1 or (delimiter != " " and len(row_kinds) > 2)
    if has_figures and is_beyond_chance:
        raise InputError(
            f"line {like_rows[0].number} looks like a row, but the header is below it, on line {header.number}; "
            "move the header up, or put # and a blank before lines that are no rows"
        )
    log.warning("skipped %d line(s) above the header as titles, such as %.60r", len(like_rows), like_rows[0].text)


def _field_kinds(line: Line, delimiter: str) -> list[_FieldKind]:
    """Return the kind of each field that is not empty. A line that begins like ``Year:`` is no row, and has none."""
    fields = line.fields(delimiter)
    if fields[0].endswith(":"):
        return []
    return [_field_kind(field) for field in fields if field]


def _field_kind(field: str) -> _FieldKind:
    if not NUMERIC_START.match(field):
        return _FieldKind.WORD
    return _FieldKind.NUMBER if NUMERAL.fullmatch(field) else _FieldKind.DATE
