"""The order in which people expect labels, and where a text falls in it."""

import re
from bisect import bisect_left
from functools import cached_property
from itertools import filterfalse, pairwise
from typing import Any, NamedTuple

import numpy as np

from shmbridge.tensor import dates

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


Texts = tuple[str, ...]


def naturally_sorted(texts: Texts) -> Texts:
    """Dates by time and numbers by value, before any word such as NA. The rest by runs of digits: w9 is before w10."""
    if len(in_time := {calendar.order for calendar in _calendars(texts)}) == 1:
        return in_time.pop()
    if all(map(NUMBER.fullmatch, filter(dates.DIGIT.search, texts))):
        numbers, words = filter(NUMBER.fullmatch, texts), filterfalse(NUMBER.fullmatch, texts)
        return *sorted(numbers, key=_by_value), *sorted(words, key=_by_runs)
    return tuple(sorted(texts, key=_by_runs))


class Order:
    """Of one mode's labels, as they stand."""

    def __init__(self, texts: Texts) -> None:
        self._texts, calendars = texts, _calendars(texts)
        self.doubt = _doubt(texts, calendars)  # why they may be dates that are out of order
        followed = [calendar for calendar in calendars if calendar.order == texts and not self.doubt]
        self._are_dates, self._are_in_time, possible = bool(calendars), bool(followed), followed or calendars
        self._reading = possible[0].reading if len(possible) == 1 else None

    def in_iso(self, text: str) -> str:
        """If it is a date like the labels. Otherwise as it is."""
        iso = self._reading(text) if self._reading else None
        return iso or text

    def span(self, text: str) -> tuple[int, int] | None:
        """The labels that begin with `text`, or where they would be, if they are sorted and it looks like them."""
        in_iso, as_typed = self._ladders
        sorts_as_typed = not self._are_dates or text[:4].isdigit()  # such as 2013/07
        return in_iso.span(self.in_iso(text)) or (as_typed.span(text) if sorts_as_typed else None)

    @property
    def is_a_scale(self) -> bool:
        """Whether neighbours are related: dates, times, or numbers in mostly even steps."""
        if self._are_in_time or all(map(dates.ISO.match, self._texts)):
            return True
        if len(self._texts) < 3 or not all(map(NUMBER.fullmatch, self._texts)):
            return False
        steps = np.diff([float(text) for text in self._texts])
        return bool(np.isclose(steps, np.median(steps), rtol=0.1, atol=0).mean() >= 0.75)

    @cached_property
    def _ladders(self) -> tuple["_Ladder", "_Ladder"]:
        return _Ladder(tuple(map(self.in_iso, self._texts)) if self._reading else ()), _Ladder(self._texts)


class _Ladder:
    """Texts to bisect, if they are sorted."""

    def __init__(self, texts: Texts) -> None:
        self._texts, self._are_numbers = texts, all(map(NUMBER.fullmatch, texts))
        self._key = _by_value if self._are_numbers else _by_runs
        self._is_sorted = bool(texts) and all(a <= b for a, b in pairwise(map(self._key, texts)))
        self._forms = set(map(_form, texts)) if self._is_sorted else set()

    def span(self, text: str) -> tuple[int, int] | None:
        texts, are_numbers = self._texts, self._are_numbers
        looks_right = NUMBER.fullmatch(text) if are_numbers else any(_begins(form, _form(text)) for form in self._forms)
        if not (self._is_sorted and looks_right):
            return None
        start = stop = bisect_left(texts, self._key(text), key=self._key)
        while stop < len(texts) and (float(texts[stop]) == float(text) if are_numbers else _begins(texts[stop], text)):
            stop += 1
        return start, stop


class _Calendar(NamedTuple):
    reading: dates.Reading
    order: Texts  # in time, and then any words


def _calendars(texts: Texts) -> list[_Calendar]:
    """One for each distinct way to read all that have a digit."""
    found = {}
    for reading in dates.readings(texts):
        if _first_stray(texts, reading) is None:
            found[tuple(reading(text) or f"~{text.casefold()}" for text in texts)] = reading
    return [
        _Calendar(reading, tuple(text for _, text in sorted(zip(keys, texts, strict=True))))
        for keys, reading in found.items()
    ]


def _first_stray(texts: Texts, reading: dates.Reading) -> str | None:
    return next(filterfalse(reading, filter(dates.DIGIT.search, texts)), None)


def _doubt(texts: Texts, calendars: list[_Calendar]) -> str | None:
    """None unless they stand as `naturally_sorted` leaves dates that it cannot read: any other order was chosen."""
    orders, readings = {calendar.order for calendar in calendars}, dates.readings(texts)
    if not readings or len(orders) == 1 or list(texts) != sorted(texts, key=_by_runs):
        return None
    if orders:
        cause = f"dates such as {texts[0]!r:.80} do not show which number is the day"
    else:
        best = max(readings, key=lambda reading: sum(bool(reading(text)) for text in texts))
        cause = f"{_first_stray(texts, best)!r:.80} is not a date like the others"
    return f"{cause}, so their order is unknown; write them as 2013-07-31"


def _by_value(text: str) -> Any:
    return float(text), len(text), text


def _by_runs(text: str) -> Any:
    runs: list[Any] = re.split(r"(\d+)", text.casefold())
    runs[1::2] = map(int, runs[1::2])
    return runs, text


def _form(text: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d", "0", text))


def _begins(text: str, start: str) -> bool:
    """And not in the middle of a number."""
    return text.startswith(start) and not (start[-1:].isdigit() and text[len(start) :][:1].isdigit())
