"""Tables in files: Parquet, and CSV as people save it, with any delimiter and with titles above its header."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import arrow_csv, pa, parquet, pc
from shmbridge.formats.reader import FileReader, InputFile, Procs, Source, own_span
from shmbridge.formats.tables.layout import NO_VALUE, Layout, layout_by_names
from shmbridge.formats.tables.numbered_columns import layout_by_numbers
from shmbridge.formats.tables.table import NeedsAllRowsError, as_values, chosen_columns, from_table, tabulate
from shmbridge.formats.tables.totals import TOTAL_WORDS
from shmbridge.formats.text.blocks import NOT_TEXT, blaming, whole
from shmbridge.formats.text.fields import Fields
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

PARQUET_MAGIC = b"PAR1"


def _columns_asked(asked: Source) -> tuple[list[str], str | None]:
    if asked.modes is None:
        raise InputError("this is a table: name the columns that make the modes, with modes (--modes a,b,c)")
    modes = asked.modes.split(",") if isinstance(asked.modes, str) else list(map(str, asked.modes))
    return modes, None if asked.value is None else str(asked.value)


def _read(file: InputFile) -> SparseTensor:
    path, (modes, value) = file.path, _columns_asked(file.source)
    if file.start.startswith(PARQUET_MAGIC):  # even in x.parquet.gz, where only its pages may be gzipped
        with open(path, "rb") as stream:
            return _read_parquet(stream, modes, value)
    if (data := whole(path)).startswith(PARQUET_MAGIC) and data.endswith(PARQUET_MAGIC):
        return _read_parquet(pa.BufferReader(data), modes, value)

    wanted = [name.strip() for name in [*modes, value] if name is not None]
    numbered = all(re.fullmatch(r"[0-9]{1,9}", name) for name in wanted) and layout_by_numbers(data, wanted)
    layout = numbered or layout_by_names(data, wanted)
    numbers = [str(place + 1) for place in range(len(layout.names))]
    places = chosen_columns(numbers if numbered else layout.names, modes, value)
    others = [place for place, name in enumerate(layout.names) if name and place not in places]
    others = others if value is not None and others and _mentions_totals(layout.body) else []
    columns = _parse_clean(layout, places, others) or _parse_untidy(layout, places, others)
    named = [(layout.names[place], column) for place, column in zip(places + others, columns, strict=True)]
    values = None if value is None else _values(columns[len(modes)], places[-1], layout)
    return tabulate(dict(named[: len(modes)]), values, dict(named[len(places) :]))


def _values(column: Any, place: int, layout: Layout) -> NDArray[np.float64]:
    """With NaN for a gap."""
    typed = pc.utf8_trim_whitespace(column)
    is_gap = pc.is_in(typed, pa.array(NO_VALUE))

    def line_of(row: int) -> int:
        return next(number for number, fields in layout.rows() if fields[place:][:1] == [typed[row].as_py()])

    fields = Fields(pc.if_else(is_gap, "nan", typed), line_of, f" in the column {layout.names[place]!r}")
    values = fields.with_points(layout.delimiter, "a number", is_whole_column=True).numbers("a number")
    fields.require(np.isfinite(values) | np.asarray(is_gap), "a finite number, or an empty field")
    return values


def _mentions_totals(body: memoryview) -> bool:
    """Only then are the other columns worth parsing."""
    buffers = [None, pa.py_buffer(np.array([0, len(body)], np.int64)), pa.py_buffer(body)]
    text = pa.Array.from_buffers(pa.large_string(), 1, buffers)
    return bool(pc.match_substring_regex(text, TOTAL_WORDS, ignore_case=True)[0].as_py())


def _read_parquet(source: Any, modes: list[str], value: str | None) -> SparseTensor:
    with _arrows_errors():
        table = _row_groups(file := parquet.ParquetFile(source), range(file.num_row_groups), modes, value)
    return from_table(table, modes, value)


def _read_slices(file: InputFile, team: Procs) -> SparseTensor | None:
    """Of Parquet: the row groups whose middles are in this proc's share of the rows."""
    if not file.start.startswith(PARQUET_MAGIC):
        return None

    def footer() -> Any:
        with blaming(file.path), _arrows_errors(), open(file.path, "rb") as stream:
            return parquet.read_metadata(stream)

    metadata = team.on_first(footer)
    firsts = np.cumsum([0, *(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))])
    groups = range(*np.searchsorted((firsts[:-1] + firsts[1:]) // 2, own_span(firsts[-1], team)))
    with team.together(), blaming(file.path), _arrows_errors(), open(file.path, "rb") as stream:
        modes, value = _columns_asked(file.source)
        table = _row_groups(parquet.ParquetFile(stream, metadata=metadata), groups, modes, value)
        columns = {name: table[name] if groups else pa.array([], table[name].type) for name in table.column_names}
        values = None if value is None else as_values(*columns.popitem(), firsts[groups.start])
    with suppress(NeedsAllRowsError), blaming(file.path):
        return tabulate(columns, values, team=team)
    return None


def _row_groups(file: Any, groups: range, modes: list[str], value: str | None) -> Any:
    names = file.schema_arrow.names
    wanted = [names[place] for place in chosen_columns(names, modes, value)]
    table = file.read_row_groups(groups, wanted).select(wanted)
    if odd := [field.name for field in table.schema if b"ARROW:extension:name" in (field.metadata or {})]:
        raise InputError(f"the column {odd[0]!r} has a type that only its writer knows; convert it to text")
    return table


@contextmanager
def _arrows_errors() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise InputError(str(error)) from None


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
            raise InputError(f"{NOT_TEXT}; in a spreadsheet, save it as CSV UTF-8") from None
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


def _parse_untidy(layout: Layout, places: list[int], others: list[int]) -> list[Any]:
    """Rows may have empty fields beyond the names, or lack those under no name."""
    least = max(place + 1 for place, name in enumerate(layout.names) if name)
    columns: list[list[str]] = [[] for _ in places + others]
    header, noted = list(map(_as_name, layout.names[:least])), defaultdict(list)
    for number, fields in layout.rows():
        if layout.delimiter == " " and not fields[-1]:
            fields.pop()
        fits = len(fields) >= least and not any(fields[len(layout.names) :])
        if _is_comment(fields, fits, layout):
            noted["skipped %d line(s) as comments"].append(number)
        elif _as_name(fields[0]) == header[0] and list(map(_as_name, fields[:least])) == header:  # joined files
            noted["skipped %d line(s) that repeat the header"].append(number)
        elif not fits:
            hint = " (R's row names need a column name too)" * (len(fields) == len(layout.names) + 1)
            hint = " (a comment needs a blank after its #)" if fields[0].startswith("#") else hint
            found = f"found {len(fields)} in {layout.delimiter.join(fields)!r:.80}{hint}"
            raise InputError(f"line {number}: expected {least} fields, as {layout.example}, {found}")
        elif any("\ufffd" in fields[place] for place in places):
            raise InputError(f"line {number}: {NOT_TEXT}")
        else:
            if fields[0].startswith("# "):
                noted["took %d line(s) that begin with # as rows, since they have every field"].append(number)
            for column, place in zip(columns, places + others, strict=True):
                column.append(fields[place])
    for message, numbers in noted.items():
        log.warning(f"{message}, from line %d on", len(numbers), numbers[0])
    return [pa.chunked_array([column], pa.string()) for column in columns]


def _is_comment(fields: list[str], fits: bool, layout: Layout) -> bool:
    """A label may begin with # too, as order numbers and colours do."""
    if not fields[0].startswith("#"):
        return False
    is_set_off, is_alone = not fields[0].lstrip("#")[:1].strip(), not any(fields[1:])
    if not fits:
        return is_set_off or is_alone
    return is_set_off and (layout.delimiter == " " or (is_alone and len(layout.names) > 1))


TABLE = FileReader(
    lambda file: file.source.modes is not None or file.start.startswith(PARQUET_MAGIC), _read, read_slices=_read_slices
)
