"""List all cases."""

from pathlib import Path

from benchmarks.waits import files, fits, handoff, models
from benchmarks.waits.case import Case
from benchmarks.waits.inputs import Inputs


def all_cases(data: Path, folder: Path) -> list[Case]:
    """Return the cases, which keep their files in `folder`. Nothing is made until a case runs."""
    inputs = Inputs(data, folder)
    return [case for group in (files, handoff, fits, models) for case in group.cases(inputs)]
