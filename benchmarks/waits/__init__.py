"""Time every feature until the user's call returns, beside the fastest peer or a floor, and sort by the gap."""

import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.waits.catalogue import all_cases
from benchmarks.waits.timing import Row, measure

HEADER = "Feature", "Interface", "Input", "Warm s", "Cold s", "Beside", "Its s", "Ratio"


def run(data: Path, only: Sequence[str] = ()) -> None:
    """Print the table. With `only`, take just the cases whose feature, interface or input has one of those texts."""
    logging.disable(logging.WARNING)  # pyttb logs one at every step
    rows = []
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for case in all_cases(data, Path(folder)):
            if not only or any(text in case.name for text in only):
                print(case.name, file=sys.stderr)
                rows.append(measure(case, data))
    print(_line(HEADER))
    print(_line(["---"] * len(HEADER)))
    for row in sorted(rows, key=lambda row: -row.ratio):
        print(_line(_cells_of(row)))


def _cells_of(row: Row) -> list[str]:
    case = row.case
    cold = "" if row.cold is None else f"{row.cold:.3g}"
    figures = f"{row.warm:.3g}", cold, row.beside, f"{row.its_seconds:.3g}", f"{row.ratio:.2f}"
    return [case.feature, case.interface, case.input.name, *figures]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
