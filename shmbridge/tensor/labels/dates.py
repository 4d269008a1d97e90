"""Read dates and times as people and spreadsheets write them, and put them in ISO 8601's form, which sorts.

This is the one place that parses them, for labels, bins and lists of missing cells alike.

A text such as 1/2/2013 can be read in several ways, so texts are read together: a *reading* is a function that turns a
text into ISO's form, and `readings` finds those that suit a whole column. In that form a day is 2013-07-31, a month is
2013-07, and a *clock*, which is a time of day, is 17:05:00 with perhaps an *offset* from UTC such as +01:00. A date
without a year begins with two dashes, as --07-31 does.
"""

import calendar
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime
from itertools import pairwise
from typing import NamedTuple

from shmbridge.errors import InputError

Reading = Callable[[str], str | None]  # it gives None for a text that it cannot read

ISO = re.compile(r"\d{4}-(W?\d\d|Q\d)\b|\d\d?:\d\d")  # how a month, day, week, quarter or clock in ISO's form begins
DIGIT = re.compile(r"\d")  # a label without one is a word, such as NA, unless it names a month or a weekday

# This pattern splits any text into a day and a clock, of which either may be empty. It is valid in Python and in Arrow.
DAY_AND_CLOCK = r"(?is)^(?P<day>.*?)(?:(?:^|[\s,]+(?:at |- )?|[t_:])(?P<clock>\d\d?(?::\d\d|\s?[ap]\.?m\b).*))?$"
_DAY_AND_CLOCK = re.compile(DAY_AND_CLOCK)

DOUBT = "do not show which number is the day, or which century is meant"  # messages say this of ambiguous dates

# The formats of `time.strptime` that are tried for a day, after its text has been tidied.
_DAY_FORMATS = (
    *("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%Y"),
    *("%Y/%m/%d", "%Y.%m.%d", "%Y %b %d", "%Y年%m月%d日", "%Y %b"),
    *("%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%b %Y", "%b %y", "%b %d", "%d %b", "%b", "%a"),
)
_ISO_FIELDS = {"%Y": "yY", "%m": "mb", "%d": "d", "%u": "a"}  # each field, with the letters of the codes that give it

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
# A name may be cut anywhere from its third letter on, as in Sept, but `time.strptime` knows only three letters.
_ABBREVIATIONS = {
    name[:length]: name[:3] for name in f"{_MONTHS} {_WEEKDAYS}".split() for length in range(3, len(name) + 1)
}

# These are found in the text of a day.
_WORD = re.compile(r"[-./]? ?([a-z]+)[-./]?")  # with the separators around it
_ORDINAL_ENDING = re.compile(r"(?<=\d)(st|nd|rd|th)\b( of\b)?")
_LEADING_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun) +")  # before a date, it adds nothing
_VERSION = re.compile(r"(?!.{8}$)\d\d?[.-]\d\d?[.-]\d\d")  # 1.2.10 is a version number, unlike 01.02.10

# These are found in the text of a clock.
_ZONE = r"z|utc|gmt|(?:utc|gmt)?(?:\+(?:0\d|1[0-4])|-(?:0\d|1[0-2]))(?::?[0-5]\d)?"
_CLOCK = re.compile(rf"(\d\d?)(:\d\d)?(?:(:\d\d)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)? ?({_ZONE})?(?: utc)?")
_FRACTION_OR_ZONE = re.compile(rf":\d\d([.,]\d| ?({_ZONE})$)", re.IGNORECASE)
_OFFSET = re.compile(r"[-+]\d\d:\d\d$")
_TIME_SPAN = re.compile(r"\d\d?:\d\d-(?P<last_hour>\d\d):\d\d")

_SAMPLE_SIZE = 9  # texts at most on which every format is tried: parsing is slow, and a majority of few will do
_LAST_YEAR = 2049  # the latest year that two digits may stand for, since data seldom lie far in the future
_USUAL_FIRST_YEAR = 69  # POSIX takes two digits from these on for the 1900s
_LEAP_YEAR = 2000  # dates without a year are parsed in this one, which has every day
_CACHE_SIZE = 1 << 16  # days or clocks whose ISO form is kept, since a column of times repeats both very often


def readings(texts: Sequence[str]) -> list[Reading]:
    """Return the ways to read most of the texts as dates, judged from a sample. 1/2/2013 alone has two.

    Texts in ISO's form need no reading, and get none, unless they have time zones or fractions of seconds, which do not
    sort as they are written.
    """
    dated = list(filter(DIGIT.search, texts)) or texts
    read_iso = functools.partial(in_iso, "%Y-%m-%d", 0)
    if all(map(_looks_like_iso, dated)):
        needs_reading = any(map(_FRACTION_OR_ZONE.search, dated)) and not _are_time_spans(dated)
        return [read_iso] if needs_reading and all(map(read_iso, dated)) else []
    if all(map(read_iso, dated)):  # every format would read these
        return [read_iso]
    sample = dated[:: math.ceil(len(dated) / _SAMPLE_SIZE)]
    found: list[Reading] = []
    for day_format in _DAY_FORMATS:
        readable = sum(1 for text in sample if in_iso(day_format, 0, text))
        if 2 * readable > len(sample):
            found += [functools.partial(in_iso, day_format, year) for year in _first_years(day_format, dated)]
    return found


def spellings_in_iso(texts: Sequence[str], example: str | None) -> list[tuple[str, ...]]:
    """Return the texts in ISO's form, once for each way to read all of them. If there is no such way, refuse them.

    If some of the ways read the `example` too, only those count.
    """
    possible = readings(texts) or [_unchanged_if_iso]
    if example:
        like_example = [reading for reading in possible if reading(example) and all(map(reading, texts))]
        possible = like_example or possible
    spellings = dict.fromkeys(tuple(map(reading, texts)) for reading in possible)
    complete = [tuple(filter(None, spelling)) for spelling in spellings if all(spelling)]
    if not complete:
        best = min(spellings, key=lambda spelling: spelling.count(None))
        raise _not_a_date(texts[best.index(None)])
    return complete


def only_spelling(texts: Sequence[str], spellings: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the only one of the `spellings` that `spellings_in_iso` found. If it found several, refuse the texts."""
    if len(spellings) > 1:
        first, second = spellings[:2]
        ambiguous = next(text for text, one, other in zip(texts, first, second, strict=True) if one != other)
        raise InputError(in_doubt(ambiguous))
    return spellings[0]


def days_meant(texts: Sequence[str], example: str | None) -> list[list[date]]:
    """Return the days that the texts stand for, once for each way to read them. A month stands for its first day."""
    if "" in texts:
        raise InputError("some of its times have no date")
    spellings = spellings_in_iso(texts, example)
    may_lack_year = any(spelling[0].startswith("--") for spelling in spellings)
    if may_lack_year and len(spellings) > 1:
        raise InputError(in_doubt(texts[0]))
    if may_lack_year:
        raise InputError(f"dates such as {texts[0]!r:.60} have no year")
    return [list(map(_as_day, spelling, texts)) for spelling in spellings]


def first_unambiguous_day(days: Iterable[str]) -> str | None:
    """Return the first of the days that is not in ISO's form and can be read in only one way, such as 7/31/2013.

    It serves as the example by which other days of its kind are read.
    """
    for day in days:
        if not ISO.match(day) and len({reading(day) for reading in readings([day])}) == 1:
            return day
    return None


def in_doubt(example: str) -> str:
    """Return the message for dates that can be read in several ways."""
    return f"dates such as {example!r:.80} {DOUBT}; write them as 2013-07-31"


def is_month(iso: str) -> bool:
    """Return whether a day or a month in ISO's form is a month."""
    return len(iso) == len("2013-07")


def first_and_last_minute(iso: str) -> tuple[str, str]:
    """Return when a day or a month in ISO's form begins and ends."""
    first_day = _as_day(iso, iso)
    last_day = first_day
    if is_month(iso):
        _, days_in_month = calendar.monthrange(first_day.year, first_day.month)
        last_day = first_day.replace(day=days_in_month)
    return f"{first_day} 00:00", f"{last_day} 23:59"


def seconds_of(clock: str) -> tuple[int, int, bool]:
    """Return the seconds from midnight to a clock's minute, its offset from UTC in seconds, and whether it names one.

    An empty clock is midnight.
    """
    iso = _clock_in_iso(clock or "00:00")
    if not iso or not _is_time_of_day(iso):
        raise InputError(f"{clock!r:.60} is not a time such as 17:05, 5:05 PM or 17:05+01:00")
    named_offset = offset(iso)
    return _seconds(iso), _offset_seconds(named_offset or "+00:00"), bool(named_offset)


def offset(iso: str) -> str:
    """Return the offset from UTC with which a time in ISO's form ends, such as -05:00, or else an empty text."""
    match = _OFFSET.search(iso)
    return match[0] if match else ""


def offset_in_iso(seconds: int) -> str:
    """Return an offset from UTC of so many seconds in the form -05:00."""
    hours, minutes = divmod(abs(seconds) // 60, 60)
    sign = "-" if seconds < 0 else "+"
    return f"{sign}{hours:02}:{minutes:02}"


def are_of_one_place(offsets: Iterable[str]) -> bool:
    """Return whether offsets such as -05:00 are within an hour of each other, as a zone's summer and winter are."""
    seconds = list(map(_offset_seconds, offsets))
    return max(seconds) - min(seconds) <= 3600


def instant(iso: str) -> str:
    """Return a time with an offset as the same instant in UTC, in a form that sorts. An invalid time stays as it is.

    Clocks without a day are all taken to be on one arbitrary day.
    """
    with_day = iso if " " in iso else f"2000-01-02 {iso}"
    try:
        moment = datetime.fromisoformat(with_day).astimezone(UTC)
    except (ValueError, OverflowError):
        return iso
    return moment.replace(tzinfo=None).isoformat(" ", "microseconds")


def _looks_like_iso(text: str) -> bool:
    """Return whether a text begins in ISO's form, and does not end in AM or PM."""
    return bool(ISO.match(text)) and text[-1] not in "Mm"


def _unchanged_if_iso(text: str) -> str | None:
    return text if ISO.match(text) else None


def _not_a_date(text: str) -> InputError:
    return InputError(f"{text!r:.80} is not a date, or not of the others' form; write them as 2013-07-31")


def _as_day(iso: str, text: str) -> date:
    """Return a day in ISO's form, or a month's first day, as a date. An error names the user's own `text`."""
    try:
        return datetime.strptime(iso, "%Y-%m" if is_month(iso) else "%Y-%m-%d").date()
    except ValueError:
        raise _not_a_date(text) from None


def _is_time_of_day(iso_clock: str) -> bool:
    """Return whether the numbers of a clock in ISO's form are in range. 24:00 and a leap second are allowed."""
    time_of_day = iso_clock[: len("17:05:00")]
    _, minutes, seconds = time_of_day.split(":")
    return time_of_day <= "24:00:00" and minutes <= "59" and seconds <= "60"


def _seconds(iso_clock: str) -> int:
    """Return the seconds in the hours and the minutes of a text that begins like 17:05."""
    return 3600 * int(iso_clock[:2]) + 60 * int(iso_clock[3:5])


def _offset_seconds(offset: str) -> int:
    seconds = _seconds(offset[1:])
    return -seconds if offset[0] == "-" else seconds


def _are_time_spans(texts: Sequence[str]) -> bool:
    """Return whether all of the texts are spans of time, such as 09:00-10:00.

    Clocks with offsets look the same, but the offsets of one place differ by an hour at most.
    """
    last_hours = []
    for text in texts:
        match = _TIME_SPAN.fullmatch(text)
        if not match:
            return False
        last_hours.append(int(match["last_hour"]))
    return max(last_hours) - min(last_hours) > 1


class _Gap(NamedTuple):
    """A _Gap is the stretch between one two-digit year that occurs and the next, on a circle of 100 years."""

    width: int
    year_before: int


def _first_years(day_format: str, texts: Sequence[str]) -> list[int]:
    """Return the years with which the century may begin that the texts' two-digit years lie in.

    It begins in the middle of the widest gap between the years that occur. If other gaps are more than half as wide,
    the two widest are both possible. But those that give the usual years, from 1969 to `_LAST_YEAR`, are preferred.
    """
    if "%y" not in day_format:
        return [0]
    isos = (in_iso(day_format, 0, text) or "" for text in texts)  # with the years 0000 to 0099
    years = sorted({int(iso[:4]) for iso in isos if re.match(r"00\d\d", iso)}) or [0]
    gaps = sorted(_Gap(following - year, year) for year, following in pairwise([*years, years[0] + 100]))
    wide = [gap for gap in gaps if 2 * gap.width > gaps[-1].width]
    usual = [
        gap for gap in wide if 2000 + gap.year_before <= _LAST_YEAR and gap.year_before + gap.width >= _USUAL_FIRST_YEAR
    ]
    first_years = []
    for gap in usual or wide[-2:]:
        latest_in_data = _LAST_YEAR - (_LAST_YEAR - gap.year_before) % 100
        last_of_century = latest_in_data + gap.width // 2
        first_years.append(last_of_century - 99)
    return first_years


def in_iso(day_format: str, first_year: int, text: str) -> str | None:
    """Return a day, a clock or both in ISO's form, or None if the text is none of these.

    The day is in `day_format`, or in ISO's form already. A two-digit year is one of the hundred from `first_year` on.
    """
    parts = _DAY_AND_CLOCK.match(text.strip())
    assert parts  # the pattern matches every text
    day, clock = parts["day"], parts["clock"]
    if not clock:
        return _day_in_iso(day_format, first_year, day)
    if not day:
        return _clock_in_iso(clock)
    iso_day = _day_in_iso(day_format, first_year, day)
    iso_clock = _clock_in_iso(clock)
    if iso_day is None or iso_clock is None:
        return None
    return f"{iso_day} {iso_clock}"


@functools.lru_cache(_CACHE_SIZE)
def _clock_in_iso(text: str) -> str | None:
    """Return a clock as 17:05:00, followed by any fraction of a second and any offset, or None if it is no clock."""
    clock = _CLOCK.fullmatch(" ".join(text.lower().split()))
    if not clock:
        return None
    hour, minutes, seconds, fraction, half_of_day, zone = clock.groups("")  # minutes and seconds have their colons
    hours = int(hour)
    if half_of_day:
        hours %= 12
    if half_of_day == "p":
        hours += 12
    iso = f"{hours:02}{minutes or ':00'}{seconds or ':00'}"
    if fraction.strip("0"):
        iso += "." + fraction.ljust(9, "0")
    if zone:
        sign = "-" if "-" in zone else "+"
        digits = "".join(filter(str.isdigit, zone)).ljust(4, "0")
        iso += f"{sign}{digits[:2]}:{digits[2:]}"
    return iso


@functools.lru_cache(_CACHE_SIZE)
def _day_in_iso(day_format: str, first_year: int, text: str) -> str | None:
    """Return a day in ISO's form, with only the fields that `day_format` has, or None if it is not in that format."""
    text = _normalised_day(text)
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return text
    if _VERSION.fullmatch(text):
        return None
    text = _with_short_names(text)
    iso_format = "-".join(field for field, letters in _ISO_FIELDS.items() if set(letters) & set(day_format))
    if "%Y" not in iso_format:
        text = f"{text} {_LEAP_YEAR}"
        day_format = f"{day_format} %Y"
        iso_format = f"--{iso_format}"  # the dashes keep a month from passing for a number
    try:
        iso = time.strftime(iso_format, time.strptime(text, day_format))
    except ValueError:
        return None
    if "%y" not in day_format:
        return iso
    year = first_year + (int(iso[:4]) - first_year) % 100
    return f"{year:04}{iso[4:]}"


def _normalised_day(text: str) -> str:
    """Return the text in lower case, with single blanks, and without commas or the endings of 1st and 2nd."""
    words = _ORDINAL_ENDING.sub("", text.lower()).replace(",", " ").split()
    return " ".join(words)


def _with_short_names(text: str) -> str:
    """Cut the names of months and weekdays to three letters between blanks, and drop a weekday before a date."""
    text = _WORD.sub(lambda word: f" {_ABBREVIATIONS.get(word[1], word[1])} ", text)
    return _LEADING_WEEKDAY.sub("", text.strip())
