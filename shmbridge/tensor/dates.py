"""Labels that are dates or times as spreadsheets write them, put in ISO's form, which sorts."""

import functools
import re
import time
from collections.abc import Callable, Sequence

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
_TIME = re.compile(r"(?:^| )(\d\d?)(?=:\d\d| ?[ap]m)(:\d\d)?(:\d\d(?:\.\d+)?)? ?([ap]m)?$")
_SAMPLE = 9


def readings(texts: Sequence[str]) -> list[Reading]:
    """The ways to read most of them, as a sample shows. ISO's own form needs none, and 1/2/2013 has two."""
    dated = list(filter(DIGIT.search, texts)) or texts
    if all(ISO.match(text) and text[-1] not in "Mm" for text in dated):
        return []
    if all(map(iso := functools.partial(_in_iso, "%Y-%m-%d"), dated)):  # every format would read these
        return [iso]
    sample = dated[:: -(-len(dated) // _SAMPLE)]
    every = (functools.partial(_in_iso, day) for day in _DAYS)
    return [reading for reading in every if 2 * sum(bool(reading(text)) for text in sample) > len(sample)]


def _in_iso(day_format: str, text: str) -> str | None:
    """Whatever the format, a day may also be ISO's, or absent before a time."""
    text = " ".join(text.lower().replace(",", "").split())
    if not (clock := _TIME.search(text)):
        return _day_in_iso(day_format, text)
    hour, minutes, seconds, half = clock.groups("")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    moment = f"{hours:02}{minutes or ':00'}{seconds or ':00'}"
    if not clock.start():
        return moment
    day = _day_in_iso(day_format, text[: clock.start()])
    return day and f"{day} {moment}"


@functools.lru_cache(1 << 16)  # times share their days
def _day_in_iso(day_format: str, text: str) -> str | None:
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return text
    if _VERSION.fullmatch(text):
        return None
    text = _WEEKDAY.sub("", _NAME.sub(lambda word: f" {_SHORT.get(word[1], word[1])} ", text).strip())
    fields = "-".join(field for field, codes in _ISO_FIELDS.items() if set(codes) & set(day_format))
    if "%Y" not in fields:  # a leap year has every day, and the dashes keep a month from passing for a number
        text, day_format, fields = f"{text} 2000", f"{day_format} %Y", f"--{fields}"
    try:
        return time.strftime(fields, time.strptime(text, day_format))
    except ValueError:
        return None
