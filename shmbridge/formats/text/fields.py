"""Check many fields of text at once, and turn them into numbers. An error names the line of the first bad field."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import as_numpy, pa, pc
from shmbridge.tensor.labels.numerals import OTHER_MARK, decimal_marks, unsigned, usual_mark

NO_COMMA = "a value with no thousands separator and no decimal comma"  # This follows "expected" in a message.


class Fields(NamedTuple):
    """Fields are texts from a file, with what an error message needs to say where each one stands."""

    texts: Any  # An Arrow array of strings.
    line_of: Callable[[int], int]  # This gives the line number for a position in `texts`.
    where: str = ""  # Words for a message, such as " in the column 'price'".

    def require(self, are_good: Any, expected: str, hint: str = "") -> None:
        """Raise an error about the first field that is false in `are_good`, which has a flag for each."""
        are_good = np.asarray(are_good)
        if not are_good.all():
            bad = int(are_good.argmin())
            found = self.texts[bad].as_py()
            raise InputError(f"line {self.line_of(bad)}: expected {expected}{self.where}, found {found!r:.80}{hint}")

    def require_finite(self, values: NDArray[np.float64], allows_nan: bool, expected: str) -> None:
        """Raise an error about the first field whose value is infinite, or is NaN where that is not allowed."""
        self.require(~np.isinf(values) if allows_nan else np.isfinite(values), expected)

    def refuse(self, pattern: str, expected: str) -> None:
        """Raise an error about the first field in which the regular expression `pattern` occurs."""
        self.require(pc.invert(pc.match_substring_regex(self.texts, pattern)), expected)

    def numbers(self, expected: str, hint: str = "") -> NDArray[np.float64]:
        """Return the fields as numbers, which need not be finite. Their decimal mark must be a point."""
        texts = pc.replace_substring(self.texts, "\u2212", "-")
        try:
            return as_numpy(pc.cast(texts, pa.float64()))
        except pa.ArrowInvalid:
            self.require(_are_numbers(texts, unsigned(".")), expected, hint)
            raise

    def are_written_with(self, mark: str, thousands: str) -> bool:
        """Tell whether all fields are numbers with this decimal mark, and at most this thousands separator."""
        return bool(_are_numbers(self.texts, unsigned(mark, thousands)).all())

    def with_decimal_points(self, delimiter: str, expected: str, column_marks: list[str] | None = None) -> "Fields":
        """Return the fields with a point as the decimal mark, and without thousands separators.

        `column_marks` are the decimal marks that suit the whole column of which these fields are a part. Without them
        thousands separators are refused, since only a whole column can show that a mark is one.
        """
        is_whole_column = column_marks is not None
        if column_marks is None:
            marks = decimal_marks(self.are_written_with, delimiter, is_whole_column=False)
        else:
            marks = column_marks
        usual = usual_mark(delimiter)
        if len(marks) == 2:  # 1,500 may be 1.5 or 1500
            unusual = OTHER_MARK[usual]
            decimals = f"more or fewer than three decimals to show that {unusual!r} is not one"
            self.refuse(f"[{unusual}]", f"no thousands separator, or {decimals}")
        if not marks:
            self._explain_why_no_mark_suits(usual, expected, is_whole_column)
        mark = marks[0] if marks else usual
        ungrouped = pc.replace_substring(self.texts, OTHER_MARK[mark], "")
        return self._replace(texts=pc.replace_substring(ungrouped, ",", "."))

    def _explain_why_no_mark_suits(self, usual: str, expected: str, is_whole_column: bool) -> None:
        """Raise an error about a field that is no number, has a thousands separator, or has the unusual decimal mark.

        If these fields are only a part of their column, the one at fault may be elsewhere, and nothing is raised.
        """
        unusual = OTHER_MARK[usual]
        self.require(_are_numbers(self.texts, f"{unsigned(usual, unusual)}|{unsigned(unusual, usual)}"), expected)
        if not is_whole_column:
            two_marks = "[.,].*[.,]"
            self.refuse(f"{two_marks}|," if unusual == "," else two_marks, NO_COMMA)
        thousands = unusual if is_whole_column else ""
        one_mark = f"one decimal mark, and others have a {'point' if usual == '.' else 'comma'}"
        self.require(_are_numbers(self.texts, unsigned(usual, thousands)), one_mark)


def _are_numbers(texts: Any, pattern: str) -> NDArray[np.bool_]:
    """Mark the texts that, after a sign, match `pattern` or spell NaN or infinity."""
    return as_numpy(pc.match_substring_regex(texts, f"^[-+\u2212]?(?:{pattern}|(?i:nan|inf|infinity))$"))
