"""Time a rank-16 ALS iteration through the bridge, and in GenTen, on the same cores and from the same guess.

python benchmarks/als_vs_genten.py DATA_FOLDER      (needs the bench extra)
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import shmbridge as sb

TENSORS = ("gcide-trigrams", "retail-promotions", "retail-sales")
RANK, ITERATIONS = 16, 7


def guess_for(x: sb.SparseTensor) -> sb.Model:
    random = np.random.default_rng(0)
    return sb.Model(np.ones(RANK), [random.random((length, RANK)) for length in x.shape])


def per_iteration(clock: list[float]) -> float:
    """The first iteration, which warms the caches, is left out."""
    return float(np.median(np.diff(clock)))


def time_ours(x: sb.SparseTensor, procs: int, threads: int) -> tuple[float, float | None]:
    model = sb.decompose(x, procs=procs, threads=threads, init=guess_for(x), max_iters=ITERATIONS, tol=0)
    return per_iteration([entry["seconds"] for entry in model.history]), model.fit


def time_genten(path: Path, threads: int) -> tuple[float, float]:
    """In a process of its own, since it reads its thread count once. More BLAS threads slow it down."""
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.run([sys.executable, __file__, "--genten", path], env=env, capture_output=True, check=True)
    return tuple(json.loads(output.stdout.splitlines()[-1]))


def run_genten(path: Path) -> str:
    import pygenten

    x = sb.read(path)
    guess = guess_for(x)
    tensor = pygenten.Sptensor(x.shape, np.ascontiguousarray(x.coords.T, np.uint64), x.values.copy())
    start = pygenten.Ktensor(guess.weights.copy(), [factor.copy() for factor in guess.factors])
    *_, history = pygenten.cp_als(tensor, init=start, rank=RANK, maxiters=ITERATIONS, tol=1e-30, printitn=0)
    entries = [history[i] for i in range(1, ITERATIONS + 1)]
    return json.dumps([per_iteration([entry.cum_time for entry in entries]), entries[-1].fit])


def compare(path: Path, cores: list[int], repeats: int) -> str:
    """GenTen is given the better of one thread and all of them. Runs alternate, so that noise hits both."""
    os.sched_setaffinity(0, cores)
    x, count = sb.read(path), len(cores)
    rows = []
    for _ in range(repeats):
        theirs = min(time_genten(path, threads) for threads in {1, count})
        ours = [time_ours(x, *layout) for layout in dict.fromkeys([(1, count), (count, 1)])]
        if any(abs(fit - theirs[1]) > 1e-6 for _, fit in ours):
            sys.exit(f"{path.name}: the fits differ: {ours} against {theirs}")
        rows.append([theirs[0], ours[0][0], ours[-1][0]])
    genten, threads, procs = (1000 * statistics.median(column) for column in zip(*rows, strict=True))
    by_procs = f"{procs:.1f} ({genten / procs:.1f}x)" if count > 1 else ""
    name = path.name.removesuffix(".tns.gz")
    return f"| {name} | {count} | {genten:.0f} | {threads:.1f} ({genten / threads:.1f}x) | {by_procs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"the folder with {', '.join(TENSORS)} as NAME.tns.gz")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--genten", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.genten:
        print(run_genten(args.data), flush=True)
        return
    cores = sorted(os.sched_getaffinity(0))
    print("| Tensor | Cores | GenTen, ms | Threads, ms | Procs, ms |\n|---|---|---|---|---|")
    for name in TENSORS:
        for count in sorted({1, len(cores)}):
            print(compare(args.data / f"{name}.tns.gz", cores[:count], args.repeats), flush=True)


if __name__ == "__main__":
    main()
