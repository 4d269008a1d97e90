"""Read numbers as people write them: 1,25 and 1,250.5, and in labels also $3 and 2.5 mg.

`decimal_marks` is the one rule for what a comma or a point means, in labels and in every text format.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

Reading = Callable[[str], float | None]  # one way to read texts as numbers, which gives None for a text that is none

OTHER_MARK = {".": ",", ",": "."}  # for each decimal mark, the mark that may then separate thousands

_CURRENCY = "(?:[$€£¥] ?)?"  # a pattern for the sign of a currency, which may stand before a label's number
_SPACERS = "'\u2019 \xa0\u202f"  # the apostrophes and the blanks that may also separate thousands in a label


def unsigned(mark: str, thousands: str = "") -> str:
    """Return a pattern, valid in Python and in Arrow, for a number without a sign that has this decimal `mark`.

    Any of the characters in `thousands` may separate its thousands.
    """
    exponent = r"(?:[eE][-+]?\d+)?"
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+){exponent}"
    if not thousands:
        return f"(?:{ungrouped})"
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{mark}]\d*{exponent})?"
    return f"(?:{ungrouped}|{grouped})"


NUMBER = re.compile(f"[-+]?{unsigned('.')}")  # a number as programs write it, such as -1.5e3


def usual_mark(delimiter: str) -> str:
    """Return the decimal mark to expect in a file whose fields have this `delimiter`.

    Spreadsheets put semicolons between fields where the comma is the decimal mark.
    """
    return "," if delimiter == ";" else "."


def decimal_marks(fits: Callable[[str, str], object], delimiter: str = "", is_whole_column: bool = True) -> list[str]:
    """Return the decimal marks that some numbers may have: one if that is settled, and both if it is in doubt.

    ``fits(mark, thousands)`` says whether all of the numbers are written with that decimal mark and that separator of
    thousands. 1,500 fits both ways. Only a whole column can show what separates thousands, so otherwise nothing may.
    """
    usual = usual_mark(delimiter)
    if fits(usual, ""):
        return [usual]
    ways = OTHER_MARK.items() if is_whole_column else [(".", "")]
    return [mark for mark, thousands in ways if fits(mark, thousands)]


def readings(texts: Sequence[str]) -> list[Reading]:
    """Return the ways to read all of these labels as numbers. Those that have a unit must have that of the first."""
    if all(map(NUMBER.fullmatch, texts)):
        return [plain]
    unit = re.split(r"\d", texts[0])[-1]  # whatever follows the last digit
    if unit.startswith("."):  # 1.10. numbers a section
        return []

    def fits(mark: str, thousands: str) -> bool:
        return all(map(_label_pattern(mark, thousands, unit).fullmatch, texts))

    return [partial(_value, _label_pattern(mark, OTHER_MARK[mark], unit), mark) for mark in decimal_marks(fits)]


def plain(text: str) -> float | None:
    """Return the value of a number as programs write it, or None for any other text."""
    return float(text) if NUMBER.fullmatch(text) else None


def _label_pattern(mark: str, thousands: str, unit: str) -> re.Pattern[str]:
    """Return the pattern of a label such as -$1,250.5 or 2.5 mg, with the groups `sign` and `digits`."""
    sign = r"(?P<sign>[-+\u2212]?)"
    digits = rf"(?=\d)(?P<digits>{unsigned(mark, thousands + _SPACERS)})(?<=\d)"  # it begins and ends with a digit
    return re.compile(f"{_CURRENCY}{sign}{_CURRENCY}{digits}(?:{re.escape(unit)})?")


def _value(pattern: re.Pattern[str], mark: str, text: str) -> float | None:
    """Return the value of a label that matches a `_label_pattern` for this decimal `mark`, or else None."""
    match = pattern.fullmatch(text)
    if not match:
        return None
    ungrouped = re.sub(f"[{OTHER_MARK[mark]}{_SPACERS}]", "", match["digits"])
    magnitude = float(ungrouped.replace(",", "."))
    return magnitude if match["sign"] in ("", "+") else -magnitude
