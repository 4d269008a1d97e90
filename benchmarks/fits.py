"""Time default fits until they return, beside 800 iterations of the peers, and judge their answers.

python -m benchmarks fits DATA_FOLDER [squares] [counts] [skewed]

The variables ALTO, ALTO_128 and SPLATT name those programs, if they have been built. ALTO_128 has 128-bit indices.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import shmbridge as sb
from benchmarks import peers, synthetic
from benchmarks.real import read, run_parts
from benchmarks.timing import Table, Timed, median_seconds, timed
from shmbridge.tensor.models.agreement import component_scores

COUNTS = "flights-3d", "chicago-crime-3d", "retail-promotions", "flights-3m", "retail-sales", "gcide-trigrams"
RANKS = dict.fromkeys((*COUNTS, "indian-pines"), 16) | {"kinetic": 4, "covid-19": 3}
SEEDS = range(5)
PLAIN_SEEDS = range(3)
LONG = 800  # iterations of a peer
MORE = 500  # iterations, after which the components must still match
HEAD_START = 3  # times our seconds, which ALTO's APR gets
CORES = len(os.sched_getaffinity(0))


def default_fits(x: Any, rank: int, seeds: range = SEEDS, **settings: Any) -> list[Timed]:
    sb.decompose(x, rank, max_iters=4, **settings)  # which loads the kernels
    return [timed(sb.decompose, x, rank, seed=seed, **settings) for seed in seeds]


def answer_of(x: Any, runs: list[Timed], **settings: Any) -> list[object]:
    """Return the median iterations and undetermined components, and the first seed's least match of the others."""
    models = [run.result for run in runs]
    assert all(model.stop_reason == "converged" for model in models)
    determined = [np.array(model.report.get("component_determined", [True] * model.rank)) for model in models]
    further = sb.decompose(x, init=models[0], tol=0, max_iters=MORE, diagnostics=False, **settings)
    matches = component_scores(models[0], further)[determined[0]]
    iterations = median(len(model.history) for model in models)
    undetermined = median(int((~marks).sum()) for marks in determined)
    return [f"{iterations:.0f}", f"{undetermined:.0f}", f"{matches.min():.3f}" if matches.size else None]


@contextmanager
def files_of(x: sb.SparseTensor) -> Iterator[tuple[Path, Path]]:
    """Yield the tensor as text, and as arrays."""
    with tempfile.TemporaryDirectory() as folder:
        text, arrays = Path(folder, "x.tns"), Path(folder, "x.npz")
        sb.write(x, text)
        np.savez(arrays, coords=x.coords, values=x.values, shape=x.shape)
        yield text, arrays


def iteration_of(run: Callable[[int], peers.Timing]) -> float:
    """Return the seconds of one iteration. These programs print few digits, so short ones are timed from outside."""
    if (seconds := run(5).seconds) > 0.005:
        return seconds
    return (timed(run, 5 + LONG).seconds - timed(run, 5).seconds) / LONG


def peer_iterations(x: Any, rank: int) -> Iterator[tuple[float, str]]:
    """Yield the seconds of one iteration of plain ALS by each peer that takes this tensor."""
    if isinstance(x, np.ndarray):
        yield peers.pyttb_als(x, rank, 50).seconds, "pyttb"
        yield peers.tensorly_als(x, rank, 50).seconds, "TensorLy"
        return
    with files_of(x) as (text, arrays):
        for threads in {1, CORES} if x.nnz < 10**6 else [CORES]:
            yield peers.in_python("genten_als", arrays, threads, rank, 5).seconds, "GenTen"
            if "ALTO" in os.environ:
                yield iteration_of(partial(peers.alto, text, x.shape, rank, threads=threads)), "ALTO"
            if "SPLATT" in os.environ:
                yield iteration_of(partial(peers.splatt, text, rank, threads=threads)), "SPLATT"


def squares(data: Path) -> None:
    """The peers make the iterations of `method="als"`, so that method gives their fit."""
    headings = "Seconds", "Fit", "Iterations", "Undetermined", "Match", "Best peer", "Its seconds", "Its fit", "Sooner"
    table = Table("Tensor", *headings)
    ratios = []
    for name, rank in RANKS.items():
        x = read(data, name)
        runs = default_fits(x, rank)
        iteration, peer = min(peer_iterations(x, rank))
        plain = {"method": "als", "tol": 0, "max_iters": LONG, "diagnostics": False}
        their_fit = median(sb.decompose(x, rank, seed=seed, **plain).fit for seed in PLAIN_SEEDS)
        ours = median_seconds(runs), f"{median(run.result.fit for run in runs):.5f}", *answer_of(x, runs)
        ratios.append(LONG * iteration / ours[0])
        table.add(name, *ours, peer, LONG * iteration, f"{their_fit:.5f}", ratios[-1])
    table.add("Geometric mean", *[None] * 8, geometric_mean(ratios))


def counts(data: Path) -> None:
    """ALTO's APR takes other steps than ours, so it gets a multiple of our time, and is judged by its loss."""
    table = Table("Tensor", "Seconds", "Loss", "Iterations", "Undetermined", "Match", "ALTO's seconds", "Its loss")
    for name in COUNTS:
        x = read(data, name)
        runs = default_fits(x, 16, PLAIN_SEEDS, loss="poisson")
        seconds = median_seconds(runs)
        theirs: tuple[float | None, ...] = None, None
        if "ALTO" in os.environ:
            with files_of(x) as (text, _):
                first = peers.alto_apr(text, x.shape, CORES, 1)
                theirs = peers.alto_apr(text, x.shape, CORES, math.ceil(HEAD_START * seconds / first.seconds))
        loss = median(run.result.loss for run in runs)
        table.add(name, seconds, loss, *answer_of(x, runs, loss="poisson"), *theirs)


def skewed(_data: Path) -> None:
    """Set eight default fits against eight plain starts of 100 iterations each."""
    headings = "Seconds", "Median fit", "Worst fit", "Iterations", "Undetermined", "Match", "Best of eight plain"
    table = Table("Tensor", *headings)
    for name, description in synthetic.SKEWED.items():
        x = synthetic.events(*description)
        runs = default_fits(x, 16, range(8))
        fits = [run.result.fit for run in runs]
        plain = sb.decompose(x, 16, method="als", starts=8, max_iters=100, diagnostics=False).fit
        table.add(
            name, median_seconds(runs), f"{median(fits):.4f}", f"{min(fits):.4f}", *answer_of(x, runs), f"{plain:.4f}"
        )


if __name__ == "__main__":
    run_parts(__doc__, squares, counts, skewed)
