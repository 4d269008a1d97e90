"""Parquet files and folders as other programs write them."""

import os
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from helpers import SHMBRIDGE, mpiexec
from pyarrow import feather, parquet

import shmbridge as sb


def write(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path, **options)


def sums(path, mode):
    x = sb.read(path, modes=[mode], value="v")
    return {x.labels[0][index]: value for index, value in zip(x.coords[0], x.values, strict=True)}


@pytest.mark.parametrize("folder", ["t", "t/data", "t/data/year=2013"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_a_table_with_a_log_is_refused_by_name(kind, log, folder):
    write("t/data/year=2013/0.parquet", {"k": ["a"], "v": [1]})
    assert sums(folder, "k") == {"a": 1}
    Path("t", log).parent.mkdir()
    Path("t", log).touch()
    for path in folder, ".":
        with pytest.raises(sb.InputError, match=f"in the {kind} format"):
            sums(path, "k")


def test_partitions_and_files_may_be_links():
    write("t/year=2013/0.parquet", {"v": [1]})
    write("archive/0.parquet", {"v": [2]})
    os.symlink("../archive", "t/year=2014")
    os.symlink("../../archive/0.parquet", "t/year=2013/1.parquet")
    assert sums("t", "year") == {"2013": 3, "2014": 2}


@pytest.mark.parametrize(("target", "cause"), [(".", "twice"), ("year=2013", "twice"), ("gone", "a broken link")])
def test_a_link_that_would_repeat_or_lose_rows_is_refused(target, cause):
    write("t/year=2013/0.parquet", {"v": [1]})
    os.symlink(target, "t/year=2014")
    with pytest.raises(sb.InputError, match=f"year=2014 .*{cause}"):
        sums("t", "year")


def test_polars_keeps_the_partitions_column_in_the_files():
    pl.DataFrame({"year": [2013, 2014, 2014], "v": [1, 2, 4]}).write_parquet("t", partition_by="year")
    assert sums("t", "year") == {"2013": 1, "2014": 6}


def test_a_partition_may_begin_with_an_underscore_but_writers_notes_are_not_data(caplog):
    for name in "_shop=a/0", "_shop=b/0", "_shop=b/1", "_temporary/_shop=a/0", "_shop=a/.0.crc", "_metadata":
        write(f"t/{name}", {"v": [1]})
    Path("t/_SUCCESS").touch()
    assert sums("t", "_shop") == {"a": 1, "b": 2}
    assert "passed over" not in caplog.text


def test_the_names_of_partitions_are_unescaped():
    write("t/home%20town=New%20York/0.parquet", {"v": [1]})
    assert sums("t", "home town") == {"New York": 1}


def test_a_damaged_file_in_a_folder_is_named(caplog):
    write("t/0.parquet", {"k": ["a"], "v": [1]})
    whole = Path("t/0.parquet").read_bytes()
    for damaged in b"", whole[:-9], whole[:4] + bytes(20) + whole[24:]:
        Path("t/1.parquet").write_bytes(damaged)
        with pytest.raises(sb.InputError, match=r"t: 1\.parquet: "):
            sums("t", "k")
    os.remove("t/1.parquet")
    Path("t/000001_0").write_bytes(bytes(len(whole)))  # as Hive names them, so that nothing shows what it was
    assert sums("t", "k") == {"a": 1}
    assert "passed over 1 file(s) that are not Parquet" in caplog.text
    assert "000001_0" in caplog.text


@pytest.mark.parametrize("path", ["t", "t/0.parquet"])
class TestAFileAloneOrInAFolder:
    def test_int96_times_do_not_wrap_around(self, path):
        times = [datetime(1, 1, 1), datetime(9999, 12, 31)]
        write("t/0.parquet", {"until": times, "v": [1, 2]}, use_deprecated_int96_timestamps=True, store_schema=False)
        assert sums(path, "until") == {"0001-01-01": 1, "9999-12-31": 2}

    def test_a_time_beyond_the_calendar_is_refused(self, path):
        write("t/0.parquet", {"until": np.array(["20000-01-01"], "datetime64[ms]"), "v": [1]})
        with pytest.raises(sb.InputError, match="9999"):
            sums(path, "until")

    @pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
    def test_delta_encoded_text(self, path, encoding):
        columns = {"k": ["north", "south", "north"], "v": [1, 2, 4]}
        write("t/0.parquet", columns, use_dictionary=False, column_encoding={"k": encoding})
        assert sums(path, "k") == {"north": 5, "south": 2}

    @pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())])
    def test_bytes_are_text(self, path, kind):
        names = pa.array([b"north", "Zürich".encode(), None, b"", b"north"], kind)
        write("t/0.parquet", {"k": names, "v": [1, 2, 4, 8, 16]}, row_group_size=2)
        assert sums(path, "k") == {"north": 17, "Zürich": 2}

    def test_bytes_of_a_fixed_size_are_hexadecimal(self, path):
        write("t/0.parquet", {"k": pa.array([b"\0\xff", b"ab", None], pa.binary(2)), "v": [1, 2, 4]})
        assert sums(path, "k") == {"00ff": 1, "6162": 2}

    @pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
    def test_other_bytes_are_refused(self, path, kind):
        write("t/0.parquet", {"k": pa.array([b"Z\xfcrich"]).view(kind), "v": [1]})
        with pytest.raises(sb.InputError, match=r"UTF-?8"):
            sums(path, "k")

    def test_a_page_that_fails_its_checksum_is_refused(self, path):
        plain = {"compression": None, "write_statistics": False}
        write("t/0.parquet", {"k": ["north"], "v": [1]}, write_page_checksum=True, **plain)
        Path("t/0.parquet").write_bytes(Path("t/0.parquet").read_bytes().replace(b"north", b"forth"))
        with pytest.raises(sb.InputError, match="checksum"):
            sums(path, "k")


def test_bytes_in_feather_are_text_too():
    feather.write_feather(pa.table({"k": [b"north"], "v": [1]}), "t.feather")
    assert sums("t.feather", "k") == {"north": 1}


def test_an_encrypted_file_is_called_so():
    write("t.parquet", {"k": ["a"], "v": [1]})
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes().replace(b"PAR1", b"PARE"))
    with pytest.raises(sb.InputError, match="encrypted"):
        sums("t.parquet", "k")


@pytest.mark.parametrize("path", ["t", "t/year=2013/0.parquet"])
def test_a_proc_without_rows_agrees_with_the_others_on_the_types(processes, path):
    columns = {"k": pa.array(["a", "b"], pa.large_string()), "raw": [b"x", b"y"], "v": [1, 2]}
    write("t/year=2013/0.parquet", columns, use_dictionary=False, column_encoding={"k": "DELTA_BYTE_ARRAY"})
    command = "publish", path, "--modes", "k,raw", "--value", "v", "--meta", "x.meta", "--once"
    producer = processes.start(*mpiexec(2), *SHMBRIDGE, *command)
    with sb.attach("x.meta") as x:
        assert list(x.labels) == [("a", "b"), ("x", "y")]
        assert (x[0, 0], x[1, 1]) == (1, 2)
        x.reply(sb.decompose(x, 1))
    producer.finish(0)


def test_bytes_in_memory_are_text_too():
    assert sb.from_table({"shop": [b"north", None, b"south"]}, "shop").labels[0] == ("north", "south")


def test_an_empty_copy_of_a_partitions_column_does_not_hide_it():
    for year in 1, 2:
        Path(f"t/year={year}").mkdir(parents=True)
        parquet.write_table(pa.table({"v": [year], "year": pa.nulls(1)}), f"t/year={year}/a.parquet")
    assert sb.read("t", modes="year", value="v").labels[0] == ("1", "2")
