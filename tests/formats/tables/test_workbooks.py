"""Choosing a workbook's sheet, and reading its merged and wrapped cells."""

import logging
import zipfile
from datetime import datetime

import openpyxl
import pytest

import shmbridge as sb

SALES = [["shop", "item", "v"], ["north", "tea", 1], ["south", "jam", 2]]
ENTRIES = {("north", "tea"): 1, ("south", "jam"): 2}


def write_xlsx(merged=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save("t.xlsx")


def ods_cell(content, attributes=""):
    kind = '"string"' if isinstance(content, str) else f'"float" office:value="{content}"'
    return f"<table:table-cell office:value-type={kind} {attributes}><text:p>{content}</text:p></table:table-cell>"


def ods_row(*cells, attributes=""):
    written = (cell if str(cell).startswith("<") else ods_cell(cell) for cell in cells)
    return f"<table:table-row {attributes}>{''.join(written)}</table:table-row>"


def write_ods(**sheets):
    spaces = (
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    tables = (f'<table:table table:name="{name}">{"".join(rows)}</table:table>' for name, rows in sheets.items())
    body = f"<office:body><office:spreadsheet>{''.join(tables)}</office:spreadsheet></office:body>"
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f"<office:document-content {' '.join(spaces)}>{body}</office:document-content>")


def entries(path="t.xlsx", modes="shop,item", value="v", **options):
    x = sb.read(path, modes=modes, value=value, **options)
    labels = ([texts[index] for index in indices] for texts, indices in zip(x.labels, x.coords, strict=True))
    return dict(zip(zip(*labels, strict=True), x.values, strict=True))


def test_the_only_sheet_with_the_columns_is_picked_and_named(caplog):
    caplog.set_level(logging.INFO, "shmbridge")
    write_xlsx(notes=[["shop", "its town"], ["item", "what it sold"], ["v", "how many"]], sales=[["Title"], *SALES])
    assert entries(modes="Shop, item") == ENTRIES
    assert "picked the sheet 'sales'" in caplog.text


def test_a_column_with_a_bin_picks_its_sheet():
    write_xlsx(sales=SALES, days=[["when", "v"], [datetime(2024, 1, 2, 3), 5]])
    assert entries(modes="when:day") == {("2024-01-02",): 5}


@pytest.mark.parametrize(
    ("modes", "value", "listed"), [("shop", "v", "'a', 'b'"), ("x", "v", "'a', 'b', 'c'"), ("1,2", 3, "'a', 'b', 'c'")]
)
def test_a_sheet_in_doubt_is_asked_for(modes, value, listed):
    write_xlsx(a=SALES, b=SALES, c=[[1, 2, 3]])
    with pytest.raises(sb.InputError, match=f"pick one with `variable`: {listed}$"):
        entries(modes=modes, value=value)


def test_a_workbook_without_cells_is_empty():
    write_xlsx()
    with pytest.raises(sb.InputError, match="empty"):
        entries()


def test_a_header_that_is_merged_over_rows_is_no_label():
    write_xlsx(["A1:A2"], sales=[["shop", "sold"], [None, "v"], ["north", 3]])
    assert entries(modes="shop", value=None) == {("north",): 1}
    assert entries(modes="shop") == {("north",): 3}


def test_a_wrapped_cell_is_one_line():
    write_xlsx(sales=[["shop", "net\nsales", "item"], ["New\nYork", 1, "tea"]])
    assert entries(value="net sales") == {("New York", "tea"): 1}


def test_blanks_do_not_split_a_lone_column():
    write_xlsx(towns=[["New York"], ["New Delhi"], ["New York"]])
    assert entries(modes="1", value=None) == {("New York",): 2, ("New Delhi",): 1}


def test_members_may_be_named_with_backslashes():
    write_xlsx(sales=SALES)
    with zipfile.ZipFile("t.xlsx") as source, zipfile.ZipFile("windows.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name.replace("/", "\\"), source.read(name))
    assert entries("windows.xlsx") == ENTRIES


def test_open_document():
    write_ods(notes=[ods_row("a note")], sales=[ods_row(*row) for row in SALES])
    assert entries("t.ods") == ENTRIES


def test_open_documents_merged_cells_are_found_after_repeated_rows_and_columns():
    gap = '<table:table-cell table:number-columns-repeated="2"/>'
    covered = "<table:covered-table-cell/>"
    two_rows = 'table:number-rows-spanned="2"'
    rows = [
        ods_row(gap, attributes='table:number-rows-repeated="3"'),
        ods_row(gap, "shop", "item", "v"),
        ods_row(gap, ods_cell("north", two_rows), "tea", 1),
        ods_row(gap, covered, "jam", 2),
        ods_row(gap, "south", "tea", ods_cell(4, two_rows)),
        ods_row(gap, "south", "tea", covered),
    ]
    write_ods(notes=[ods_row(gap, ods_cell("a note", 'table:number-rows-spanned="9"'))], sales=rows)
    assert entries("t.ods") == {("north", "tea"): 1, ("north", "jam"): 2, ("south", "tea"): 4}


def test_a_range_that_reaches_over_later_labels_leaves_them():
    """pandas writes such ranges for an index of several levels."""
    covered = "<table:covered-table-cell/>"
    rows = [
        ods_row("shop", "item", "v"),
        ods_row(ods_cell("north", 'table:number-rows-spanned="4"'), "tea", 1),
        ods_row(covered, "jam", 2),
        ods_row(ods_cell("south", 'table:number-rows-spanned="6"'), "tea", 3),
        ods_row(covered, "jam", 4),
        ods_row("west", "tea", 5),
    ]
    write_ods(sales=rows)
    assert [shop for shop, _ in entries("t.ods")] == ["north", "north", "south", "south", "west"]
