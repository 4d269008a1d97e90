"""Time a case, warm in this process and cold in a new one."""

import contextlib
import functools
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.waits.case import Case, Step
from benchmarks.waits.inputs import Input

ENOUGH_SECONDS = 0.2  # of repeats, of which the fastest counts


class Row(NamedTuple):
    """A Row has the seconds of one case."""

    case: Case
    warm: float
    cold: float | None
    beside: str
    its_seconds: float

    @property
    def ratio(self) -> float:
        return self.warm / self.its_seconds


def measure(case: Case, data: Path) -> Row:
    warm = _warm_seconds(case.ours, case.input)
    cold = _cold_seconds(case, data) if case.is_also_cold else None
    others = {
        name: sum(_warm_seconds(step, case.input) for step in (steps if isinstance(steps, tuple) else [steps]))
        for name, steps in case.beside.items()
    }
    fastest = min(others, key=others.__getitem__)
    return Row(case, warm, cold, fastest, others[fastest])


def seconds_of(step: Step, given: Input) -> float:
    """Time one call. The peers print their progress, which is dropped."""
    with contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        step(given)
        return time.perf_counter() - began


@functools.cache
def _warm_seconds(step: Step, given: Input) -> float:
    """Time a step after a first call, which makes its files and compiles its kernels. pyttb has some too."""
    seconds_of(step, given)
    times = [seconds_of(step, given)]
    while sum(times) < ENOUGH_SECONDS:
        times.append(seconds_of(step, given))
    return min(times)


def _cold_seconds(case: Case, data: Path) -> float:
    with TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.waits.cold", str(data), case.name]
        return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))
