"""Find the order in which people expect labels, and where a text falls in that order.

Labels that are all dates sort by time, and labels that are all numbers by value. Any others sort *naturally*: as text,
but with each run of digits taken as a number, so that w9 comes before w10.
"""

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
Span = tuple[int, int]  # a half-open range of indices
Isos = tuple[str | None, ...]  # each text in ISO's form, or None where a reading cannot read it

# Numbers make a scale if most of their steps are near the median step. Codes, such as those of flights, do not.
_LEAST_SCALE_LENGTH = 3  # two numbers always have even steps
_STEP_TOLERANCE = 0.1  # relative to the median step, which allows for rounded labels
_LEAST_EVEN_STEPS = 0.75  # as a fraction of all steps, which allows for some gaps


def naturally_sorted(texts: Texts) -> tuple[Texts, str | None]:
    """Return the texts in the order that people expect, and the reason if that order is in doubt.

    Dates and numbers come before any word among them, such as NA.
    """
    sortings = _sortings_as_dates(texts) or _sortings_as_numbers(texts)
    if _agree(sortings):
        return sortings[0].texts, None
    texts = tuple(sorted(texts, key=_natural_key))
    return texts, _doubt(texts, sortings)


class Order:
    """An Order knows whether one mode's labels, as they stand, are sorted, and finds the place of a text among them.

    If they may be dates or numbers that are out of order, `doubt` says why. Otherwise it is None.
    """

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        as_dates = _sortings_as_dates(texts)
        sortings = as_dates or _sortings_as_numbers(texts)
        self.doubt = _doubt(texts, sortings)
        followed = [] if self.doubt else [sorting for sorting in sortings if sorting.is_followed]
        self._are_dates = bool(as_dates)
        self._are_sorted_dates = bool(as_dates and followed)
        self._date_reading: dates.Reading | None = None  # set if the labels are dates with only one meaning
        self._sorted_numbers: _Sorting | None = None  # set if the labels are numbers in ascending order
        if as_dates:
            possible = followed or as_dates  # the order in which they stand can settle how they are meant
            if len(possible) == 1:
                self._date_reading = possible[0].reading
        elif followed:
            self._sorted_numbers = followed[0]

    def in_iso(self, text: str) -> str:
        """Return the text in ISO's form if it is a date that is written like the labels, and otherwise as it is."""
        iso = self._date_reading(text) if self._date_reading else None
        return iso or text

    def respelled(self, texts: Iterable[str], example: str | None) -> dict[str, str]:
        """Return the ISO form of each text, if the labels are dates and the texts are dates in another form.

        The texts are read together, since one may show which number is the day in all. Failing that, the `example` may.
        In any other case the result is empty.
        """
        if not self._texts or not self.is_date(self._texts[0]):
            return {}
        dated = list(filter(dates.DIGIT.search, texts))
        if all(self.is_date(text) and not text.endswith(("M", "m")) for text in dated):  # AM and PM are another form
            return {}
        try:
            spellings = dates.spellings_in_iso(dated, example)
        except InputError:  # they are no dates, and the caller has its own words for a label that is not there
            return {}
        return dict(zip(dated, dates.only_spelling(dated, spellings), strict=True))

    def is_date(self, text: str) -> bool:
        """Return whether the text is a date or a time, either in ISO's form or written like the labels."""
        return bool(dates.ISO.match(self.in_iso(text)))

    def span(self, text: str) -> Span | None:
        """Return the indices of the labels that begin with `text`, or an empty span at the place where they would be.

        Return None if the labels are not sorted, or if the text does not look like one of them or like its start.
        """
        numbers = self._sorted_numbers
        if numbers:
            value = numbers.reading(text)
            if value is None:
                value = numerals.plain(text)
            if value is not None:
                return bisect_left(numbers.keys, value), bisect_right(numbers.keys, value)
        iso = self.in_iso(text)
        if self._zoned_times:
            if dates.offset(iso):
                return self._zoned_times.at_instant(iso)
            if span := self._zoned_times.at_clock(iso):
                return span
        if span := self._search_in_iso.span(iso):
            return span
        sorts_as_written = not self._are_dates or text[:4].isdigit()  # a date does if it begins like 2013/07
        return self._search_as_written.span(text) if sorts_as_written else None

    @property
    def is_a_scale(self) -> bool:
        """Return whether neighbouring labels are related: they are dates, times, or numbers in mostly even steps."""
        if self._are_sorted_dates:
            return True
        if all(map(dates.ISO.match, self._texts)) and not self.doubt:
            return True
        values = self._sorted_numbers.keys if self._sorted_numbers else list(map(numerals.plain, self._texts))
        are_all_numbers = len(values) == len(self._texts) and None not in values
        if not are_all_numbers or len(values) < _LEAST_SCALE_LENGTH:
            return False
        steps = np.diff(np.array(values))
        is_even = np.isclose(steps, np.median(steps), rtol=_STEP_TOLERANCE, atol=0)
        return bool(is_even.mean() >= _LEAST_EVEN_STEPS)

    @cached_property
    def _isos(self) -> Texts:
        """Return the labels in ISO's form, or nothing if they need no reading or have no single one."""
        return tuple(map(self.in_iso, self._texts)) if self._date_reading else ()

    @cached_property
    def _search_in_iso(self) -> "_PrefixSearch":
        return _PrefixSearch(self._isos)

    @cached_property
    def _search_as_written(self) -> "_PrefixSearch":
        return _PrefixSearch(self._texts)

    @cached_property
    def _zoned_times(self) -> "_ZonedTimes | None":
        """Return a search among the labels if they are sorted times of which some have offsets from UTC."""
        if not self._are_sorted_dates:
            return None
        dated = tuple(filter(dates.DIGIT.search, self._isos))
        offsets = list(map(dates.offset, dated))
        return _ZonedTimes(dated, offsets) if any(offsets) else None


class _PrefixSearch:
    """A _PrefixSearch bisects naturally sorted texts for those with a given start. In other texts it finds nothing."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        is_sorted = all(earlier <= later for earlier, later in pairwise(map(_natural_key, texts)))
        self._forms = set(map(_form, texts)) if is_sorted else set()

    def span(self, prefix: str) -> Span | None:
        """Return the indices of the texts that begin with `prefix`, or None if no text begins with its `_form`."""
        prefix_form = _form(prefix)
        if not any(_begins_with(form, prefix_form) for form in self._forms):
            return None
        start = bisect_left(self._texts, _natural_key(prefix), key=_natural_key)
        stop = start
        while stop < len(self._texts) and _begins_with(self._texts[stop], prefix):
            stop += 1
        return start, stop


class _ZonedTimes:
    """A _ZonedTimes searches times that are in the order of their instants, and of which some or all have offsets.

    Without their offsets such times need not be sorted, because clocks go back in autumn.
    """

    def __init__(self, isos: Texts, offsets: list[str]) -> None:
        self._instants = list(map(dates.instant, isos)) if all(offsets) else None
        local_times = list(map(str.removesuffix, isos, offsets))
        # Both of these are sorted. One finds where the clocks first show a time, and the other where they last do.
        latest_so_far = tuple(accumulate(local_times, max))
        earliest_to_come = tuple(accumulate(local_times[::-1], min))[::-1]
        self._first_pass = _PrefixSearch(latest_so_far)
        self._last_pass = _PrefixSearch(earliest_to_come)

    def at_instant(self, iso: str) -> Span | None:
        """Return the indices of the instant that a time with an offset names, or None if some labels have no offset."""
        if self._instants is None:
            return None
        instant = dates.instant(iso)
        return bisect_left(self._instants, instant), bisect_right(self._instants, instant)

    def at_clock(self, iso: str) -> Span | None:
        """Return the indices at which the labels' own clocks show a time, or None if they pass that time twice."""
        first = self._first_pass.span(iso)
        last = self._last_pass.span(iso)
        return first if first == last else None


class _Sorting(NamedTuple):
    """A _Sorting is one way to read labels as dates or as numbers, with the order that it gives them."""

    reading: Callable[[str], Any]
    texts: Texts  # the labels that it can read, sorted, and then the others in natural order
    keys: list[Any]  # the sorted values of those that it can read
    is_followed: bool  # whether the labels stand in this order already


def _sorting(texts: Texts, reading: Callable[[str], Any], keys: list[Any]) -> _Sorting:
    """Sort the texts by their `keys`, which are None for those that the `reading` cannot read."""
    readable = sorted((key, len(text), text) for key, text in zip(keys, texts, strict=True) if key is not None)
    words = sorted((text for key, text in zip(keys, texts, strict=True) if key is None), key=_natural_key)
    sorted_keys = [key for key, _, _ in readable]
    sorted_texts = [text for _, _, text in readable]
    is_followed = keys[: len(readable)] == sorted_keys
    return _Sorting(reading, (*sorted_texts, *words), sorted_keys, is_followed)


def _agree(sortings: list[_Sorting]) -> bool:
    """Return whether there is any sorting, and all give the same order."""
    return len({sorting.texts for sorting in sortings}) == 1


def _sortings_as_dates(texts: Texts) -> list[_Sorting]:
    """Return a sorting for each different way to read the texts as dates that can be put in order."""
    distinct_readings = {tuple(map(reading, texts)): reading for reading in dates.readings(texts)}
    sortings = []
    for isos, reading in distinct_readings.items():
        keys, obstacle = _time_keys(texts, isos)
        if not obstacle:
            sortings.append(_sorting(texts, reading, keys))
    return sortings


def _time_keys(texts: Texts, isos: Isos) -> tuple[list[Any], str | None]:
    """Return keys that sort the texts by time, given their ISO forms, and None. A word's key is None.

    If the texts cannot be put in order, return no keys and the reason.
    """
    for text, iso in zip(texts, isos, strict=True):
        if not iso and dates.DIGIT.search(text):
            return [], f"{text!r:.80} is not a date like the others"
    offsets = {iso: dates.offset(iso) for iso in isos if iso}
    distinct_offsets = set(offsets.values()) - {""}
    if len(distinct_offsets) < 2:
        return [iso.removesuffix(offsets[iso]) if iso else None for iso in isos], None
    without_offset = sorted(iso for iso, offset in offsets.items() if not offset)
    if without_offset and not dates.are_of_one_place(distinct_offsets):
        example = texts[isos.index(without_offset[0])]
        return [], f"{example!r:.80} has no offset, and those of the others differ"

    def key(iso: str) -> tuple[int, bool, str]:
        """Place a time by its clock among those without an offset. Between two of those, times go by their instants."""
        place = bisect_left(without_offset, iso.removesuffix(offsets[iso]))
        if offsets[iso]:
            return place, False, dates.instant(iso)
        return place, True, ""

    return [key(iso) if iso else None for iso in isos], None


def _sortings_as_numbers(texts: Texts) -> list[_Sorting]:
    """Return a sorting for each way to read the texts that have digits as numbers."""
    with_digits = list(filter(dates.DIGIT.search, texts))
    if not with_digits:
        return []
    readings = numerals.readings(with_digits)
    if not readings and _are_mostly_plain_numbers(with_digits):
        readings = [numerals.plain]
    return [_sorting(texts, reading, list(map(reading, texts))) for reading in readings]


def _are_mostly_plain_numbers(texts: list[str]) -> bool:
    """Return whether most texts begin like numbers, and all of those are plain ones. Others, as <0.5, are words."""
    like_numbers = [text for text in texts if text.lstrip("+-.")[:1].isdigit()]
    return 2 * len(like_numbers) > len(texts) and all(map(numerals.NUMBER.fullmatch, like_numbers))


def _doubt(texts: Texts, sortings: list[_Sorting]) -> str | None:
    """Return why the texts may be dates or numbers that are out of order, or None if there is no such doubt.

    There is doubt only if they are in natural order, as `naturally_sorted` leaves what it cannot read. Any other order
    was somebody's choice.
    """
    if _agree(sortings):
        return None
    date_readings = dates.readings(texts)
    if not date_readings and not sortings:
        return None
    if list(texts) != sorted(texts, key=_natural_key):
        return None
    if not date_readings:
        example = next(text for text in texts if "," in text)
        cause = f"the comma in {example!r:.80} may mark decimals or thousands"
        return f"{cause}, so their order is unknown; write them as 1.5 or 1500"
    if sortings:
        cause = f"dates such as {texts[0]!r:.80} {dates.DOUBT}"
    else:
        spellings = (tuple(map(reading, texts)) for reading in date_readings)
        fullest = min(spellings, key=lambda isos: isos.count(None))
        _, obstacle = _time_keys(texts, fullest)
        cause = str(obstacle)
    return f"{cause}, so their order is unknown; write all in one form, such as 2013-07-31"


def _natural_key(text: str) -> Any:
    """Return a key that sorts by runs of digits, as numbers, and by the text between them without regard to case."""
    runs: list[Any] = re.split(r"(\d+)", text.casefold())
    runs[1::2] = map(int, runs[1::2])
    return runs, text


def _form(text: str) -> str:
    """Return the text with 0 for every digit and "a" for every run of letters, so that Jul-31 becomes a-00."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d", "0", text))


def _begins_with(text: str, prefix: str) -> bool:
    """Return whether `text` begins with `prefix`, and the prefix does not end in the middle of a number."""
    if not text.startswith(prefix):
        return False
    next_character = text[len(prefix) : len(prefix) + 1]
    return not (prefix[-1:].isdigit() and next_character.isdigit())
