"""The table that a tensor came from also names its cells, for predictions and for missing cells."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import in_process

import shmbridge as sb
from shmbridge.formats.missing.setting import as_missing
from shmbridge.tensor.missing import Marked

ZONE = "America/Chicago"
RANDOM = np.random.default_rng(0)
TIMES = pd.Timestamp("2021-11-05") + pd.to_timedelta(RANDOM.integers(0, 12 * 1440, 600), "min")
TRIPS = pd.DataFrame({"t": TIMES, "site": RANDOM.choice(["a", "b"], 600), "note": "x"})
LOCAL = TIMES.tz_localize("UTC").tz_convert(ZONE)
FORMS = {
    "pandas": lambda: TRIPS,
    "index": lambda: TRIPS.set_index(["t", "site"]),
    "aware": lambda: TRIPS.assign(t=LOCAL),
    "text": lambda: TRIPS.assign(t=TIMES.strftime("%-m/%-d/%Y %-I:%M %p"), site=" " + TRIPS.site),
    "unix": lambda: TRIPS.assign(t=TIMES.astype("M8[s]").astype(int)),
    "lazy": lambda: pl.from_pandas(TRIPS).lazy(),
    "arrow": lambda: pa.Table.from_pandas(TRIPS),
}


def marked(given, labels):
    cells = np.indices(labels.shape).reshape(len(labels), -1)
    return cells[:, Marked(as_missing(given, labels), labels.shape).contains(cells)].T.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_a_model_predicts_the_table_that_it_came_from(form):
    table = FORMS[form]()
    model = sb.decompose(sb.from_table(table, "t:day,t:hour,site", timezone=ZONE), 2)
    cells = (LOCAL.date - LOCAL.date.min()).astype("m8[D]").astype(int), LOCAL.hour, 1 * (TRIPS.site == "b")
    assert model.predict(table) == pytest.approx(model.predict(cells))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("modes", ["t:day,t:hour,site", "t:30min,site", "t:week,t:weekday,site"])
def test_a_table_marks_the_cells_of_its_rows(form, modes):
    table = FORMS[form]()
    x = sb.from_table(table, modes, timezone=ZONE)
    assert marked(table, x.labels) == x.coords.T.tolist()


def test_keywords_take_times_too(caplog):
    model = sb.decompose(sb.from_table(TRIPS, "t:day,t:hour,site"), 2)
    assert model.predict(t="2021-11-06 17:05", site="b") == model.predict([1, 17, 1])
    assert model.predict(t=np.datetime64("2021-11-06T17:05"), site="b") == model.predict([1, 17, 1])
    assert model.predict(t=TIMES[:6].to_numpy().reshape(2, 3), site="b").shape == (2, 3)
    assert model.predict({"t:day": ["Nov 6, 2021"], "t:hour": [17], "site": ["b"]}) == model.predict([1, 17, 1])
    assert not caplog.text
    with pytest.raises(sb.InputError, match="do not show which number is the day"):
        model.predict(t="11/6/2021 17:05", site="b")
    with pytest.raises(sb.InputError, match="no mode is called 'time'"):
        model.predict(time="2021-11-06", site="b")


@pytest.mark.parametrize("fit", [{}, {"procs": 2}, {"stream": "t:day"}], ids=str)
@pytest.mark.parametrize("name", ["x.npz", "x.tns"])
def test_the_time_zone_stays_with_the_labels(name, fit):
    sb.write(sb.from_table(TRIPS, "t:day,t:hour,site", timezone=ZONE), name)
    sb.save_model(sb.decompose(sb.read(name), 2, **fit), "model.npz")
    model = sb.load_model("model.npz")
    for labels in model.labels, model.transform(sb.read(name), "t:day").labels:
        assert labels.timekeeping["t:hour"].zone == ZONE


def test_the_zone_of_the_timestamps_is_kept_and_plain_times_are_then_local():
    model = sb.decompose(sb.from_table(TRIPS.assign(t=LOCAL), "t:day,t:hour,site"), 2)
    expected = model.predict(TRIPS.assign(t=LOCAL))
    utc, plain = LOCAL.tz_convert("UTC"), LOCAL.tz_localize(None)
    for times in utc, utc.strftime("%Y-%m-%dT%H:%MZ"), plain, plain.strftime("%d %b %Y %H:%M"):
        assert np.array_equal(model.predict(TRIPS.assign(t=times)), expected)


@pytest.mark.parametrize(("zone", "warnings"), [(ZONE, 0), ("Asia/Tokyo", 2), (None, 2)])
def test_new_data_in_the_bins_of_another_clock_get_a_warning(zone, warnings, caplog):
    model = sb.decompose(sb.from_table(TRIPS, "t:day,t:hour,site", timezone=ZONE), 2, stream="t:day")
    later = sb.from_table(TRIPS.assign(t=TIMES + pd.Timedelta(days=30)), "t:day,t:hour,site", timezone=zone)
    model.transform(later, "t:day")
    sb.decompose(later, init=model, stream="t:day")
    assert caplog.text.count(f"use `timezone='{ZONE}'`") == warnings


@pytest.mark.parametrize("form", ["%-m/%-d/%Y", "%d/%m/%Y"])
def test_dates_in_doubt_are_read_as_the_table_had_them(form):
    table = TRIPS.assign(t=TIMES.strftime(form))
    sb.save_model(sb.decompose(sb.from_table(table, "t:day,site"), 1), "model.npz")
    model, rows = sb.load_model("model.npz"), table[(TIMES.day == 7) & (table.site == "b")]
    assert model.predict(rows) == pytest.approx(model.predict([2, 1]))
    assert marked(rows, model.labels) == marked(rows.rename(columns={"t": "t:day"}), model.labels) == [[2, 1]]


@pytest.mark.parametrize("day", [date(2021, 11, 9), pd.Timestamp("2021-11-09"), "2021-11-09", 20211109], ids=repr)
def test_a_day_of_any_type_marks_all_of_its_bins(day):
    labels = sb.from_table(TRIPS, "t:day,t:hour").labels
    assert marked(pd.DataFrame({"t": [day]}), labels) == [[4, hour] for hour in range(24)]


def test_midnights_that_may_be_days_or_times_in_utc_are_refused():
    labels = sb.from_table(TRIPS, "t:1h", timezone=ZONE).labels
    with pytest.raises(sb.InputError, match="all midnights"):
        marked(pd.DataFrame({"t": [pd.Timestamp("2021-11-09")]}), labels)


def test_new_data_are_scored_by_the_clock_of_the_model():
    TRIPS.to_csv("t.csv", index=False)
    table = "t.csv", "--modes", "t:day,t:hour,site"
    in_process("run", *table, "--timezone", ZONE, "--rank", 2, "-o", "model.npz")
    score = "score", "model.npz", *table, "--mode", "t:day"
    assert in_process(*score) == in_process(*score, "--timezone", ZONE) != in_process(*score, "--timezone", "UTC")


@pytest.mark.parametrize(
    ("modes", "field", "count"),
    [
        ("t:day,t:hour", "11/13/2021", 24),
        ("t:day,t:hour", "11/13/2021 5:05 PM", 1),
        ("t:day,t:hour", "11/9/2021..11/13/2021", 5 * 24),
        ("t:day,t:hour", "Nov 2021", 13 * 24),
        ("t:1h", "2021-11-07", 25),
        ("t:1h", "2021-11-07 05:30..2021-11-07 08:30", 4),
        ("t:week", "2021-11-10", 1),
        ("t:week", "2021-11", 3),
        ("t:5h", "2021-11-10", 6),
        ("t:1h", "1636500000", 1),
    ],
)
def test_a_file_gives_times_under_the_name_of_their_column(modes, field, count):
    Path("gaps.csv").write_text(f"t\n{field}\n")
    assert len(marked("gaps.csv", sb.from_table(TRIPS, modes, timezone=ZONE).labels)) == count


def test_a_range_of_times_that_is_no_box_is_refused():
    Path("gaps.csv").write_text("t\n2021-11-07 22:00..2021-11-08 03:00\n")
    with pytest.raises(sb.InputError, match="not a box in 't:hour'"):
        marked("gaps.csv", sb.from_table(TRIPS, "t:day,t:hour").labels)


def test_a_table_of_missing_cells_may_be_empty_or_have_rows_without_a_cell(caplog):
    labels = sb.from_table(TRIPS, "t:day,site").labels
    assert marked(TRIPS[:0], labels) == []
    assert len(marked(pd.DataFrame({"site": ["a", "z", None]}), labels)) == 12
    assert "row 1: site has no single label 'z'" in caplog.text
    with pytest.raises(sb.InputError, match="row 0: site has no single label 'z'"):
        marked(pd.DataFrame({"site": ["z"]}), labels)
    with pytest.raises(sb.InputError, match="no mode is called 'place'"):
        marked(TRIPS.rename(columns={"site": "place"}), labels)


def test_a_mode_goes_by_its_name_too():
    labels = sb.from_table(TRIPS, "t:day,site").labels
    assert labels.index("site", "b") == labels.find("site", "b") == labels.span("site", "b", None)[0] == 1
    assert labels.text("t:day", labels.index("t:day", "11/13/2021")) == "2021-11-13"


def test_a_plot_shows_the_scores_of_a_stream_by_their_dates():
    figure = sb.decompose(sb.from_table(TRIPS, "t:day,site"), 1, stream="t:day").plot()
    (axes,) = (axes for axes in figure.axes if "surprising" in axes.get_title())
    assert axes.lines[-1].get_xdata()[0] == np.datetime64("2021-11-05")
