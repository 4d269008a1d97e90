"""Tables of measurements: a cell's rows can be averaged, and a cell without rows is not taken for a zero."""

import logging
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
from helpers import SHMBRIDGE, in_process, mpiexec, served

import shmbridge as sb

MODES = "country,year"
BOTH_SETTINGS = "`missing='unlisted'`.*`missing='none'`"


def lives():
    """Return a table of rank one that is far from zero, and the tenth of its rows that the second table lacks."""
    random = np.random.default_rng(0)
    whole = pd.DataFrame([(f"c{c}", 2000 + y) for c in range(20) for y in range(10)], columns=["country", "year"])
    whole["age"] = np.outer(random.uniform(55, 80, 20), np.linspace(1, 1.1, 10)).ravel()
    gone = whole.sample(20, random_state=0)
    return whole, whole.drop(gone.index), gone


WHOLE, GAPPY, GONE = lives()


def fills_the_gaps(model):
    return model.predict(GONE) == pytest.approx(GONE.age.to_numpy(), rel=0.01)


@pytest.mark.parametrize(
    "fit",
    [{}, {"loss": "huber:1"}, {"method": "tucker"}, {"stream": "year"}, {"center": "year"}, {"procs": 2}],
    ids=str,
)
def test_zeros_far_outside_the_values_are_refused(fit):
    with pytest.raises(sb.InputError, match=f"no row for 20 of its 200 cells.*{BOTH_SETTINGS}"):
        sb.decompose(sb.from_table(GAPPY, MODES, "age"), 1, **fit)


def test_either_setting_settles_it():
    x = sb.from_table(GAPPY, MODES, "age")
    assert fills_the_gaps(sb.decompose(x, 1, missing="unlisted"))
    assert fills_the_gaps(sb.decompose(x, 1, missing=GONE))
    for model in (
        sb.decompose(x, 1, missing="none"),
        sb.decompose(sb.from_table(GAPPY, MODES, "age", aggregate="sum"), 1),
    ):
        assert model.fit == pytest.approx(naive.fit(x, model))


def test_cells_that_are_held_out_do_not_settle_it():
    with pytest.raises(sb.InputError, match=r"no row for 20 of.*`aggregate='mean'`.*`aggregate='sum'`"):
        sb.decompose(sb.from_table(GAPPY, MODES, "age"), 1, missing=GAPPY[:30])
    assert fills_the_gaps(sb.decompose(sb.from_table(GAPPY, MODES, "age", aggregate="mean"), 1, missing=GAPPY[::9]))


@pytest.mark.parametrize("aggregate", [None, "mean"])
@pytest.mark.parametrize("fit", [{}, {"method": "tucker"}, {"stream": "year"}], ids=str)
def test_a_table_with_every_row_needs_no_setting(aggregate, fit):
    assert fills_the_gaps(sb.decompose(sb.from_table(WHOLE, MODES, "age", aggregate=aggregate), 1, **fit))


@pytest.mark.parametrize(
    ("draw", "unlisted"),
    [
        (lambda random: np.ones(180), "zeros"),
        (lambda random: np.full(180, 0.1), "zeros"),
        (lambda random: 1 + (random.random(180) < 0.05), "zeros"),
        (lambda random: random.integers(4, 6, 180), "zeros"),
        (lambda random: random.poisson(400, 180), "zeros"),
        (lambda random: random.lognormal(3, 1, 180), "zeros"),
        (lambda random: random.normal(0, 1, 180), "zeros"),
        (lambda random: random.normal(-30, 2, 180), "in doubt"),
        (lambda random: random.normal(1013, 8, 180).round(), "in doubt"),
        (lambda random: random.normal(7e-9, 1e-10, 180), "in doubt"),
    ],
)
def test_counts_and_amounts_keep_their_zeros(draw, unlisted):
    assert sb.from_table(GAPPY.assign(age=draw(np.random.default_rng(0))), MODES, "age").unlisted == unlisted


def test_a_few_counts_that_happen_to_be_close_keep_their_zeros():
    assert sb.from_table({"a": [0, 0, 1], "b": [0, 1, 0], "n": [48, 52, 55]}, "a,b", "n").unlisted == "zeros"


@pytest.mark.parametrize("stray", [999, -999, 0])
def test_one_stray_value_does_not_bring_zero_near(stray):
    assert sb.from_table(GAPPY.assign(age=[stray, *GAPPY.age[1:]]), MODES, "age").unlisted == "in doubt"


def test_values_are_judged_within_their_slices():
    sizes = GAPPY.age * 2.0 ** GAPPY.country.str[1:].astype(int)
    assert sb.from_table(GAPPY.assign(age=sizes), MODES, "age").unlisted == "in doubt"


def test_zeros_that_may_be_gaps_in_measurements_are_counted_in_a_message(caplog):
    sb.from_table(GAPPY.assign(age=np.random.default_rng(0).normal(0, 1, 180)), MODES, "age")
    assert "20 of 200 cells have no row, and are zeros" in caplog.text


def test_new_data_are_judged_although_the_model_had_missing_cells():
    model = sb.decompose(sb.from_table(WHOLE.assign(age=[np.nan, *WHOLE.age[1:]]), MODES, "age"), 1)
    with pytest.raises(sb.InputError, match=BOTH_SETTINGS):
        model.transform(sb.from_table(GAPPY, MODES, "age"), "year")
    model = sb.decompose(sb.from_table(GAPPY, MODES, "age", aggregate="mean"), 1)
    with pytest.raises(sb.InputError, match="no row for 20"):
        model.transform(sb.from_table(GAPPY, MODES, "age"), "year", missing=GAPPY[:1])


def test_new_data_are_scored_as_means_if_the_model_is_of_means():
    half_hours().to_csv("t.csv", index=False)
    table = "t.csv", "--modes", "t:day,t:hour,site", "--value", "celsius"
    in_process("run", *table, "--aggregate", "mean", "--rank", 1, "-o", "model.npz")
    score = "score", "model.npz", *table, "--mode", "t:hour"
    assert in_process(*score) == in_process(*score, "--aggregate", "mean") != in_process(*score, "--aggregate", "sum")


def test_a_loss_for_counts_keeps_the_zeros(caplog):
    x = sb.from_table(GAPPY, MODES, "age")
    assert sb.decompose(x, 1, loss="poisson").total() == pytest.approx(GAPPY.age.sum())
    assert "zero lies far outside" in caplog.text


def test_new_data_are_judged_like_those_of_the_fit():
    year = sb.from_table(GAPPY[GAPPY.year == GONE.year.iloc[0]], MODES, "age")
    model = sb.decompose(sb.from_table(WHOLE, MODES, "age"), 1)
    with pytest.raises(sb.InputError, match=BOTH_SETTINGS):
        model.transform(year, "year")
    with pytest.raises(sb.InputError, match=BOTH_SETTINGS):
        sb.diagnose(model, sb.from_table(GAPPY, MODES, "age"))
    of_means = sb.decompose(sb.from_table(GAPPY, MODES, "age", aggregate="mean"), 1)
    assert of_means.transform(year, "year").predict(GONE[:1]) == pytest.approx(GONE.age.iloc[0], rel=0.01)


@pytest.mark.parametrize("name", ["x.npz", "x.tns", "x.bin"])
@pytest.mark.parametrize("aggregate", [None, "mean"])
def test_files_keep_what_the_unlisted_cells_are(name, aggregate):
    x = sb.from_table(GAPPY, MODES, "age", aggregate=aggregate)
    sb.write(x, name)
    assert sb.read(name).unlisted == x.unlisted == ("unknown" if aggregate else "in doubt")


def test_the_bridge_keeps_it_too(processes):
    with served(processes, 2) as fit:
        with pytest.raises(sb.InputError, match="no row for 20"):
            fit(sb.from_table(GAPPY, MODES, "age"), {"parts": 2}, rank=1)
        assert fills_the_gaps(fit(sb.from_table(GAPPY, MODES, "age", aggregate="mean"), {}, rank=1))
    GAPPY.to_parquet("t.parquet", row_group_size=50)
    table = "t.parquet", "--modes", MODES, "--value", "age", "--rank", 1
    refusal = processes.run(*SHMBRIDGE, "run", *table, status=2).stderr
    assert "--missing unlisted" in refusal and "--missing none" in refusal
    processes.start(*mpiexec(2), *SHMBRIDGE, "publish", *table, "--meta", "x.meta", "--once")
    processes.run(*SHMBRIDGE, "consume", "x.meta", "--missing", "unlisted", "-o", "model.npz")
    assert fills_the_gaps(sb.load_model("model.npz"))
    processes[-2].finish(0)


def half_hours():
    random = np.random.default_rng(1)
    times = pd.date_range("2024-01-01", periods=96, freq="30min")
    table = pd.DataFrame({"t": times.repeat(2), "site": ["a", "b"] * 96, "celsius": random.normal(3, 5, 192)})
    return table.sample(150, random_state=0)


def test_means_are_those_of_pandas_and_other_cells_are_unknown(caplog):
    caplog.set_level(logging.INFO)
    table = half_hours()
    expected = table.groupby([table.t.dt.floor("h"), "site"]).celsius.mean()
    x = sb.from_table(table, "t:1h,site", "celsius", aggregate="mean")
    assert x.values == pytest.approx(expected.to_numpy())
    assert f"averaged 150 rows into {len(expected)} cells" in caplog.text
    table.to_csv("t.csv", index=False)
    described = in_process("info", "t.csv", "--modes", "t:1h,site", "--value", "celsius", "--aggregate", "mean")
    assert f"{96 - len(expected)} cells" in described


def test_a_row_without_a_value_is_no_part_of_a_mean():
    Path("t.csv").write_text("k,v\na,1\na,NA\na,2\nb,0\nb,4\nTotal,7\n")
    assert sb.read("t.csv", modes="k", value="v", aggregate="mean").values.tolist() == [1.5, 2]


def test_adding_rows_up_is_said_unless_it_was_asked_for(caplog):
    x = sb.from_table(half_hours(), "t:1h,site", "celsius", aggregate="sum")
    assert not caplog.text
    sb.from_table(half_hours(), "t:1h,site", "celsius")
    assert f"added 150 rows into {x.nnz} cells" in caplog.text and "`aggregate='mean'`" in caplog.text


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"modes": "k", "aggregate": "mean"}, "a mean needs a column"),
        ({"modes": "k", "value": "v", "aggregate": "median"}, "is sum or mean"),
        ({"aggregate": "mean"}, "needs `modes`"),
    ],
)
def test_what_is_refused(asked, message):
    Path("t.csv").write_text("k,v\na,1\n")
    with pytest.raises(sb.InputError, match=message):
        sb.read("t.csv", **asked)
