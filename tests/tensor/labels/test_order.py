from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import shmbridge as sb
from shmbridge.tensor.models.alignment import aligned

MOMENTS = [datetime(2012, 11, 3) + timedelta(hours=37 * step) for step in range(400)]


def labels_of(texts):
    return sb.from_table({"when": np.random.default_rng(0).permutation(texts).tolist()}, ["when"]).labels


@pytest.mark.parametrize(
    "form",
    [
        *("%-m/%-d/%Y", "%d/%m/%Y", "%-m/%-d/%y", "%Y/%m/%d", "%d.%m.%Y", "%d-%m-%Y"),
        *("%d.%m.%y", "%-d-%b-%y", "%-d %B %Y", "%b %-d, %Y", "%A, %B %-d, %Y"),
        *("%-m/%-d/%Y %-H:%M", "%-m/%-d/%Y, %-I:%M:%S\u202f%p", "%Y-%m-%d %I:%M %p"),
    ],
)
@pytest.mark.parametrize("more", [[], ["missing", "Unknown"]])
def test_dates_as_spreadsheets_write_them_are_like_iso_dates(form, more, caplog):
    texts = [moment.strftime(form) for moment in MOMENTS]
    labels = labels_of(texts + more)
    assert labels[0] == (*texts, *more)
    assert labels.is_ordered(0)
    assert "order" not in caplog.text

    summer = [place for place, moment in enumerate(MOMENTS) if date(2013, 7, 1) <= moment.date() <= date(2013, 9, 30)]
    ends = [datetime(2013, 7, 1).strftime(form), datetime(2013, 9, 30, 23).strftime(form)]
    for first, last in ends, ("2013-07", "2013-09"), (date(2013, 7, 1), date(2013, 9, 30)):
        assert labels.box(when=(first, last))[0] == (summer[0], summer[-1] + 1)
    assert labels.box(when=MOMENTS[9].date())[0] == (9, 10)


@pytest.mark.parametrize(
    "texts",
    [
        ["Nov-98", "Dec-99", "Jan-00"],
        ["29-Feb", "1-Jul", "7-Jul", "2-Aug"],
        ["Jan", "Feb.", "June", "Sept", "NA", "unknown"],
        ["12/31/2012", "2013-08-02", "9/1/2013", "10/1/2013", "1/1/2014"],
        ["2013-07-31", "2013-07-31 11:05 AM", "2013-07-31 5:05 PM"],
        ["November 2012", "May 2013"],
        ["Feb", "APR", "dec"],
        ["Monday", "Friday", "Sunday"],
        ["12 AM", "9:30 am", "12:15 PM", "1PM"],
        ["11/1/2012", "12/1/2012", "1/1/2013"],  # months or days, in one order
        ["-3", "-2.5", "0.25", "0.5", "NA"],
        ["1.2.10", "1.2.11", "1.3.10"],
        [f"15-Jun-{year}" for year in range(65, 73)],
        [f"6/15/{year % 100:02}" for year in range(1931, 2021)],
        ["01:30-04:00", "01:15-05:00"],
        ["2013-11-03T01:30:00-04:00", "2013-11-03T01:15:00-05:00", "2013-11-03T06:20:00Z", "2013-11-03 02:00:00-05"],
        ["11/3/2013 1:30 AM -0400", "11/3/2013 1:15 AM -0500", "11/13/2013 1:15 AM -0500"],
        ["12:00:00", "12:00:00.25", "12:00:00.5", "12:00:01"],
        ["06:00-09:00", "09:00-12:00", "12:00-15:00", "23:00-00:00"],  # spans of time, and no offsets
        ["-2,5", "1,25", "1,5", "10", "NA"],
        ["999.5", "1,000", "12,000"],
        ["999", "1.000,5", "1.000.000"],
        ["\u22121", "0.25", "0.5"],
        ["1.25 mg", "1.5 mg", "10 mg"],
        ["-$5", "$1.25", "$1.5"],
        ["v1.9", "v1.10"],
        ["1.2", "1.2.1", "1.9", "1.10", "1.11"],
        ["1.1.", "1.2.", "1.10."],
        ["15-Jun-71", "15-Jun-72", "15-Jun-23", "15-Jun-24"],
        ["08:00-12:00", "09:00-10:00", "10:00-11:00"],
        ["2013-11-03", "2013-11-03T01:15:00+09:00"],
        ["1.25", "1.5", "10", "<0.5"],
        ["1", "2", "2a", "10"],
        ["Ann", "Bob", "Jan", "Kim", "May"],
    ],
)
def test_natural_orders(texts, caplog):
    for rows in texts, texts[::-1]:
        assert sb.from_table({"when": rows}, ["when"]).labels[0] == tuple(texts)
        assert not caplog.records


def test_a_number_does_not_find_a_weekday():
    with pytest.raises(sb.InputError, match="no single label '1'"):
        labels_of(["Sun", "Mon", "Tue"]).box(when=(1, 2))


def test_a_row_that_is_left_out_has_no_say_in_the_order():
    table = {"day": ["1/13/2014", "2/1/2013", "Total 2013", "3/1/2013"], "count": [1, 2, None, None]}
    assert sb.from_table(table, ["day"], "count").labels[0] == ("2/1/2013", "3/1/2013", "1/13/2014")


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["1/2/2013", "2/1/2013", "3/1/2013"], "do not show which number is the day"),
        (["Jul-01", "Jul-07", "Aug-03"], "do not show which number is the day"),
        (["15-Jun-65", "15-Jun-20"], "which century"),
        (["2013-01-01 10:00", "2013-01-01 11:00+05:00", "2013-01-01 12:00Z"], "'2013-01-01 10:00' has no offset"),
        (["500", "1,000", "1,500"], "may mark decimals or thousands"),
        (["1/31/2013", "1/1/2014", "2/30/2013"], "'2/30/2013' is not a date like the others"),
    ],
)
def test_dates_in_doubt_get_a_message_and_give_no_range(texts, cause, caplog):
    labels = labels_of(texts)
    assert cause in caplog.text
    assert not labels.is_ordered(0)
    assert labels.box(when=texts[1]).cells == 1
    with pytest.raises(sb.InputError, match=cause):
        labels.box(when=(texts[0], texts[1]))


def test_an_end_that_could_be_two_days_is_refused():
    labels = labels_of([f"{month}/1/2013" for month in range(1, 13)])
    assert labels.box(when=("2/1/2013", "3/1/2013")) == ((1, 3),)
    with pytest.raises(sb.InputError, match="no single label '3/5/2013'"):
        labels.box(when=("2/1/2013", "3/5/2013"))


def test_an_order_that_was_chosen_settles_the_doubt():
    labels = sb.Labels((62,), {"day": [f"{day:02}/{month:02}/13" for month in (7, 8) for day in range(1, 32)]})
    assert labels.box(day=("05/07/13", "09/07/13")) == labels.box(day=("2013-07-05", "2013-07-09")) == ((4, 9),)


@pytest.mark.parametrize("form", ["2013-07-{}", "7/{}/2013", "2013/07/{}"])
def test_a_day_stands_for_its_times_even_beside_a_bare_midnight(form):
    day = form.format(31)
    labels = labels_of([form.format(30), day, f"{day} 02:00", f"{day} 13:00"])
    assert labels.box(when=day) == labels.box(when=(day, day)) == ((1, 4),)
    assert labels.index(0, day) == 1


def test_other_ways_to_write_a_label_or_its_start():
    labels = labels_of(["2013/06/30 2:00", "2013/07/01 2:00", "2013/08/01 0:00", "2013/09/01 2:00"])
    assert labels.box(when=("2013/07", "2013/08")) == ((1, 3),)
    assert [labels.index(0, moment) for moment in (np.datetime64("2013-07-01T02:00:00"), date(2013, 8, 1))] == [1, 2]


def test_ranges_of_two_digit_years_and_of_decimal_commas():
    years = labels_of([f"15-Jun-{year}" for year in range(65, 73)])
    assert years.box(when=("15-Jun-67", "15-Jun-70")) == years.box(when=("1967", "1970-12-31")) == ((2, 6),)
    assert years.box(when=("1-Jan-60", "1966-06-15")) == ((0, 2),)
    doses = labels_of(["1", "1,25", "1,5", "1,75", "2"])
    assert doses.box(when=("1,1", "1,5")) == doses.box(when=(1.1, 1.6)) == ((1, 3),)
    assert doses.is_ordered(0)


@pytest.mark.parametrize("typed", [True, False])
def test_ranges_across_the_night_when_the_clocks_go_back(typed):
    times = pd.date_range("2013-11-02", "2013-11-05", freq="15min", tz="America/New_York", inclusive="left")
    labels = sb.from_table({"when": times[::-1] if typed else [t.isoformat() for t in times[::-1]]}, ["when"]).labels
    assert pd.to_datetime(labels[0], utc=True).tolist() == times.tolist()
    assert labels.is_ordered(0)
    assert labels.box(when="2013-11-03") == ((96, 196),)
    assert labels.box(when=("2013-11-03T01:30-04:00", "2013-11-03T06:15Z")) == ((102, 106),)
    with pytest.raises(sb.InputError, match="no single label"):  # which came twice
        labels.box(when=("2013-11-03 01:30", "2013-11-04"))


def test_the_start_of_a_time_with_an_offset_ends_a_range():
    labels = labels_of([f"2013-11-03T0{hour}:00:00Z" for hour in range(9)])
    assert labels.box(when=("2013-11-03T02", "2013-11-03T05")) == ((2, 6),)


def test_a_guess_finds_its_dates_once_a_later_one_shows_how_to_read_them():
    def model_of(days):
        rows = {"day": [f"{day:02}/02/2020" for day in days] * 2, "shop": ["a"] * len(days) + ["b"] * len(days)}
        labels = sb.from_table(rows, ["day", "shop"]).labels
        return sb.Model([1.0], [np.array(days, float)[:, None], np.ones((2, 1))], labels=labels)

    in_doubt, certain = model_of([1, 2, 3]), model_of([2, 3, 13])
    assert aligned(in_doubt, certain.labels).factors[0].ravel().tolist() == [2, 3, 2]  # the new day has the mean
    assert sb.match_score(in_doubt, certain) == pytest.approx(1)
