"""Time an ALS iteration with each of the planner's techniques switched off or on, as a ratio to the default plan.

python -m benchmarks techniques DATA_FOLDER
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from threadpoolctl import threadpool_limits

import shmbridge as sb
from benchmarks.real import read
from shmbridge.kernels.cpu.basics import matrices
from shmbridge.kernels.cpu.updates import least_squares
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.mttkrp import plan
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.als.recipes import published
from shmbridge.solvers.request.requests import checked_settings, options_for

TENSORS = ("gcide-trigrams", "retail-promotions", "retail-sales", "flights-3m", "flights-5d")
_sharings = plan.Planner.sharings


def without_private_outputs(planner, mode, walk, entries, cost, room):
    return _sharings(planner, mode, walk, entries, cost, 0)


# The change's name, the rank, the threads, and then settings or what to replace while the solver is built.
CHANGES = [
    ("No fibers", 16, 1, (plan.Planner, "best", lambda planner: planner._plan_with(()))),
    ("No numbered fibers", 16, 1, (plan, "MOST_NUMBERED_FIBERS", 0)),
    ("No prefetch", 16, 1, (plan, "CACHED_BYTES", 1 << 60)),
    ("No huge pages", 128, 1, (matrices.mmap, "MADV_HUGEPAGE", matrices.mmap.MADV_NOHUGEPAGE)),
    ("No runs in registers", 16, 1, (plan, "LONG_RUN", 1 << 60)),
    ("Dense tiles one vector wide", 128, 1, (least_squares, "tile_width", lambda _: 8)),
    ("No private outputs", 16, 2, (plan.Planner, "sharings", without_private_outputs)),
    ("`--memory 8G`", 16, 1, {"memory": "8G"}),
    ("`--memory 8G`", 16, 2, {"memory": "8G"}),
    ("`--dtype float32`", 16, 1, {"dtype": "float32"}),
    ("`--dtype float32`", 128, 1, {"dtype": "float32"}),
]


def timer(x: sb.SparseTensor, rank: int, count: int, change, cleanup: ExitStack):
    """A function that does one iteration, and returns its seconds."""
    threads = cleanup.enter_context(Threads(count))
    options = options_for(checked_settings({"rank": rank, "tol": 0} | (change if isinstance(change, dict) else {})))
    tensor = DistributedTensor.alone(x)
    with ExitStack() if isinstance(change, dict) else mock.patch.object(*change):
        iterations = published(Task(tensor, options, Engine(tensor.team, threads))).iterations()

    def once() -> float:
        began = time.perf_counter()
        next(iterations)
        return time.perf_counter() - began

    return once


def ratio(x: sb.SparseTensor, rank: int, count: int, change, repeats: int) -> float:
    with ExitStack() as cleanup:
        default, changed = (timer(x, rank, count, each, cleanup) for each in ({}, change))
        # Each runs twice in a row, so that the second finds its own data in the caches.
        return statistics.median((changed(), changed())[1] / (default(), default())[1] for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"the folder with {', '.join(TENSORS)}")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    tensors = [read(args.data, name) for name in TENSORS]
    print(f"| Change | Rank | Threads | {' | '.join(TENSORS)} |\n|{'---|' * (3 + len(TENSORS))}")
    with threadpool_limits(1):
        for name, rank, count, change in CHANGES:
            ratios = " | ".join(f"{ratio(x, rank, count, change, args.repeats):.2f}" for x in tensors)
            print(f"| {name} | {rank} | {count} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
