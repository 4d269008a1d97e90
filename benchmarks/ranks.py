"""Time the choice of a rank, beside TensorLy's way of making it, and count how often it finds a planted one.

python -m benchmarks ranks DATA_FOLDER [chemicals] [cells] [planted]
"""

from pathlib import Path

import numpy as np
from tensorly.decomposition import non_negative_parafac

import shmbridge as sb
from benchmarks.real import read, run_parts
from benchmarks.timing import Table, median_seconds, timed

CELLS_SHAPE = 12, 1054, 10, 10  # of the tensor in Tensor-cell2cell's tutorial
CELLS_RANKS = range(1, 26)


def chemicals(data: Path) -> None:
    x = read(data, "aminoacid")
    sb.decompose(x, range(1, 7))  # which loads the kernels
    runs = [timed(sb.decompose, x, range(1, 7), seed=seed) for seed in range(9)]
    answers = {(run.result.report["sweep"]["reliable"], run.result.report["sweep"]["best"]) for run in runs}
    Table("Tensor", "Seconds", "Reliable and best ranks").add("aminoacid", median_seconds(runs), answers)


def cells(_data: Path) -> None:
    """TensorLy fits each rank once, with its defaults, and leaves it to the user to find an elbow in the errors."""
    random = np.random.default_rng(0)
    signal = sb.Model(np.ones(10), [random.gamma(0.7, size=(length, 10)) for length in CELLS_SHAPE])[...]
    x = (signal + signal.std() / 10 * random.normal(size=signal.shape)).clip(0)
    sb.decompose(x, CELLS_RANKS, nonneg=True, max_iters=12)
    ours = timed(sb.decompose, x, CELLS_RANKS, nonneg=True)
    theirs = sum(timed(non_negative_parafac, x, rank, init="random", random_state=0).seconds for rank in CELLS_RANKS)
    table = Table("Planted rank", "Chosen", "Seconds", "TensorLy's seconds")
    table.add(10, ours.result.rank, ours.seconds, theirs)


def planted(_data: Path) -> None:
    shape = 40, 30, 20
    found = dict.fromkeys(["Exact", "Noisy", "Rank 3 plus 2,000", "Counts", "A fifth listed"], 0)
    for seed in range(10):
        random = np.random.default_rng(seed)
        signed = np.einsum("ir,jr,kr->ijk", *(random.normal(size=(n, 4)) for n in shape))
        rates = 3 * np.einsum("ir,jr,kr->ijk", *(random.gamma(0.5, size=(n, 4)) for n in shape))
        noisy = signed + random.normal(size=shape) * signed.std() / 5
        listed = random.random(shape) < 0.2
        cases = [
            (signed, {}),
            (noisy, {}),
            (2000 + np.einsum("ir,jr,kr->ijk", *(random.normal(size=(n, 3)) for n in shape)), {}),
            (random.poisson(rates), {"loss": "poisson"}),
            (sb.SparseTensor(np.nonzero(listed), noisy[listed], shape), {"missing": "unlisted"}),
        ]
        for name, (x, fit) in zip(found, cases, strict=True):
            found[name] += sb.decompose(x, [2, 3, 4, 5, 8], **fit).rank == 4
    Table("Sweeps", *found).add("That found rank 4, of ten", *found.values())


if __name__ == "__main__":
    run_parts(__doc__, chemicals, cells, planted)
