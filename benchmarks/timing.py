"""Time calls, and print the figures as rows of a Markdown table."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple


class Timed(NamedTuple):
    seconds: float  # until the call returned
    result: Any


def timed(call: Callable[..., Any], *arguments: Any, **settings: Any) -> Timed:
    began = time.perf_counter()
    result = call(*arguments, **settings)
    return Timed(time.perf_counter() - began, result)


def median_seconds(runs: list[Timed]) -> float:
    return median(run.seconds for run in runs)


class Table:
    """A Table prints each row as it arrives, so that a run that is stopped still leaves its figures."""

    def __init__(self, *headings: str) -> None:
        print()
        self.add(*headings)
        print("|---" * len(headings) + "|")

    def add(self, *cells: object) -> None:
        print(f"| {' | '.join(map(_text_of, cells))} |", flush=True)


def _text_of(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return "" if cell is None else str(cell)
