import gzip
from pathlib import Path

import numpy as np
import pytest
from helpers import FLIGHTS

import shmbridge as sb
from shmbridge.formats.text import blocks as text_files

CLEAN = "1 1 2 1.5\n2 3 1 -2\n3 1 1 4\n"


def read(text, name="x.tns", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return sb.read(name, **options)


def entries(x):
    return x.shape, x.coords.T.tolist(), x.values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n"),
        "\ufeff" + CLEAN,
        *(CLEAN.replace(" ", gap) for gap in ["\t", "   ", " \t", ",", ", ", ";", "|", "\xa0"]),
        CLEAN.replace(" ", ";").replace(".", ","),
        CLEAN.replace(" ", ",").replace("\n", ",\n,,,\n"),
        CLEAN.replace("-", "\u2212"),
        "# 1 2 3\n  1 1 2 1.5 # note\n#\n2 3 1 -2\n3 1 1 +4",
        b"# caf\xe9\n" + CLEAN.encode(),
        "Flights in 2013\n\ni j k value\n" + CLEAN,
        '"i","j","k","v"\n"1","1","2","1.5"\n"2","3","1","-2"\n"3","1","1","4"\n',
        "1.0e+00 1.0e+00 2.0e+00 1.5e+00\n2.0e+00 3.0e+00 1.0e+00 -2.0e+00\n3.0e+00 1.0e+00 1.0e+00 4.0e+00\n",
        "0 0 1 1.5\n1 2 0 -2\n2 0 0 4\n",
        "3 1 1 4\n1 1 2 1.5\n2 3 1 -2\n",
    ],
)
@pytest.mark.parametrize("block_bytes", [41, text_files.BLOCK_BYTES])
def test_files_as_people_save_them(text, block_bytes, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", block_bytes)
    assert entries(read(text)) == ((3, 3, 2), [[0, 0, 1], [1, 2, 0], [2, 0, 0]], [1.5, -2, 4])


def test_real_data_matches_numpy(flights):
    table = np.loadtxt(FLIGHTS)
    assert flights.shape == (365, 16, 105)
    assert np.array_equal(flights.coords, table[:, :3].T - 1) and np.array_equal(flights.values, table[:, 3])


def test_duplicates_are_summed_and_reported(caplog):
    assert read("1 1 1 2\n1 1 1 3\n2 2 2 1\n").values.tolist() == [5, 1]
    assert "duplicates were summed" in caplog.text


def test_entries_that_cancel_leave_a_stored_zero():
    assert read("1 1 2\n1 1 -2\n2 2 1\n").values.tolist() == [0, 1]


def test_one_zero_makes_every_mode_zero_based():
    assert read("0 1 1\n1 2 1\n").shape == (2, 3)


def test_the_base_can_be_set():
    assert read(CLEAN, index_base=0).shape == (4, 4, 3)
    with pytest.raises(sb.InputError, match="line 2: expected a whole index from 1"):
        read("1 1 1\n0 1 1\n", index_base=1)


def test_large_indices_are_exact():
    assert read("3000000000 9007199254740993 1\n").shape == (3_000_000_000, 9_007_199_254_740_993)


@pytest.mark.parametrize(
    "line",
    [
        *(f"1 1 1 {value}" for value in ["nan", "inf", "-Infinity", "1e999", "NA", "1,234", "1 1"]),
        *(f"1 {index} 1 2" for index in ["-1", "1.5", "x", "1e30", str(2**62), str(2**70)]),
        "1 1 1",
        "1 1 1 ",
        "a 1 1 2",
    ],
)
@pytest.mark.parametrize("before", [1, 200])
def test_a_bad_line_is_named(line, before, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 64)
    with pytest.raises(sb.InputError, match=f"x.tns: line {before + 3}: expected"):
        read("# note\r\n\r\n" + "1 2 3 4\r\n" * before + line + "\r\n2 2 2 2\r\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("# nothing\n\n", "empty"),
        ("1 1 0\n2 2 0\n", "all zeros"),
        ("x 1 1 2\n1 1 1 2\n", "line 1: expected numbers"),
        ("1 1 1 nan\n", "line 1: expected a finite value"),
        ("1 1 1 2,5\n", "decimal comma"),
        ('1,1,"1,234.5"\n2,2,"2,000"\n', "line 1: expected a value with no thousands separator"),
        ("1 1 1\xa0234\n", "line 1: expected a number"),
        ("i,j,k,value\n1,1,1,\n2,2,2,\n", "line 2: expected 4 fields, as on line 1"),
        ('"i" "j" "v"\n"7" 1 1 2.5\n"9" 2 2 3.5\n', "row numbers"),
        ("i\tj\tv\n1\t5\t5\t2.5\n2\t3\t3\t3.5\n", "row numbers"),
        ("0,1,2\n1,1,5\n2,2,6\n", "line 1: this may be column names"),
        ("12 2 12\n" + "".join(f"{i} 1 3\n" for i in range(1, 13)), "looks like the shape and the number of entries"),
        ("1;1.000;2\n2;999;3\n", "line 1: expected no thousands separator"),
        ("1;1;1.234\n2;2;12,5\n", "line 1: expected one decimal mark, and others have a comma"),
        ("words\n" * 100, "line 1: expected numbers"),
        ("1 " * 34, "1 to 32 indices"),
        (",i,j,value\n0,1,1,2\n1,2,2,3\n", "row numbers"),
        (CLEAN.encode("utf-16"), "`encoding='utf-16'`"),
        (gzip.compress(CLEAN.encode(), mtime=0), "end its name in .gz"),
        ("1" * (9 << 20), "longer than 4 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_refused(text, message):
    with pytest.raises(sb.InputError, match=message):
        read(text)


@pytest.mark.parametrize("kept", [5, 100_000, -4])
def test_a_gzip_file_cut_short_is_refused(kept):
    with pytest.raises(sb.InputError, match=r"cannot read x\.gz: Truncated"):
        read(FLIGHTS.read_bytes()[:kept], "x.gz")


def test_concatenated_gzip_members_are_all_read():
    assert read(gzip.compress(b"1 1 1\n") + gzip.compress(b"2 2 2\n"), "x.GZ").nnz == 2


@pytest.mark.parametrize(("path", "message"), [("absent.tns", "No such file"), (".", "a folder that holds neither")])
def test_what_cannot_be_opened(path, message):
    with pytest.raises(sb.InputError, match=message):
        sb.read(path)


@pytest.mark.parametrize("row", [" 2 3 4", "2 3 4 ", "2  3 4", "2 3  4"])
@pytest.mark.parametrize("blank", [" ", "\t"])
def test_a_spare_blank_does_not_complete_a_short_line(row, blank):
    with pytest.raises(sb.InputError, match="line 4: expected 4 fields"):
        read(f"{CLEAN}{row}\n".replace(" ", blank))
