"""The rows in which a report or a pivot table adds up its other rows. Summed with those, they would count twice."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Flags = NDArray[np.bool_]
Coded = tuple[NDArray[np.int64], list[str]]  # each row's place among the labels, and those labels

_TOTAL = (
    "(?:grand |sub-? ?)?total(?:s|e|es|t)?|totaal|total général|(?:ins)?gesamt(?:ergebnis|summe)?|summe"
    "|итого|[合总總][计計]"
)
TOTAL_WORDS = f"{_TOTAL}|sum|all|overall"  # the last are often ordinary labels
ROUNDING = 0.005  # of the parts' magnitudes: how far a printed total may be from their sum


def is_named_as_total(texts: Any, surely: bool = False) -> Flags:
    """Of an Arrow column. Unless `surely`, that includes ``All`` and ``Bern Total``."""
    import pyarrow.compute as pc

    name = _TOTAL if surely else f"{TOTAL_WORDS}|.+ (?:{_TOTAL})|(?:{_TOTAL}) .+"
    return np.asarray(pc.match_substring_regex(texts, rf"^\s*(?:{name})[\s:]*$", ignore_case=True))


def total_rows(keys: Mapping[str, Coded], values: NDArray[Any] | None, kept: Flags, others: Sequence[Flags]) -> Flags:
    """Those of the `kept` rows that are named as totals, and add up. `others` name them in columns that are no keys."""
    codes, totals = [column for column, _ in keys.values()], np.zeros_like(kept)
    named, surely = ([_named(key, surely) & kept for key in keys.values()] for surely in (False, True))
    if values is not None:
        for columns in [*named, *others], named:  # a word in another column need not mean a total
            totals |= _adding_up(codes, values, kept & ~totals, columns)
    is_corner = np.logical_and.reduce(surely)
    if len(keys) > 1 and all(np.count_nonzero(flags) == 1 for flags in surely):  # a mean, or a count of the rows
        totals |= is_corner
    if totals.any():
        log.warning("left out %s row(s) that hold totals of the others", f"{totals.sum():,}")
    for (name, (column, texts)), flags in zip(keys.items(), surely, strict=True):
        if (doubtful := flags & ~totals).any():
            log.warning(
                "in the column %r, %r was kept as a label, since its rows are not the sums of the others; "
                "remove them if they are totals",
                name,
                texts[column[doubtful.argmax()]],
            )
    return totals


def _named(key: Coded, surely: bool) -> Flags:
    import pyarrow as pa

    return is_named_as_total(pa.array([*key[1], ""]), surely)[key[0]]


def _adding_up(codes: Sequence[NDArray[np.int64]], values: NDArray[Any], kept: Flags, flags: Sequence[Flags]) -> Flags:
    """Rows that are flagged in the same columns go together, and are set against the rows with no flag."""
    found, is_flagged = np.zeros_like(kept), np.logical_or.reduce(flags) & kept
    if not is_flagged.any() or (parts := np.flatnonzero(kept & ~is_flagged)).size < 2:
        return found
    flagged = np.flatnonzero(is_flagged)
    patterns, kinds = np.unique([column[flagged] for column in flags], axis=1, return_inverse=True)
    for kind, pattern in enumerate(patterns.T):
        rows = flagged[kinds.ravel() == kind]
        groups = _groups(
            [column for column, is_summed in zip(codes, pattern, strict=False) if not is_summed], kept.size
        )
        said, summed, size = (
            np.bincount(groups[some], weights, groups.max() + 1)[np.unique(groups[rows])]
            for some, weights in ((rows, values[rows]), (parts, values[parts]), (parts, np.abs(values[parts])))
        )
        levels = range(1, min(rows.size, 3) + 1)  # subtotals and their grand total may share a column
        found[rows] = said.any() and any((np.abs(said / level - summed) <= ROUNDING * size).all() for level in levels)
    return found


def _groups(columns: Sequence[NDArray[np.int64]], rows: int) -> NDArray[np.int64]:
    """One number for each combination."""
    groups = np.zeros(rows, np.int64)
    for column in columns:
        groups = np.unique(groups * (column.max() + 2) + column, return_inverse=True)[1]
    return groups
