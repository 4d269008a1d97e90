"""A table's column of numbers as text. Its marks are judged over the whole column, since one value seldom tells."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.text.entries import DECIMAL

NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "NULL", "null", r"\N", "NaN", "nan", "NAN"  # as programs write a gap
_GROUPED = {
    ",": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$",
    ".": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$",
}

Require = Callable[[Any, str], None]  # which values are good, and what was expected


def parse_values(column: Any, name: str, usual_mark: str, line_of: Callable[[str], int]) -> NDArray[np.float64]:
    """With NaN for a gap. `usual_mark` is the decimal mark that goes with the file's delimiter."""
    typed = pc.utf8_trim_whitespace(column)
    typed = pc.if_else(pc.is_in(typed, pa.array(NO_VALUE)), None, typed)

    def require(good: Any, expected: str) -> None:
        if (bad := pc.index(good, False).as_py()) >= 0:
            found = typed[bad].as_py()
            raise InputError(f"line {line_of(found)}: expected {expected} in the column {name!r}, found {found!r:.80}")

    texts = pc.replace_substring(typed, "\u2212", "-")
    if thousands := _thousands_mark(texts, usual_mark, require):
        texts = pc.replace_substring(texts, thousands, "")
    texts = pc.replace_substring(texts, ",", ".")
    try:
        numbers = pc.cast(texts, pa.float64())
    except pa.ArrowInvalid:
        require(pc.match_substring_regex(texts, DECIMAL), "a number")
        raise
    require(pc.is_finite(numbers), "a finite number, or an empty field")
    return np.asarray(numbers)


def _thousands_mark(texts: Any, usual_mark: str, require: Require) -> str | None:
    marked = {mark: found for mark in _GROUPED if len(found := texts.filter(pc.match_substring(texts, mark)))}
    may_group = [
        mark for mark, found in marked.items() if pc.all(pc.match_substring_regex(found, _GROUPED[mark])).as_py()
    ]
    if len(marked) == 2:
        if len(may_group) != 1:
            require(pc.invert(pc.match_substring(texts, ",")), "one decimal mark, and others have a point")
        return may_group[0]
    for mark in may_group:
        if pc.max(pc.count_substring(marked[mark], mark)).as_py() > 1:
            return mark
        if mark != usual_mark:
            expected = f"no thousands separator, or more or fewer than three decimals to show that {mark!r} is not one"
            require(pc.invert(pc.match_substring(texts, mark)), expected)
    return None
