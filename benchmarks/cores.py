"""Time whole default fits on one thread, on all of this machine's cores, and on 32 simulated ones.

python -m benchmarks cores DATA_FOLDER [real] [large]

The simulation runs each batch of tasks in turn, and counts only the busiest thread and a hand-over for every task.
The hand-over's cost is measured first. It does not see contention for memory, or for Python's lock inside a task.
"""

import heapq
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

import shmbridge as sb
from benchmarks import synthetic
from benchmarks.real import read, run_parts
from benchmarks.timing import Table, timed
from shmbridge.kernels.cpu.basics.row_moves import take_rows
from shmbridge.kernels.runtime.threads import Threads

SIMULATED = 32
CORES = len(os.sched_getaffinity(0))
FITS = [
    ("aminoacid", {"rank": 3}),
    ("aminoacid", {"rank": range(1, 7)}),
    ("flights-3d", {}),
    ("flights-3d", {"loss": "poisson"}),
    ("flights-5d", {"starts": 4}),
    ("indian-pines", {}),
    ("retail-promotions", {}),
    ("retail-promotions", {"loss": "poisson"}),
    ("gcide-trigrams", {}),
]


def hand_over_seconds() -> float:
    """Return what each task adds to a batch, if it is a kernel with nothing to do."""
    nothing = np.empty((0, 8)), np.empty((1, 0, 8)), np.empty(0, int), False
    tasks = [take_rows.bind(*nothing, COLUMNS=8, WIDTH=8)] * SIMULATED
    with Threads(SIMULATED) as threads:
        return median(timed(threads.run, tasks).seconds for _ in range(500)) / SIMULATED


class Simulation:
    """A Simulation stands in for `Threads.run`, and adds up the seconds that real threads would have saved."""

    def __init__(self, hand_over: float) -> None:
        self._hand_over = hand_over
        self._saved = 0.0

    def clock(self) -> float:
        return time.perf_counter() - self._saved

    def run(self, count: int, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        if len(tasks) < 2:
            return [task() for task in tasks]
        busy = [0.0] * count  # a heap of each thread's seconds
        results = []
        for task in tasks:
            began = self.clock()
            results.append(task())
            heapq.heapreplace(busy, busy[0] + self.clock() - began)
        self._saved += sum(busy) - max(busy) - len(tasks) * self._hand_over
        return results

    def seconds_of(self, call: Callable[[], Any]) -> float:
        began = self.clock()
        with mock.patch.object(Threads, "run", lambda threads, tasks: self.run(threads.count, tasks)):
            call()
        return self.clock() - began


def measure(fits: list[tuple[str, Any, dict[str, Any]]], repeats: int) -> None:
    simulation = Simulation(hand_over := hand_over_seconds())
    print(f"A hand-over takes {1e6 * hand_over:.1f} µs.")
    table = Table("Tensor", "Settings", "Seconds on one thread", f"Gain on {CORES}", f"On {SIMULATED}, simulated")
    for name, x, settings in fits:
        fit = partial(sb.decompose, x, **settings)
        for threads in 1, CORES, SIMULATED:  # whose plans may need other kernels
            fit(threads=threads, max_iters=3)
        rounds = [
            (
                timed(fit, threads=1).seconds,
                timed(fit, threads=CORES).seconds,
                simulation.seconds_of(partial(fit, threads=SIMULATED)),
            )
            for _ in range(repeats)
        ]
        one, real, simulated = np.median(rounds, axis=0).tolist()
        table.add(
            name, ", ".join(f"{key}={value}" for key, value in settings.items()), one, one / real, one / simulated
        )


def real(data: Path) -> None:
    measure([(name, read(data, name), settings) for name, settings in FITS], repeats=3)


def large(_data: Path) -> None:
    x = synthetic.events(synthetic.NELL_2, 33_000_000, 1.0)
    measure([(f"synthetic, {x.nnz:,} nonzeros", x, {})], repeats=1)


if __name__ == "__main__":
    run_parts(__doc__, real, large)
