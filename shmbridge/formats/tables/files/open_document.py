"""Find the merged cells of an OpenDocument spreadsheet, which calamine does not read."""

import zipfile
import zlib
from collections.abc import Iterator
from xml.etree import ElementTree

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike

CONTENT = "content.xml"  # The member of the zip archive that holds the sheets.
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"  # The XML namespace of its tables.

# The (row, column) of a range's first cell and of its last, counted from 0. calamine gives Excel's ranges like this.
MergedRange = tuple[tuple[int, int], tuple[int, int]]


def merged_ranges(path: PathLike, sheet: str) -> list[MergedRange]:
    """Return the ranges of the `sheet` that are merged over several rows."""
    ranges = []
    top = 0
    try:
        for row in _rows(path, sheet):
            left = 0
            for cell in row:
                height = _count(cell, "rows-spanned")
                if height > 1:
                    width = _count(cell, "columns-spanned")
                    ranges.append(((top, left), (top + height - 1, left + width - 1)))
                left += _count(cell, "columns-repeated")
            top += _count(row, "rows-repeated")
    except (ElementTree.ParseError, zipfile.BadZipFile, zlib.error, ValueError) as error:
        raise InputError(f"this spreadsheet is damaged: {error}") from None
    return ranges


def _rows(path: PathLike, sheet: str) -> Iterator[ElementTree.Element]:
    """Yield the row elements of one sheet, and clear each one afterwards to bound the memory."""
    tables = []  # the names of the tables that enclose the element, since a cell may hold a table too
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


def _count(element: ElementTree.Element, what: str) -> int:
    """Return an attribute such as ``number-rows-spanned``, which is 1 where it is left out."""
    return int(element.get(f"{_TABLE}number-{what}", 1))
