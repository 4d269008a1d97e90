"""Say what a case is, and give the steps from which those of the command are made."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.waits.inputs import Input

Step = Callable[[Input], object]


class Case(NamedTuple):
    """A Case is one call that a user waits for."""

    feature: str
    interface: str  # Python, command or bridge
    input: Input
    ours: Step
    beside: Mapping[
        str, Step | tuple[Step, ...]
    ]  # peers or floors, of which the fastest counts. A tuple's steps add up
    is_also_cold: bool = False  # whether it is timed with an empty cache of kernels too

    @property
    def name(self) -> str:
        return f"{self.feature}, {self.interface}, {self.input.name}"


def python(*words: object) -> None:
    """Run a new interpreter to its end."""
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stderr}")


def shmbridge(*words: object) -> None:
    python("-m", "shmbridge", *words)


def start_with(*modules: str) -> Step:
    """Return the step that starts an interpreter and imports these modules."""
    return lambda _: python("-c", f"import {', '.join(modules)}")


START_NUMPY = start_with("numpy")
START_ARROW = start_with("numpy", "pyarrow.csv", "pyarrow.compute")
START_NUMBA = start_with("numpy", "numba")
START_PLOTS = start_with("matplotlib.figure")
