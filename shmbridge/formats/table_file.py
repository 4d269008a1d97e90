"""Tables in files: Parquet, and CSV as people save it, with any delimiter and with titles above its header."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.table import chosen_columns, from_table, tabulate
from shmbridge.formats.text import NOT_TEXT, first_bytes, whole
from shmbridge.formats.value_column import parse_values
from shmbridge.tensor.labels import loosely
from shmbridge.tensor.sparse import SparseTensor

log = logging.getLogger(__name__)

PARQUET_MAGIC = b"PAR1"
HEADER_WITHIN = 100  # lines
DELIMITERS = ",;\t| "

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    line: int  # of the names
    body: memoryview

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Slowly, with their line numbers. Blank rows are passed over."""
        stream = io.TextIOWrapper(io.BytesIO(self.body), "utf-8", errors="replace", newline="")
        reader = csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        first = self.line + 1
        try:
            for row in reader:
                if any(fields := [field.strip() for field in row]):
                    yield first, fields
                first = self.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {first}: a quote is not closed where its field ends ({error})") from None


def read_table(path: PathLike, modes: Iterable[str], value: str | None) -> SparseTensor:
    modes = modes.split(",") if isinstance(modes, str) else list(modes)
    if first_bytes(path).startswith(PARQUET_MAGIC):  # even in x.parquet.gz, where only its pages may be gzipped
        with open(path, "rb") as file:
            return _read_parquet(file, modes, value)
    if (data := whole(path)).startswith(PARQUET_MAGIC) and data.endswith(PARQUET_MAGIC):
        return _read_parquet(pa.BufferReader(data), modes, value)

    wanted = {loosely(name) for name in [*modes, value] if name is not None}
    layout = find_layout(data, lambda names: len(wanted.intersection(map(loosely, names))))
    places = chosen_columns(layout.names, modes, value)
    columns = _parse_clean(layout, places) or _parse_untidy(layout, places)
    names = [layout.names[place] for place in places]

    def line_of(text: str) -> int:
        return next(number for number, fields in layout.rows() if fields[places[-1] :][:1] == [text])

    usual_mark = "," if layout.delimiter == ";" else "."
    values = None if value is None else parse_values(columns.pop(), names[-1], usual_mark, line_of)
    return tabulate(dict(zip(names, columns, strict=False)), values)


def find_layout(data: bytes, score: Callable[[list[str]], int]) -> Layout:
    """The header is the first line, and the delimiter, whose names have the best `score`."""
    if b"\0" in data[:4096]:
        raise InputError(NOT_TEXT)
    start, choices = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8), []
    for number, line in enumerate(islice(_LINE.finditer(data[: 1 << 20], start), HEADER_WITHIN), start=1):
        text = line[0].decode(errors="replace").rstrip().removeprefix("# ")  # as numpy.savetxt writes a header
        for delimiter in DELIMITERS if text else "":
            with suppress(csv.Error):
                fields = next(csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
                names = [field.strip() for field in fields]
                is_prose = delimiter == " " and any(mark in text for mark in DELIMITERS[:-1])
                choices.append((score(names), names, number, line.end(), delimiter, is_prose))
    if not choices:
        raise InputError("the file is empty: it holds no table")
    best = max(choice[0] for choice in choices)
    # A title can mention the columns too, but then with blanks between them.
    _, names, number, end, delimiter, _ = min(
        (choice for choice in choices if choice[0] == best),
        key=lambda choice: (choice[4] == " ", choice[5], len(choice[1]) < 2, choice[2]),
    )
    if delimiter == " ":
        return Layout(delimiter, names, number, memoryview(re.sub(rb'("[^"]*")|[ \t]+', _one_blank, data[end:])))
    return Layout(delimiter, names, number, memoryview(data)[end:])


def _one_blank(match: re.Match[bytes]) -> bytes:
    return match[1] or b" "


def _read_parquet(source: Any, modes: list[str], value: str | None) -> SparseTensor:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(source)
        names = file.schema_arrow.names
        table = file.read([names[place] for place in chosen_columns(names, modes, value)])
        if odd := [field.name for field in table.schema if b"ARROW:extension:name" in (field.metadata or {})]:
            raise InputError(f"the column {odd[0]!r} has a type that only its writer knows; convert it to text")
    except pa.ArrowException as error:
        raise InputError(str(error)) from None
    return from_table(table, modes, value)


def _parse_clean(layout: Layout, places: list[int]) -> list[Any] | None:
    names = list(map(str, range(len(layout.names))))
    chosen = [names[place] for place in places]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(layout.body),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(include_columns=chosen, column_types=dict.fromkeys(chosen, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise InputError(f"{NOT_TEXT}; in a spreadsheet, save it as CSV UTF-8") from None
        return None
    # pyarrow takes a quote after a blank for text, and lets a stray one swallow lines.
    is_misquoted = any(pc.any(pc.starts_with(column, ' "')).as_py() for column in table.columns)
    repeats = _as_name(layout.names[places[0]]) in map(_as_name, _fields_with(table.column(0), layout.names[places[0]]))
    return None if is_misquoted or repeats or _has_quoted_lines(layout, table.num_rows) else table.columns


def _fields_with(column: Any, name: str) -> list[str]:
    """The distinct fields that hold `name`."""
    distinct = pc.unique(column)
    return list(distinct.filter(pc.match_substring(distinct, name, ignore_case=True)).to_pylist())


def _as_name(field: str) -> str:
    return loosely(field.removeprefix("\ufeff").strip('"'))


def _has_quoted_lines(layout: Layout, rows: int) -> bool:
    body = np.frombuffer(layout.body, np.uint8)
    if not (body == ord('"')).any():
        return False
    is_end = (body == ord("\n")) | (body == ord("\r"))
    return bool(np.count_nonzero(is_end[:-1] > is_end[1:]) + (not is_end[0]) != rows)


def _parse_untidy(layout: Layout, places: list[int]) -> list[Any]:
    """Rows may have empty fields beyond the names, or lack those under no name."""
    least = max(place + 1 for place, name in enumerate(layout.names) if name)
    columns: list[list[str]] = [[] for _ in places]
    header, repeats = list(map(_as_name, layout.names[:least])), []
    for number, fields in layout.rows():
        if fields[0].startswith("#") and len(fields) != len(layout.names):
            continue
        if (
            _as_name(fields[0]) == header[0] and list(map(_as_name, fields[:least])) == header
        ):  # files joined end to end
            repeats.append(number)
            continue
        if layout.delimiter == " " and not fields[-1]:
            fields.pop()
        if len(fields) < least or any(fields[len(layout.names) :]):
            hint = " (R's row names need a column name too)" * (len(fields) == len(layout.names) + 1)
            found = f"found {len(fields)} in {layout.delimiter.join(fields)!r:.80}{hint}"
            raise InputError(f"line {number}: expected {least} fields, as on line {layout.line}, {found}")
        for column, place in zip(columns, places, strict=True):
            if "\ufffd" in fields[place]:
                raise InputError(f"line {number}: {NOT_TEXT}")
            column.append(fields[place])
    if repeats:
        log.warning("skipped %d line(s) that repeat the header, from line %d on", len(repeats), repeats[0])
    return [pa.chunked_array([column], pa.string()) for column in columns]
