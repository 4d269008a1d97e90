"""The order in which people expect labels, and where a text falls in it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shmbridge.tensor.labels import dates, numerals

Texts = tuple[str, ...]
Span = tuple[int, int]
Isos = tuple[str | None, ...]  # what a reading makes of each text


def naturally_sorted(texts: Texts) -> tuple[Texts, str | None]:
    """Dates by time and numbers by value, before any word such as NA. The rest by runs of digits: w9 is before w10.

    With the reason, if their order is in doubt.
    """
    scales = _calendars(texts) or _number_lines(texts)
    if len(orders := {scale.order for scale in scales}) == 1:
        return orders.pop(), None
    texts = tuple(sorted(texts, key=_by_runs))
    return texts, _doubt(texts, scales)


class Order:
    """Of one mode's labels, as they stand."""

    def __init__(self, texts: Texts) -> None:
        self._texts, calendars = texts, _calendars(texts)
        scales = calendars or _number_lines(texts)
        self.doubt = _doubt(texts, scales)  # why they may be dates or numbers that are out of order
        followed = [scale for scale in scales if scale.is_followed and not self.doubt]
        self._are_dates, self._are_in_time = bool(calendars), bool(calendars and followed)
        possible = calendars and (followed or calendars)
        self._reading = possible[0].reading if len(possible) == 1 else None
        self._number_line = followed[0] if followed and not calendars else None

    def in_iso(self, text: str) -> str:
        """If it is a date like the labels. Otherwise as it is."""
        iso = self._reading(text) if self._reading else None
        return iso or text

    def span(self, text: str) -> Span | None:
        """The labels that begin with `text`, or where they would be, if they are sorted and it looks like them."""
        if line := self._number_line:
            value = numerals.plain(text) if (typed := line.reading(text)) is None else typed
            if value is not None:
                return bisect_left(line.keys, value), bisect_right(line.keys, value)
        iso = self.in_iso(text)
        if self._zoned and (span := self._zoned.span(iso)):
            return span
        in_iso, as_typed = self._ladders
        sorts_as_typed = not self._are_dates or text[:4].isdigit()  # such as 2013/07
        return in_iso.span(iso) or (as_typed.span(text) if sorts_as_typed else None)

    @property
    def is_a_scale(self) -> bool:
        """Whether neighbours are related: dates, times, or numbers in mostly even steps."""
        if self._are_in_time or (all(map(dates.ISO.match, self._texts)) and not self.doubt):
            return True
        values = self._number_line.keys if self._number_line else list(map(numerals.plain, self._texts))
        if len(values) < max(len(self._texts), 3) or None in values:
            return False
        steps = np.diff(np.array(values))
        return bool(np.isclose(steps, np.median(steps), rtol=0.1, atol=0).mean() >= 0.75)

    @cached_property
    def _ladders(self) -> tuple["_Ladder", "_Ladder"]:
        return _Ladder(self._isos), _Ladder(self._texts)

    @cached_property
    def _isos(self) -> Texts:
        return tuple(map(self.in_iso, self._texts)) if self._reading else ()

    @cached_property
    def _zoned(self) -> "_ZonedTimes | None":
        dated = tuple(filter(dates.DIGIT.search, self._isos if self._are_in_time else ()))
        offsets = list(map(dates.offset, dated))
        return _ZonedTimes(dated, offsets) if dated and all(offsets) else None


class _Ladder:
    """Texts to bisect, if they are sorted."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._is_sorted = bool(texts) and all(a <= b for a, b in pairwise(map(_by_runs, texts)))
        self._forms = set(map(_form, texts)) if self._is_sorted else set()

    def span(self, text: str) -> Span | None:
        if not any(_begins(form, _form(text)) for form in self._forms):
            return None
        start = stop = bisect_left(self._texts, _by_runs(text), key=_by_runs)
        while stop < len(self._texts) and _begins(self._texts[stop], text):
            stop += 1
        return start, stop


class _ZonedTimes:
    """Times with offsets, in the order of their instants. Their clocks can go back, as in autumn."""

    def __init__(self, isos: Texts, offsets: list[str]) -> None:
        self._instants, clocks = list(map(dates.instant, isos)), list(map(str.removesuffix, isos, offsets))
        self._ladders = _Ladder(tuple(accumulate(clocks, max))), _Ladder(tuple(accumulate(clocks[::-1], min))[::-1])

    def span(self, iso: str) -> Span | None:
        """Without an offset it goes by the labels' own clocks, unless they pass it twice."""
        if dates.offset(iso):
            return bisect_left(self._instants, instant := dates.instant(iso)), bisect_right(self._instants, instant)
        earliest, latest = (ladder.span(iso) for ladder in self._ladders)
        return earliest if earliest == latest else None


class _Scale(NamedTuple):
    """One way to read all the labels that have a digit."""

    reading: Callable[[str], Any]
    order: Texts  # by that, and then any words
    keys: list[Any]  # sorted, of those that it reads
    is_followed: bool  # by the labels as they stand


def _scale(texts: Texts, reading: Callable[[str], Any], keys: list[Any]) -> _Scale:
    read = sorted((key, len(text), text) for key, text in zip(keys, texts, strict=True) if key is not None)
    words = sorted((text for key, text in zip(keys, texts, strict=True) if key is None), key=_by_runs)
    ordered = [entry[0] for entry in read]
    return _Scale(reading, (*(entry[2] for entry in read), *words), ordered, keys[: len(read)] == ordered)


def _calendars(texts: Texts) -> list[_Scale]:
    distinct = {tuple(map(reading, texts)): reading for reading in dates.readings(texts)}
    timelines = ((reading, *_timeline(texts, isos)) for isos, reading in distinct.items())
    return [_scale(texts, reading, keys) for reading, keys, flaw in timelines if not flaw]


def _timeline(texts: Texts, isos: Isos) -> tuple[list[str | None], str | None]:
    """What a reading gives, in one time zone. Or else why it does not put the texts in order."""
    offsets = [dates.offset(iso or "") for iso in isos]
    are_mixed = len(set(offsets) - {""}) > 1
    keys = []
    for text, iso, offset in zip(texts, isos, offsets, strict=True):
        if not iso and dates.DIGIT.search(text):
            return [], f"{text!r:.80} is not a date like the others"
        if iso and are_mixed and not offset:
            return [], f"{text!r:.80} has no offset, and those of the others differ"
        keys.append(iso and (dates.instant(iso) if are_mixed else iso.removesuffix(offset)))
    return keys, None


def _number_lines(texts: Texts) -> list[_Scale]:
    numbered = list(filter(dates.DIGIT.search, texts))
    ways = numerals.readings(numbered) if numbered else []
    leading = [] if ways else [text for text in numbered if text.lstrip("+-.")[:1].isdigit()]
    if 2 * len(leading) > len(numbered) and all(map(numerals.NUMBER.fullmatch, leading)):
        ways = [numerals.plain]  # a few such as <0.5 are words
    return [_scale(texts, way, list(map(way, texts))) for way in ways]


def _doubt(texts: Texts, scales: list[_Scale]) -> str | None:
    """None unless they stand as `naturally_sorted` leaves what it cannot read: any other order was chosen."""
    if len({scale.order for scale in scales}) == 1:
        return None
    readings = dates.readings(texts)
    if not (readings or scales) or list(texts) != sorted(texts, key=_by_runs):
        return None
    if not readings:
        cause = f"the comma in {next(text for text in texts if ',' in text)!r:.80} may mark decimals or thousands"
        return f"{cause}, so their order is unknown; write them as 1.5 or 1500"
    if scales:
        cause = f"dates such as {texts[0]!r:.80} do not show which number is the day, or which century is meant"
    else:
        best = max((tuple(map(reading, texts)) for reading in readings), key=lambda isos: -isos.count(None))
        cause = str(_timeline(texts, best)[1])
    return f"{cause}, so their order is unknown; write all in one form, such as 2013-07-31"


def _by_runs(text: str) -> Any:
    runs: list[Any] = re.split(r"(\d+)", text.casefold())
    runs[1::2] = map(int, runs[1::2])
    return runs, text


def _form(text: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d", "0", text))


def _begins(text: str, start: str) -> bool:
    """And not in the middle of a number."""
    return text.startswith(start) and not (start[-1:].isdigit() and text[len(start) :][:1].isdigit())
