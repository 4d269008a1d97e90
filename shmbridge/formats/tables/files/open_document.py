"""The merged cells of an OpenDocument spreadsheet, which calamine does not read."""

import zipfile
import zlib
from collections.abc import Iterator
from xml.etree import ElementTree

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike

CONTENT = "content.xml"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

Merged = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first and last cells, from 0


def merged_ranges(path: PathLike, sheet: str) -> list[Merged]:
    """Return the ranges of the `sheet` that are merged over several rows."""
    ranges = []
    top = 0
    try:
        for row in _rows(path, sheet):
            left = 0
            for cell in row:
                if (height := _number(cell, "rows-spanned")) > 1:
                    width = _number(cell, "columns-spanned")
                    ranges.append(((top, left), (top + height - 1, left + width - 1)))
                left += _number(cell, "columns-repeated")
            top += _number(row, "rows-repeated")
    except (ElementTree.ParseError, zipfile.BadZipFile, zlib.error, ValueError) as error:
        raise InputError(f"this spreadsheet is damaged: {error}") from None
    return ranges


def _rows(path: PathLike, sheet: str) -> Iterator[ElementTree.Element]:
    tables = []  # the names of those that are open, since a cell may hold one too
    with zipfile.ZipFile(path) as archive, archive.open(CONTENT) as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if element.tag == f"{_TABLE}table":
                if event == "start":
                    tables.append(element.get(f"{_TABLE}name"))
                else:
                    tables.pop()
            elif element.tag == f"{_TABLE}table-row" and event == "end":
                if tables == [sheet]:
                    yield element
                element.clear()


def _number(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
