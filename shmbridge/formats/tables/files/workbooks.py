"""Read a table from a spreadsheet. A sheet is read as the CSV that it would be saved as, titles and totals included."""

import csv
import io
import logging
import os
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.bins import column_and_bin
from shmbridge.formats.tables.files import open_document
from shmbridge.formats.tables.files.delimited import from_text
from shmbridge.formats.tables.files.layout import EMPTY_FILE, HEADER_WITHIN
from shmbridge.formats.tables.query import Query
from shmbridge.formats.text.blocks import TextBlock
from shmbridge.on_demand import library
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import as_text, find_name, loosely

log = logging.getLogger(__name__)

_XLS_MAGIC = b"\xd0\xcf\x11\xe0"  # The first bytes of Excel's old binary format.

Row = list[Any]  # The cells of one row of a sheet, with "" for an empty one.


def _read(file: InputFile) -> SparseTensor:
    calamine = library("python_calamine")
    query = Query.of(file.source)
    is_open_document = open_document.CONTENT in file.members
    try:
        with open(os.fspath(file.path), "rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ != calamine.SheetTypeEnum.ChartSheet]
            if file.source.variable is not None:
                names = [names[find_name(file.source.variable, names, "sheet")]]
            sheets = [book.get_sheet_by_name(name, load_merged_cells=not is_open_document) for name in names]
    except calamine.CalamineError as error:
        raise InputError(f"this spreadsheet is damaged or protected: {error}") from None
    sheet = _choose_sheet([sheet for sheet in sheets if sheet.height], query)
    merged = open_document.merged_ranges(file.path, sheet.name) if is_open_document else sheet.merged_cell_ranges
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_fields, _rows(sheet, merged, query)))
    return from_text(lambda: iter([TextBlock(text.getvalue().encode(), 1)]), query)


def _choose_sheet(sheets: list[Any], query: Query) -> Any:
    """Return the only sheet, or else the only one that has the columns of the query."""
    if not sheets:
        raise InputError(EMPTY_FILE)
    if len(sheets) == 1:
        return sheets[0]
    likely = [sheet for sheet in sheets if _has_header(sheet, query)] or sheets
    listed = ", ".join(repr(sheet.name) for sheet in likely)
    if len(likely) > 1:
        raise InputError(f"it has several sheets, so pick one with `variable`: {listed:.400}")
    log.info("picked the sheet %.200s; `variable` picks another", listed)
    return likely[0]


def _has_header(sheet: Any, query: Query) -> bool:
    return any(_is_header(row, query) for row in sheet.to_python(nrows=HEADER_WITHIN))


def _is_header(row: Row, query: Query) -> bool:
    """Tell whether the row names every column of the query, with or without its bin."""
    wanted = [{name, column_and_bin(name)[0]} for name in map(loosely, query.wanted_names)]
    are_numbers = all(any(map(str.isdigit, spellings)) for spellings in wanted)
    if are_numbers:  # columns that are picked by number need no header
        return False
    names = set(map(loosely, _fields(row)))
    return all(spellings & names for spellings in wanted)


def _rows(sheet: Any, merged: list[open_document.MergedRange], query: Query) -> list[Row]:
    """Return the rows of a sheet. A label that is merged over several rows is copied into each of them.

    A merged value is not copied, since it must count only once, and neither is a merged cell of the header.
    """
    stored: list[Row] = sheet.to_python(skip_empty_area=False)
    rows = list(map(list, stored)) if merged else stored
    header = next((number for number, row in enumerate(rows[:HEADER_WITHIN]) if _is_header(row, query)), None)
    for (top, column), (bottom, _) in merged:
        if top == header or column >= len(rows[0]):
            continue
        if _is_value_column(column, rows[: min(top + 1, HEADER_WITHIN)], query):
            continue
        for row in range(top + 1, min(bottom + 1, len(rows))):
            if stored[row][column] != "":  # pandas writes ranges that reach over later labels
                break
            rows[row][column] = stored[top][column]
    return rows


def _is_value_column(column: int, top_rows: list[Row], query: Query) -> bool:
    """Tell whether the query's value is this column, by its number or by a name in one of the `top_rows`."""
    if query.value is None:
        return False
    names = _fields([row[column] for row in top_rows])
    return loosely(query.value) in {str(column + 1), *map(loosely, names)}


def _fields(row: Row) -> list[str]:
    """Return the cells as text, each on one line.

    A lone cell gets an empty neighbour. Otherwise the line would have no comma, and blanks could pass for delimiters.
    """
    fields = [" ".join(cell.splitlines()) if isinstance(cell, str) else as_text(cell) for cell in row]
    return fields if len(fields) > 1 else [*fields, ""]


def _is_workbook(file: InputFile) -> bool:
    is_open_document = open_document.CONTENT in file.members and str(file.path).lower().endswith(".ods")
    is_excel = any(name.endswith(("workbook.xml.rels", "workbook.bin.rels")) for name in file.members)
    return file.start.startswith(_XLS_MAGIC) or is_open_document or is_excel


WORKBOOK = FileReader(_is_workbook, _read, takes=("modes", "timezone", "variable"))
