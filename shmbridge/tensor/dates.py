"""Labels that are dates or times as spreadsheets write them, in ISO's form, which sorts."""

import functools
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

ISO = re.compile(r"\d{4}-(W?\d\d|Q\d)\b|\d\d?:\d\d")  # how one begins
DIGIT = re.compile(r"\d")

Reading = Callable[[str], str | None]

# With points or dashes, a year has four digits: 1.2.10 is a version.
_IN_NUMBERS = "%m/%d/%Y|%d/%m/%Y|%Y/%m/%d|%m/%d/%y|%d/%m/%y|%y/%m/%d|%d.%m.%Y|%d-%m-%Y|%m-%d-%Y|%Y-%m-%d|%m/%Y"
_IN_WORDS = "%d-%b-%y|%d-%b-%Y|%d %b %Y|%b %d %Y|%b-%y|%b %Y|%b|%a"
_DAYS = "|".join([_IN_NUMBERS, _IN_WORDS, _IN_WORDS.replace("%b", "%B").replace("%a", "%A"), ""]).split("|")
_FIELDS = {"%Y": "yY", "%m": "mbB", "%d": "d", "%u": "aA"}  # of ISO's form, and the codes that give them
_TIME = re.compile(r"(?:^| )(\d\d?)(?=:\d\d| ?[AP]M)(:\d\d)?(:\d\d(?:\.\d+)?)? ?([AP]M)?$", re.IGNORECASE)


def readings(texts: Sequence[str]) -> list[Reading]:
    """Each distinct way to read them all, but for words such as NA. ISO's own form needs none; 1/2/2013 has two."""
    texts = list(filter(DIGIT.search, texts)) or texts
    if not texts or (ISO.match(texts[0]) and texts[0][-1] not in "Mm"):
        return []
    found = {}
    for reading in (functools.partial(_in_iso, day) for day in _DAYS):
        if all(map(reading, texts)):
            found[tuple(map(reading, texts))] = reading
    return list(found.values())


def orders(texts: Sequence[str]) -> set[tuple[str, ...]]:
    """The texts in time's order, and then any words, by each of their `readings`."""
    keys = ([reading(text) or "~" for text in texts] for reading in readings(texts))
    return {tuple(text for _, text in sorted(zip(each, texts, strict=True))) for each in keys}


def _in_iso(day_format: str, text: str) -> str | None:
    text = " ".join(text.replace(",", "").split())
    if not (clock := _TIME.search(text)):
        return _day_in_iso(day_format, text)
    if (day := _day_in_iso(day_format, text[: clock.start()])) is None:
        return None
    hour, minutes, seconds, half = clock.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    return f"{day} {hours:02}{minutes or ':00'}{seconds}".lstrip()


@functools.lru_cache(1 << 16)  # times share their days
def _day_in_iso(day_format: str, text: str) -> str | None:
    with suppress(ValueError):
        fields = (field for field, codes in _FIELDS.items() if set(codes) & set(day_format))
        lead = "--" * (day_format.lower() in ("%a", "%b"))  # so that a name does not pass for a number
        return time.strftime(lead + "-".join(fields), time.strptime(text, day_format))
    return None
