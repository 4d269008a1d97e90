"""The order in which people expect labels, and where a text falls in it."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import filterfalse, pairwise
from typing import Any

import numpy as np

from shmbridge.tensor import dates

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def naturally_sorted(texts: Sequence[str]) -> tuple[str, ...]:
    """Dates by time and numbers by value, before any word such as NA. The rest by runs of digits: w9 is before w10."""
    if len(in_time := dates.orders(texts)) == 1:
        return in_time.pop()
    if all(map(NUMBER.fullmatch, filter(dates.DIGIT.search, texts))):
        numbers, words = filter(NUMBER.fullmatch, texts), filterfalse(NUMBER.fullmatch, texts)
        return *sorted(numbers, key=_by_value), *sorted(words, key=_by_runs)
    return tuple(sorted(texts, key=_by_runs))


def doubt_about(name: str, texts: Sequence[str]) -> str | None:
    """Why their order is not known."""
    if len(dates.orders(texts)) < 2:
        return None
    doubt = f"the dates of {name!r:.80}, such as {texts[0]!r}, do not show which number is the day"
    return f"{doubt}, so their order is unknown; write them as 2013-07-31"


def span_among(texts: Sequence[str], text: str) -> tuple[int, int] | None:
    """Those that begin with `text`, or where they would be. None unless they are sorted, and it looks like them."""
    are_numbers, form = all(map(NUMBER.fullmatch, texts)), _form(text)
    key = _by_value if are_numbers else _by_runs
    looks_right = NUMBER.fullmatch(text) if are_numbers else any(_begins(_form(label), form) for label in texts)
    if not (texts and looks_right and all(a <= b for a, b in pairwise(map(key, texts)))):
        return None
    start = stop = bisect_left(texts, key(text), key=key)
    while stop < len(texts) and (float(texts[stop]) == float(text) if are_numbers else _begins(texts[stop], text)):
        stop += 1
    return start, stop


def are_a_scale(texts: tuple[str, ...]) -> bool:
    """Whether neighbours are related: dates, times, or numbers in mostly even steps."""
    if all(map(dates.ISO.match, texts)) or dates.orders(texts) == {texts}:
        return True
    if len(texts) < 3 or not all(map(NUMBER.fullmatch, texts)):
        return False
    steps = np.diff([float(text) for text in texts])
    return bool(np.isclose(steps, np.median(steps), rtol=0.1, atol=0).mean() >= 0.75)


def _by_value(text: str) -> Any:
    return float(text), len(text), text


def _by_runs(text: str) -> Any:
    runs: list[Any] = re.split(r"(\d+)", text.casefold())
    runs[1::2] = map(int, runs[1::2])
    return runs, text


def _form(text: str) -> str:
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d", "0", text))


def _begins(text: str, start: str) -> bool:
    """And not in the middle of a number."""
    return text.startswith(start) and not (start[-1:].isdigit() and text[len(start) :][:1].isdigit())
