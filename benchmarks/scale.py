"""How time and memory grow with the tensor, and what the partitioner predicts for many parts.

python benchmarks/scale.py DATA_FOLDER SCRATCH_FOLDER      (needs 12 GiB of memory, and 3 GiB in the scratch folder)
"""

import argparse
import json
import logging
import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from synthetic import SIZES, tensor_file

import shmbridge as sb
from shmbridge.jobs.producer.distribute import distribute
from shmbridge.parallel.team import Team

REAL = ("gcide-trigrams", "retail-promotions", "retail-sales")
FITS = {
    "ALS": ["--method", "als", "--max-iters", "6", "--tol", "0"],
    "APR": ["--method", "apr", "--max-iters", "6", "--tol", "0"],
    "GCP": ["--method", "gcp", "--loss", "poisson", "--max-iters", "3", "--epoch-iters", "50"],
}


def kibibytes(path: str, field: str) -> int:
    with suppress(OSError, TypeError):  # the process has just ended
        return int(re.search(rf"^{field}:\s*(\d+)", Path(path).read_text(), re.MULTILINE)[1])
    return 0


def family(pid: int) -> list[int]:
    with suppress(OSError):
        children = [int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()]
        return [pid, *(member for child in children for member in family(child))]
    return []


def watched_run(path: Path, procs: int, fit: list[str]) -> tuple[dict, float, int]:
    """The report, the seconds, and the peak bytes: every process's private memory, plus all new shared memory."""
    command = [sys.executable, "-m", "shmbridge", "run", path, "-n", str(procs), "--json", *fit]
    shared_before, peak, began = kibibytes("/proc/meminfo", "Shmem"), 0, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            private = sum(kibibytes(f"/proc/{pid}/status", "RssAnon") for pid in family(run.pid))
            peak = max(peak, private + kibibytes("/proc/meminfo", "Shmem") - shared_before)
            time.sleep(0.01)
        return json.load(run.stdout), time.perf_counter() - began, 1024 * peak


def growth(scratch: Path) -> None:
    print("| Fit | Procs | File | ns per nonzero and iteration | ns per nonzero, file to model | Peak / shared bytes |")
    print("|---|---|---|---|---|---|")
    cases = [(fit, 1, False) for fit in FITS] + [("ALS", 2, False), ("ALS", 2, True)]
    for fit, procs, shuffled in cases:
        small, large = (tensor_file(scratch, "nell-2", tenths, shuffled) for tenths in (1, 10))
        watched_run(small, procs, FITS[fit])  # fills the kernel cache
        figures = []
        for path in small, large:
            report, seconds, peak = watched_run(path, procs, FITS[fit])
            iteration = statistics.median(np.diff([entry["seconds"] for entry in report["history"]]))
            factors, nnz = sum(report["shape"]) * report["rank"] * 8, report["nnz"]
            figures.append([1e9 * iteration / nnz, 1e9 * seconds / nnz, (peak - factors) / (20 * nnz)])
        cells = " | ".join(f"{before:.3g} → {after:.3g}" for before, after in zip(*figures, strict=True))
        print(f"| {fit} | {procs} | {'shuffled' if shuffled else 'sorted'} | {cells} |", flush=True)


def prediction(x: sb.SparseTensor, parts: int) -> str:
    """Each user of a row but its owner sends it once and receives it once in an iteration."""
    selections = distribute(x, Team(), parts, "balanced", None)[1]
    used = sum(np.unique(indices).size for indices in x.coords)
    held = [sum(np.unique(indices[s.positions]).size for indices in x.coords) for s in selections]
    imbalance = max(selection.nnz for selection in selections) * parts / x.nnz
    return f"{imbalance:.2f} | {2 * (sum(held) - used):,} | {max(held):,}"


def predictions(data: Path, scratch: Path) -> None:
    print("| Tensor | Parts | Largest part / mean | Rows sent per iteration | Most rows in a part |")
    print("|---|---|---|---|---|")
    paths = {name: data / f"{name}.tns.gz" for name in REAL}
    for name, path in (paths | {f"synthetic {name}": tensor_file(scratch, name) for name in SIZES}).items():
        x = sb.read(path)
        for parts in 64, 1024:
            print(f"| {name} | {parts:,} | {prediction(x, parts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"the folder with {', '.join(REAL)} as NAME.tns.gz")
    parser.add_argument("scratch", type=Path, help="where the synthetic tensors are kept")
    args = parser.parse_args()
    logging.disable()
    growth(args.scratch)
    print()
    predictions(args.data, args.scratch)


if __name__ == "__main__":
    main()
