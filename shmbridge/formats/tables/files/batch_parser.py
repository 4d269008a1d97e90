"""Parse a batch of a text table's rows into Arrow columns of text.

Arrow parses a clean batch in one call. Python goes row by row through any other, and copes with comments, repeated
headers and ragged rows.
"""

import logging
import re
from collections import Counter
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrow import arrow_csv, arrow_texts, pa, pc
from shmbridge.formats.tables.files.layout import UnparsedBatch
from shmbridge.formats.text.blocks import NAME_THE_ENCODING
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)


class LineWarnings:
    """LineWarnings collects warnings about single lines over all batches, so that each is logged only once."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: dict[str, int] = {}

    def add(self, message: str, line: int) -> None:
        """Note that a `message`, which has a %d for the number of lines, concerns one more line."""
        self._counts[message] += 1
        self._first_lines.setdefault(message, line)

    def log(self) -> None:
        for message, first_line in self._first_lines.items():
            log.warning(f"{message}, from line %d on", self._counts[message], first_line)


def parse_columns(layout: UnparsedBatch, used: list[int], unused: list[int], warnings: LineWarnings) -> dict[int, Any]:
    """Return the columns at the positions `used` and `unused`, by position. Only the used ones must be UTF-8."""
    columns = _parse_clean(layout, used, unused) or _parse_untidy(layout, used, unused, warnings)
    return dict(zip(used + unused, columns, strict=True))


def _parse_clean(layout: UnparsedBatch, used: list[int], unused: list[int]) -> list[Any] | None:
    """Return the `used` columns and then the `unused` ones. Return None if Arrow fails, or may have misread a row."""
    # The first column is always read, since it shows comments. Arrow checks that strings are UTF-8, but not bytes.
    types = {str(position): pa.binary() for position in [0, *unused]}
    types |= {str(position): pa.string() for position in used}
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(layout.body),
            arrow_csv.ReadOptions(column_names=[str(position) for position in range(len(layout.names))]),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(include_columns=list(types), column_types=types),
        )
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise InputError(NAME_THE_ENCODING) from None
        return None
    first, *columns = (table.column(str(position)).cast(pa.string(), safe=False) for position in [0, *used, *unused])
    # Arrow takes a quote after a blank for text, and lets a stray one swallow lines.
    has_quotes = (np.frombuffer(layout.body, np.uint8) == ord('"')).any()
    is_misquoted = has_quotes and (
        _has_blanks_before_quotes(layout, [first, *columns]) or _has_line_ends_in_quotes(layout.body, table.num_rows)
    )
    may_repeat_header = _holds_own_name(columns[0], layout.names[used[0]])
    has_comments = pc.any(pc.or_(pc.equal(first, arrow_texts("#")[0]), pc.starts_with(first, "# "))).as_py()
    if is_misquoted or may_repeat_header or has_comments:
        return None
    return columns


def _holds_own_name(column: Any, name: str) -> bool:
    if name.isascii() and (letters := re.findall("[a-z]", name.lower())):
        # A column of times or of numbers has many distinct texts, and seldom a letter that could spell its name.
        texts = b"".join(buffer for chunk in column.chunks if (buffer := chunk.buffers()[2]))
        if texts.isascii() and any(ord(each) not in texts and ord(each.upper()) not in texts for each in letters):
            return False
    distinct = pc.unique(column)
    similar = distinct.filter(pc.match_substring(distinct, name, ignore_case=True))
    return _as_name(name) in map(_as_name, similar.to_pylist())


def _as_name(field: str) -> str:
    """Return a field in the form in which it is compared with the header. A joined file may bring a byte order mark."""
    return loosely(field.removeprefix("\ufeff").strip('"'))


def _has_blanks_before_quotes(layout: UnparsedBatch, columns: list[Any]) -> bool:
    """Tell whether blanks precede a field's opening quote, where that changes the `columns` that Arrow has read."""
    if layout.delimiter == " ":  # `body_from` has removed such blanks
        return False
    characters = np.frombuffer(layout.body, np.uint8)
    if not ((characters[:-1] == ord(" ")) & (characters[1:] == ord('"'))).any():  # quicker than the exact checks
        return False
    for column in columns:
        padded = column.filter(pc.starts_with(column, " "))
        if pc.any(pc.starts_with(pc.utf8_ltrim(padded, " "), '"')).as_py():
            return True
    # In a column that was not read, such a field matters if it holds the delimiter: that shifts the fields after it.
    delimiter = re.escape(layout.delimiter)
    split_field = f'{delimiter} +"(?:[^"]|"")*?{delimiter}'
    return re.search(split_field.encode(), layout.body) is not None


def _has_line_ends_in_quotes(body: memoryview, rows: int) -> bool:
    """Tell whether text with quotes has another number of lines than the `rows` that Arrow found in it."""
    characters = np.frombuffer(body, np.uint8)
    is_line_end = (characters == ord("\n")) | (characters == ord("\r"))
    # A line that is not empty begins wherever a line end is followed by another character, and perhaps at the start.
    lines = np.count_nonzero(is_line_end[:-1] > is_line_end[1:])
    if not is_line_end[0]:
        lines += 1
    return bool(lines != rows)


def _parse_untidy(layout: UnparsedBatch, used: list[int], unused: list[int], warnings: LineWarnings) -> list[Any]:
    """Return the `used` columns and then the `unused` ones, and name the line of a row that is wrong.

    A row may have empty fields beyond the header's, and may lack the last fields if those have no names.
    """
    positions = used + unused
    min_width = max(position + 1 for position, name in enumerate(layout.names) if name)
    header = list(map(_as_name, layout.names[:min_width]))
    columns: list[list[str]] = [[] for _ in positions]
    for line, fields in layout.rows():
        has_right_width = len(fields) >= min_width and not any(fields[len(layout.names) :])
        if _is_comment(fields, has_right_width, layout):
            warnings.add("skipped %d line(s) as comments", line)
        # Files that were joined each bring their header. One field is compared first, for speed.
        elif _as_name(fields[0]) == header[0] and list(map(_as_name, fields[:min_width])) == header:
            warnings.add("skipped %d line(s) that repeat the header", line)
        elif not has_right_width:
            raise _wrong_width(line, fields, min_width, layout)
        elif any("\ufffd" in fields[position] for position in used):  # this replaces bytes that are not UTF-8
            raise InputError(f"line {line}: {NAME_THE_ENCODING}")
        else:
            if fields[0].startswith("# "):
                warnings.add("took %d line(s) that begin with # as rows, since they have every field", line)
            for column, position in zip(columns, positions, strict=True):
                column.append(fields[position])
    return [pa.chunked_array([column], pa.string()) for column in columns]


def _wrong_width(line: int, fields: list[str], expected: int, layout: UnparsedBatch) -> InputError:
    if fields[0].startswith("#"):
        hint = " (a comment needs a blank after its #)"
    elif len(fields) == len(layout.names) + 1:
        hint = " (R's row names need a column name too)"
    else:
        hint = ""
    found = f"found {len(fields)} in {layout.delimiter.join(fields)!r:.80}{hint}"
    return InputError(f"line {line}: expected {expected} fields, as {layout.width_shown}, {found}")


def _is_comment(fields: list[str], has_right_width: bool, layout: UnparsedBatch) -> bool:
    """Tell whether a row is a comment. A # alone does not show that, since order numbers and colours have one too."""
    if not fields[0].startswith("#"):
        return False
    has_blank_after_hash = not fields[0].lstrip("#")[:1].strip()
    is_only_field = not any(fields[1:])
    if not has_right_width:
        return has_blank_after_hash or is_only_field
    if not has_blank_after_hash:
        return False
    # Between blanks, the words of a comment may be as many as the columns by chance.
    return layout.delimiter == " " or (is_only_field and len(layout.names) > 1)
