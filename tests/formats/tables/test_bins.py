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
        "%d%b%Y:%H:%M:%S",
        "%Y-%m-%d_%H:%M:%S",
        "%Y-%m-%d %H:%M:%S+05:53",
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


DATE_FORMS = [
    *("%-m/%-d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%-m-%-d"),
    *("%d-%b-%Y", "%d%b%Y", "%d/%b/%Y", "%b %-d, %Y", "%B %-dth, %Y", "%A, %-d %B %Y", "%Y-%b-%d", "%Y年%-m月%-d日"),
]


@pytest.mark.parametrize("form", DATE_FORMS)
@pytest.mark.parametrize("width", ["day", "week", "month", "year", "weekday", "hour", "6h"])
def test_dates_without_a_time_in_every_bin(form, width):
    expected = sb.from_table({"when": TIMES.dt.date}, f"when:{width}")
    assert counts(written(TIMES.dt.strftime(form), modes=f"when:{width}")) == counts(expected)


@pytest.mark.parametrize("form", ["%Y-%m", "%m/%Y", "%b %Y", "%B %Y"])
def test_months_without_a_day(form):
    expected = sb.from_table({"when": TIMES}, "when:month")
    assert counts(written(TIMES.dt.strftime(form), modes="when:month")) == counts(expected)


def test_dates_in_doubt_will_do_where_every_reading_gives_the_same_bins():
    assert counts(written(["1/2/2024", "1/3/2024", "1/1/2025"], modes="when:year")) == {"2024": 2, "2025": 1}
    assert written(["1/2/2024 5:05 p.m.", "1/3/2024"], modes="when:hour").coords.tolist() == [[0, 17]]


def test_the_end_of_a_day_is_the_start_of_the_next():
    assert counts(written(["3/24/2023 24:00"], modes="when:day")) == {"2023-03-25": 1}


@pytest.mark.parametrize("zone", ["America/Chicago", "Europe/Zurich", "Australia/Lord_Howe"])
@pytest.mark.parametrize("is_asked", [True, False])
def test_bins_of_a_length_are_as_long_when_the_clocks_change(zone, is_asked):
    times = pd.date_range("2021-03-01", "2021-12-01", freq="15min", tz="UTC", inclusive="left")
    table = {"when": times.strftime("%Y-%m-%dT%H:%MZ") if is_asked else times.tz_convert(zone)}
    x = sb.from_table(table, "when:30min", timezone=zone if is_asked else None)
    assert naive.dense(x).tolist() == [2] * (len(times) // 2)
    starts = times[::2].tz_convert(zone)
    assert [label[:19] for label in x.labels[0]] == list(starts.strftime("%Y-%m-%d %H:%M:%S"))
    assert len(set(x.labels[0])) == len(starts)
    assert x.labels.is_ordered(0)


def test_the_hour_that_comes_twice_has_two_labels_with_offsets():
    x = written([f"2021-11-07T0{hour}:30Z" for hour in (5, 6, 7, 8)], modes="when:1h", timezone="America/Chicago")
    clocks = "00:00:00", "01:00:00-05:00", "01:00:00-06:00", "02:00:00"
    assert counts(x) == {f"2021-11-07 {clock}": 1 for clock in clocks}
    assert x.labels.box({"when:1h": "2021-11-07"}) == ((0, 4),)
    assert x.labels.box({"when:1h": ("2021-11-07 01:00-06:00", None)}) == ((2, 4),)
    assert sb.decompose(x, 1).to_pandas(0).index.hour.tolist() == [0, 1, 1, 2]


def test_a_bin_that_holds_the_change_of_the_clocks_stays_one():
    times = pd.date_range("2021-11-07", periods=13, freq="h", tz="America/Chicago")
    assert counts(sb.from_table({"when": times}, "when:6h")) == {"2021-11-07 00:00:00": 7, "2021-11-07 06:00:00": 6}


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
        (["3/24/2023", "2/30/2023", "3/25/2023"], {"modes": "when:day"}, "'2/30/2023' is not a date"),
        (["3/24/2023 25:00"], {"modes": "when:day"}, "'25:00' is not a time"),
        (["Jul 13", "Jul 14"], {"modes": "when:month"}, "do not show which number is the day"),
        (["2024-Q1"], {"modes": "when:year"}, "'2024-Q1' is not a date"),
        (["shop 7"], {"modes": "when:hour"}, "'shop 7' is not a date"),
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


@pytest.mark.parametrize("zone", [None, "America/Chicago"])
@pytest.mark.parametrize("endings", [["Z"], [".250Z"], ["+05:30", "-08:00", "Z"], [".5+01:00"], [".123456"]])
def test_arrow_reads_times_with_offsets_and_fractions_as_the_general_parser_does(endings, zone, monkeypatch):
    texts = [f"{time:%Y-%m-%dT%H:%M}:59{endings[row % len(endings)]}" for row, time in enumerate(TIMES)]
    texts[5] = ""
    asked = {"modes": ["when:6h", "when:hour"], "timezone": zone}
    by_arrow = written(texts, **asked)
    monkeypatch.setattr("shmbridge.formats.tables.times._try_cast", lambda texts, arrow_type: None)
    in_general = written(texts, **asked)
    assert by_arrow.labels == in_general.labels
    np.testing.assert_array_equal(naive.dense(by_arrow), naive.dense(in_general))
