"""A long column is looked up by its distinct values, which gives what looking up each row would."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import random_model

import shmbridge as sb
from shmbridge.formats.tables import mode_columns

LABELS = {"who": ["a", "b", "None"], "size": [1, 2, 10], "day": ["2021-03-01", "2021-03-02"]}
ROWS = pd.DataFrame(
    {
        "who": ["b", "new", None, "a", "b", "a"],
        "size": [10, 2, None, 1, 10, 7],
        "day": pd.to_datetime(["2021-03-02", "2021-03-01", "2021-03-01", None, "2021-03-02", "2021-03-09"]),
    }
)
TABLES = {
    "pandas": ROWS,
    "another index": ROWS.set_axis(range(9, 3, -1)),
    "index levels": ROWS.set_index(["who", "size"]),
    "categories": ROWS.astype({"who": "category", "size": "Int64"}),
    "objects": ROWS.assign(who=pd.Series(["b", 5, None, np.nan, "b", "a"], dtype=object)),
    "two kinds of null": ROWS.assign(who=pd.Series(["b", "a", np.nan, None, "b", "a"], dtype=object)),
    "Arrow": pa.concat_tables([pa.table(ROWS)] * 2),
    "Polars": pl.from_pandas(ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_predictions_do_not_depend_on_the_length_of_the_table(name, monkeypatch):
    plain = random_model((3, 3, 2), 2)
    model = sb.Model(plain.weights, plain.factors, labels=LABELS)
    row_by_row = model.predict(TABLES[name])
    monkeypatch.setattr(mode_columns, "LONG_COLUMN", 1)
    np.testing.assert_array_equal(model.predict(TABLES[name]), row_by_row)


def test_integers_keep_their_shape_and_the_first_wrong_one_is_named():
    assert sb.Labels((3,), [[5, 1, 3]]).indices(0, np.array([[3, 5], [9, 3]])).tolist() == [[2, 0], [3, 2]]
    with pytest.raises(sb.InputError, match="'9'"):
        sb.Labels((3,)).indices(0, np.array([1, 9, 7]))
