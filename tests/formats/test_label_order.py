from datetime import date, datetime, timedelta

import numpy as np
import pytest

import shmbridge as sb

MOMENTS = [datetime(2012, 11, 3) + timedelta(hours=37 * step) for step in range(400)]


def labels_of(texts):
    return sb.from_table({"when": np.random.default_rng(0).permutation(texts).tolist()}, ["when"]).labels


@pytest.mark.parametrize(
    "form",
    [
        *("%-m/%-d/%Y", "%d/%m/%Y", "%-m/%-d/%y", "%Y/%m/%d", "%d.%m.%Y", "%d-%m-%Y"),
        *("%-d-%b-%y", "%-d %B %Y", "%b %-d, %Y"),
        *("%-m/%-d/%Y %-H:%M", "%-m/%-d/%Y, %-I:%M:%S\u202f%p", "%Y-%m-%d %I:%M %p"),
    ],
)
@pytest.mark.parametrize("more", [[], ["NA"]])
def test_dates_as_spreadsheets_write_them_are_like_iso_dates(form, more, caplog):
    texts = [moment.strftime(form) for moment in MOMENTS]
    labels = labels_of(texts + more)
    assert labels[0] == (*texts, *more) and labels.is_ordered(0) and not caplog.records

    summer = [place for place, moment in enumerate(MOMENTS) if date(2013, 7, 1) <= moment.date() <= date(2013, 9, 30)]
    ends = [datetime(2013, 7, 1).strftime(form), datetime(2013, 9, 30, 23).strftime(form)]
    for first, last in ends, ("2013-07", "2013-09"), (date(2013, 7, 1), date(2013, 9, 30)):
        assert labels.box(when=(first, last))[0] == (summer[0], summer[-1] + 1)
    assert labels.box(when=MOMENTS[9].date())[0] == (9, 10)


@pytest.mark.parametrize(
    "texts",
    [
        ["Nov-12", "Dec-12", "Jan-13"],
        ["November 2012", "May 2013"],
        ["Feb", "APR", "dec"],
        ["Monday", "Friday", "Sunday"],
        ["12 AM", "9:30 am", "12:15 PM", "1PM"],
        ["11/1/2012", "12/1/2012", "1/1/2013"],  # months or days, in one order
        ["-3", "-2.5", "0.25", "0.5", "NA"],
        ["1.2.10", "1.2.11", "1.3.10"],
        ["Apple", "Jan", "May"],
    ],
)
def test_natural_orders(texts, caplog):
    assert labels_of(texts)[0] == tuple(texts) and not caplog.records


def test_a_number_does_not_find_a_weekday():
    with pytest.raises(sb.InputError, match="no single label '1'"):
        labels_of(["Sun", "Mon", "Tue"]).box(when=(1, 2))


def test_a_row_that_is_left_out_has_no_say_in_the_order():
    table = {"day": ["1/13/2014", "2/1/2013", "Total 2013"], "count": [1, 2, None]}
    assert sb.from_table(table, ["day"], "count").labels[0] == ("2/1/2013", "1/13/2014")


def test_dates_in_doubt_get_a_message_and_give_no_range(caplog):
    labels = labels_of(["1/2/2013", "2/1/2013", "3/1/2013"])
    assert "do not show which number is the day" in caplog.text and not labels.is_ordered(0)
    assert labels.box(when="2/1/2013")[0] == (1, 2)
    with pytest.raises(sb.InputError, match="which number is the day"):
        labels.box(when=("1/2/2013", "3/1/2013"))
