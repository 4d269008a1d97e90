"""Compare this checkout with another, such as the last release: the same seeded fits, their models and their times.

Two live processes take turns at each fit. The difference is the largest one between the two models' values at 10,000
cells, over the largest value. Times are this checkout's over the other's.

python -m benchmarks against DATA_FOLDER OTHER_CHECKOUT [--only REGEX] [--repeats 0] [--threads 2]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

FLIGHTS = "flights-3d.tns.gz"
CRIME = "chicago-crime-3d.tns.gz"
KINSHIP = "kinship.tns.gz"
AMINO = "aminoacid.npy"
PINES = "indian-pines.npy"
INFANTS = "infant-microbiome.npy"  # which has missing cells
LARGE = "gcide-trigrams.tns.gz", "retail-promotions.tns.gz", "retail-sales.tns.gz"

TEN = {"tol": 0, "max_iters": 10}
FORTY = {"rank": 4, "max_iters": 40}
EPOCHS = {"rank": 4, "max_iters": 3, "epoch_iters": 200}
STEPS = {"rank": 4, "stream": 0}

FITS = [
    ("als", FLIGHTS, FORTY | {"method": "als"}),
    ("als, dense", AMINO, FORTY | {"method": "als"}),
    ("als, nonneg", AMINO, FORTY | {"method": "als", "nonneg": True}),
    ("als, smooth and l1", AMINO, FORTY | {"method": "als", "constraints": {1: "smooth+nonneg", 2: "l1"}}),
    ("als, prior", INFANTS, FORTY | {"method": "als"}),
    ("squares", FLIGHTS, {"rank": 4}),
    ("squares, dense", AMINO, {"rank": 3}),
    ("squares, nonneg", AMINO, {"rank": 3, "nonneg": True}),
    ("squares, ridge", CRIME, FORTY | {"ridge": 10}),
    ("squares, unimodal", AMINO, FORTY | {"constraints": {1: "unimodal", 2: "smooth"}, "ridge": 1}),
    ("squares, centred and scaled", CRIME, FORTY | {"center": 0, "scale": 2}),
    ("squares, prior", INFANTS, {"rank": 4, "max_iters": 200}),
    ("squares, prior and smooth", INFANTS, FORTY | {"constraints": {2: "smooth+nonneg"}}),
    ("squares, missing without a prior", INFANTS, FORTY | {"prior": "none"}),
    ("squares, unlisted", FLIGHTS, FORTY | {"missing": "unlisted"}),
    ("squares, choice of rank", AMINO, {"rank": [2, 3, 4], "starts": 1, "max_iters": 40}),
    ("apr", FLIGHTS, FORTY | {"method": "apr"}),
    ("apr, prior", INFANTS, FORTY | {"method": "apr"}),
    ("counts", FLIGHTS, {"rank": 4, "loss": "poisson"}),
    ("counts, prior", INFANTS, {"rank": 4, "loss": "poisson", "max_iters": 100}),
    ("counts, missing without a prior", INFANTS, FORTY | {"loss": "poisson", "prior": "none"}),
    ("counts, zero-truncated", FLIGHTS, FORTY | {"loss": "zero-truncated-poisson"}),
    ("gcp, poisson", FLIGHTS, EPOCHS | {"method": "gcp", "loss": "poisson"}),
    ("gcp, bernoulli-odds", KINSHIP, EPOCHS | {"loss": "bernoulli-odds"}),
    ("gcp, bernoulli-logit", KINSHIP, EPOCHS | {"loss": "bernoulli-logit"}),
    ("gcp, normal prior", INFANTS, EPOCHS | {"loss": "huber:5"}),
    ("gcp, gamma prior", INFANTS, EPOCHS | {"loss": "negative-binomial:2"}),
    ("tucker", FLIGHTS, {"method": "tucker", "rank": 4}),
    ("tucker, dense", PINES, {"method": "tucker", "tol": 0.05}),
    ("ht", PINES, {"method": "ht"}),
    ("stream, squares", FLIGHTS, STEPS),
    ("stream, dense", "navy-winds.npy", STEPS),
    ("stream, nonneg", CRIME, STEPS | {"nonneg": True, "forget": 0.9}),
    ("stream, poisson", FLIGHTS, STEPS | {"loss": "poisson"}),
    ("stream, huber", CRIME, STEPS | {"loss": "huber:50"}),
    ("stream, negative-binomial", CRIME, STEPS | {"loss": "negative-binomial:10"}),
    ("stream, bernoulli-odds", KINSHIP, STEPS | {"loss": "bernoulli-odds"}),
    ("stream, bernoulli-logit", KINSHIP, STEPS | {"loss": "bernoulli-logit"}),
    *(("large: als", file, TEN | {"method": "als"}) for file in (*LARGE, PINES)),
    *(("large: apr", file, TEN | {"method": "apr"}) for file in LARGE),
    *(("large: gcp", file, {"method": "gcp", "loss": "poisson", "max_iters": 1, "epoch_iters": 200}) for file in LARGE),
]

WORKER = """
import ast, functools, json, logging, sys, time
import numpy, shmbridge as sb
logging.disable(logging.WARNING)
read = functools.cache(sb.read)
for line in sys.stdin:
    path, settings, is_large = ast.literal_eval(line)
    x = read(path)
    if is_large:
        numpy.ones(2**28)  # a virtual machine is slow to give pages that have not been used lately
    began = time.perf_counter()
    model = sb.decompose(x, **settings)
    seconds = time.perf_counter() - began
    random = numpy.random.default_rng(0)
    cells = random.integers(model.shape, size=(10_000, len(model.shape))).T
    if isinstance(x, sb.SparseTensor):
        cells[:, :5000] = x.coords[:, random.integers(x.nnz, size=5000)]
    figures = {name: model.report.get(name) for name in ("iterations", "fit", "loss", "explained", "noise")}
    print(json.dumps({"seconds": seconds, "values": model.values_at(cells).tolist(), **figures}), flush=True)
"""


def worker(checkout: Path) -> subprocess.Popen:
    env = os.environ | {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", "-c", WORKER], env=env, text=True, **pipes)


def fitted(process: subprocess.Popen, path: Path, settings: dict) -> dict:
    """Have a worker fit the file, and return its seconds, its model's values and its figures."""
    print(repr((str(path), settings, path.name in LARGE)), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def difference(ours: dict, theirs: dict, name: str) -> float:
    """Return the largest difference in the named result, over its largest magnitude."""
    if ours[name] is None or theirs[name] is None:
        return 0.0 if ours[name] == theirs[name] else np.inf
    return np.abs(np.subtract(ours[name], theirs[name])).max() / (np.abs(theirs[name]).max() or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", default="", help="A regular expression for the names of the fits.")
    parser.add_argument("--repeats", type=int, default=4, help="Pairs of timed turns. 0 compares only the models.")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    print("| Fit | Tensor | Iterations | Difference in values | In figures | Time |\n" + "|---" * 6 + "|")
    with worker(Path(__file__).resolve().parents[1]) as ours, worker(args.other.resolve()) as theirs:
        for name, file, settings in FITS:
            if not re.search(args.only, name):
                continue
            fit = args.data / file, settings | {"threads": args.threads}
            if file == INFANTS:
                fit[1]["missing"] = "nan"
            first = fitted(ours, *fit), fitted(theirs, *fit)  # which also compiles the kernels
            ratios = []
            for turn in [(ours, theirs), (theirs, ours)] * args.repeats:  # going first has a cost of its own
                seconds = {each: fitted(each, *fit)["seconds"] for each in turn}
                ratios.append(seconds[ours] / seconds[theirs])
            iterations = " and ".join(str(each["iterations"]) for each in first)
            in_values = difference(*first, "values")
            in_figures = max(difference(*first, figure) for figure in ("fit", "loss", "explained", "noise"))
            ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
            tensor = file.split(".")[0]
            print(f"| {name} | {tensor} | {iterations} | {in_values:.0e} | {in_figures:.0e} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
