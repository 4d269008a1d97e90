"""Read a column of times as seconds since 1970. `dates` parses those that are text, and pyarrow knows the time zones.

An instant counts the seconds in UTC. A clock counts them as if the time on the wall in some zone were UTC.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import as_numpy, in_arrow, nulls_as, pa, pc
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.timekeeping import Timekeeping

Integers = NDArray[np.int64]

DAY = 86_400  # seconds
_EPOCH = date(1970, 1, 1)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Numbers pass for Unix times only between these seconds, in 1990 and 2040. So narrow a range also shows their unit.
_EARLIEST_UNIX_TIME = 6.3e8
_LATEST_UNIX_TIME = 2.2e9
# So many texts are searched at once for an unambiguous day. One is usually among the first, so the rest are spared.
_TEXTS_PER_SEARCH = 1 << 15
# This leaves times as they are. It suits plain dates, which are the same in every zone.
_NO_ZONE = Timekeeping()


class Times(NamedTuple):
    """Times are those of a column's rows, in seconds since 1970. The numbers of a row without a time mean nothing."""

    clocks: Integers
    instants: Integers  # In UTC where that is known, which tells apart the times that a zone's clock shows twice.
    has_time: NDArray[np.bool_]


def check_zone(zone: str) -> None:
    try:
        pc.local_timestamp(in_arrow(np.zeros(1, np.int64), pa.timestamp("s", zone)))
    except (pa.ArrowException, TypeError):
        raise InputError(f"`timezone` is a name such as Europe/Zurich, or +02:00; found {zone!r:.60}") from None


def with_zone_of_column(timekeeping: Timekeeping, column: Any) -> Timekeeping:
    """Return the timekeeping with the zone of an Arrow column's timestamps, unless it has a zone already."""
    zone = getattr(column.type, "tz", None)
    if zone and not timekeeping.zone:
        return timekeeping._replace(zone=zone, is_local=True)
    return timekeeping


@contextmanager
def blaming_column(mode: str) -> Iterator[None]:
    """Put the name of a mode on whatever goes wrong while its times are read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"in the column for {mode!r}, {error}") from None


def unix_ticks_per_second(number: float) -> int | None:
    """Return the ticks per second that make `number` a Unix time from 1990 to 2040, or None if no unit does."""
    for ticks in _TICKS_PER_SECOND.values():
        if _EARLIEST_UNIX_TIME * ticks < number < _LATEST_UNIX_TIME * ticks:
            return ticks
    return None


def clocks_at(instants: Integers, zone: str) -> Integers:
    """Return what the clock of `zone` shows at these instants."""
    return _integers(pc.local_timestamp(in_arrow(instants, pa.timestamp("s", zone))))


def instants_at(clocks: Integers, zone: str) -> tuple[Integers, Integers]:
    """Return the first and the last instant at which the clock of `zone` shows each time, or jumps over it."""
    encoded = pc.dictionary_encode(in_arrow(clocks, pa.timestamp("s")))  # the starts of bins repeat
    first = pc.assume_timezone(encoded.dictionary, zone, ambiguous="earliest", nonexistent="latest")
    last = pc.assume_timezone(encoded.dictionary, zone, ambiguous="latest", nonexistent="latest")
    return _integers(first.take(encoded.indices)), _integers(last.take(encoded.indices))


def is_unambiguous(column: Any) -> bool:
    """Tell whether a batch of times can be read by itself, without other rows to show which number is the day."""
    if not _is_text(column):
        return True
    texts = _as_strings(column)
    if any(_try_cast(texts, pa.timestamp("us", zone)) is not None for zone in (None, "UTC")):  # quicker than a pattern
        return True
    has_year_first_or_no_digit = pc.match_substring_regex(texts, r"^\s*\d{4}|^\D*$")
    return bool(pc.all(has_year_first_or_no_digit, min_count=0).as_py())


def without_seconds(column: Any) -> Any:
    """Return the column as text without seconds, which no bin needs. A word such as NA or Total becomes null."""
    hours_and_minutes = r"(?:^|\D)\d\d?:\d\d"
    seconds = r":(?:[0-5]\d|60)(?:[.,]\d+)?"
    texts = pc.replace_substring_regex(_as_strings(column), f"({hours_and_minutes}){seconds}", r"\1")
    return pc.if_else(pc.match_substring_regex(texts, r"\d"), pc.utf8_trim_whitespace(texts), _no_text())


def unambiguous_day(texts: Any) -> str | None:
    """Return a date such as 31/7/2013 from an Arrow array, which shows which number is the day. Return None if none."""

    def days() -> Iterator[str]:
        for start in range(0, len(texts), _TEXTS_PER_SEARCH):
            parts = pc.extract_regex(texts[start : start + _TEXTS_PER_SEARCH].drop_null(), dates.DAY_AND_CLOCK)
            yield from pc.unique(pc.struct_field(parts, "day")).to_pylist()

    return dates.first_unambiguous_day(days())


def possible_times(column: Any, timekeeping: Timekeeping, needs_day: bool) -> list[Times]:
    """Return the times of an Arrow column, once for each way to read it. Only dates such as 1/2/2013 have several.

    Times are moved to the zone of `timekeeping`, and plain dates stay as they are. If `needs_day` is false, only the
    time of day has to be right, so the dates need not be readable.
    """
    if column.null_count < len(column) and _is_text(column):
        column = _as_strings(column)
    if column.null_count == len(column):
        return [_from_timestamps(pa.nulls(len(column), pa.timestamp("s")), _NO_ZONE)]
    if _is_text(column):
        return _from_text(column, timekeeping, needs_day)
    if pa.types.is_timestamp(column.type):
        return [_from_timestamps(column, timekeeping)]
    if pa.types.is_date(column.type):
        return [_from_timestamps(column.cast(pa.timestamp("ms")), _NO_ZONE)]
    return [_from_numbers(column.cast(pa.float64(), safe=False), timekeeping)]


def _is_text(column: Any) -> bool:
    """Tell whether a column is read as text. All but timestamps, dates and numbers are, so times of day are too."""
    tests = pa.types.is_timestamp, pa.types.is_date, pa.types.is_integer, pa.types.is_floating
    return not any(test(column.type) for test in tests)


def _as_strings(column: Any) -> Any:
    """Return the column as text, with a null for an empty one. Otherwise Arrow could read none of its times."""
    try:
        texts = column.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"it holds {column.type}, and not times") from None
    lengths = pc.binary_length(texts)
    return pc.if_else(lengths.cast(pa.bool_()), texts, _no_text()) if pc.min(lengths).as_py() == 0 else texts


def _no_text() -> Any:
    return pa.nulls(1, pa.string())[0]


def _try_cast(texts: Any, arrow_type: Any) -> Any:
    """Return the texts as that Arrow type, or None if one of them cannot be cast."""
    with suppress(pa.ArrowInvalid):
        texts.drop_null()[:1].cast(arrow_type)  # try one first, since Arrow takes long to fail on every row
        return texts.cast(arrow_type)
    return None


def _integers(column: Any) -> Integers:
    """Return the column's integers, with 0 for a null."""
    return nulls_as(0, column.cast(pa.int64()))


def _are_not_null(column: Any) -> NDArray[np.bool_]:
    return as_numpy(column.is_valid())


def _from_timestamps(timestamps: Any, timekeeping: Timekeeping) -> Times:
    """Read Arrow's timestamps. Those without a zone are in UTC, unless `timekeeping` says that they are local."""
    seconds = _integers(timestamps) // _TICKS_PER_SECOND[timestamps.type.unit]
    are_in_utc = timestamps.type.tz or not timekeeping.is_local
    clocks = clocks_at(seconds, timekeeping.zone) if timekeeping.zone and are_in_utc else seconds
    return Times(clocks, seconds, _are_not_null(timestamps))


def _from_numbers(numbers: Any, timekeeping: Timekeeping) -> Times:
    """Read dates such as 20130731, or else Unix times. 2013073117 could be either, and is taken as an hour of 2013."""
    numbers = pc.if_else(pc.is_finite(numbers), numbers, None)
    largest = pc.max(pc.abs(numbers)).as_py() or 1e9  # if all are empty or zero, they count as Unix seconds
    digits = f"{largest:.0f}"
    if re.fullmatch(r"(19|20)\d{6}(\d\d){0,3}", digits):
        with suppress(pa.ArrowInvalid):  # there is no such date, so they may be Unix times after all
            return _from_digits(numbers, len(digits), timekeeping)
    ticks = unix_ticks_per_second(largest)
    if not ticks:
        raise InputError(f"{largest:.15g} is neither a date such as 2013-07-31, nor a Unix time from 1990 to 2040")
    seconds = pc.floor(pc.divide(numbers, ticks)).cast(pa.int64())
    return _from_timestamps(seconds.cast(pa.timestamp("s", "UTC")), timekeeping)


def _from_digits(numbers: Any, digits: int, timekeeping: Timekeeping) -> Times:
    """Read numbers that are the first so many `digits` of YYYYMMDDhhmmss."""
    padded = pc.multiply(numbers.cast(pa.int64()), 10 ** (len("YYYYMMDDhhmmss") - digits)).cast(pa.string())
    texts = pc.replace_substring_regex(padded, "^(....)(..)(..)(..)(..)(..)$", r"\1-\2-\3 \4:\5:\6")
    has_time_of_day = digits > len("YYYYMMDD")
    return _from_timestamps(texts.cast(pa.timestamp("s")), timekeeping if has_time_of_day else _NO_ZONE)


def _from_text(column: Any, timekeeping: Timekeeping, needs_day: bool) -> list[Times]:
    """Return each way to read a column of text. Arrow reads ISO's form, and otherwise each distinct text is read."""
    timestamps = _try_cast(column, pa.timestamp("us"))
    if timestamps is not None:
        has_time_of_day = pc.max(pc.binary_length(column)).as_py() > len("2013-07-31")
        return [_from_timestamps(timestamps, timekeeping if has_time_of_day else _NO_ZONE)]
    if with_offsets := _from_iso_with_offsets(column, timekeeping):
        return [with_offsets]
    encoded = pc.dictionary_encode(without_seconds(column))
    numbers = _try_cast(encoded.dictionary, pa.float64())
    if numbers is None:
        readings = _parse_texts(encoded.dictionary, timekeeping, needs_day)
    else:
        readings = [_from_numbers(numbers, timekeeping)]
    text_of_row = _integers(encoded.indices)
    has_time = _are_not_null(encoded.indices)
    if not has_time.any():
        zeros = np.zeros_like(text_of_row)
        return [Times(zeros, zeros, has_time)]
    return [Times(times.clocks[text_of_row], times.instants[text_of_row], has_time) for times in readings]


def _from_iso_with_offsets(column: Any, timekeeping: Timekeeping) -> Times | None:
    """Read texts such as 2013-07-31T17:05:00Z or 2013-07-31 17:05:00+02:00. Return None if any has another form."""
    instants = _try_cast(column, pa.timestamp("us", "UTC"))
    if instants is None:
        return None
    times = _from_timestamps(instants, timekeeping)
    if timekeeping.zone or pc.all(pc.ends_with(column, "Z")).as_py():
        return times
    clocks = _try_cast(pc.utf8_slice_codeunits(column, 0, len("2013-07-31T17:05:00")), pa.timestamp("s"))
    return None if clocks is None else times._replace(clocks=_integers(clocks))


def _parse_texts(texts: Any, timekeeping: Timekeeping, needs_day: bool) -> list[Times]:
    """Return each way to read texts that have no nulls. Each distinct date and time of day is parsed only once."""
    parts = pc.extract_regex(texts, dates.DAY_AND_CLOCK)
    day_part = pc.dictionary_encode(pc.struct_field(parts, "day"))
    clock_part = pc.dictionary_encode(pc.struct_field(parts, "clock"))
    day_texts = day_part.dictionary.to_pylist()
    clock_texts = clock_part.dictionary.to_pylist()

    parsed_clocks = np.array([dates.seconds_of(clock) for clock in clock_texts])
    since_midnight, utc_offsets, has_offset = parsed_clocks[_integers(clock_part.indices)].T
    zone = timekeeping.zone if any(clock_texts) else None
    # A zone's offset depends on the day. A text without a time of day must at least be a date.
    if needs_day or zone is not None or not all(clock_texts):
        day_readings = dates.days_meant(day_texts, timekeeping.example)
    else:
        day_readings = [[_EPOCH] * len(day_texts)]

    readings = []
    for days in day_readings:
        midnights = DAY * np.array([(day - _EPOCH).days for day in days])
        clocks = midnights[_integers(day_part.indices)] + since_midnight
        instants = clocks - utc_offsets
        if zone:
            is_known_in_utc = has_offset | (not timekeeping.is_local)
            clocks = np.where(is_known_in_utc, clocks_at(instants, zone), clocks)
        readings.append(Times(clocks, instants, np.ones(len(clocks), bool)))
    return readings
