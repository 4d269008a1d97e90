"""Bins of times, as in ``date:day``. Some repeat, such as the hour, and others run on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.tables.times import DAY, Numbers, Times, clocks_at, instants_at, possible_times
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.labels import loosely
from shmbridge.tensor.labels.timekeeping import Timekeeping

MOST_BINS = 1_000_000
NO_BIN = np.iinfo(np.int64).min  # the number for a row without a time
SPELLINGS = "minute, hour or weekday, which repeat; day, week, month, year, or a length such as 15min or 6h"


class Bin:
    """A way to put times in bins. Each bin has a number, and these rise with the bins' order."""

    runs_on = True
    splits_days = False

    def numbers(self, column: Any, kept: Timekeeping) -> Numbers:
        """Return the bin of each time in an Arrow column."""
        ways = possible_times(column, kept, needs_day=self.runs_on or not self.splits_days)
        first, *others = (np.where(way.are_given, self._holding(way, kept.zone), NO_BIN) for way in ways)
        for other in others:
            if (other != first).any():
                raise InputError(dates.in_doubt(column[int((other != first).argmax())].as_py()))
        return first

    def spanning(self, first: int, last: int, zone: str | None) -> Numbers:
        """Return the numbers of a mode's bins, given the first and the last that hold a time."""
        raise NotImplementedError

    def labels(self, numbers: Numbers, zone: str | None) -> list[str]:
        raise NotImplementedError

    def _holding(self, times: Times, zone: str | None) -> Numbers:
        raise NotImplementedError

    def _require_few(self, count: int, first: int, last: int, zone: str | None) -> None:
        if count > MOST_BINS:
            ends = " to ".join(self.labels(np.array([first, last]), zone))
            raise InputError(f"its times run from {ends}, which is over {MOST_BINS:,} bins; take wider ones")


class Cycle(Bin):
    """Bins that repeat. A mode has all of them."""

    runs_on = False

    def __init__(self, seconds: int, names: Iterable[object], first: int = 0) -> None:
        """Each bin lasts so many `seconds`, and 1970 began in the bin `first`."""
        self._seconds = seconds
        self._names = list(map(str, names))
        self._first = first
        self.splits_days = seconds < DAY

    def spanning(self, first: int, last: int, zone: str | None) -> Numbers:
        return np.arange(len(self._names))

    def labels(self, numbers: Numbers, zone: str | None) -> list[str]:
        return [self._names[number] for number in numbers]

    def _holding(self, times: Times, zone: str | None) -> Numbers:
        return (times.clocks // self._seconds + self._first) % len(self._names)


@dataclass
class Calendar(Bin):
    """Days, weeks, months or years, numbered from 1970."""

    unit: str  # numpy's
    days_early: int = 0  # by which a bin begins before numpy's does

    def spanning(self, first: int, last: int, zone: str | None) -> Numbers:
        self._require_few(last - first + 1, first, last, zone)
        return np.arange(first, last + 1)

    def labels(self, numbers: Numbers, zone: str | None) -> list[str]:
        starts = numbers.astype(f"M8[{self.unit}]")
        if self.days_early:
            starts = starts - np.timedelta64(self.days_early, "D")
        return list(np.datetime_as_string(starts).tolist())

    def _holding(self, times: Times, zone: str | None) -> Numbers:
        days = times.clocks // DAY + self.days_early
        return days.astype("M8[D]").astype(f"M8[{self.unit}]").astype(np.int64)


@dataclass
class Length(Bin):
    """Bins that begin whenever the clock shows a multiple of `seconds`. Each is numbered by that instant.

    So the hour that a zone repeats in autumn has bins of its own, and the hour that it skips in spring has none.
    """

    seconds: int
    splits_days = True

    def spanning(self, first: int, last: int, zone: str | None) -> Numbers:
        self._require_few((last - first) // self.seconds + 1, first, last, zone)
        if not zone:
            return np.arange(first, last + 1, self.seconds)
        # No clock is a day away from UTC.
        clocks = np.arange((first - DAY) // self.seconds * self.seconds, last + DAY, self.seconds)
        starts = np.union1d(*instants_at(clocks, zone))
        return starts[(first <= starts) & (starts <= last)]

    def labels(self, numbers: Numbers, zone: str | None) -> list[str]:
        """Return the bins' starts. One that the clock shows twice has its offset from UTC."""
        clocks = clocks_at(numbers, zone) if zone else numbers
        texts = [text.replace("T", " ") for text in np.datetime_as_string(clocks.astype("M8[s]")).tolist()]
        if zone:
            first, last = instants_at(clocks, zone)
            for place in np.flatnonzero(first != last):
                texts[place] += dates.offset_in_iso(int(clocks[place] - numbers[place]))
        return texts

    def _holding(self, times: Times, zone: str | None) -> Numbers:
        starts = times.clocks // self.seconds * self.seconds
        if not zone:
            return starts
        first, last = instants_at(starts, zone)
        return np.where(times.instants < last, first, last)


_NAMED = {
    "minute": Cycle(60, range(60)),
    "hour": Cycle(3600, range(24)),
    "weekday": Cycle(DAY, ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], first=3),  # 1970 began on a Thursday
    "day": Calendar("D"),
    "week": Calendar("W", days_early=3),
    "month": Calendar("M"),
    "year": Calendar("Y"),
}


def bin_named(name: str) -> Bin | None:
    length = re.fullmatch(r"([1-9]\d{0,5}) ?(min|h)", loosely(name))
    if length:
        return Length(int(length[1]) * (60 if length[2] == "min" else 3600))
    return _NAMED.get(loosely(name))


def column_and_bin(mode: str) -> tuple[str, Bin | None]:
    """Split the name of a mode such as ``start:day``. Any other is the name of its column."""
    column, _, width = mode.rpartition(":")
    bin = bin_named(width) if column else None
    return column if bin else mode, bin
