"""Time this checkout as a ratio to another, such as the last release. Two live processes take turns at the same fits.

python benchmarks/against.py DATA_FOLDER OTHER_CHECKOUT
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

SPARSE = "gcide-trigrams.tns.gz", "retail-promotions.tns.gz", "retail-sales.tns.gz", "flights-3d.tns.gz"
FITS = {
    "ALS": ((*SPARSE, "indian-pines.npy"), {"method": "als", "tol": 0, "max_iters": 10}),
    "APR": (SPARSE, {"method": "apr", "tol": 0, "max_iters": 10}),
    "GCP": (SPARSE, {"method": "gcp", "loss": "poisson", "tol": 0, "max_iters": 1, "epoch_iters": 200}),
    "HT": (["indian-pines.npy"], {"method": "ht"}),
}
WORKER = """
import functools, json, sys, time
import numpy, shmbridge as sb
read = functools.cache(sb.read)
for line in sys.stdin:
    path, settings = json.loads(line)
    x = read(path)
    numpy.ones(2**28)  # a virtual machine is slow to give pages that have not been used lately
    began = time.perf_counter()
    model = sb.decompose(x, **settings)
    print(json.dumps([model.report["seconds"]["solve"], time.perf_counter() - began]), flush=True)
"""


def worker(checkout: Path) -> subprocess.Popen:
    env = os.environ | {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", "-c", WORKER], env=env, text=True, **pipes)


def seconds(process: subprocess.Popen, path: Path, settings: dict) -> list[float]:
    """Of solving, and of the whole call."""
    print(json.dumps([str(path), settings]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    print("| Method | Tensor | Solving, 1 thread | Whole call | Solving, 2 threads | Whole call |\n" + "|---" * 6 + "|")
    with worker(Path(__file__).resolve().parents[1]) as ours, worker(args.other.resolve()) as theirs:
        for method, (files, settings) in FITS.items():
            for file in files:
                ratios = []
                for threads in 1, 2:
                    fit = args.data / file, settings | {"threads": threads}
                    turns = [(ours, theirs), (theirs, ours)] * args.repeats  # going first has a cost of its own
                    runs = [{each: seconds(each, *fit) for each in turn} for turn in [turns[0], *turns]][1:]
                    ratios += [statistics.median(run[ours][k] / run[theirs][k] for run in runs) for k in (0, 1)]
                print(f"| {method} | {file.split('.')[0]} | {' | '.join(f'{r:.2f}' for r in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
