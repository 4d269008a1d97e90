"""Bins of times, as in ``date:day``. Some repeat, such as the hour, and others run on."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError

Numbers = NDArray[np.int64]

MOST_BINS = 1_000_000
DAY = 86_400  # seconds
SPELLINGS = "minute, hour or weekday, which repeat; day, week, month, year, or a length such as 15min or 6h"


class Bin(NamedTuple):
    number: Callable[[Numbers], Numbers]  # from the clock's seconds since 1970
    start: Callable[[Numbers], NDArray[np.datetime64]] | None  # of each bin, in the unit of its label, if they run on
    cycle: tuple[str, ...] = ()
    needs_day: bool = True

    def labels(self, first: int, last: int) -> tuple[int, list[str]]:
        """Of every bin that belongs with these, and the number of the first."""
        if not self.start:
            return 0, list(self.cycle)
        if last - first >= MOST_BINS:
            ends = " to ".join(np.datetime_as_string(self.start(np.array([first, last]))))
            raise InputError(f"its times run from {ends}, which is over {MOST_BINS:,} bins; take wider ones")
        return first, [text.replace("T", " ") for text in np.datetime_as_string(self.start(np.arange(first, last + 1)))]


def _repeating(seconds: int, labels: Any, shift: int = 0) -> Bin:
    cycle = tuple(map(str, labels))
    return Bin(lambda times: (times // seconds + shift) % len(cycle), None, cycle, seconds >= DAY)


def _by_calendar(unit: str) -> Bin:
    return Bin(lambda times: times.astype("M8[s]").astype(f"M8[{unit}]").astype(int), lambda n: n.astype(f"M8[{unit}]"))


_NAMED = {
    "minute": _repeating(60, range(60)),
    "hour": _repeating(3600, range(24)),
    "weekday": _repeating(DAY, ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], 3),  # 1970 began on a Thursday
    "day": Bin(lambda times: times // DAY, lambda numbers: numbers.astype("M8[D]")),
    "week": Bin(lambda times: (times // DAY + 3) // 7, lambda numbers: (7 * numbers - 3).astype("M8[D]")),
    "month": _by_calendar("M"),
    "year": _by_calendar("Y"),
}


def bin_named(name: str) -> Bin:
    if length := re.fullmatch(r"([1-9]\d{0,5}) ?(min|h)", name := name.strip().lower()):
        seconds = int(length[1]) * (60 if length[2] == "min" else 3600)
        return Bin(lambda times: times // seconds, lambda numbers: (numbers * seconds).astype("M8[s]"))
    if name not in _NAMED:
        raise InputError(f"a bin of times is {SPELLINGS}; found {name!r:.40}")
    return _NAMED[name]
