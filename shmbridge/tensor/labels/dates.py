"""Labels that are dates or times as spreadsheets write them, put in ISO's form, which sorts."""

import functools
import re
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import pairwise

ISO = re.compile(r"\d{4}-(W?\d\d|Q\d)\b|\d\d?:\d\d")  # how one begins
DIGIT = re.compile(r"\d")

Reading = Callable[[str], str | None]

_DAYS = (
    *("%m/%d/%Y", "%d/%m/%Y", "%Y/%m/%d", "%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%m/%d/%y", "%d/%m/%y", "%y/%m/%d", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %Y", "%b %y", "%b %d", "%d %b", "%b", "%a"),
)
_ISO_FIELDS = {"%Y": "yY", "%m": "mb", "%d": "d", "%u": "a"}  # and the codes that give each
_NAMES = "january february march april may june july august september october november december"
_NAMES += " monday tuesday wednesday thursday friday saturday sunday"
_SHORT = {name[:length]: name[:3] for name in _NAMES.split() for length in range(3, len(name) + 1)}
_NAME = re.compile(r"[-.]?([a-z]+)[-.]?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun) +")  # before a date, it adds nothing
_VERSION = re.compile(r"(?!.{8}$)\d\d?[.-]\d\d?[.-]\d\d")  # 1.2.10, unlike 01.02.10
_ZONE = r"z|utc|gmt|(?:utc|gmt)?(?:\+(?:0\d|1[0-4])|-(?:0\d|1[0-2]))(?::?(?:00|30|45))?"
_TIME = re.compile(rf"(?:^| |(?<=\d)t)(\d\d?)(?=:\d\d| ?[ap]m)(:\d\d)?(?:(:\d\d)(?:\.(\d+))?)? ?([ap]m)? ?({_ZONE})?$")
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


def offset(iso: str) -> str:
    return match[0] if (match := _OFFSET.search(iso)) else ""


def instant(iso: str) -> str:
    """A time with an offset, in UTC. Times without a day are taken on one day."""
    try:
        moment = datetime.fromisoformat(iso if " " in iso else f"2000-01-02 {iso}").astimezone(UTC)
    except (ValueError, OverflowError):
        return iso
    return moment.replace(tzinfo=None).isoformat(" ", "microseconds")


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
    """Whatever the format, a day may also be ISO's, or absent before a time."""
    text = " ".join(re.sub(r"(:\d\d:\d\d),(?=\d)", r"\1.", text.lower()).replace(",", "").split())
    if not (clock := _TIME.search(text)):
        return _day_in_iso(day_format, first_year, text)
    hour, minutes, seconds, fraction, half, zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    moment = f"{hours:02}{minutes or ':00'}{seconds or ':00'}" + f".{fraction:0<9}" * bool(fraction.strip("0"))
    if zone:
        digits = f"{''.join(filter(str.isdigit, zone)):0<4}"
        moment += f"{'-' if '-' in zone else '+'}{digits[:2]}:{digits[2:]}"
    if not clock.start():
        return moment
    day = _day_in_iso(day_format, first_year, text[: clock.start()])
    return day and f"{day} {moment}"


@functools.lru_cache(1 << 16)  # times share their days
def _day_in_iso(day_format: str, first_year: int, text: str) -> str | None:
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
