"""How good one pass is, how it compares with GenTen's, what a step costs, and whether an odd step is noticed.

python -m benchmarks streams DATA_FOLDER [quality] [dominant] [binary] [genten] [steady] [odd] [taxi]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shmbridge as sb
from benchmarks import peers, real
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.methods.stream.state.records import encoded
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.solvers.request.requests import checked_settings, options_for

SEEDS = range(3)
MODES = {"flights-3d": 0, "flights-3m": 0, "navy-winds": 0, "indian-pines": 2}
COUNTS = "flights-3d", "flights-3m"


def exact_fit(model: sb.Model, x: sb.SparseTensor | np.ndarray) -> float:
    if isinstance(x, np.ndarray):
        return 1 - np.linalg.norm(model[...] - x) / np.linalg.norm(x.astype(float))
    squares = model.weights @ np.prod([factor.T @ factor for factor in model.factors], axis=0) @ model.weights
    return 1 - np.sqrt(1 + (squares - 2 * x.values @ model.predict(tuple(x.coords))) / (x.values @ x.values))


def quality(data: Path) -> None:
    for name, mode in MODES.items():
        x = real.read(data, name)
        for loss, method in [("gaussian", "als"), ("poisson", "apr")][: 1 + (name in COUNTS)]:
            models = [sb.decompose(x, stream=mode, loss=loss, seed=seed) for seed in SEEDS]
            plain = [sb.decompose(x, method=method, max_iters=100, tol=0, seed=seed) for seed in SEEDS]
            models += [*plain, sb.decompose(x, loss=loss)]
            found = [exact_fit(m, x) if loss == "gaussian" else sb.diagnose(m, x).explained for m in models]
            step = 1e3 * np.median([model.report["seconds"]["solve"] for model in models[:3]]) / x.shape[mode]
            print(
                f"{name}, {loss}: {min(found[:3]):.4f} to {max(found[:3]):.4f}, at {step:.2f} ms a step; "
                f"{method} {np.median(found[3:6]):.4f}; the default {found[6]:.4f}",
                flush=True,
            )


def dominant(data: Path) -> None:
    """Real tensors with a baseline or a wild cell, and one more component for it. Errors are over the data's spread."""
    for name, mode, rank in ("navy-winds", 0, 8), ("aminoacid", 1, 3), ("grape-hplc", 1, 6):
        plain = real.read(data, name)
        wild = plain.copy()
        wild[tuple(length // 10 for length in plain.shape)] = 1e5 * plain.std()
        cases = {"plain": (plain, rank), "baseline": (plain + 1e3 * plain.std(), rank + 1), "wild": (wild, rank + 1)}
        for case, (x, own_rank) in cases.items():
            models = [sb.decompose(x, own_rank, stream=mode, seed=seed) for seed in SEEDS]
            errors = [(model[...] - x).std() / plain.std() for model in models]
            said = np.median([(1 - model.fit) / (1 - exact_fit(model, x)) for model in models])
            print(
                f"{name}, {case}: {min(errors):.4f} to {max(errors):.4f}; reported as {said:.2f} times that", flush=True
            )


def binary(data: Path) -> None:
    """The share of the default whole fit's gain over a constant that one pass gets. A count over 0 is taken as 1."""
    for name, rank in ("contacts", 8), ("kinship", 10), ("flights-3d", 8), ("flights-5d", 8):
        counts = real.read(data, name)
        x = sb.SparseTensor(counts.coords, np.ones(counts.nnz), counts.shape)
        for loss in "bernoulli-odds", "bernoulli-logit":
            whole = sb.diagnose(sb.decompose(x, rank, loss=loss), x).explained
            models = [sb.decompose(x, rank, loss=loss, stream=0, seed=seed) for seed in SEEDS]
            shares = [sb.diagnose(model, x).explained / whole for model in models]
            step = 1e3 * np.median([model.report["seconds"]["solve"] for model in models]) / x.shape[0]
            print(f"{name}, {loss}: {min(shares):.2f} to {max(shares):.2f} of {whole:.3f}, at {step:.1f} ms a step")


def genten(data: Path) -> None:
    """It gets the best of several rates, and a start that was fitted to the first steps."""
    x = real.read(data, "flights-3d")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "x.npz"), coords=x.coords, values=x.values, shape=x.shape)
        for loss in "gaussian", "poisson":
            ours = [sb.decompose(x, stream=0, loss=loss, seed=seed, threads=1) for seed in SEEDS]
            seconds = np.median([model.report["seconds"]["solve"] for model in ours]) / x.shape[0]
            explained = np.median([sb.diagnose(model, x).explained for model in ours])
            theirs = [
                peers.Timing(*json.loads(peers.output_of(command, 1).splitlines()[-1]))
                for rate in (1e-3, 1e-4, 1e-5)
                for command in [[sys.executable, peers.__file__, "genten_online", path, json.dumps([loss, rate])]]
            ]
            best = max(theirs, key=lambda timing: timing.quality)
            print(
                f"{loss}: explains {explained:.4f} at {1e3 * seconds:.2f} ms a step; GenTen "
                f"{best.quality:.4f} at {1e3 * best.seconds:.1f} ms, or {best.seconds / seconds:.1f} times as long",
                flush=True,
            )


def step_costs(shape: tuple[int, ...], nnz: int, count: int, loss: str) -> tuple[np.ndarray, list[int]]:
    """Each step's seconds, and the state's size after a tenth of the steps and after all. Rows follow a power law."""
    options, random = options_for(checked_settings({"stream": 0, "loss": loss})), np.random.default_rng(0)
    seconds, sizes, labels = np.zeros(count), [], sb.Labels(shape)
    with Threads(1) as threads, OneBlasThread():
        stream = Stream(options, Team(), threads, StreamState())
        for number in range(count):
            coords = np.unique([(length ** random.random(nnz)).astype(int) - 1 for length in shape], axis=1)
            x = DistributedTensor.alone(sb.SparseTensor(coords, 1.0 + random.poisson(1, coords.shape[1]), shape))
            began = time.perf_counter()
            stream.take(Step(x, labels))
            encoded(stream.unsaved())
            seconds[number] = time.perf_counter() - began
            if number + 1 in (count // 10, count):
                sizes.append(len(encoded(stream.state.records()[:1])))
    return seconds, sizes


def steady(_: Path) -> None:
    for loss in "gaussian", "poisson":
        seconds, sizes = step_costs((100, 100), 2000, 10_000, loss)
        early, late = 1e3 * seconds[50:250].mean(), 1e3 * seconds[-200:].mean()
        print(
            f"{loss}: {early:.2f} ms near step 100, {late:.2f} near 10,000; {np.diff(sizes)[0] / 9000:.0f} bytes each"
        )
        for length, nnz in (10**3, 10**3), (10**5, 10**3), (10**7, 10**3), (10**5, 10**4):
            seconds = step_costs((length, length), nnz, 400, loss)[0][100:]
            print(f"  {nnz:,} draws in {length:,} x {length:,}: {1e3 * seconds.mean():.2f} ms", flush=True)


def odd(data: Path) -> None:
    x = real.read(data, "flights-3d")
    for loss in "gaussian", "poisson":
        model, found = sb.decompose(x, loss=loss), []
        for day in 30, 120, 200, 330:
            coords, is_day = x.coords.copy(), x.coords[0] == day
            coords[2, is_day] = np.random.default_rng(day).permutation(x.shape[2])[coords[2, is_day]]
            shuffled = sb.SparseTensor(coords, x.values, x.shape, x.labels)
            both = sb.decompose(shuffled, stream=0, loss=loss).scores, model.transform(shuffled, 0).scores
            found.append([scores[day] / np.nanmax(np.delete(scores, day)) for scores in both])
        print(f"{loss}: its score over the next worst is at least", *np.min(found, axis=0).round(1), "(stream, score)")


def taxi(data: Path) -> None:
    """Its labelled events are the marathon, Thanksgiving, Christmas, New Year and the blizzard of 2015-01-27."""
    x = sb.read(data / "taxi.csv.gz", modes=["timestamp:day", "timestamp:hour"], value="value")
    for loss in "gaussian", "poisson":
        for rank in 3, 6, 16:
            scores = sb.decompose(x, rank, loss=loss, stream=0).scores
            worst = (f"{x.labels.text(0, day)} ({scores[day]:.0f})" for day in np.argsort(-scores)[:5])
            print(f"{loss}, rank {rank}:", *worst)


if __name__ == "__main__":
    real.run_parts(__doc__, quality, dominant, binary, genten, steady, odd, taxi)
