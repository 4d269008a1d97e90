"""A column's times as a clock shows them, in seconds since 1970. pyarrow does the parsing and the time zones."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.tensor.labels import dates

_ZONE = r"(?:Z|[-+]\d\d(?::?\d\d)?)"
_DAY_AND_CLOCK = r"^(?P<day>.*?)[ T,]*(?P<clock>\d\d?(?::\d\d| ?[aApP][mM]).*)?$"


class NotIsoError(InputError):
    """Such text may still be read once all of it is known, by `in_iso`."""


def check_zone(zone: str) -> None:
    try:
        pc.local_timestamp(pa.array([0], pa.timestamp("s", zone)))
    except (pa.ArrowException, TypeError):
        raise InputError(f"`timezone` is a name such as Europe/Zurich, or +02:00; found {zone!r:.60}") from None


def unix_unit(largest: float) -> float | None:
    """The ticks in a second, if that is a time from 1990 to 2040."""
    return next((unit for unit in (1, 1e3, 1e6, 1e9) if 6.3e8 * unit < largest < 2.2e9 * unit), None)


def seconds_of(column: Any, zone: str | None) -> Any:
    """As an Arrow array. Times without a zone of their own count as UTC, and dates stay as they are."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.int64())
    if pa.types.is_date(column.type):
        column, zone = column.cast(pa.timestamp("ms")), None
    elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        column, zone = _from_numbers(column.cast(pa.float64(), safe=False), zone)
    elif not pa.types.is_timestamp(column.type):
        column, zone = _from_text(column, zone)
    if zone or column.type.tz:
        column = pc.local_timestamp(column.cast(pa.timestamp(column.type.unit, zone or column.type.tz)))
    ticks = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]
    return like(column, numbers_in(column.cast(pa.int64())) // ticks)


def numbers_in(column: Any) -> Any:
    """With 0 for a null."""
    return np.from_dlpack(column.fill_null(0) if column.null_count else column)  # to_numpy would load pandas


def like(column: Any, numbers: Any) -> Any:
    """With its nulls."""
    result = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
    return pc.if_else(column.is_valid(), result, None) if column.null_count else result


def _from_numbers(numbers: Any, zone: str | None) -> tuple[Any, str | None]:
    """2013073117 is an hour of 2013, although it is a Unix time of 2033 too."""
    numbers = pc.if_else(pc.is_finite(numbers), numbers, None)
    largest = pc.max(pc.abs(numbers)).as_py() or 1e9
    if re.fullmatch(r"(19|20)\d{6}(\d\d){0,3}", digits := f"{largest:.0f}"):
        with suppress(pa.ArrowInvalid):
            stamps = pc.multiply(numbers.cast(pa.int64()), 10 ** (14 - len(digits))).cast(pa.string())
            texts = pc.replace_substring_regex(stamps, "^(....)" + "(..)" * 5 + "$", r"\1-\2-\3 \4:\5:\6")
            return texts.cast(pa.timestamp("s")), zone if len(digits) > 8 else None
    if not (unit := unix_unit(largest)):
        raise InputError(f"{largest:.15g} is neither a date such as 2013-07-31, nor a Unix time from 1990 to 2040")
    return pc.floor(pc.divide(numbers, unit)).cast(pa.int64()).cast(pa.timestamp("s")), zone


def as_texts(column: Any) -> Any:
    """A word such as NA or Total is no time."""
    try:
        texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowException:
        raise InputError(f"it holds {column.type}, and not times") from None
    return pc.if_else(pc.match_substring_regex(texts, r"\d"), texts, None)


def _from_text(column: Any, zone: str | None) -> tuple[Any, str | None]:
    """And the zone that they are still to be moved to."""
    with suppress(pa.ArrowException):
        if not zone and pa.types.is_string(column.type):
            return column.cast(pa.timestamp("s")), None
    texts = pc.replace_substring_regex(as_texts(column), r"(:\d\d)[.,]\d+", r"\1")
    with suppress(pa.ArrowInvalid):
        return _from_numbers(texts.cast(pa.float64()), zone)
    texts = pc.replace_substring_regex(pc.replace_substring_regex(texts, " ?(UTC|GMT)$", "Z"), f" ({_ZONE})$", r"\1")
    if not (zone and pc.any(pc.match_substring(texts, ":")).as_py()):
        texts, kind, zone = pc.replace_substring_regex(texts, rf"(:\d\d){_ZONE}$", r"\1"), pa.timestamp("s"), None
    else:
        texts, kind = pc.replace_substring_regex(texts, r"^(.{10})$", r"\1 00:00"), pa.timestamp("s", "UTC")
        texts = pc.replace_substring_regex(texts, r"^(.{10}.[\d:]+)$", r"\1Z")
    try:
        return texts.cast(kind), zone
    except pa.ArrowInvalid as error:
        raise NotIsoError(
            f"{str(error).partition(': ')[2].partition(' as a')[0]:.80} is not a time like the others"
        ) from None


def in_iso(texts: Any, needs_day: bool) -> Any:
    """All of a column's times, as spreadsheets write them. Only the whole can show which number is the day."""
    parts = pc.extract_regex(as_texts(texts), _DAY_AND_CLOCK)
    days, clocks = (pc.dictionary_encode(pc.struct_field(parts, name)) for name in ("day", "clock"))
    typed = days.dictionary.to_pylist()
    if needs_day and "" in typed:
        raise InputError("some of its times have no date")
    ways = {tuple(map(reading, typed)) for reading in dates.readings(typed) or [str]} if needs_day else set()
    if len(whole := [way for way in ways if all(way)] if needs_day else [("1970-01-01",) * len(typed)]) != 1:
        cause = "do not show which number is the day, or which century" if whole else "are not all dates of one form"
        raise InputError(f"dates such as {typed[0]!r:.60} {cause}; write them as 2013-07-31")
    iso_days = pa.array([f"{day}-01"[:10] for day in whole[0]], pa.string()).take(days.indices)
    iso_clocks = [dates.in_iso("", 0, clock) or clock or "00:00" for clock in clocks.dictionary.to_pylist()]
    return pc.binary_join_element_wise(iso_days, pa.array(iso_clocks, pa.string()).take(clocks.indices), " ")
