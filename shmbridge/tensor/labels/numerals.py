"""Labels that are numbers as people write them: 1,25 and 1,250.5, or $3 and 2.5 mg."""

import re
from collections.abc import Callable, Sequence
from functools import partial

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

Reading = Callable[[str], float | None]

_CURRENCY, _GROUPING = "[$€£¥] ?", "'\u2019 \xa0\u202f"


def readings(texts: Sequence[str]) -> list[Reading]:
    """The ways to read all of them, which must have one unit. 1,500 has two."""
    if all(map(NUMBER.fullmatch, texts)):
        return [plain]
    unit = re.split(r"\d", texts[0])[-1]
    if unit.startswith("."):  # 1.10. numbers a section
        return []
    ways: list[Reading] = [partial(_value, _pattern(mark, unit)) for mark in ".,"]
    found = [way for way in ways if all(way(text) is not None for text in texts)]
    return found if any("," in text for text in texts) else found[:1]


def plain(text: str) -> float | None:
    return float(text) if NUMBER.fullmatch(text) else None


def _pattern(mark: str, unit: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{_GROUPING}{',' if mark == '.' else '.'}]\d{{3}})+"
    number = rf"({grouped}|\d+)(?:[{mark}](\d+))?([eE][-+]?\d+)?"
    return re.compile(rf"(?:{_CURRENCY})?([-+\u2212]?)(?:{_CURRENCY})?{number}(?:{re.escape(unit)})?")


def _value(pattern: re.Pattern[str], text: str) -> float | None:
    if not (match := pattern.fullmatch(text)):
        return None
    sign, whole, decimals, exponent = match.groups("")
    return float(f"{''.join(filter(str.isdigit, whole))}.{decimals}{exponent}") * (1 if sign in ("", "+") else -1)
