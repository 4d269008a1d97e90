"""Numbers as people write them: 1,25 and 1,250.5, and in labels also $3 and 2.5 mg.

`decimal_marks` is the one rule for what a comma or a point is, in labels and in every text format.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

Reading = Callable[[str], float | None]

OTHER_MARK = {".": ",", ",": "."}
_CURRENCY, _GAPS = "(?:[$€£¥] ?)?", "'\u2019 \xa0\u202f"  # a label's thousands may also be set off by these


def unsigned(mark: str, thousands: str = "") -> str:
    """A pattern for Python and Arrow: a number with this decimal mark, and perhaps any of these separators."""
    exponent = r"(?:[eE][-+]?\d+)?"
    grouped = rf"|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+(?:[{mark}]\d*{exponent})?" if thousands else ""
    return rf"(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+){exponent}{grouped})"


NUMBER = re.compile(f"[-+]?{unsigned('.')}")


def usual_mark(delimiter: str) -> str:
    """Spreadsheets put semicolons between fields where the comma is the decimal mark."""
    return "," if delimiter == ";" else "."


def decimal_marks(fits: Callable[[str, str], object], delimiter: str = "", is_whole_column: bool = True) -> list[str]:
    """Those that some numbers may have: one if that is settled, and both if it is in doubt, as for 1,500.

    ``fits(mark, thousands)`` says whether all are written so. Only a whole column can show what separates thousands.
    """
    if fits(usual := usual_mark(delimiter), ""):
        return [usual]
    ways = OTHER_MARK.items() if is_whole_column else [(".", "")]
    return [mark for mark, thousands in ways if fits(mark, thousands)]


def readings(texts: Sequence[str]) -> list[Reading]:
    """The ways to read all of these labels, which must have one unit."""
    if all(map(NUMBER.fullmatch, texts)):
        return [plain]
    unit = re.split(r"\d", texts[0])[-1]
    if unit.startswith("."):  # 1.10. numbers a section
        return []

    def pattern(mark: str, thousands: str) -> re.Pattern[str]:
        number = rf"(?=\d)({unsigned(mark, thousands + _GAPS)})(?<=\d)"
        return re.compile(rf"{_CURRENCY}([-+\u2212]?){_CURRENCY}{number}(?:{re.escape(unit)})?")

    marks = decimal_marks(lambda *way: all(map(pattern(*way).fullmatch, texts)))
    return [partial(_value, pattern(mark, OTHER_MARK[mark]), mark) for mark in marks]


def plain(text: str) -> float | None:
    return float(text) if NUMBER.fullmatch(text) else None


def _value(pattern: re.Pattern[str], mark: str, text: str) -> float | None:
    if not (match := pattern.fullmatch(text)):
        return None
    size = float(re.sub(f"[{OTHER_MARK[mark]}{_GAPS}]", "", match[2]).replace(",", "."))
    return size if match[1] in ("", "+") else -size
