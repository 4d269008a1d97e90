"""Tables in files: Parquet, and CSV as people save it, with any delimiter and with titles above its header."""

import codecs
import csv
import io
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
from shmbridge.formats.entries import DECIMAL
from shmbridge.formats.table import Floats, chosen_columns, from_table, tabulate
from shmbridge.formats.text import NOT_TEXT, first_bytes, whole
from shmbridge.tensor.labels import loosely
from shmbridge.tensor.sparse import SparseTensor

PARQUET_MAGIC = b"PAR1"
HEADER_WITHIN = 100  # lines
DELIMITERS = ",;\t| "
NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N"  # as R, spreadsheets and databases write a gap

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+{fraction}$"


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
    if pc.any(repeats := _header_repeats(columns, names)).as_py():  # files joined end to end
        columns = [column.filter(pc.invert(repeats)) for column in columns]
    values = None if value is None else _Values(layout, places[-1]).parse(columns.pop())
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
    # pyarrow takes a quote after a blank for text, and lets one that is never closed swallow lines.
    return (
        None if any(_may_be_misquoted(column) for column in table.columns) or _has_odd_quotes(layout) else table.columns
    )


def _may_be_misquoted(column: Any) -> bool:
    return bool(pc.any(pc.starts_with(column, ' "')).as_py())


def _has_odd_quotes(layout: Layout) -> bool:
    return bool(np.count_nonzero(np.frombuffer(layout.body, np.uint8) == ord('"')) % 2)


def _parse_untidy(layout: Layout, places: list[int]) -> list[Any]:
    """Rows may have empty fields beyond the names, or lack those under no name."""
    least = max(place + 1 for place, name in enumerate(layout.names) if name)
    columns: list[list[str]] = [[] for _ in places]
    for number, fields in layout.rows():
        if fields[0].startswith("#") and len(fields) != len(layout.names):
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
    return [pa.chunked_array([column], pa.string()) for column in columns]


def _header_repeats(columns: list[Any], names: list[str]) -> Any:
    repeats = pc.equal(columns[-1], names[-1] if len(names) > 1 else None)
    for column, name in zip(columns[:-1], names, strict=False):
        repeats = pc.and_(repeats, pc.equal(column, name))
    return repeats.fill_null(False)


class _Values(NamedTuple):
    """A column of numbers. Its marks are judged over the whole column, since one value seldom tells."""

    layout: Layout
    place: int

    def parse(self, column: Any) -> Floats:
        typed = pc.utf8_trim_whitespace(column)
        typed = pc.if_else(pc.is_in(typed, pa.array(NO_VALUE)), None, typed)
        texts = self._with_points(pc.replace_substring(typed, "\u2212", "-"), typed)
        try:
            numbers = pc.cast(texts, pa.float64())
        except pa.ArrowInvalid:
            self._require(pc.match_substring_regex(texts, DECIMAL), typed, "a number")
            raise
        self._require(pc.is_finite(numbers), typed, "a finite number, or an empty field")
        return np.asarray(numbers)

    def _with_points(self, texts: Any, typed: Any) -> Any:
        commas, points = (texts.filter(pc.match_substring(texts, mark)) for mark in ",.")
        may_group = {
            mark: _all_match(found, _GROUPED.format(mark=mark, fraction=rf"(\{other}\d*)?"))
            for mark, other, found in ((",", ".", commas), (".", ",", points))
        }
        is_european = self.layout.delimiter == ";"
        if len(commas) and len(points):
            if may_group[","] == may_group["."]:
                self._require(
                    pc.invert(pc.match_substring(texts, ",")), typed, "one decimal mark, and others have a point"
                )
            thousands = "," if may_group[","] else "."
        else:
            mark = "," if len(commas) else "."
            if len(commas) + len(points) and may_group[mark] and is_european == (mark == "."):
                expected = (
                    f"no thousands separator, or more or fewer than three decimals to show that {mark!r} is not one"
                )
                self._require(pc.invert(pc.match_substring(texts, mark)), typed, expected)
            thousands = ""
        texts = pc.replace_substring(texts, thousands, "") if thousands else texts
        return pc.replace_substring(texts, ",", ".") if len(commas) else texts

    def _require(self, good: Any, typed: Any, expected: str) -> None:
        if (bad := pc.index(good, False).as_py()) >= 0:
            found = typed[bad].as_py()
            line = next(number for number, fields in self.layout.rows() if fields[self.place :][:1] == [found])
            name = self.layout.names[self.place]
            raise InputError(f"line {line}: expected {expected} in the column {name!r}, found {found!r:.80}")


def _all_match(texts: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())
