"""A label that occurs only in rows without a value is part of the tensor, and its slice is unknown."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shmbridge as sb
from shmbridge.formats.tables import valueless
from shmbridge.formats.tables.unknown_slices import without_unknown_slices

ROWS = "1,a,4 / 1,b,2 / 2,a,5"


def read(rows, modes="day,shop", **options):
    Path("t.csv").write_text(f"day,shop,v / {rows}".replace(" / ", "\n"))
    return sb.read("t.csv", modes=modes, value="v", **options)


def missing(x):
    return {" ".join(x.labels.text(*each) for each in enumerate(cell)) for cell in x.missing_cells.T}


@pytest.mark.parametrize(
    ("more", "options", "shape", "cells"),
    [
        ("9,b,NA", {}, (3, 2), {"9 a", "9 b"}),
        ("9,c,NA", {}, (3, 3), {"9 a", "9 b", "9 c", "1 c", "2 c"}),
        ("9,b,NA", {"aggregate": "mean"}, (3, 2), {"9 b"}),
        ("9,b,NA", {"missing": "none"}, (2, 2), set()),
        ("9,, / ,, / Source: shops,,", {}, (2, 2), set()),
        ("Total,Total,NA / 9,All,", {}, (2, 2), set()),
        ("All days,x,11 / All days,a,NA", {}, (2, 2), set()),
        ("1,Total Recall,NA", {}, (2, 3), {"1 Total Recall", "2 Total Recall"}),
    ],
)
def test_which_labels_such_rows_add(more, options, shape, cells):
    x = read(f"{ROWS} / {more}", **options)
    assert x.shape == shape
    assert missing(x) == cells


def test_empty_bins_are_zeros_only_between_values():
    x = read("2024-01-01,a,1 / 2024-01-03,a,2 / 2024-01-04,a,NA / 2024-01-05,a,3 / 2024-01-07,a,NA", "day:day,shop")
    assert missing(x) == {"2024-01-04 a", "2024-01-06 a", "2024-01-07 a"}
    assert missing(read("2024-01-01,a,1 / 2024-01-04,a,NA", "day:weekday,shop")) == {"Thu a"}


def test_slices_that_are_too_large_to_list_lack_only_their_rows(monkeypatch, caplog):
    monkeypatch.setattr(valueless, "SPARE_CELLS", 0)
    assert missing(read(f"{ROWS} / 9,c,NA")) == {"9 c"}
    assert "too many cells to list" in caplog.text


def test_unknown_slices_can_be_taken_out_unless_other_cells_are_missing():
    x = without_unknown_slices(read(f"0,c,NA / {ROWS}"))
    plain = read(ROWS)
    assert x.labels == plain.labels
    assert np.array_equal(x.coords, plain.coords)
    assert not x.missing_cells.size
    gappy = read(f"0,c,NA / {ROWS} / 2,b,NA")
    assert without_unknown_slices(gappy) is gappy


def test_an_afternoon_without_values_is_predicted(caplog):
    table = pd.DataFrame(product(range(1, 6), range(1, 7)), columns=["day", "hour"])
    table["v"] = table.day * table.hour * 1.1
    model = sb.decompose(sb.from_table(table[table.day < 5], ["day", "hour"], "v"), 1)
    table.loc[table.hour > 3, "v"] = np.nan
    today = model.transform(sb.from_table(table[table.day == 5], ["day", "hour"], "v"), "day")
    assert today.predict(day=5, hour=6) == pytest.approx(33, rel=0.01)
    assert "are zeros" not in caplog.text
