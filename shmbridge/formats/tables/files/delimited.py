"""Tables as text, as people save them: with any delimiter, and with titles above the header."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import arrow_csv, pa, pc
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.asked import Asked, places_of
from shmbridge.formats.tables.files.layout import NO_VALUE, Layout, body_from, layout_by_names
from shmbridge.formats.tables.files.numbered_columns import layout_by_numbers
from shmbridge.formats.tables.tally import Tally
from shmbridge.formats.tables.totals import TOTAL_WORDS
from shmbridge.formats.text.blocks import NAME_THE_ENCODING, Block, blocks
from shmbridge.formats.text.fields import Fields
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import loosely
from shmbridge.tensor.labels.numerals import decimal_marks, usual_mark

log = logging.getLogger(__name__)

BATCH_BYTES = 3 << 20
_WAYS = (".", ""), (",", ""), (".", ","), (",", ".")  # to write numbers: the decimal mark, and that for thousands
_COLONS = re.compile(rb"\A(?:[#%].*\n)*+(?:.*::.*\n)?\d+::[^,;\t\n]*::")  # between fields, as MovieLens has them

Noted = dict[str, list[int]]  # by message: how many lines it concerns, and the first


class _NeedsMarksError(Exception):
    """Some values are not plain numbers, so the whole column has to show what its commas and points are."""


def from_text(text: Callable[[], Iterator[Block]], asked: Asked) -> SparseTensor:
    """`text` begins anew each time."""
    table = _Table(text, asked)
    try:
        return table.tensor(None)
    except _NeedsMarksError:
        return table.tensor(table.marks())


class _Table:
    def __init__(self, text: Callable[[], Iterator[Block]], asked: Asked) -> None:
        self._text, self._asked, head = text, asked, next(_in_batches(text())).data
        wanted = [name.strip() for name in [*asked.modes, asked.value] if name is not None]
        unbinned = [name.rpartition(":")[0] or name for name in wanted]
        is_numbered = all(re.fullmatch(r"[0-9]{1,9}", name) for name in unbinned)
        numbered = layout_by_numbers(head, unbinned) if is_numbered else None
        self._layout = numbered or layout_by_names(head, {*wanted, *unbinned})
        self._names = [str(place + 1) for place in range(len(numbered.names))] if numbered else self._layout.names

    def tensor(self, marks: list[str] | None) -> SparseTensor:
        keys, value = self._asked.keys(self._names, self._layout.names)
        tally, places, noted = Tally(keys, self._asked), places_of(keys, value), Noted()
        unused = [place for place, name in enumerate(self._layout.names) if name and place not in places]
        for layout in self._batches():
            others = unused if value is not None and unused and _mentions_totals(layout.body) else []
            columns = _columns(layout, places, others, noted)
            values = None if value is None else _values(_fields(columns[value], value, layout), layout.delimiter, marks)
            tally.add([columns[key.place] for key in keys], values, {layout.names[k]: columns[k] for k in others})
        for message, (count, first) in noted.items():
            log.warning(f"{message}, from line %d on", count, first)
        return tally.tensor()

    def marks(self) -> list[str]:
        """Those that the values may have as their decimal mark."""
        keys, value = self._asked.keys(self._names, self._layout.names)
        assert value is not None
        ways = list(_WAYS)
        for layout in self._batches():
            fields = _fields(_columns(layout, places_of(keys, value), [], {})[value], value, layout)
            ways = [way for way in ways if fields.are_written_with(*way)]
        return decimal_marks(lambda *way: way in ways, self._layout.delimiter)

    def _batches(self) -> Iterator[Layout]:
        layout = self._layout
        for block in _in_batches(self._text()):
            if block.first_line == 1:
                yield layout
            else:
                yield layout._replace(body=body_from(block.data, 0, layout.delimiter), first_line=block.first_line)


def _in_batches(text: Iterator[Block]) -> Iterator[Block]:
    """At least one. None ends inside quotes."""
    waiting, size, quotes, has_colons = list[Block](), 0, 0, None
    for block in chain(text, [None]):
        if waiting and (block is None or (block.data and size >= BATCH_BYTES and quotes % 2 == 0)):
            data = b"".join(each.data for each in waiting)
            has_colons = bool(_COLONS.match(data)) if has_colons is None else has_colons
            yield Block(data.replace(b"::", b"\t") if has_colons else data, waiting[0].first_line)
            waiting, size, quotes = [], 0, 0
        if block and (block.data or not waiting):
            waiting.append(block)
            size, quotes = size + len(block.data), quotes + block.data.count(b'"')


def _columns(layout: Layout, places: list[int], others: list[int], noted: Noted) -> dict[int, Any]:
    columns = _parse_clean(layout, places, others) or _parse_untidy(layout, places, others, noted)
    return dict(zip(places + others, columns, strict=True))


def _fields(column: Any, place: int, layout: Layout) -> Fields:
    """With NaN for a gap."""
    typed = pc.utf8_trim_whitespace(column)

    def line_of(row: int) -> int:
        return next(number for number, fields in layout.rows() if fields[place:][:1] == [typed[row].as_py()])

    texts = pc.if_else(pc.is_in(typed, pa.array(NO_VALUE)), "NaN", typed)
    return Fields(texts, line_of, f" in the column {layout.names[place]!r}")


def _values(fields: Fields, delimiter: str, marks: list[str] | None) -> NDArray[np.float64]:
    if marks is None and not (
        fields.are_written_with(".", "") and (usual_mark(delimiter) == "." or fields.are_written_with(",", ""))
    ):
        raise _NeedsMarksError
    values = (fields if marks is None else fields.with_decimal_points(delimiter, "a number", marks)).numbers("a number")
    is_gap = np.asarray(pc.equal(fields.texts, "NaN"))
    fields.require(np.isfinite(values) | is_gap, "a finite number, or an empty field")
    return values


def _mentions_totals(body: memoryview) -> bool:
    """Only then are the other columns worth parsing."""
    buffers = [None, pa.py_buffer(np.array([0, len(body)], np.int64)), pa.py_buffer(body)]
    text = pa.Array.from_buffers(pa.large_string(), 1, buffers)
    return bool(pc.match_substring_regex(text, TOTAL_WORDS, ignore_case=True)[0].as_py())


def _parse_clean(layout: Layout, places: list[int], others: list[int]) -> list[Any] | None:
    """The columns at `places`, and then the `others`, which need not be UTF-8."""
    types = dict.fromkeys(map(str, [0, *others]), pa.binary()) | dict.fromkeys(map(str, places), pa.string())
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(layout.body),
            arrow_csv.ReadOptions(column_names=list(map(str, range(len(layout.names))))),
            arrow_csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(include_columns=list(types), column_types=types),
        )
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise InputError(NAME_THE_ENCODING) from None
        return None
    first, *columns = (table.column(str(place)).cast(pa.string(), safe=False) for place in [0, *places, *others])
    # pyarrow takes a quote after a blank for text, and lets a stray one swallow lines.
    is_misquoted = any(pc.any(pc.starts_with(column, ' "')).as_py() for column in columns)
    name, keys = layout.names[places[0]], pc.unique(columns[0])
    repeats = _as_name(name) in map(_as_name, keys.filter(pc.match_substring(keys, name, ignore_case=True)).to_pylist())
    has_comments = pc.any(pc.or_(pc.equal(first, "#"), pc.starts_with(first, "# "))).as_py()
    return None if is_misquoted or repeats or has_comments or _has_quoted_lines(layout, table.num_rows) else columns


def _as_name(field: str) -> str:
    return loosely(field.removeprefix("\ufeff").strip('"'))


def _has_quoted_lines(layout: Layout, rows: int) -> bool:
    body = np.frombuffer(layout.body, np.uint8)
    if not (body == ord('"')).any():
        return False
    is_end = (body == ord("\n")) | (body == ord("\r"))
    return bool(np.count_nonzero(is_end[:-1] > is_end[1:]) + (not is_end[0]) != rows)


def _parse_untidy(layout: Layout, places: list[int], others: list[int], noted: Noted) -> list[Any]:
    """Rows may have empty fields beyond the names, or lack those under no name."""
    least = max(place + 1 for place, name in enumerate(layout.names) if name)
    columns: list[list[str]] = [[] for _ in places + others]
    header, lines = list(map(_as_name, layout.names[:least])), defaultdict(list)
    for number, fields in layout.rows():
        if layout.delimiter == " " and not fields[-1]:
            fields.pop()
        fits = len(fields) >= least and not any(fields[len(layout.names) :])
        if _is_comment(fields, fits, layout):
            lines["skipped %d line(s) as comments"].append(number)
        elif _as_name(fields[0]) == header[0] and list(map(_as_name, fields[:least])) == header:  # joined files
            lines["skipped %d line(s) that repeat the header"].append(number)
        elif not fits:
            hint = " (R's row names need a column name too)" * (len(fields) == len(layout.names) + 1)
            hint = " (a comment needs a blank after its #)" if fields[0].startswith("#") else hint
            found = f"found {len(fields)} in {layout.delimiter.join(fields)!r:.80}{hint}"
            raise InputError(f"line {number}: expected {least} fields, as {layout.example}, {found}")
        elif any("\ufffd" in fields[place] for place in places):
            raise InputError(f"line {number}: {NAME_THE_ENCODING}")
        else:
            if fields[0].startswith("# "):
                lines["took %d line(s) that begin with # as rows, since they have every field"].append(number)
            for column, place in zip(columns, places + others, strict=True):
                column.append(fields[place])
    for message, numbers in lines.items():
        noted.setdefault(message, [0, numbers[0]])[0] += len(numbers)
    return [pa.chunked_array([column], pa.string()) for column in columns]


def _is_comment(fields: list[str], fits: bool, layout: Layout) -> bool:
    """A label may begin with # too, as order numbers and colours do."""
    if not fields[0].startswith("#"):
        return False
    is_set_off, is_alone = not fields[0].lstrip("#")[:1].strip(), not any(fields[1:])
    if not fits:
        return is_set_off or is_alone
    return is_set_off and (layout.delimiter == " " or (is_alone and len(layout.names) > 1))


def _read(file: InputFile) -> SparseTensor:
    source = file.source
    text = partial(blocks, file.path, encoding=source.encoding)
    return from_text(text, Asked.of(source))


TABLE = FileReader(lambda file: file.source.modes is not None, _read, takes=("modes", "timezone", "encoding"))
