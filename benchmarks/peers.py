"""Run other codes. As a program, this is the process for pygenten, which needs one of its own."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shmbridge as sb


class Timing(NamedTuple):
    seconds: float  # of one iteration or step
    quality: float  # the last fit or loss


def guess_for(shape: tuple[int, ...], rank: int) -> sb.Model:
    random = np.random.default_rng(0)
    return sb.Model(np.ones(rank), [random.random((length, rank)) for length in shape])


def per_iteration(clock: list[float]) -> float:
    """From the cumulative seconds. The first iteration, which warms the caches, is left out."""
    return float(np.median(np.diff(clock)))


def output_of(command: list[object], threads: int) -> str:
    """One BLAS thread, since more compete with these codes' own."""
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, check=True).stdout


def alto(text: Path, shape: tuple[int, ...], rank: int, iterations: int, threads: int) -> Timing:
    command = [_alto_for(shape), "-i", text, "-l", "ALS", "-r", rank, "-m", iterations, "-e", "1e-30", "-x", 1]
    lines = re.findall(r"^it: .* fit: (\S+).*MTTKRP\): (\S+)", output_of(command, threads), re.MULTILINE)
    fits, seconds = np.array(lines, float).T
    return Timing(float(np.median(seconds[1:])), fits[-1])


def alto_apr(text: Path, shape: tuple[int, ...], threads: int, iterations: int) -> Timing:
    """Return the seconds of all the iterations, at rank 16."""
    output = output_of([_alto_for(shape), "-i", text, "-l", "APR", "-r", 16, "-m", iterations, "-x", 1], threads)
    likelihood, seconds = (
        re.search(rf"{name} += (\S+)", output)[1] for name in ("log-likelihood", "main iteration time")
    )
    return Timing(float(seconds), -float(likelihood))


def _alto_for(shape: tuple[int, ...]) -> str:
    """Return the build whose indices are wide enough."""
    return os.environ["ALTO_128" if sum((length - 1).bit_length() for length in shape) > 64 else "ALTO"]


def splatt(text: Path, rank: int, iterations: int, threads: int) -> Timing:
    options = ["-r", rank, "-i", iterations, "-t", threads, "--tol", 0, "--seed", 1, "--nowrite", "--csf", "all"]
    output = output_of([os.environ["SPLATT"], "cpd", text, *options], threads)
    seconds, fits = np.array(re.findall(r"its = +\d+ \((\S+)s\) +fit = (\S+)", output), float).T
    return Timing(float(np.median(seconds[1:])), fits[-1])


def in_python(name: str, arrays: Path, threads: int, *arguments: object) -> Timing:
    """`name` is a function below, and `arrays` holds the tensor."""
    output = output_of([sys.executable, __file__, name, arrays, json.dumps(arguments)], threads)
    return Timing(*json.loads(output.splitlines()[-1]))


def genten_tensor(x: sb.SparseTensor):
    import pygenten

    return pygenten.Sptensor(x.shape, np.ascontiguousarray(x.coords.T, np.uint64), x.values.copy())


def genten_als(x: sb.SparseTensor, rank: int, iterations: int) -> Timing:
    import pygenten

    start = pygenten.Ktensor(np.ones(rank), [factor.copy() for factor in guess_for(x.shape, rank).factors])
    *_, history = pygenten.cp_als(genten_tensor(x), init=start, rank=rank, maxiters=iterations, tol=1e-30, printitn=0)
    entries = [history[i] for i in range(1, iterations + 1)]
    return Timing(per_iteration([entry.cum_time for entry in entries]), entries[-1].fit)


def tensorly_als(array: np.ndarray, rank: int, iterations: int) -> Timing:
    from tensorly.decomposition import parafac

    began = time.perf_counter()
    _, errors = parafac(array, rank, iterations, init="random", random_state=0, tol=1e-300, return_errors=True)
    return Timing((time.perf_counter() - began) / len(errors), 1 - errors[-1])


def pyttb_als(x: sb.SparseTensor | np.ndarray, rank: int, iterations: int) -> Timing:
    import pyttb

    tensor = sb.to_pyttb(x)
    start = pyttb.ktensor([factor.copy() for factor in guess_for(x.shape, rank).factors])
    began = time.perf_counter()
    *_, report = pyttb.cp_als(tensor, rank, init=start, maxiters=iterations, stoptol=0, printitn=0)
    return Timing((time.perf_counter() - began) / iterations, report["fit"])


def genten_online(x: sb.SparseTensor, loss: str, rate: float, warm: int = 10) -> Timing:
    """The seconds of a rank-16 step along mode 0, and the share that the last model explains.

    Each step gets as much work as in GenTen's own sparse example.
    """
    import pygenten
    import pyttb

    np.ascontiguousnarray = np.ascontiguousarray  # as pygenten 0.1.5 spells it
    last = [*range(1, len(x.shape)), 0]

    def steps(start: int, stop: int) -> sb.SparseTensor:
        some, coords = (start <= x.coords[0]) & (x.coords[0] < stop), x.coords.copy()
        coords[0] -= start
        return sb.SparseTensor(coords[last][:, some], x.values[some], (*x.shape[1:], stop - start))

    start = sb.decompose(steps(0, warm), loss=loss)
    factors = [*start.factors[:-1], start.factors[-1] * start.weights]
    work = {
        "sampling": "stratified",
        "fnzs": 10_000,
        "fzs": 10_000,
        "gnzs": 1000,
        "gzs": 1000,
        "hash": True,
        "fuse": True,
    }
    work |= {"maxiters": 5, "fails": 3, "epochiters": 100, "gcp-tol": 1e-5}
    solvers = work | {"rate": float(np.abs(factors[-1]).mean() / 100)}, work | {"rate": rate}
    window = {"streaming-solver": "sgd", "window-size": 50, "window-penalty": 1, "window-method": "reservoir"}
    slices = [sb.to_pyttb(steps(step, step + 1)) for step in range(warm, x.shape[0])]
    given = slices, sb.to_pyttb(steps(0, warm)), pyttb.ktensor([np.array(factor, order="F") for factor in factors])
    began = time.perf_counter()
    model, *_ = pygenten.online_gcp(*given, *solvers, type=loss, rank=16, printitn=0, **window)
    seconds = (time.perf_counter() - began) / len(slices)
    *others, rows = map(np.array, model.factor_matrices)
    found = sb.Model(np.ones(16), [np.vstack([factors[-1], rows * model.weights]), *others])
    return Timing(seconds, sb.diagnose(found, x, loss=loss).explained)


if __name__ == "__main__":
    timing = globals()[sys.argv[1]](sb.SparseTensor(**np.load(sys.argv[2])), *json.loads(sys.argv[3]))
    print(json.dumps(timing), flush=True)
    os._exit(0)  # pygenten aborts at an ordinary exit
