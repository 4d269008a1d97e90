"""A table that is read in many small batches gives what it gives in one."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import is_same_tensor
from pyarrow import parquet

import shmbridge as sb
from shmbridge.formats.tables import table, tally
from shmbridge.formats.tables.files import columnar, delimited
from shmbridge.formats.text import blocks

ROWS = [f"c{n % 7},i{n % 5},note {n},{n % 4 - 1}" for n in range(300)]
TOTAL = sum(n % 4 - 1 for n in range(300))


def in_small_batches(monkeypatch, size=64, rows=8):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    monkeypatch.setattr(delimited, "BATCH_BYTES", size)
    for module in tally, table, columnar:
        monkeypatch.setattr(module, "BATCH_ROWS", rows)


def outcome(caplog, path, **asked):
    caplog.clear()
    try:
        x = sb.read(path, **asked)
    except sb.InputError as error:
        return str(error)
    return x.labels, x.coords.tolist(), x.values.tolist(), x.missing_cells.tolist(), caplog.messages


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ([], ["c9,i1,,NA", ",i1,,3", "# a note", "city,item,note,v", 'c1,i1,"two\n' + "long lines\n" * 9 + '",2']),
        ([], [f"Total,Total,,{TOTAL}"]),
        ([], [f"c1,i1,Grand Total,{TOTAL}"]),
        ([], [f"c{k},All,,{sum(n % 4 - 1 for n in range(k, 300, 7))}" for k in range(7)]),
        (["c1,i1,,1.500"], ['c1,i1,,"2,25"']),
        (['c1,i1,,"1,500"'], ['c1,i1,,"1,200.5"']),
        (['c1,i1,,"1,500"'], []),
        (["c1,i1,,1.25"], ['c1,i1,,"2,25"']),
        ([], ["c1,i1,,many"]),
        ([], ["c1,i1"]),
    ],
)
def test_text(first, last, monkeypatch, caplog):
    Path("t.csv").write_text("\n".join(["city,item,note,v", *first, *ROWS, *last]))
    whole = outcome(caplog, "t.csv", modes="city,item", value="v")
    in_small_batches(monkeypatch)
    assert outcome(caplog, "t.csv", modes="city,item", value="v") == whole


def test_a_days_place_may_show_only_in_the_last_batch(monkeypatch):
    in_small_batches(monkeypatch)
    Path("t.csv").write_text("when,n\n" + "1/2/2024 10:00,1\n" * 50 + "13/2/2024 10:00,1\n")
    assert sb.read("t.csv", modes="when:day").labels[0][::12] == ("2024-02-01", "2024-02-13")


def test_columnar_files_and_frames(monkeypatch):
    random = np.random.default_rng(0)
    sizes = pa.DictionaryArray.from_arrays(random.integers(3, size=500), ["S", "M", "L"], ordered=True)
    rows = pa.table(
        {"size": sizes, "shop": random.choice(["a", "b", None], 500), "v": random.choice([1, 2, np.nan], 500)}
    )
    parquet.write_table(rows, "t.parquet", row_group_size=70)
    whole = sb.from_table(rows, ["size", "shop"], "v")
    in_small_batches(monkeypatch)
    for x in sb.from_table(rows, ["size", "shop"], "v"), sb.read("t.parquet", modes="size,shop", value="v"):
        assert is_same_tensor(x, whole) and x.labels == whole.labels and x.labels[0] == ("S", "M", "L")


def test_memory_follows_the_tensor(monkeypatch):
    in_small_batches(monkeypatch, 1 << 16, 1 << 12)
    Path("t.csv").write_text("\n".join(["city,item,note,v", *ROWS * 1500]))
    tracemalloc.start()
    x, peak = sb.read("t.csv", modes="city,item", value="v"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.values.sum() == 1500 * TOTAL and peak < Path("t.csv").stat().st_size / 4


@pytest.mark.parametrize("seed", range(12))
def test_bins_zones_spellings_and_means_together_are_those_of_pandas(seed, monkeypatch):
    random = np.random.default_rng(seed)
    times = pd.Timestamp("2021-10-25") + pd.to_timedelta(np.sort(random.integers(0, 20 * 1440, 200)), "min")
    form = random.choice(["%m/%d/%Y %H:%M", "%d.%m.%Y %H:%M:%S", "%Y-%m-%dT%H:%MZ", "%b %d %Y %I:%M %p"])
    texts = np.where(np.arange(200) < random.integers(60), times.strftime("%Y-%m-%d %H:%M"), times.strftime(str(form)))
    rows = pd.DataFrame({"t": texts, "site": random.choice(["a", "b"], 200), "v": random.normal(size=200)})
    rows.to_csv("t.csv", index=False)
    zone, aggregate = random.choice(["UTC", "Europe/Zurich", "America/Chicago"]), random.choice(["sum", "mean"])
    in_small_batches(monkeypatch, size=512)
    x = sb.read("t.csv", modes="t:day,site", value="v", aggregate=str(aggregate), timezone=str(zone))
    days = times.tz_localize("UTC").tz_convert(str(zone)).strftime("%Y-%m-%d")
    expected = rows.groupby([days, rows.site]).v.agg(aggregate)
    assert [(x.labels.text(0, day), x.labels.text(1, site)) for day, site in x.coords.T] == list(expected.index)
    assert x.values == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize("name", ["year", "YEAR", "année"])
def test_a_repeated_header_is_found_in_a_column_of_numbers(name):
    Path("t.csv").write_text(f"{name},v\n2001,1\n{name.title()},v\n2002,2\n")
    assert sb.read("t.csv", modes=[name], value="v").labels[0] == ("2001", "2002")
