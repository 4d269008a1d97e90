"""Dates and times as people and spreadsheets write them, put in ISO's form, which sorts.

This is the one place that parses them, for labels, bins and lists of missing cells alike.
"""

import calendar
import functools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime
from itertools import pairwise

from shmbridge.errors import InputError

ISO = re.compile(r"\d{4}-(W?\d\d|Q\d)\b|\d\d?:\d\d")  # how one begins
DIGIT = re.compile(r"\d")
# It matches every text, in Python and in Arrow. Either part may be empty.
DAY_AND_CLOCK = r"(?is)^(?P<day>.*?)(?:(?:^|[\s,]+(?:at |- )?|[t_:])(?P<clock>\d\d?(?::\d\d|\s?[ap]\.?m\b).*))?$"
DOUBT = "do not show which number is the day, or which century is meant"

Reading = Callable[[str], str | None]

_DAYS = (
    *("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%m/%Y"),
    *("%Y/%m/%d", "%Y.%m.%d", "%Y %b %d", "%Y年%m月%d日", "%Y %b"),
    *("%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%b %Y", "%b %y", "%b %d", "%d %b", "%b", "%a"),
)
_ISO_FIELDS = {"%Y": "yY", "%m": "mb", "%d": "d", "%u": "a"}  # and the codes that give each
_NAMES = "january february march april may june july august september october november december"
_NAMES += " monday tuesday wednesday thursday friday saturday sunday"
_SHORT = {name[:length]: name[:3] for name in _NAMES.split() for length in range(3, len(name) + 1)}
_NAME = re.compile(r"[-./]? ?([a-z]+)[-./]?")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b( of\b)?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun) +")  # before a date, it adds nothing
_VERSION = re.compile(r"(?!.{8}$)\d\d?[.-]\d\d?[.-]\d\d")  # 1.2.10, unlike 01.02.10
_ZONE = r"z|utc|gmt|(?:utc|gmt)?(?:\+(?:0\d|1[0-4])|-(?:0\d|1[0-2]))(?::?[0-5]\d)?"
_CLOCK = re.compile(rf"(\d\d?)(:\d\d)?(?:(:\d\d)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)? ?({_ZONE})?(?: utc)?")
_DAY_AND_CLOCK = re.compile(DAY_AND_CLOCK)
_UNSORTABLE = re.compile(rf":\d\d([.,]\d| ?({_ZONE})$)", re.IGNORECASE)
_OFFSET = re.compile(r"[-+]\d\d:\d\d$")
_SAMPLE = 9
_LAST_YEAR = 2049  # the latest that two digits stand for


def readings(texts: Sequence[str]) -> list[Reading]:
    """The ways to read most of them, as a sample shows. 1/2/2013 has two.

    ISO's own form needs none, unless it has time zones or parts of seconds, which do not sort as they are written.
    """
    dated, iso = list(filter(DIGIT.search, texts)) or texts, functools.partial(in_iso, "%Y-%m-%d", 0)
    if all(ISO.match(text) and text[-1] not in "Mm" for text in dated):
        needs_one = any(map(_UNSORTABLE.search, dated)) and not _are_spans(dated)
        return [iso] if needs_one and all(map(iso, dated)) else []
    if all(map(iso, dated)):  # every format would read these
        return [iso]
    sample = dated[:: -(-len(dated) // _SAMPLE)]
    days = [day for day in _DAYS if 2 * sum(bool(in_iso(day, 0, text)) for text in sample) > len(sample)]
    return [functools.partial(in_iso, day, year) for day in days for year in _first_years(day, dated)]


def only_spelling(texts: Sequence[str], spellings: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the one way to read the texts, of those that `spellings_in_iso` found. If there are more, refuse them."""
    first, *others = spellings
    if others:
        raise InputError(in_doubt(next(text for text, a, b in zip(texts, first, others[0], strict=True) if a != b)))
    return first


def spellings_in_iso(texts: Sequence[str], example: str | None) -> list[tuple[str, ...]]:
    """Return the texts in ISO's form, once for each way to read all of them. One that no way reads is refused.

    If some of the ways read the `example` too, only those count.
    """
    possible = readings(texts) or [_if_iso]
    like_example = [reading for reading in possible if example and reading(example) and all(map(reading, texts))]
    ways = dict.fromkeys(tuple(map(reading, texts)) for reading in like_example or possible)
    whole = [tuple(filter(None, way)) for way in ways if all(way)]
    if not whole:
        best = min(ways, key=lambda way: way.count(None))
        raise _no_date(texts[best.index(None)])
    return whole


def days_meant(texts: Sequence[str], example: str | None) -> list[list[date]]:
    """Return the days that the texts stand for, once for each way to read them. A month stands for its first day."""
    if "" in texts:
        raise InputError("some of its times have no date")
    ways = spellings_in_iso(texts, example)
    if any(way[0].startswith("--") for way in ways):
        raise InputError(in_doubt(texts[0]) if len(ways) > 1 else f"dates such as {texts[0]!r:.60} have no year")
    return [list(map(_as_day, way, texts)) for way in ways]


def telling_day(days: Iterable[str]) -> str | None:
    """Return a day, not in ISO's form, that can be read in only one way."""
    for day in days:
        if not ISO.match(day) and len({reading(day) for reading in readings([day])}) == 1:
            return day
    return None


def is_month(iso: str) -> bool:
    return len(iso) == len("2013-07")


def first_and_last_minute(iso: str) -> tuple[str, str]:
    """Return when a day or a month in ISO's form begins and ends."""
    first = _as_day(iso, iso)
    last = first.replace(day=calendar.monthrange(first.year, first.month)[1]) if is_month(iso) else first
    return f"{first} 00:00", f"{last} 23:59"


def seconds_of(clock: str) -> tuple[int, int, bool]:
    """Return the seconds from midnight to a clock's minute, its offset from UTC, and whether it names one."""
    iso = _clock_in_iso(clock or "00:00")
    if not iso or iso[:8] > "24:00:00" or iso[3:5] > "59" or iso[6:8] > "60":
        raise InputError(f"{clock!r:.60} is not a time such as 17:05, 5:05 PM or 17:05+01:00")
    return _seconds(iso), _offset_seconds(offset(iso) or "+00:00"), bool(offset(iso))


def in_doubt(example: str) -> str:
    """Return the message for dates that can be read in several ways."""
    return f"dates such as {example!r:.80} {DOUBT}; write them as 2013-07-31"


def offset_in_iso(seconds: int) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def are_of_one_place(offsets: Iterable[str]) -> bool:
    """Tell whether offsets such as -05:00 are within an hour of each other, as a zone's summer and winter are."""
    seconds = list(map(_offset_seconds, offsets))
    return max(seconds) - min(seconds) <= 3600


def offset(iso: str) -> str:
    return match[0] if (match := _OFFSET.search(iso)) else ""


def instant(iso: str) -> str:
    """A time with an offset, in UTC. Times without a day are taken on one day."""
    try:
        moment = datetime.fromisoformat(iso if " " in iso else f"2000-01-02 {iso}").astimezone(UTC)
    except (ValueError, OverflowError):
        return iso
    return moment.replace(tzinfo=None).isoformat(" ", "microseconds")


def _if_iso(text: str) -> str | None:
    return text if ISO.match(text) else None


def _no_date(text: str) -> InputError:
    return InputError(f"{text!r:.80} is not a date, or not of the others' form; write them as 2013-07-31")


def _as_day(iso: str, text: str) -> date:
    try:
        return datetime.strptime(iso, "%Y-%m" if is_month(iso) else "%Y-%m-%d").date()
    except ValueError:
        raise _no_date(text) from None


def _seconds(iso_clock: str) -> int:
    return 3600 * int(iso_clock[:2]) + 60 * int(iso_clock[3:5])


def _offset_seconds(offset: str) -> int:
    return -_seconds(offset[1:]) if offset[0] == "-" else _seconds(offset[1:])


def _are_spans(texts: Sequence[str]) -> bool:
    """Such as 09:00-10:00. Offsets look the same, but in one place they differ by an hour at most."""
    hours = [int(match[1]) for text in texts if (match := re.fullmatch(r"\d\d?:\d\d-(\d\d):\d\d", text))]
    return len(hours) == len(texts) and max(hours) - min(hours) > 1


def _first_years(day_format: str, texts: Sequence[str]) -> list[int]:
    """Where the hundred years begin that two digits stand for: in the widest gap between those that occur.

    Where another gap rivals it, there are two ways, unless one gives the usual years from 1969 on.
    """
    if "%y" not in day_format:
        return [0]
    isos = (in_iso(day_format, 0, text) or "" for text in texts)
    years = sorted({int(iso[:4]) for iso in isos if re.match(r"00\d\d", iso)}) or [0]
    gaps = sorted((after - year, year) for year, after in pairwise([*years, years[0] + 100]))
    rivals = [(width, latest) for width, latest in gaps if 2 * width > gaps[-1][0]]
    usual = [(width, latest) for width, latest in rivals if 2000 + latest <= _LAST_YEAR and latest + width >= 69]
    return [_LAST_YEAR - (_LAST_YEAR - latest) % 100 + width // 2 - 99 for width, latest in usual or rivals[-2:]]


def in_iso(day_format: str, first_year: int, text: str) -> str | None:
    """Return a date, a time or both in ISO's form, or None. Whatever the format, a day may also be ISO's."""
    parts = _DAY_AND_CLOCK.match(text.strip())
    assert parts
    day, clock = parts["day"], parts["clock"]
    if not clock:
        return _day_in_iso(day_format, first_year, day)
    if not day:
        return _clock_in_iso(clock)
    iso_day, iso_clock = _day_in_iso(day_format, first_year, day), _clock_in_iso(clock)
    return iso_day and iso_clock and f"{iso_day} {iso_clock}"


@functools.lru_cache(1 << 16)  # days share their times
def _clock_in_iso(text: str) -> str | None:
    clock = _CLOCK.fullmatch(" ".join(text.lower().split()))
    if not clock:
        return None
    hour, minutes, seconds, fraction, half, zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    iso = f"{hours:02}{minutes or ':00'}{seconds or ':00'}"
    if fraction.strip("0"):
        iso += f".{fraction:0<9}"
    if zone:
        digits = f"{''.join(filter(str.isdigit, zone)):0<4}"
        iso += f"{'-' if '-' in zone else '+'}{digits[:2]}:{digits[2:]}"
    return iso


@functools.lru_cache(1 << 16)  # times share their days
def _day_in_iso(day_format: str, first_year: int, text: str) -> str | None:
    text = " ".join(_ORDINAL.sub("", text.lower()).replace(",", " ").split())
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return text
    if _VERSION.fullmatch(text):
        return None
    text = _WEEKDAY.sub("", _NAME.sub(lambda word: f" {_SHORT.get(word[1], word[1])} ", text).strip())
    fields = "-".join(field for field, codes in _ISO_FIELDS.items() if set(codes) & set(day_format))
    if "%Y" not in fields:  # a leap year has every day, and the dashes keep a month from passing for a number
        text, day_format, fields = f"{text} 2000", f"{day_format} %Y", f"--{fields}"
    try:
        iso = time.strftime(fields, time.strptime(text, day_format))
    except ValueError:
        return None
    return f"{first_year + (int(iso[:4]) - first_year) % 100:04}{iso[4:]}" if "%y" in day_format else iso
