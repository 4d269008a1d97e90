"""The rows in which a report or a pivot table adds up its other rows. Summed with those, they would count twice."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.libraries import pa, pc

log = logging.getLogger(__name__)

Flags = NDArray[np.bool_]
Codes = NDArray[np.signedinteger[Any]]

_TOTAL = (
    "(?:grand |sub-? ?)?total(?:s|e|es|t)?|totaal|total général|(?:ins)?gesamt(?:ergebnis|summe)?|summe"
    "|итого|[合总總][计計]"
)
TOTAL_WORDS = rf"{_TOTAL}|\b(?:sum|all|overall)\b"
ROUNDING = 0.005  # of the parts' magnitudes: how far a printed total may be from their sum


class NeedsAllRowsError(Exception):
    """No proc can tell from its share of the rows which are totals, or how dates are written."""


class Amounts(NamedTuple):
    """Of rows that may each stand for several."""

    values: NDArray[Any]
    sizes: NDArray[Any]  # the sums of their magnitudes
    nonzeros: NDArray[Any]


class Sound(IntEnum):
    """How much a label sounds like a total."""

    NOT = 0
    FAINTLY = 1  # Total Recall, All cities
    LIKELY = 2  # All, and Bern Total beside Bern
    SURELY = 3  # Total


class Column(NamedTuple):
    codes: Codes  # each row's place among the texts, or -1
    texts: Any  # a list, or an Arrow array

    @classmethod
    def of(cls, texts: Any) -> "Column":
        encoded = texts.dictionary_encode().combine_chunks()
        return cls(np.asarray(encoded.indices), encoded.dictionary)

    def telling_texts(self) -> list[str]:
        """Of an Arrow array: those that `sounds` depends on."""
        some = self.texts.filter(pc.match_substring_regex(self.texts, TOTAL_WORDS, ignore_case=True))
        rest = _without_the_word(pa.array(named := decoded(some), pa.string()))
        return named + decoded(rest.filter(pc.is_in(rest, self.texts)))

    def sounds(self) -> NDArray[Any]:
        texts = pa.array(self.texts, pa.string())
        sounds = np.zeros(len(texts) + 1, np.int8)
        places = np.flatnonzero(np.asarray(pc.match_substring_regex(texts, TOTAL_WORDS, ignore_case=True)))
        some = pc.utf8_trim(texts.take(places), " :()")
        rest = _without_the_word(some)

        def match(pattern: str) -> Flags:
            return np.asarray(pc.match_substring_regex(some, f"^(?:{pattern})$", ignore_case=True))

        is_affixed = match(f".+ (?:{TOTAL_WORDS})|(?:{TOTAL_WORDS}) .+")
        is_subtotal = is_affixed & np.asarray(pc.and_(pc.not_equal(rest, some), pc.is_in(rest, texts)))
        kinds = [match(_TOTAL), match(TOTAL_WORDS) | is_subtotal, is_affixed]
        sounds[places] = np.select(kinds, [Sound.SURELY, Sound.LIKELY, Sound.FAINTLY])
        return sounds[self.codes]


def decoded(texts: Any) -> list[str]:
    """A column that is not used need not be UTF-8."""
    return [text.decode(errors="replace") for text in texts.cast(pa.binary()).to_pylist()]


def _without_the_word(texts: Any) -> Any:
    return pc.replace_substring_regex(pc.utf8_trim(texts, " :()"), f"(?i) (?:{_TOTAL})$|^(?:{_TOTAL}) (?:for )?", "")


def total_rows(keys: Mapping[str, Column], others: Mapping[str, Column], amounts: Amounts | None, kept: Flags) -> Flags:
    """Those of the `kept` rows that are named as totals, and add up. `amounts` is None where rows are counted."""
    columns = [*keys.items(), *others.items()]
    sounds, totals = [column.sounds() for _, column in columns], np.zeros_like(kept)
    if not any(map(np.any, sounds)):
        return totals
    if amounts:
        counts, codes = ~np.isnan(amounts.values), [column.codes for column in keys.values()]  # with an empty key too
        for some in sounds, sounds[: len(keys)]:  # a word in another column need not mean a total
            flags = [sound >= Sound.LIKELY for sound in some]
            parts = counts & ~totals & ~np.logical_or.reduce(flags)
            totals |= _subtotals(codes, amounts, parts, [flag & counts & ~totals for flag in flags])
            totals |= _grand_totals(amounts, parts, np.logical_or.reduce(some) & kept)
    corners = [(sound == Sound.SURELY) & kept for sound in sounds[: len(keys)]]
    if len(keys) > 1 and all(np.count_nonzero(flags) == 1 for flags in corners):  # a mean, or a count of the rows
        totals |= np.logical_and.reduce(corners)
    if (totals := totals & kept).any():
        example = _examples(columns, [(sound > 0) & totals for sound in sounds])[0]
        log.warning("left out %s row(s) that hold totals of the others, such as %s", f"{totals.sum():,}", example)
    for example in _examples(columns, [(sound == Sound.SURELY) & kept & ~totals for sound in sounds]):
        log.warning("kept the rows with %s, which are not the others' sums; remove them if they are totals", example)
    return totals


def _examples(columns: Iterable[tuple[str, Column]], flags: Iterable[Flags]) -> list[str]:
    return [
        f"{str(column.texts[column.codes[rows.argmax()]])!r:.60} in the column {name!r:.60}"
        for (name, column), rows in zip(columns, flags, strict=True)
        if rows.any()
    ]


def _grand_totals(amounts: Amounts, parts: Flags, named: Flags) -> Flags:
    """Whatever their other fields say. One that is named only faintly is among the `parts` itself."""
    others, size, count = (own.sum(dtype=float) - own for own in (np.where(parts, each, 0) for each in amounts))
    return np.asarray(
        named & (count > 1) & (amounts.values != 0) & (np.abs(amounts.values - others) <= ROUNDING * size)
    )


def _subtotals(codes: Sequence[Codes], amounts: Amounts, parts: Flags, flags: Sequence[Flags]) -> Flags:
    """Rows that are flagged in the same columns go together. Each is set against the parts with its other keys.

    Published totals also cover parts that were withheld, so half of them must add up. Sums of one part
    count only beside others.
    """
    found, flagged = np.zeros_like(parts), np.flatnonzero(np.logical_or.reduce(flags))
    if not flagged.size:
        return found
    patterns, kinds = np.unique([column[flagged] for column in flags], axis=1, return_inverse=True)
    trivial = found.copy()
    for kind, pattern in enumerate(patterns.T):
        rows, groups = flagged[kinds.ravel() == kind], np.zeros(parts.size, np.int64)
        for column, is_summed in zip(codes, pattern, strict=False):
            if not is_summed:
                groups = np.unique(groups * (column.max() + 2) + column, return_inverse=True)[1]
        by_group = partial(np.bincount, minlength=groups.max() + 1)
        said, sayings = by_group(groups[rows], amounts.values[rows]), by_group(groups[rows])
        summed, size, count = (by_group(groups[parts], each[parts]) for each in amounts)
        # Subtotals and their grand total may share a column, and then say the sum several times.
        agrees = np.any([(np.abs(said / n - summed) <= ROUNDING * size) & (n <= sayings) for n in (1, 2, 3)], axis=0)
        is_telling = (sayings > 0) & (count > 1)
        found[rows] = is_telling.any() and agrees[is_telling].mean() >= 0.5
        trivial[rows] = agrees[sayings > 0].all()
    return found | trivial if found.any() else found
