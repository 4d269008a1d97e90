from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest

import shmbridge as sb

RANDOM = np.random.default_rng(0)
TIMES = pd.Series(pd.Timestamp("2023-12-20") + pd.to_timedelta(RANDOM.integers(0, 120 * 1440, 300), "min"))


def counts(x):
    return dict(zip(x.labels[0], naive.dense(x).tolist(), strict=True))


def written(texts, **asked):
    Path("t.csv").write_text("\n".join(["when;n", *(f"{text};1" for text in texts)]))
    return sb.read("t.csv", **asked)


@pytest.mark.parametrize(
    ("width", "rule", "form"),
    [
        *[("day", "D", "%Y-%m-%d"), ("month", "MS", "%Y-%m"), ("year", "YS", "%Y"), ("week", "W-MON", "%Y-%m-%d")],
        *[("15min", "15min", "%Y-%m-%d %H:%M:%S"), ("6h", "6h", "%Y-%m-%d %H:%M:%S")],
    ],
)
def test_bins_that_run_on_are_those_of_pandas_with_the_empty_ones(width, rule, form):
    expected = pd.Series(1, TIMES).resample(rule, label="left", closed="left").sum()
    x = sb.from_table({"when": TIMES}, [f"when:{width}"])
    assert list(counts(x).items()) == list(zip(expected.index.strftime(form), expected, strict=True))


def test_bins_that_repeat_have_their_whole_cycle():
    x = sb.from_table({"when": TIMES[:3]}, ["when:weekday", "when:hour", "When:Minute"])
    assert x.shape == (7, 24, 60) and x.labels.names == ("when:weekday", "when:hour", "when:minute")
    assert x.labels[0][0] == "Mon" and all(x[time.weekday(), time.hour, time.minute] == 1 for time in TIMES[:3])


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.123456789Z",
        "%Y-%m-%d %H:%M +01:00",
        "%-m/%-d/%Y %-I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d %b %Y %H:%M:%S",
        None,
    ],
)
def test_times_as_text_or_as_unix_times(form, caplog):
    texts = TIMES.dt.strftime(form) if form else TIMES.astype("M8[ms]").astype(int)
    x, expected = (
        written([*texts, "", "NA"], modes="when:day,when:hour"),
        sb.from_table({"when": TIMES}, "when:day,when:hour"),
    )
    assert (
        x.labels == expected.labels and np.array_equal(x.coords, expected.coords) and "left out 2 of 302" in caplog.text
    )


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_dates_that_are_written_as_one_number(form):
    texts, expected = TIMES.dt.strftime(form), counts(sb.from_table({"when": TIMES}, "when:day"))
    assert counts(written(texts, modes="when:day")) == expected
    assert counts(sb.from_table({"when": texts.astype(int)}, "when:day")) == expected


def test_time_zones():
    utc = pd.Series(pd.to_datetime(["2024-03-30 23:30", "2024-03-31 01:30"]))  # Zurich's clocks go forward between
    aware, zurich = utc.dt.tz_localize("UTC").dt.tz_convert("Europe/Zurich"), {"timezone": "Europe/Zurich"}
    for x in (
        *(sb.from_table({"when": utc}, "when:hour", **zurich), sb.from_table({"when": aware}, "when:hour")),
        *(
            written(utc, modes="when:hour", **zurich),
            written(aware, modes="when:hour"),
            written(aware, modes="when:hour", **zurich),
        ),
    ):
        assert x.coords.tolist() == [[0, 3]]
    assert written(aware, modes="when:hour", timezone="UTC").coords.tolist() == [[1, 23]]
    assert written(["2024-03-30"], modes="when:day", timezone="America/Lima").labels[0] == ("2024-03-30",)
    assert written(["5:05 PM", "9:00 AM"], modes="when:hour").coords.tolist() == [[9, 17]]


def test_raw_times_get_a_suggestion(caplog):
    sb.from_table({"when": np.tile(pd.date_range("2024-01-01", periods=200, freq="h"), 3)}, ["when"])
    assert not caplog.text
    sb.from_table({"when": TIMES}, ["when"])
    assert "`modes='when:day,when:hour'`" in caplog.text


@pytest.mark.parametrize(
    ("texts", "asked", "message"),
    [
        (["1/2/2024", "1/3/2024"], {"modes": "when:day"}, "do not show which number is the day"),
        (["2024-01-02", "2024-02-30"], {"modes": "when:day"}, "2024-02-30"),
        (["17:05"], {"modes": "when:day"}, "no date"),
        (["20231350"], {"modes": "when:day"}, "neither a date"),
        (["1024-01-02", "2024-01-02"], {"modes": "when:15min"}, "over 1,000,000 bins"),
        (["2024-01-02"], {"modes": "when:fortnight"}, "a bin of times is minute"),
        (["2024-01-02"], {"modes": "when:day,when:day"}, "only one mode"),
        (["2024-01-02"], {"modes": "when:day", "timezone": "Mars/Base"}, "such as Europe/Zurich"),
        (["2024-01-02"], {"modes": "when", "timezone": "UTC"}, "no mode has one"),
    ],
)
def test_what_is_refused(texts, asked, message):
    with pytest.raises(sb.InputError, match=message):
        written(texts, **asked)
