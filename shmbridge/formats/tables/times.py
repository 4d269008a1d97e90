"""A column's times as seconds since 1970. `dates` reads those that are text, and pyarrow knows the time zones."""

import re
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.timekeeping import Timekeeping

Numbers = NDArray[np.int64]

DAY = 86_400  # seconds
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
_PIECE = 1 << 15  # texts that are searched at once for a telling day, which is usually among the first
_UNMOVED = Timekeeping()
_EPOCH = date(1970, 1, 1)


class Times(NamedTuple):
    """The times of a column's rows. A row without one has zeros."""

    clocks: Numbers  # as the clock shows them
    instants: Numbers  # in UTC where that is known, which tells apart the times that a zone's clock shows twice
    are_given: NDArray[np.bool_]


def check_zone(zone: str) -> None:
    try:
        pc.local_timestamp(pa.array([0], pa.timestamp("s", zone)))
    except (pa.ArrowException, TypeError):
        raise InputError(f"`timezone` is a name such as Europe/Zurich, or +02:00; found {zone!r:.60}") from None


def unix_ticks_per_second(largest: float) -> float | None:
    """Return the ticks in a second, if `largest` is a Unix time from 1990 to 2040."""
    return next((ticks for ticks in _TICKS.values() if 6.3e8 * ticks < largest < 2.2e9 * ticks), None)


def clocks_at(instants: Numbers, zone: str) -> Numbers:
    """Return what the clock of `zone` shows at these instants."""
    return _numbers(pc.local_timestamp(in_arrow(instants, pa.timestamp("s", zone))))


def instants_at(clocks: Numbers, zone: str) -> tuple[Numbers, Numbers]:
    """Return the first and the last instant at which the clock of `zone` shows each time, or jumps over it."""
    encoded = pc.dictionary_encode(in_arrow(clocks, pa.timestamp("s")))  # the starts of bins repeat
    first = pc.assume_timezone(encoded.dictionary, zone, ambiguous="earliest", nonexistent="latest")
    last = pc.assume_timezone(encoded.dictionary, zone, ambiguous="latest", nonexistent="latest")
    return _numbers(first.take(encoded.indices)), _numbers(last.take(encoded.indices))


def in_arrow(numbers: Numbers, kind: Any) -> Any:
    """Wrap the numbers as an Arrow array. `pa.array` would load pandas."""
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(np.ascontiguousarray(numbers))])


def speaks_for_itself(column: Any) -> bool:
    """Tell whether these rows can be read without the column's others, which may show which number is the day."""
    if not _is_text(column) or _cast(_as_strings(column), pa.timestamp("s")) is not None:  # quicker than the pattern
        return True
    has_year_first = pc.match_substring_regex(_as_strings(column), r"^\s*\d{4}|^\D*$")
    return bool(pc.all(has_year_first, min_count=0).as_py())


def to_the_minute(column: Any) -> Any:
    """Return the column as text without seconds, which no bin needs. A word such as NA or Total becomes null."""
    texts = pc.replace_substring_regex(_as_strings(column), r"((?:^|\D)\d\d?:\d\d):(?:[0-5]\d|60)(?:[.,]\d+)?", r"\1")
    return pc.if_else(pc.match_substring_regex(texts, r"\d"), pc.utf8_trim_whitespace(texts), None)


def telling_day(texts: Any) -> str | None:
    """Return one of the days in these texts that shows which number is the day."""
    pieces = (texts[start : start + _PIECE].drop_null() for start in range(0, len(texts), _PIECE))
    days = (pc.unique(pc.struct_field(pc.extract_regex(piece, dates.DAY_AND_CLOCK), "day")) for piece in pieces)
    return dates.telling_day(day for some in days for day in some.to_pylist())


def possible_times(column: Any, kept: Timekeeping, needs_day: bool) -> list[Times]:
    """Return each way to read the column: only dates such as 1/2/2013 have more than one.

    Times are moved to the zone in which they are `kept`. Plain dates stay as they are.
    """
    if column.null_count == len(column):
        return [_from_stamps(pa.nulls(len(column), pa.timestamp("s")), _UNMOVED)]
    if _is_text(column):
        return _from_text(_as_strings(column), kept, needs_day)
    if pa.types.is_timestamp(column.type):
        return [_from_stamps(column, kept)]
    if pa.types.is_date(column.type):
        return [_from_stamps(column.cast(pa.timestamp("ms")), _UNMOVED)]
    return [_from_numbers(column.cast(pa.float64(), safe=False), kept)]


def _is_text(column: Any) -> bool:
    """Tell whether the column's times are read as text, as those of a time of day are."""
    kinds = pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating
    return not any(is_kind(column.type) for is_kind in kinds)


def _as_strings(column: Any) -> Any:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"it holds {column.type}, and not times") from None


def _cast(texts: Any, kind: Any) -> Any:
    """Return the texts as that Arrow type, or None if one of them is not of it."""
    with suppress(pa.ArrowInvalid):
        texts.drop_null()[:1].cast(kind)  # Arrow takes long to fail on every row
        return texts.cast(kind)
    return None


def _numbers(column: Any) -> Numbers:
    """Return the column's integers, with 0 for a null. `to_numpy` would load pandas."""
    column = column.cast(pa.int64())
    return np.asarray(np.from_dlpack(column.fill_null(0) if column.null_count else column), np.int64)


def _are_given(column: Any) -> NDArray[np.bool_]:
    return np.from_dlpack(column.is_valid().cast(pa.uint8())).view(bool)


def _from_stamps(stamps: Any, kept: Timekeeping) -> Times:
    seconds = _numbers(stamps) // _TICKS[stamps.type.unit]
    is_moved = stamps.type.tz or not kept.is_local
    return Times(clocks_at(seconds, kept.zone) if kept.zone and is_moved else seconds, seconds, _are_given(stamps))


def _from_numbers(numbers: Any, kept: Timekeeping) -> Times:
    """Read dates such as 20130731, or else Unix times. 2013073117 is an hour of 2013, though it is both."""
    numbers = pc.if_else(pc.is_finite(numbers), numbers, None)
    largest = pc.max(pc.abs(numbers)).as_py() or 1e9
    digits = f"{largest:.0f}"
    if re.fullmatch(r"(19|20)\d{6}(\d\d){0,3}", digits):
        with suppress(pa.ArrowInvalid):
            padded = pc.multiply(numbers.cast(pa.int64()), 10 ** (14 - len(digits))).cast(pa.string())
            texts = pc.replace_substring_regex(padded, "^(....)" + "(..)" * 5 + "$", r"\1-\2-\3 \4:\5:\6")
            return _from_stamps(texts.cast(pa.timestamp("s")), kept if len(digits) > 8 else _UNMOVED)
    ticks = unix_ticks_per_second(largest)
    if not ticks:
        raise InputError(f"{largest:.15g} is neither a date such as 2013-07-31, nor a Unix time from 1990 to 2040")
    return _from_stamps(pc.floor(pc.divide(numbers, ticks)).cast(pa.int64()).cast(pa.timestamp("s", "UTC")), kept)


def _from_text(column: Any, kept: Timekeeping, needs_day: bool) -> list[Times]:
    stamps = _cast(column, pa.timestamp("s"))
    if stamps is not None:
        has_clocks = pc.max(pc.binary_length(column)).as_py() > len("2013-07-31")
        return [_from_stamps(stamps, kept if has_clocks else _UNMOVED)]
    encoded = pc.dictionary_encode(to_the_minute(column))
    numbers = _cast(encoded.dictionary, pa.float64())
    ways = _parsed(encoded.dictionary, kept, needs_day) if numbers is None else [_from_numbers(numbers, kept)]
    places = _numbers(encoded.indices)
    are_given = _are_given(encoded.indices)
    if not are_given.any():
        return [Times(places, places, are_given)]
    return [Times(way.clocks[places], way.instants[places], are_given) for way in ways]


def _parsed(texts: Any, kept: Timekeeping, needs_day: bool) -> list[Times]:
    """Read each distinct day and each distinct clock of the texts once."""
    parts = pc.extract_regex(texts, dates.DAY_AND_CLOCK)
    days = pc.dictionary_encode(pc.struct_field(parts, "day"))
    clocks = pc.dictionary_encode(pc.struct_field(parts, "clock"))
    typed_days, typed_clocks = days.dictionary.to_pylist(), clocks.dictionary.to_pylist()
    read = np.array([dates.seconds_of(clock) for clock in typed_clocks])
    seconds, offsets, have_offsets = read[_numbers(clocks.indices)].T
    zone = kept.zone if any(typed_clocks) else None
    needs_day = needs_day or zone is not None or not all(typed_clocks)
    ways = []
    for meant in dates.days_meant(typed_days, kept.example) if needs_day else [[_EPOCH] * len(typed_days)]:
        midnights = DAY * np.array([(day - _EPOCH).days for day in meant])
        shown = midnights[_numbers(days.indices)] + seconds
        instants = shown - offsets
        if zone:
            shown = np.where(have_offsets | (not kept.is_local), clocks_at(instants, zone), shown)
        ways.append(Times(shown, instants, np.ones(len(shown), bool)))
    return ways
