"""The order in which people expect labels, and where a text falls in it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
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

    def respelled(self, texts: Iterable[str], example: str | None) -> dict[str, str]:
        """Return the ISO form of each text, if the labels are dates and the texts are dates in another form.

        They are read together, since one may show which number is the day in all. Failing that, the `example` may.
        """
        if not (self._texts and dates.ISO.match(self.in_iso(self._texts[0]))):
            return {}
        dated = list(filter(dates.DIGIT.search, texts))
        if all(dates.ISO.match(self.in_iso(text)) and not text.endswith(("M", "m")) for text in dated):
            return {}
        try:
            spellings = dates.spellings_in_iso(dated, example)
        except InputError:  # they are no dates, and the caller has its own words for a label that is not there
            return {}
        return dict(zip(dated, dates.only_spelling(dated, spellings), strict=True))

    def span(self, text: str) -> Span | None:
        """The labels that begin with `text`, or where they would be, if they are sorted and it looks like them."""
        if line := self._number_line:
            value = numerals.plain(text) if (typed := line.reading(text)) is None else typed
            if value is not None:
                return bisect_left(line.keys, value), bisect_right(line.keys, value)
        iso = self.in_iso(text)
        if self._zoned and dates.offset(iso):
            return self._zoned.at_instant(iso)
        if self._zoned and (span := self._zoned.at_clock(iso)):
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
        return _ZonedTimes(dated, offsets) if any(offsets) else None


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
    """Times in the order of their instants, of which some or all have offsets. Their clocks go back in autumn."""

    def __init__(self, isos: Texts, offsets: list[str]) -> None:
        self._instants = list(map(dates.instant, isos)) if all(offsets) else None
        clocks = list(map(str.removesuffix, isos, offsets))
        self._ladders = _Ladder(tuple(accumulate(clocks, max))), _Ladder(tuple(accumulate(clocks[::-1], min))[::-1])

    def at_instant(self, iso: str) -> Span | None:
        if self._instants is None:
            return None
        instant = dates.instant(iso)
        return bisect_left(self._instants, instant), bisect_right(self._instants, instant)

    def at_clock(self, iso: str) -> Span | None:
        """Return where the labels' own clocks show that time, unless they pass it twice."""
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


def _timeline(texts: Texts, isos: Isos) -> tuple[list[Any], str | None]:
    """Return keys that sort what a reading gives by time, or else why it does not put the texts in order."""
    for text, iso in zip(texts, isos, strict=True):
        if not iso and dates.DIGIT.search(text):
            return [], f"{text!r:.80} is not a date like the others"
    offsets = {iso: dates.offset(iso) for iso in isos if iso}
    kinds = set(offsets.values()) - {""}
    if len(kinds) < 2:
        return [iso and iso.removesuffix(offsets[iso]) for iso in isos], None
    local = sorted(iso for iso, offset in offsets.items() if not offset)
    if local and not dates.are_of_one_place(kinds):
        return [], f"{texts[isos.index(local[0])]!r:.80} has no offset, and those of the others differ"

    def key(iso: str) -> tuple[int, bool, str]:
        """Times without an offset go by the clock. Between two of those, the others go by their instants."""
        place = bisect_left(local, iso.removesuffix(offsets[iso]))
        return (place, False, dates.instant(iso)) if offsets[iso] else (place, True, "")

    return [iso and key(iso) for iso in isos], None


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
        cause = f"dates such as {texts[0]!r:.80} {dates.DOUBT}"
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
