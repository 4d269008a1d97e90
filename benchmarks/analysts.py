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
    "`nonneg` in all": (None, {"non_negative": True}),
    "`0=nonneg`": ({0: "nonneg"}, {"non_negative": {0: True}}),
    "`0=nonneg,1=nonneg`": ({0: "nonneg", 1: "nonneg"}, {"non_negative": {0: True, 1: True}}),
    "`0=nonneg,1=unimodal`": ({0: "nonneg", 1: "unimodal"}, {"non_negative": {0: True}, "unimodality": {1: True}}),
    "`1=smooth:0.01`": ({1: "smooth:0.01"}, {"smoothness": {1: 0.01}}),
    "`0=l1:0.001`": ({0: "l1:0.001"}, {"l1_reg": {0: 0.001}}),
}
PEAK = "import sys, shmbridge as sb; sb.read(sys.argv[1], modes=sys.argv[2]); print(open('/proc/self/status').read())"


def constraints(data: Path) -> None:
    """Whole fits, each with its own rule for stopping, and our seconds of solving until we pass TensorLy's fit."""
    print("| Tensor | Constraints | TensorLy's fit | Seconds | Our fit | Seconds | Seconds to its fit | Speed-up |")
    for name, rank in RANKS.items():
        array = real.read(data, name)
        for case, (some, theirs) in CASES.items():
            ours = some or dict.fromkeys(range(array.ndim), "nonneg")
            sb.decompose(array, rank, constraints=ours, max_iters=6)  # compiles
            goal, time, fit, whole, sooner = np.median([_duel(array, rank, ours, theirs, seed) for seed in SEEDS], 0)
            figures = f"{goal:.5f} | {time:.3g} | {fit:.5f} | {whole:.3g} | {sooner:.2g} | {time / sooner:.1f}"
            print(f"| {name} | {case} | {figures} |", flush=True)


def _duel(array: np.ndarray, rank: int, ours: dict, theirs: dict, seed: int) -> tuple[float, ...]:
    models = []
    time = seconds(lambda: models.append(constrained_parafac(array, rank, random_state=seed, **theirs)))
    whole = seconds(lambda: models.append(sb.decompose(array, rank, constraints=ours, seed=seed)))
    goal = 1 - np.linalg.norm(array - sb.as_model(models[0])[...]) / np.linalg.norm(array)
    passed = (entry["seconds"] for entry in models[1].history if entry["fit"] > goal - 1e-6)
    return goal, time, models[1].fit, whole, next(passed, np.inf)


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
