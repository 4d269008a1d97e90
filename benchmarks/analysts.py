"""Constraints beside TensorLy's, and tables beside pandas.

python benchmarks/analysts.py DATA_FOLDER [constraints] [bins] [memory]
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import real
from dense import race, seconds
from pyarrow import concat_tables, csv, parquet
from tensorly.decomposition import constrained_parafac

import shmbridge as sb

RANKS, SEEDS = {"aminoacid": 3, "kinetic": 4}, range(3)
CASES = {  # ours, and TensorLy's, which takes one constraint for each mode
    "nonneg in mode 0": ({0: "nonneg"}, {"non_negative": {0: True}}),
    "nonneg in two modes": ({0: "nonneg", 1: "nonneg"}, {"non_negative": {0: True, 1: True}}),
    "unimodal": ({0: "nonneg", 1: "unimodal"}, {"non_negative": {0: True}, "unimodality": {1: True}}),
    "smooth": ({1: "smooth:0.01"}, {"smoothness": {1: 0.01}}),
    "l1": ({0: "l1:0.001"}, {"l1_reg": {0: 0.001}}),
}
PEAK = "import sys, shmbridge as sb; sb.read(sys.argv[1], modes=sys.argv[2]); print(open('/proc/self/status').read())"


def constraints(data: Path) -> None:
    """Whole fits, each with its own rule for stopping. Fits are medians over the seeds."""
    for name, rank in RANKS.items():
        array = real.read(data, name)
        for case, (ours, theirs) in CASES.items():
            fits = {
                "shmbridge": lambda seed, a=array, r=rank, c=ours: sb.decompose(a, r, constraints=c, seed=seed),
                "TensorLy": lambda seed, a=array, r=rank, c=theirs: constrained_parafac(a, r, random_state=seed, **c),
            }
            fits["shmbridge"](0)  # compiles
            figures = {who: np.median([_judged(fit, seed, array) for seed in SEEDS], 0) for who, fit in fits.items()}
            shown = ", ".join(f"{who} {fit:.5f} in {time:.3f} s" for who, (fit, time) in figures.items())
            print(f"{name}, {case}: {shown}: {figures['TensorLy'][1] / figures['shmbridge'][1]:.1f} times", flush=True)


def _judged(fit, seed: int, array: np.ndarray) -> tuple[float, float]:
    models = []
    time = seconds(lambda: models.append(fit(seed)))
    return 1 - np.linalg.norm(array - sb.as_model(models[0])[...]) / np.linalg.norm(array), time


def bins(data: Path) -> None:
    path = data / "flights-3m.parquet"

    def grouped() -> pd.Series:
        frame = pd.read_parquet(path, columns=["date", "origin", "destination"])
        return frame.groupby([frame.date.dt.floor("D"), frame.date.dt.hour, "origin", "destination"]).size()

    ours = partial(sb.read, path, modes=real.FLIGHTS)
    assert sorted(ours().values) == sorted(grouped())
    print("seconds:", race({"shmbridge": partial(seconds, ours), "pandas": partial(seconds, grouped)}))


def memory(data: Path) -> None:
    """The peak of a new process that reads ten million rows."""
    table = concat_tables([parquet.read_table(data / "flights-3m.parquet")] * 4).slice(0, 10**7)
    with tempfile.TemporaryDirectory() as folder:
        for name, write in ("x.csv", csv.write_csv), ("x.parquet", parquet.write_table):
            write(table, path := f"{folder}/{name}")
            for modes in "date:day,origin", real.FLIGHTS:
                status = subprocess.check_output([sys.executable, "-c", PEAK, path, modes], text=True)
                print(f"{name}, {modes}: {int(status.split('VmHWM:')[1].split()[0]) / 1000:.0f} MB")


if __name__ == "__main__":
    real.run_parts(__doc__, constraints, bins, memory)
