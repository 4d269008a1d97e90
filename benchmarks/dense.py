"""Dense tensors: ALS against pyttb and TensorLy, hierarchical Tucker against plain SVDs, and a published case.

python benchmarks/dense.py DATA_FOLDER [als] [ht] [study]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyttb
import tensorly
from threadpoolctl import threadpool_limits

import shmbridge as sb
from shmbridge.kernels.cpu.dense.dimension_tree import best_split
from shmbridge.tensor.models.hierarchical import children

RANK, RUNS, ITERATIONS = 16, 5, 10
STUDY_SHAPE = 10, 295, 32768


def seconds(call) -> float:
    time.sleep(0.3)  # until the last run's BLAS threads have stopped spinning
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def race(runners: dict) -> dict[str, float]:
    """Medians of alternating runs, after one to warm up. Each runner returns its own seconds."""
    runs = [{name: run() for name, run in runners.items()} for _ in range(RUNS + 1)][1:]
    return {name: statistics.median(run[name] for run in runs) for name in runners}


def per_iteration(fit):
    """A difference of two runs, so that no set-up counts."""
    return lambda: (seconds(lambda: fit(2 + ITERATIONS)) - seconds(lambda: fit(2))) / ITERATIONS


def als_row(array: np.ndarray, cores: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    guess = sb.Model(np.ones(RANK), [random.random((length, RANK)) for length in array.shape])
    theirs, matrix = sb.to_pyttb(array), array.reshape(np.prod(array.shape[: best_split(array.shape)]), -1)
    left, right = (random.random((length, RANK)) for length in matrix.shape)
    fits = {
        "pyttb": lambda n: pyttb.cp_als(theirs, RANK, stoptol=0, maxiters=n, init=sb.to_pyttb(guess), printitn=0),
        "TensorLy": lambda n: tensorly.decomposition.parafac(array, RANK, n, init=sb.to_tensorly(guess), tol=0),
        "two products": lambda n: [(right.T @ matrix.T, left.T @ matrix) for _ in range(n)],
        "shmbridge": lambda n: sb.decompose(array, init=guess, method="als", max_iters=n, tol=0, threads=cores),
    }
    return race({name: per_iteration(fit) for name, fit in fits.items()})


def plain_tucker(array: np.ndarray, ranks: dict) -> sb.HtModel:
    """An SVD of the whole tensor's unfolding at each node (Grasedyck 2010, algorithm 1)."""
    root = tuple(range(array.ndim))
    frames = {root: array.reshape(-1, 1)}
    for node, rank in ranks.items():
        rows = np.prod(array.shape[node[0] : node[-1] + 1])
        unfolding = np.moveaxis(array, node, range(len(node))).reshape(rows, -1)
        frames[node] = np.linalg.svd(unfolding, full_matrices=False)[0][:, :rank]
    bases = dict(frames)
    for node in (node for node in frames if len(node) > 1):
        left, right = (frames[child] for child in children(node))
        frame = frames[node].reshape(len(left), len(right), -1)
        bases[node] = np.einsum("ijr,ia,jb->abr", frame, left, right, optimize=True)
    return sb.HtModel(bases)


def ht_row(array: np.ndarray, ranks: list[int], cores: int) -> dict[str, float]:
    def ours() -> sb.HtModel:
        return sb.decompose(array, ranks, method="ht", threads=cores)

    by_node = ours().ranks
    fits = {"plain SVDs": lambda: plain_tucker(array, by_node), "shmbridge": ours}
    errors = [float(np.linalg.norm(fit()[...] - array) / np.linalg.norm(array)) for fit in fits.values()]
    print(f"  errors: plain {errors[0]:.6f}, shmbridge {errors[1]:.6f}")
    return race({name: lambda fit=fit: seconds(fit) for name, fit in fits.items()})


def anonymous_peaks(parent: subprocess.Popen, peaks: dict[int, int]) -> None:
    """Of each consumer among the parent's descendants, in bytes."""
    while parent.poll() is None:
        pending = [parent.pid]
        for pid in pending:
            with suppress(OSError, IndexError):
                pending += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
                if pid != parent.pid and Path(f"/proc/{pid}/exe").samefile(sys.executable):
                    kib = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
                    peaks[pid] = max(peaks.get(pid, 0), kib << 10)
        time.sleep(0.05)


def study() -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        array = np.einsum("ir,jr,kr->ijk", *(random.random((length, 2)) for length in STUDY_SHAPE), optimize=True)
        np.save(path := f"{folder}/study.npy", np.ascontiguousarray(array) + random.normal(size=STUDY_SHAPE) / 100)
        for procs in 1, 2, 4:
            fit = f"--method als --rank 2 --max-iters 50 --tol 0 --threads 1 --json -n {procs}".split()
            rows, peaks = [], {}
            for _ in range(3):
                command = [sys.executable, "-m", "shmbridge", "run", path, *fit]
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
                    threading.Thread(target=anonymous_peaks, args=(run, peaks), daemon=True).start()
                    report = json.loads(run.communicate()[0])
                talking = report["communication"]
                rows.append((report["seconds"]["read"], report["seconds"]["solve"] - talking, talking))
            read, compute, talking = np.median(rows, axis=0)
            print(
                f"{procs} procs: read {read:.2f} s, compute {compute:.2f} s, communication {talking:.2f} s, "
                f"fit {report['fit']:.10f}, private {max(peaks.values()) >> 20} MiB of {array.nbytes // procs >> 20}"
            )


def show(title: str, times: dict[str, float]) -> None:
    peer = min(time for name, time in times.items() if name not in ("shmbridge", "two products"))
    listed = ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in times.items())
    print(f"{title}: {listed}; speed-up {peer / times['shmbridge']:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with indian-pines.npy")
    parser.add_argument("parts", nargs="*", default=["als", "ht", "study"])
    arguments, allowed = parser.parse_args(), sorted(os.sched_getaffinity(0))
    pines = np.ascontiguousarray(np.load(arguments.data / "indian-pines.npy"), float)
    cube = np.random.default_rng(0).random((300, 300, 300))
    for cores in sorted({1, len(allowed)}):
        with threadpool_limits(cores):
            for name, array in (("indian-pines", pines), ("300^3", cube)) if "als" in arguments.parts else ():
                show(f"ALS, {name}, {cores} core(s)", als_row(array, cores))
            if "ht" in arguments.parts:
                show(f"HT, indian-pines, {cores} core(s)", ht_row(pines, [29, 29, 40, 40], cores))
    if "study" in arguments.parts:
        study()


if __name__ == "__main__":
    main()
