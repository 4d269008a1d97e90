"""The same data, however it is wrapped, compressed or encoded; and files that we cannot read."""

import gzip
import lzma
import os
import pickle
import subprocess
import threading
import zipfile
from datetime import datetime
from pathlib import Path

import naive
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from helpers import SHMBRIDGE, is_same_tensor
from pyarrow import feather, parquet

import shmbridge as sb

TEXT = "city,item,v\nZürich,x,3\nBern,y,2\nZürich,y,1.5\nZürich,x,1\n"
COLUMNS = {"city": ["Zürich", "Bern", "Zürich", "Zürich"], "item": list("xyyx"), "v": [3, 2, 1.5, 1]}
ASKED = {"modes": "city,item", "value": "v"}
EXPECTED = sb.from_table(COLUMNS, ["city", "item"], "v")


def is_expected(x):
    return is_same_tensor(x, EXPECTED) and x.labels == EXPECTED.labels


def zipped(name, members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, data in members.items():
            archive.writestr(member, data)


@pytest.mark.parametrize(("name", "text", "asked"), [("t.csv", TEXT, ASKED), ("x.tns", "1 2 2\n2 1 4\n2 2 1.5\n", {})])
def test_compressed_and_encoded_text(name, text, asked):
    data = text.encode()
    Path(f"{name}.xz").write_bytes(lzma.compress(data))
    Path(f"{name}.zst").write_bytes(pa.compress(data, "zstd", asbytes=True))
    zipped(f"{name}.zip", {f"folder/{name}": data, f"__MACOSX/._{name}": b"\0"})
    for suffix in "xz", "zst", "zip":
        path = Path(f"{name}.{suffix}")
        assert is_same_tensor(sb.read(path, **asked), EXPECTED)
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(sb.InputError, match=suffix):
            sb.read(path, **asked)
    for encoding in "cp1252", "utf-16", "mac_roman":
        Path(name).write_text(text, encoding)
        x = sb.read(name, encoding=encoding, **asked)
        assert is_same_tensor(x, EXPECTED) and (x.labels == EXPECTED.labels or not asked)


def test_feather_and_a_folder_of_parquet_files():
    feather.write_feather(table := pa.table(COLUMNS), "t.feather")
    parquet.write_to_dataset(table, "sales", ["city"])
    Path("sales/_SUCCESS").touch()
    Path("sales/README.txt").write_text("notes")
    assert is_expected(sb.read("t.feather", **ASKED)) and is_expected(sb.read("sales", **ASKED))


def test_a_workbook_with_a_title_totals_dates_and_sheets():
    book = openpyxl.Workbook()
    rows = [
        ["Sales"],
        [],
        ["city", "item", "v", "when"],
        *zip(*COLUMNS.values(), [datetime(2024, 1, 2, h) for h in range(4)], strict=True),
    ]
    for row in *rows, ["Total", None, 7.5]:
        book.active.append(row)
    book.create_sheet("empty")
    book.save("t.xlsx")
    assert is_expected(sb.read("t.xlsx", **ASKED))
    assert sb.read("t.xlsx", modes="when:hour", value="v").values.tolist() == COLUMNS["v"]
    book["empty"].append(["a note"])
    book.save("t.xlsx")
    assert is_expected(sb.read("t.xlsx", **ASKED))
    book["empty"].append(list(COLUMNS))
    book.save("t.xlsx")
    with pytest.raises(sb.InputError, match="several sheets, so pick one with `variable`: 'Sheet', 'empty'"):
        sb.read("t.xlsx", **ASKED)
    assert is_expected(sb.read("t.xlsx", variable="sheet", **ASKED))


def test_any_format_comes_through_a_pipe():
    parquet.write_table(pa.table(COLUMNS), "t.parquet")
    sb.write(EXPECTED, "x.npz")
    for data, asked in (
        (TEXT.encode(), ASKED),
        (Path("t.parquet").read_bytes(), ASKED),
        (Path("x.npz").read_bytes(), {}),
    ):
        os.mkfifo("pipe")
        threading.Thread(target=Path("pipe").write_bytes, args=[data]).start()
        assert is_expected(sb.read("pipe", **asked))
        os.unlink("pipe")
    command = [*SHMBRIDGE, "convert", "-", "out.npz", "--modes", "city,item", "--value", "v"]
    subprocess.run(command, input=TEXT.encode(), check=True)
    assert is_expected(sb.read("out.npz"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%%MatrixMarket matrix coordinate real symmetric\n% note\n2 2 2\n1 1 5\n2 1 3\n", [[5, 3], [3, 0]]),
        ("%%MatrixMarket matrix coordinate integer skew-symmetric\r\n2 2 1\r\n2 1 3", [[0, -3], [3, 0]]),
        ("%%MatrixMarket matrix coordinate pattern general\n2 3 1\n2 1\n", [[0, 0, 0], [1, 0, 0]]),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n", [[0, 1], [1, 0]]),
        ("%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3\n", [[1, 2], [2, 3]]),
        ("2 1\n2 3\n2 1 7\n", [[0, 0, 0], [7, 0, 0]]),
        ("2 1\n3 4\n1 5\n", [5, 1, 4]),  # three entries of one mode
        ("1::2::0.5\n2::1::3\n", [[0, 0.5], [3, 0]]),
    ],
)
def test_more_forms_of_text(text, expected):
    Path("x.txt").write_bytes(text.encode())
    x = sb.read("x.txt")
    assert (x.array if x.is_dense else naive.dense(x)).tolist() == expected


def test_colons_separate_a_tables_fields_only_where_they_do():
    Path("ratings.dat").write_text("1::10::4.5::978300760\n2::10::3::978302109\n")
    assert sb.read("ratings.dat", modes="1,2,4:year", value=3).values.tolist() == [4.5, 3]
    Path("hosts.csv").write_text("host,n\nfe80::1,2\n2001::7,3\n")
    assert sb.read("hosts.csv", modes="host").labels[0] == ("2001::7", "fe80::1")


@pytest.mark.parametrize(
    ("name", "data", "asked", "message"),
    [
        ("x.pdf", b"%PDF-1.7", {}, "a PDF document"),
        ("x", b"\x89PNG\r\n", ASKED, "an image"),
        ("x.pkl", pickle.dumps(np.eye(2)), {}, "a Python pickle"),
        ("x.db", b"SQLite format 3\0", ASKED, "an SQLite database"),
        ("x.wav", b"RIFF\x24\0\0\0WAVE", {}, "sound"),
        ("x.sav", b"SR\0\4\0\0\0\n", {}, "an IDL save file"),
        ("x.dat", np.arange(1.0, 9).tobytes(), {}, "nor a binary format that we know"),
        ("x.csv", TEXT.encode("utf-16-le"), ASKED, "`encoding='utf-16-le'`"),
        ("x.rds", gzip.compress(b"X\n", mtime=0), {}, "R's own data"),
        ("x.npy.gz", gzip.compress(b"x", mtime=0), {}, "a compressed .npy file"),
        ("x.csv", lzma.compress(b"x"), ASKED, "end its name in .xz"),
        ("x.csv", TEXT.encode("cp1252"), ASKED, "`encoding='cp1252'`"),
        ("x.csv", TEXT.encode("cp1252"), ASKED | {"encoding": "ascii"}, "not ascii text"),
        ("x.csv", TEXT.encode(), ASKED | {"encoding": "zlib"}, "is unknown"),
        ("x.csv", TEXT.encode(), ASKED | {"variable": "a"}, "`variable` does not apply"),
        ("x.mtx", b"%%MatrixMarket matrix coordinate pattern general\n9 9 99999999999\n1 1\n", {}, "but holds 1"),
        ("x.mtx", b"%%MatrixMarket matrix coordinate real symmetric\n%\n2 2 1\n3 1 1\n", {}, "line 4"),
        ("x.tns", b"2 5\n2 3\n2 1 7\n", {}, "declares 5 entries, but holds 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, data, asked, message):
    Path(name).write_bytes(data)
    with pytest.raises(sb.InputError, match=message):
        sb.read(name, **asked)


def test_an_archive_of_several_files_lists_them():
    zipped("two.zip", {"a.csv": TEXT, "b.csv": TEXT})
    with pytest.raises(sb.InputError, match=r"has 2: a\.csv, b\.csv"):
        sb.read("two.zip", **ASKED)


def test_the_labels_in_the_names_of_folders_stay_as_typed():
    parquet.write_to_dataset(pa.table({"zip": ["007", "7", "02134"], "v": [1, 2, 4]}), "t", partition_cols=["zip"])
    x = sb.read("t", modes="zip", value="v")
    assert dict(zip(x.labels[0], x.values, strict=True)) == {"007": 1, "7": 2, "02134": 4}


def test_a_merged_label_stands_in_each_of_its_rows_and_a_merged_value_counts_once():
    book = openpyxl.Workbook()
    for row in ["city", "item", "v"], ["Bern", "x", 1], [None, "y", 2], ["Zug", "x", 4], [None, "x", None]:
        book.active.append(row)
    for cells in "A2:A3", "A4:A5", "C4:C5":
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    assert naive.dense(sb.read("t.xlsx", **ASKED)).tolist() == [[1, 2], [4, 0]]
