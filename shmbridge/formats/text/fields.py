"""Many fields of text at once: as numbers, or with the line of the first that is wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.tensor.labels.numerals import OTHER_MARK, decimal_marks, unsigned, usual_mark

NO_COMMA = "a value with no thousands separator and no decimal comma"


class Fields(NamedTuple):
    texts: Any  # an Arrow array
    line_of: Callable[[int], int]  # the field at a place
    where: str = ""  # such as their column

    def require(self, good: Any, expected: str, hint: str = "") -> None:
        if not (good := np.asarray(good)).all():
            found = self.texts[bad := int(good.argmin())].as_py()
            raise InputError(f"line {self.line_of(bad)}: expected {expected}{self.where}, found {found!r:.80}{hint}")

    def refuse(self, pattern: str, expected: str) -> None:
        self.require(pc.invert(pc.match_substring_regex(self.texts, pattern)), expected)

    def numbers(self, expected: str, hint: str = "") -> NDArray[np.float64]:
        """From fields with decimal points. They need not be finite."""
        texts = pc.replace_substring(self.texts, "\u2212", "-")
        try:
            return np.asarray(pc.cast(texts, pa.float64()))
        except pa.ArrowInvalid:
            self.require(_are_numbers(texts, unsigned(".")), expected, hint)
            raise

    def fit(self, mark: str, thousands: str) -> bool:
        """Whether all are numbers that are written so."""
        return bool(_are_numbers(self.texts, unsigned(mark, thousands)).all())

    def with_points(self, delimiter: str, expected: str, of_column: list[str] | None = None) -> "Fields":
        """With a point as the decimal mark, and no thousands separators. Only the marks `of_column` can show those."""
        is_whole_column = of_column is not None
        marks = decimal_marks(self.fit, delimiter, False) if of_column is None else of_column
        usual = usual_mark(delimiter)
        odd = OTHER_MARK[usual]
        if len(marks) == 2:
            decimals = f"more or fewer than three decimals to show that {odd!r} is not one"
            self.refuse(f"[{odd}]", f"no thousands separator, or {decimals}")
        if not marks:  # one of these names the cause
            self.require(_are_numbers(self.texts, f"{unsigned(usual, odd)}|{unsigned(odd, usual)}"), expected)
            if not is_whole_column:
                self.refuse("[.,].*[.,]" + "|," * (odd == ","), NO_COMMA)
            one_mark = f"one decimal mark, and others have a {'point' if usual == '.' else 'comma'}"
            self.require(_are_numbers(self.texts, unsigned(usual, odd * is_whole_column)), one_mark)
        ungrouped = pc.replace_substring(self.texts, OTHER_MARK[marks[0] if marks else usual], "")
        return self._replace(texts=pc.replace_substring(ungrouped, ",", "."))


def _are_numbers(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, f"^[-+\u2212]?(?:{pattern}|(?i:nan|inf|infinity))$"))
