"""Spreadsheets. A sheet is read as the CSV that it would be saved as, titles and totals included."""

import csv
import io
import os
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.libraries import library
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.delimited import from_text
from shmbridge.formats.tables.keys import Asked
from shmbridge.formats.text.blocks import Block
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import as_text, find_name

_XLS = b"\xd0\xcf\x11\xe0"


def _read(file: InputFile) -> SparseTensor:
    calamine, source = library("python_calamine"), file.source
    asked = Asked.of(source.modes, source.value, source.timezone)
    try:
        with open(os.fspath(file.path), "rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as book:
            names = book.sheet_names
            names = names if source.variable is None else [names[find_name(source.variable, names, "sheet")]]
            sheets = [s for name in names if (s := book.get_sheet_by_name(name, load_merged_cells=True)).height]
            if len(sheets) > 1:
                listed = ", ".join(repr(sheet.name) for sheet in sheets)
                raise InputError(f"it has several sheets, so pick one with `variable`: {listed:.400}")
            rows = _rows(sheets[0], source.value) if sheets else []
    except calamine.CalamineError as error:
        raise InputError(f"this spreadsheet is damaged or protected: {error}") from None
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return from_text(lambda: iter([Block(text.getvalue().encode(), 1)]), asked)


def _rows(sheet: Any, value: object) -> list[list[Any]]:
    """A label that is merged over several rows stands in each of them. A value counts once."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if rows and left < len(rows[0]):
            names = {str(left + 1), *(as_text(row[left]).strip().casefold() for row in rows[: min(top + 1, 100)])}
            for row in rows[top + 1 : bottom + 1] if str(value).strip().casefold() not in names else ():
                row[left] = rows[top][left]
    return rows


def _is_workbook(file: InputFile) -> bool:
    is_open_document = "content.xml" in file.members and str(file.path).lower().endswith(".ods")
    return file.start.startswith(_XLS) or is_open_document or any(name.startswith("xl/") for name in file.members)


WORKBOOK = FileReader(_is_workbook, _read, takes=("modes", "timezone", "variable"))
