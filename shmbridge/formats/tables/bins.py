"""Put times in bins, as in ``date:day``. Some bins repeat, such as the hours of a day, and others do not."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.tables.times import DAY, Integers, Times, clocks_at, instants_at, possible_times
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.labels import loosely
from shmbridge.tensor.labels.timekeeping import Timekeeping

# Every bin from the first time to the last gets a label, so without a limit one stray date could fill the memory.
MAX_BINS = 1_000_000
NO_BIN = np.iinfo(np.int64).min  # The number for a row without a time. No real bin has it.
BIN_NAMES = "minute, hour or weekday, which repeat; day, week, month, year, or a length such as 15min or 6h"

_MINUTE = 60  # seconds
_HOUR = 3600  # seconds
_FIRST_WEEKDAY = 3  # 1970 began on a Thursday, which is this many days after a Monday.


class Binning:
    """A Binning is a way to put times in bins. Each bin has a number, and the numbers rise in the order of the bins."""

    repeats = False  # Whether the same bins come round again, as weekdays do.
    splits_days = False  # Whether a time's bin depends on the time of day.

    def bins_of(self, column: Any, timekeeping: Timekeeping) -> Integers:
        """Return the bin of each time in an Arrow column, or `NO_BIN`. Refuse dates whose bin is ambiguous."""
        needs_day = not (self.repeats and self.splits_days)
        readings = possible_times(column, timekeeping, needs_day)
        first, *others = (np.where(times.has_time, self._bins(times, timekeeping.zone), NO_BIN) for times in readings)
        for other in others:
            differs = other != first
            if differs.any():
                raise InputError(dates.in_doubt(column[int(differs.argmax())].as_py()))
        return first

    def spanning(self, first: int, last: int, zone: str | None) -> Integers:
        """Return all the bins of a mode, given the first and the last that hold a time."""
        raise NotImplementedError

    def labels(self, bins: Integers, zone: str | None) -> list[str]:
        raise NotImplementedError

    def _bins(self, times: Times, zone: str | None) -> Integers:
        """Return the bin that holds each of the `times`."""
        raise NotImplementedError

    def _refuse_too_many(self, count: int, first: int, last: int, zone: str | None) -> None:
        if count > MAX_BINS:
            ends = " to ".join(self.labels(np.array([first, last]), zone))
            raise InputError(f"its times run from {ends}, which is over {MAX_BINS:,} bins; take wider ones")


class CyclicBins(Binning):
    """These bins repeat, and a mode has all of them. Each lasts `seconds`, and 1970 began in the bin `first`."""

    repeats = True

    def __init__(self, seconds: int, names: Iterable[object], first: int = 0) -> None:
        self._seconds = seconds
        self._names = list(map(str, names))
        self._first = first
        self.splits_days = seconds < DAY

    def spanning(self, first: int, last: int, zone: str | None) -> Integers:
        return np.arange(len(self._names))

    def labels(self, bins: Integers, zone: str | None) -> list[str]:
        return [self._names[number] for number in bins]

    def _bins(self, times: Times, zone: str | None) -> Integers:
        return (times.clocks // self._seconds + self._first) % len(self._names)


@dataclass
class CalendarBins(Binning):
    """These bins are days, weeks, months or years, numbered from 1970."""

    unit: str  # The unit's letter in NumPy's datetime64.
    days_early: int = 0  # A bin begins this long before NumPy's unit does. NumPy's weeks begin on Thursdays.

    def spanning(self, first: int, last: int, zone: str | None) -> Integers:
        self._refuse_too_many(last - first + 1, first, last, zone)
        return np.arange(first, last + 1)

    def labels(self, bins: Integers, zone: str | None) -> list[str]:
        starts = bins.astype(f"M8[{self.unit}]")
        if self.days_early:
            starts = starts - np.timedelta64(self.days_early, "D")
        return list(np.datetime_as_string(starts).tolist())

    def _bins(self, times: Times, zone: str | None) -> Integers:
        days = times.clocks // DAY + self.days_early
        return days.astype("M8[D]").astype(f"M8[{self.unit}]").astype(np.int64)


@dataclass
class FixedLengthBins(Binning):
    """These bins begin whenever the clock shows a multiple of `seconds`. Each is numbered by that instant.

    So the hour that a zone repeats in autumn has bins of its own, and the hour that it skips in spring has none.
    """

    seconds: int
    splits_days = True

    def spanning(self, first: int, last: int, zone: str | None) -> Integers:
        self._refuse_too_many((last - first) // self.seconds + 1, first, last, zone)
        if not zone:
            return np.arange(first, last + 1, self.seconds)
        # No clock is a day away from UTC, so a day's margin takes in every bin.
        earliest_clock = (first - DAY) // self.seconds * self.seconds
        clocks = np.arange(earliest_clock, last + DAY, self.seconds)
        starts = np.union1d(*instants_at(clocks, zone))
        return starts[(first <= starts) & (starts <= last)]

    def labels(self, bins: Integers, zone: str | None) -> list[str]:
        """Return the time at which each bin starts. A time that the clock shows twice gets its offset from UTC."""
        clocks = clocks_at(bins, zone) if zone else bins
        texts = [text.replace("T", " ") for text in np.datetime_as_string(clocks.astype("M8[s]")).tolist()]
        if zone:
            earlier, later = instants_at(clocks, zone)
            for position in np.flatnonzero(earlier != later):
                texts[position] += dates.offset_in_iso(int(clocks[position] - bins[position]))
        return texts

    def _bins(self, times: Times, zone: str | None) -> Integers:
        starts = times.clocks // self.seconds * self.seconds
        if not zone:
            return starts
        earlier, later = instants_at(starts, zone)
        return np.where(times.instants < later, earlier, later)


_NAMED = {
    "minute": CyclicBins(_MINUTE, range(60)),
    "hour": CyclicBins(_HOUR, range(24)),
    "weekday": CyclicBins(DAY, ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], first=_FIRST_WEEKDAY),
    "day": CalendarBins("D"),
    "week": CalendarBins("W", days_early=_FIRST_WEEKDAY),
    "month": CalendarBins("M"),
    "year": CalendarBins("Y"),
}


def binning_named(name: str) -> Binning | None:
    """Return the binning for a name such as ``day`` or ``15min``, or None if there is none."""
    length = re.fullmatch(r"(?P<count>[1-9]\d{0,5}) ?(?P<unit>min|h)", loosely(name))
    if length:
        unit = _MINUTE if length["unit"] == "min" else _HOUR
        return FixedLengthBins(int(length["count"]) * unit)
    return _NAMED.get(loosely(name))


def column_and_bin(mode: str) -> tuple[str, Binning | None]:
    """Split a mode's name such as ``start:day`` into its column and its binning. Return any other name, and None."""
    column, _, bin_name = mode.rpartition(":")
    binning = binning_named(bin_name) if column else None
    if binning is None:
        return mode, None
    return column, binning
