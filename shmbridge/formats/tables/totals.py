"""Find the rows in which a report or a pivot table adds up its other rows, which would otherwise count twice.

A row is taken for a total if one of its labels resembles that of a total, and its value is the sum of its parts.
The parts are the ordinary rows that it would cover.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.arrow import as_numpy, pa, pc

log = logging.getLogger(__name__)

Flags = NDArray[np.bool_]
Codes = NDArray[np.signedinteger[Any]]

# The words that can only mean a total, in the languages in which spreadsheets commonly write them.
_SURE_WORDS = (
    "(?:grand |sub-? ?)?total(?:s|e|es|t)?|totaal|total général|(?:ins)?gesamt(?:ergebnis|summe)?|summe"
    "|итого|[合总總][计計]"
)
TOTAL_WORDS = rf"{_SURE_WORDS}|\b(?:sum|all|overall)\b"  # These include words that have other meanings too.
_PUNCTUATION = " :()"  # This may stand around such a word, as in "Total:" and "(All)".
# How far a total may be from the sum of its parts, as a share of their magnitudes. Printed figures are rounded.
ROUNDING = 0.005
# The share of a set of subtotals that must add up. Published totals also cover parts that were withheld.
_MIN_AGREEING = 0.5
# The most levels of totals that may be marked in one column, such as subtotals and their grand total.
_MAX_LEVELS = 3


class NeedsAllRowsError(Exception):
    """Some rows may be totals, and no proc can tell that from its own share of the table."""


class Amounts(NamedTuple):
    """Amounts are sums over the values of rows. Each item covers one row of the table, or several that were merged."""

    values: NDArray[Any]
    magnitudes: NDArray[Any]  # The sum of |value|.
    nonzeros: NDArray[Any]  # The number of values that are not zero.


class Resemblance(IntEnum):
    """A Resemblance says how much a label looks like that of a total."""

    NONE = 0
    FAINT = 1  # "Total Recall", "All cities"
    LIKELY = 2  # "All", and "Bern Total" in a column that also has "Bern"
    SURE = 3  # "Total"


class CodedColumn(NamedTuple):
    """A CodedColumn is a column of text, stored as its distinct texts and a code for each row."""

    codes: Codes  # Each row's position among the texts, or -1 for an empty row.
    texts: Any  # A list, or an Arrow array.

    @classmethod
    def of(cls, column: Any) -> "CodedColumn":
        """Encode a chunked Arrow column of text."""
        encoded = column.dictionary_encode().combine_chunks()
        return cls(np.asarray(encoded.indices), encoded.dictionary)

    def relevant_texts(self) -> list[str]:
        """Return the texts that `resemblance` depends on, such as "Bern Total" and "Bern". They must be in Arrow."""
        has_word = pc.match_substring_regex(self.texts, TOTAL_WORDS, ignore_case=True)
        with_word = leniently_decoded(self.texts.filter(has_word))
        stems = _without_total_word(pa.array(with_word, pa.string()))
        return with_word + leniently_decoded(stems.filter(pc.is_in(stems, self.texts)))

    def resemblance(self) -> NDArray[np.int8]:
        """Return the `Resemblance` of each row."""
        texts = self.texts if isinstance(self.texts, pa.Array) else pa.array(self.texts, pa.string())
        positions = np.flatnonzero(as_numpy(pc.match_substring_regex(texts, TOTAL_WORDS, ignore_case=True)))
        if not positions.size:
            return np.zeros(len(self.codes), np.int8)
        with_word = pc.utf8_trim(texts.take(positions), _PUNCTUATION)
        stems = _without_total_word(with_word)

        def matches(pattern: str) -> Flags:
            return np.asarray(pc.match_substring_regex(with_word, f"^(?:{pattern})$", ignore_case=True))

        has_word_at_an_end = matches(f".+ (?:{TOTAL_WORDS})|(?:{TOTAL_WORDS}) .+")
        is_stem_a_label = np.asarray(pc.and_(pc.not_equal(stems, with_word), pc.is_in(stems, texts)))
        is_subtotal = has_word_at_an_end & is_stem_a_label
        by_text = np.zeros(len(texts) + 1, np.int8)  # the last is for the code -1
        by_text[positions] = np.select(
            [matches(_SURE_WORDS), matches(TOTAL_WORDS) | is_subtotal, has_word_at_an_end],
            [Resemblance.SURE, Resemblance.LIKELY, Resemblance.FAINT],
        )
        return by_text[self.codes]


def leniently_decoded(texts: Any) -> list[str]:
    """Return an Arrow array of texts as a list. Bad bytes are replaced, since an unused column need not be UTF-8."""
    return [text.decode(errors="replace") for text in texts.cast(pa.binary()).to_pylist()]


def _without_total_word(texts: Any) -> Any:
    """Turn "Bern Total" and "Total for Bern" into "Bern"."""
    pattern = f"(?i) (?:{_SURE_WORDS})$|^(?:{_SURE_WORDS}) (?:for )?"
    return pc.replace_substring_regex(pc.utf8_trim(texts, _PUNCTUATION), pattern, "")


def total_rows(
    keys: Mapping[str, CodedColumn], others: Mapping[str, CodedColumn], amounts: Amounts | None, is_kept: Flags
) -> Flags:
    """Mark the totals among the rows that are kept so far. Warn of them, and of rows that only have their name.

    `keys` are the columns of the modes and `others` are unused columns, both by name. `amounts` is None if the rows
    are only counted.
    """
    columns = [*keys.items(), *others.items()]
    resemblances = [column.resemblance() for _, column in columns]
    is_total = np.zeros_like(is_kept)
    if not any(map(np.any, resemblances)):
        return is_total
    key_resemblances = resemblances[: len(keys)]

    if amounts is not None:
        has_value = ~np.isnan(amounts.values)  # a total also covers the rows that have an empty key
        key_codes = [column.codes for column in keys.values()]
        # The second pass looks at the keys alone, since a word in another column need not mean a total.
        for considered in resemblances, key_resemblances:
            is_likely = [resemblance >= Resemblance.LIKELY for resemblance in considered]
            is_undecided = has_value & ~is_total
            is_part = is_undecided & ~np.logical_or.reduce(is_likely)
            is_total |= _subtotals(key_codes, amounts, is_part, [flags & is_undecided for flags in is_likely])
            has_any_resemblance = np.logical_or.reduce(considered)
            is_total |= _grand_totals(amounts, is_part, has_any_resemblance & is_kept)

    # A lone row that says "Total" in every key need not add up, since it may be a mean or a count of the rows.
    is_sure = [(resemblance == Resemblance.SURE) & is_kept for resemblance in key_resemblances]
    if len(keys) > 1 and all(np.count_nonzero(flags) == 1 for flags in is_sure):
        is_total |= np.logical_and.reduce(is_sure)

    is_total &= is_kept
    if is_total.any():
        example = _examples(columns, [(resemblance > Resemblance.NONE) & is_total for resemblance in resemblances])[0]
        log.warning("left out %s row(s) that hold totals of the others, such as %s", f"{is_total.sum():,}", example)
    stays = is_kept & ~is_total
    for example in _examples(columns, [(resemblance == Resemblance.SURE) & stays for resemblance in resemblances]):
        log.warning("kept the rows with %s, which are not the others' sums; remove them if they are totals", example)
    return is_total


def _examples(columns: Iterable[tuple[str, CodedColumn]], flags_by_column: Iterable[Flags]) -> list[str]:
    """Describe the first flagged row of each column that has one, for a message."""
    examples = []
    for (name, column), flags in zip(columns, flags_by_column, strict=True):
        if flags.any():
            text = str(column.texts[column.codes[flags.argmax()]])
            examples.append(f"{text!r:.60} in the column {name!r:.60}")
    return examples


def _grand_totals(amounts: Amounts, is_part: Flags, is_candidate: Flags) -> Flags:
    """Mark the candidates whose value is the sum of all the parts, whatever their other keys are.

    A candidate with a faint resemblance is a part itself, so each row is left out of the sum that it is compared with.
    """

    def sum_of_other_parts(by_row: NDArray[Any]) -> NDArray[Any]:
        own = np.where(is_part, by_row, 0)
        return np.asarray(own.sum(dtype=float) - own)

    others = Amounts(*map(sum_of_other_parts, amounts))
    adds_up = np.abs(amounts.values - others.values) <= ROUNDING * others.magnitudes
    is_evidence = (others.nonzeros > 1) & (amounts.values != 0)  # zero, or a copy of one row, may agree by chance
    return np.asarray(is_candidate & is_evidence & adds_up)


def _subtotals(key_codes: Sequence[Codes], amounts: Amounts, is_part: Flags, is_flagged: Sequence[Flags]) -> Flags:
    """Mark the rows that are sums over some of the keys. `is_flagged` marks the candidates of each column, keys first.

    Candidates that are flagged in the same columns are accepted or rejected together. They would be sums over those
    columns, so each is compared with the parts that share its other keys. Sums of a single part may agree by chance,
    so they are accepted only if the table has other subtotals too.
    """
    is_subtotal = np.zeros_like(is_part)
    candidates = np.flatnonzero(np.logical_or.reduce(is_flagged))
    if not candidates.size:
        return is_subtotal
    all_agree = np.zeros_like(is_part)
    patterns, pattern_of_candidate = np.unique([flags[candidates] for flags in is_flagged], axis=1, return_inverse=True)
    for number, is_summed_over in enumerate(patterns.T):
        rows = candidates[pattern_of_candidate.ravel() == number]
        other_keys = [codes for key, codes in enumerate(key_codes) if not is_summed_over[key]]
        agrees, nonzero_parts = _compare_with_parts(rows, _groups(other_keys, is_part.size), amounts, is_part)
        is_evidence = nonzero_parts > 1
        is_subtotal[rows] = is_evidence.any() and agrees[is_evidence].mean() >= _MIN_AGREEING
        all_agree[rows] = agrees.all()
    return is_subtotal | all_agree if is_subtotal.any() else is_subtotal


def _groups(key_codes: Sequence[Codes], rows: int) -> NDArray[np.int64]:
    """Return a number from 0 for each row, which is the same for rows that agree in all these keys."""
    groups = np.zeros(rows, np.int64)
    for codes in key_codes:
        radix = codes.max() + 2  # the codes begin at -1
        _, groups = np.unique(groups * radix + codes, return_inverse=True)
    return groups


def _compare_with_parts(
    candidates: NDArray[Any], groups: NDArray[np.int64], amounts: Amounts, is_part: Flags
) -> tuple[Flags, NDArray[Any]]:
    """Return two things for each group that has candidates: whether they add up, and how many parts are not zero.

    Each level of totals states the sum of the parts once. So the candidates of a group add up if, for some number
    of levels n, |Σ candidates / n - Σ parts| ≤ ROUNDING · Σ |parts|.
    """
    group_count = groups.max() + 1
    candidate_counts = np.bincount(groups[candidates], minlength=group_count)
    stated = np.bincount(groups[candidates], amounts.values[candidates], group_count)
    parts = Amounts(*(np.bincount(groups[is_part], by_row[is_part], group_count) for by_row in amounts))
    agrees = np.zeros(group_count, bool)
    for levels in range(1, _MAX_LEVELS + 1):
        is_close = np.abs(stated / levels - parts.values) <= ROUNDING * parts.magnitudes
        agrees |= is_close & (levels <= candidate_counts)
    has_candidates = candidate_counts > 0
    return agrees[has_candidates], parts.nonzeros[has_candidates]
