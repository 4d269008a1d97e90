import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import FLIGHTS_TABLE, is_same_tensor
from pyarrow import parquet

import shmbridge as sb

CLEAN = "id,code,note,amount\n007,NA,a,1.5\n10,w10,b,-2\n007,NA,c,1000\n9,w9,d,0.25\n"
ENTRIES = {("007", "NA"): 1001.5, ("9", "w9"): 0.25, ("10", "w10"): -2}


def read(text, modes=("id", "code"), value="amount", name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return sb.read(name, modes=modes, value=value)


def entries(x):
    cells = (tuple(x.labels.text(*each) for each in enumerate(cell)) for cell in x.coords.T)
    return dict(zip(cells, x.values, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace("\n", end) for end in ["\r\n", "\r", "  \n", "\n\n", "\n \n", ",\n,,,,\n"]),
        *(CLEAN.replace(",", gap) for gap in ["\t", ";", "|", " ", "   ", ", ", " , "]),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("1000", '"1,000"'),
        CLEAN.replace("-", "\u2212"),
        CLEAN.replace("id,code", "ID, Code ").replace("amount", "AMOUNT"),
        "Amount by id and code\n\n" + CLEAN,
        "sep=,\nReport,,,\n" + CLEAN + "Total,,,999.75\n",
        "# " + CLEAN + "# the end\n",
        CLEAN.replace("\n9", "\nid,code,note,amount\n9"),
        CLEAN.replace("\n9", '\n\ufeff"ID", code,note,amount\n9'),
        CLEAN.replace(",a,", ',"a,\n""b""",').replace(",b,", ',5" disk,'),
        CLEAN.replace(",NA,", ', "NA",'),
        CLEAN.replace("1.5\n", "1.5,\n"),
        CLEAN + "9,NA,e,\n10,w9,f,NA\n,z,g,3\n9,w9,e,NaN\n9,w10,e,nan\n",
    ],
)
def test_tables_as_people_save_them(text):
    x = read(text)
    assert entries(x) == ENTRIES and list(x.labels) == [("007", "9", "10"), ("NA", "w9", "w10")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("id,code,amount\n", "no rows"),
        ("id,code,amount\n1,a,\n", "no rows with every key"),
        (CLEAN.replace("code", "kode"), "no column is called 'code'; the columns are 'id', 'kode', 'note', 'amount'"),
        (CLEAN.replace("note", "code"), "2 columns are called 'code'"),
        (CLEAN + "\n1,a,b,many\n", "line 7: expected a number in the column 'amount', found 'many'"),
        (CLEAN + "1,a,b,inf\n", "line 6: expected a finite number"),
        (CLEAN + "1" * 5000 + "x,a,b,1\n", "at most 1,024 characters"),
        (CLEAN + "1,a,b\n", "line 6: expected 4 fields"),
        (CLEAN + "1,a,b,2,5\n", "line 6: expected 4 fields"),
        (CLEAN.replace(",b,", ',"b,'), "line 3: a quote is not closed"),
        (CLEAN.replace(",a,", ',"a,').replace(",c,", ',5" c,'), "line 2: a quote is not closed"),
        (CLEAN + '1,a,b,"2,5"\n', "line 6: expected one decimal mark"),
        ('id,code,amount\n1,a,"1,234"\n2,b,5\n', "line 2: expected no thousands separator"),
        ("id;code;amount\n1;a;5\n2;b;1.234\n", "line 3: expected no thousands separator"),
        (CLEAN.replace("w9", "wé").encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "`encoding='utf-16'`"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_tables_are_refused(text, message):
    with pytest.raises(sb.InputError, match=message):
        read(text)


def test_rows_are_counted_left_out_and_cancelled(caplog):
    assert entries(read(CLEAN, ["code"], None)) == {("NA",): 2, ("w9",): 1, ("w10",): 1}
    assert not caplog.records
    assert entries(read("id,code,amount\n1,a,2\n1,a,-2\n2,b,1\n3,,4\n4,d,\n")) == {("1", "a"): 0, ("2", "b"): 1}
    assert "left out 2 of 5 rows" in caplog.text


def test_the_flights_table_gives_the_flights_tensor(flights, caplog):
    x = sb.read(FLIGHTS_TABLE, modes="date,carrier,dest")
    assert is_same_tensor(x, flights) and x.labels["carrier"][:3] == ("9E", "AA", "AS")
    delays = sb.read(FLIGHTS_TABLE, modes=["hour", "origin"], value="dep_delay")
    expected = pd.read_csv(FLIGHTS_TABLE).dropna().groupby(["hour", "origin"]).dep_delay.sum()
    assert delays.values.tolist() == expected.tolist() and "left out 8,255 of 336,776 rows" in caplog.text


COLUMNS = {
    "id": ["007", "10", "007", "9", None],
    "code": ["NA", "w10", "NA", "w9", "x"],
    "amount": [1.5, -2, 1000, 0.25, 1],
}


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pa.table,
        pd.DataFrame,
        pl.DataFrame,
        pl.LazyFrame,
        lambda columns: pd.DataFrame(columns).astype({"code": "category", "id": object}).set_index("id"),
        lambda columns: pl.DataFrame(columns).cast({"code": pl.Categorical}),
        lambda columns: pa.concat_tables([pa.table(columns)[:2], pa.table(columns)[2:]]),
    ],
)
def test_tables_in_memory(make):
    assert entries(sb.from_table(make(COLUMNS), modes=["id", "Code"], value="amount")) == ENTRIES


def test_typed_columns_read_and_sort_as_people_expect():
    table = pd.DataFrame(
        {
            "day": pd.to_datetime(["2013-02-01", "2013-01-15", "2013-01-15", None]),
            "level": [10, -2.5, 9, np.nan],
            "size": pd.Categorical(["S", "L", "M", "S"], ["S", "M", "L", "XL"], ordered=True),
        }
    )
    labels = sb.from_table(table, table.columns).labels
    assert list(labels) == [("2013-01-15", "2013-02-01"), ("-2.5", "9", "10"), ("S", "M", "L")]


def test_labels_that_look_alike_are_one():
    x = read("id,code,amount\n1,Zu\u0308rich,2\n1,Z\u00fcrich,3\n")
    assert entries(x) == {("1", "Zu\u0308rich"): 5} and x.labels.index(1, "Z\u00fcrich") == 0


@pytest.mark.parametrize("name", ["t.parquet", "t.parquet.gz", "outer.parquet.gz", "t.tsv.gz"])
def test_parquet_and_gzip(name):
    parquet.write_table(pa.table(COLUMNS), "plain", compression="gzip")
    data = CLEAN.replace(",", "\t").encode() if "tsv" in name else Path("plain").read_bytes()
    data = data if name.startswith("t.parquet") else gzip.compress(data)
    assert entries(read(data, name=name)) == ENTRIES
    with pytest.raises(sb.InputError, match=name):
        read(data[:-9], name=name)


@pytest.mark.parametrize(
    "text", ['id,code,amount\n1,a,"1,234,567"\n1,a,"1,000"', "id;code;amount\n1;a;1.234.567\n1;a;1.000"]
)
def test_two_separators_in_one_value_show_what_they_are(text):
    assert read(text).values.tolist() == [1_235_567]


def test_times_periods_and_bins_are_labels_that_predict():
    times = pd.Series(pd.date_range("2020-01-31", periods=48, freq="h"))
    table = pd.DataFrame({"time": times, "month": times.dt.to_period("M"), "since": times - times[0]})
    table["bin"], table["zoned"] = pd.cut(range(48), [-1, 9, 50]), times.dt.tz_localize("Asia/Tokyo")
    x = sb.from_table(table, table.columns)
    assert x.labels["month"] == ("2020-01", "2020-02") and x.labels["bin"] == ("(-1, 9]", "(9, 50]")
    assert x.labels.box(time="2020-02-01")[0] == (24, 48) and x.labels.box(time=times[24])[0] == (24, 25)
    assert sb.Model([1], [np.ones((n, 1)) for n in x.shape], labels=x.labels).predict(table).shape == (48,)
    table[["month"]].to_parquet("t.parquet")
    with pytest.raises(sb.InputError, match="convert it to text"):
        sb.read("t.parquet", modes=["month"])


def test_a_table_without_modes_says_what_to_add():
    parquet.write_table(pa.table(COLUMNS), "t.parquet")
    for path in "t.parquet", FLIGHTS_TABLE:
        with pytest.raises(sb.InputError, match="`modes="):
            sb.read(path)
