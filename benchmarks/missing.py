"""Time what missing cells cost a dense fit, beside the complete fit and beside TensorLy's masked one.

python -m benchmarks missing DATA_FOLDER
"""

import math
from pathlib import Path
from statistics import median

import numpy as np
from tensorly import cp_to_tensor
from tensorly.decomposition import parafac

import shmbridge as sb
from benchmarks.real import read_dense, run_parts
from benchmarks.timing import Table, Timed, median_seconds, timed

RANKS = {"chicago-crime-3d": 5, "aminoacid": 3, "covid-19": 3, "grape-hplc": 5, "kinetic": 4}
HIDDEN = 0.2  # of the cells
SEEDS = range(5)


def seconds_to(fit: float, run: Timed) -> float:
    """Return when a call had reached this `fit`. All that it did besides solving counts as if it came first."""
    besides = run.seconds - run.result.report["seconds"]["solve"]
    return next((besides + entry["seconds"] for entry in run.result.history if entry["fit"] >= fit), math.inf)


def cost(data: Path) -> None:
    table = Table("Tensor", "Prior", "Seconds", "Over the complete fit's", "TensorLy's", "Sooner to its fit")
    for name, rank in RANKS.items():
        x = read_dense(data, name)
        hidden = np.random.default_rng(0).random(x.shape) < HIDDEN
        known = np.where(hidden, 0, x)
        theirs = [timed(parafac, known, rank, mask=~hidden, init="random", random_state=seed) for seed in SEEDS]
        errors = [np.linalg.norm((cp_to_tensor(run.result) - x)[~hidden]) for run in theirs]
        their_fit = round(1 - median(errors) / np.linalg.norm(known) - 5e-5, 4)  # cut off after four decimals
        sb.decompose(x, rank)  # which loads the kernels
        complete = median_seconds([timed(sb.decompose, x, rank, seed=seed) for seed in SEEDS])
        for prior in "learned", "none":
            settings = {"missing": "nan", "prior": prior}
            with_holes = np.where(hidden, np.nan, x)
            sb.decompose(with_holes, rank, **settings)
            runs = [timed(sb.decompose, with_holes, rank, seed=seed, **settings) for seed in SEEDS]
            seconds = median_seconds(runs)
            sooner = median_seconds(theirs) / median(seconds_to(their_fit, run) for run in runs)
            table.add(name, prior, seconds, seconds / complete, median_seconds(theirs), sooner or "never")


if __name__ == "__main__":
    run_parts(__doc__, cost)
