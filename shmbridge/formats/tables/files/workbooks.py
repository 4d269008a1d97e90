"""Spreadsheets. A sheet is read as the CSV that it would be saved as, titles and totals included."""

import csv
import io
import logging
import os
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.asked import Asked
from shmbridge.formats.tables.bins import column_and_bin
from shmbridge.formats.tables.files import open_document
from shmbridge.formats.tables.files.delimited import from_text
from shmbridge.formats.tables.files.layout import EMPTY, HEADER_WITHIN
from shmbridge.formats.text.blocks import Block
from shmbridge.on_demand import library
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import as_text, find_name, loosely

log = logging.getLogger(__name__)

_XLS = b"\xd0\xcf\x11\xe0"


def _read(file: InputFile) -> SparseTensor:
    calamine, source = library("python_calamine"), file.source
    asked = Asked.of(source)
    is_open_document = open_document.CONTENT in file.members
    try:
        with open(os.fspath(file.path), "rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ != calamine.SheetTypeEnum.ChartSheet]
            names = names if source.variable is None else [names[find_name(source.variable, names, "sheet")]]
            sheets = [book.get_sheet_by_name(name, load_merged_cells=not is_open_document) for name in names]
    except calamine.CalamineError as error:
        raise InputError(f"this spreadsheet is damaged or protected: {error}") from None
    sheet = _chosen([sheet for sheet in sheets if sheet.height], asked)
    merged = open_document.merged_ranges(file.path, sheet.name) if is_open_document else sheet.merged_cell_ranges
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_fields, _rows(sheet, merged, asked)))
    return from_text(lambda: iter([Block(text.getvalue().encode(), 1)]), asked)


def _chosen(sheets: list[Any], asked: Asked) -> Any:
    """Return the only sheet, or else the only one that has the columns."""
    if not sheets:
        raise InputError(EMPTY)
    if len(sheets) == 1:
        return sheets[0]
    likely = [sheet for sheet in sheets if _has_header(sheet, asked)] or sheets
    listed = ", ".join(repr(sheet.name) for sheet in likely)
    if len(likely) > 1:
        raise InputError(f"it has several sheets, so pick one with `variable`: {listed:.400}")
    log.info("picked the sheet %.200s; `variable` picks another", listed)
    return likely[0]


def _has_header(sheet: Any, asked: Asked) -> bool:
    return any(_is_header(row, asked) for row in sheet.to_python(nrows=HEADER_WITHIN))


def _is_header(row: list[Any], asked: Asked) -> bool:
    """Tell whether the row names every column that is asked for, with or without a bin."""
    wanted = [loosely(name) for name in [*asked.modes, asked.value] if name is not None]
    spellings = [{name, column_and_bin(name)[0]} for name in wanted]
    if all(any(map(str.isdigit, either)) for either in spellings):  # columns by number, which need no header
        return False
    names = set(map(loosely, _fields(row)))
    return all(either & names for either in spellings)


def _rows(sheet: Any, merged: list[open_document.Merged], asked: Asked) -> list[list[Any]]:
    """Return its cells. A label that is merged over several rows stands in each. A value or a header counts once."""
    typed: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    rows = list(map(list, typed)) if merged else typed
    header = next((place for place, row in enumerate(rows[:HEADER_WITHIN]) if _is_header(row, asked)), None)
    for (top, left), (bottom, _) in merged:
        if top != header and left < len(rows[0]):
            above = _fields([row[left] for row in rows[: min(top + 1, HEADER_WITHIN)]])
            if asked.value is None or loosely(asked.value) not in {str(left + 1), *map(loosely, above)}:
                # pandas writes ranges that reach over later labels.
                for row, own in zip(rows[top + 1 : bottom + 1], typed[top + 1 : bottom + 1], strict=True):
                    if own[left] != "":
                        break
                    row[left] = typed[top][left]
    return rows


def _fields(row: list[Any]) -> list[str]:
    """Return the cells as text, each on one line. A lone cell gets a neighbour, lest its blanks pass for delimiters."""
    fields = [" ".join(cell.splitlines()) if isinstance(cell, str) else as_text(cell) for cell in row]
    return fields if len(fields) > 1 else [*fields, ""]


def _is_workbook(file: InputFile) -> bool:
    is_open_document = open_document.CONTENT in file.members and str(file.path).lower().endswith(".ods")
    is_excel = any(name.endswith(("workbook.xml.rels", "workbook.bin.rels")) for name in file.members)
    return file.start.startswith(_XLS) or is_open_document or is_excel


WORKBOOK = FileReader(_is_workbook, _read, takes=("modes", "timezone", "variable"))
