"""Time shmbridge and its peers side by side, check that they reach the same quality, and write tables and a plot.

python benchmarks/compare.py DATA_FOLDER OUTPUT_FOLDER [--alto CPD64 CPD128] [--splatt SPLATT]   (needs the bench extra)
"""

import argparse
import gzip
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import peers
from peers import Timing, guess_for, per_iteration
from results import Results
from threadpoolctl import threadpool_limits

import shmbridge as sb
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.judge.search.fit import Fit
from shmbridge.solvers.request.requests import options_for

TENSORS = ("gcide-trigrams", "retail-promotions", "retail-sales")
ITERATIONS = {16: 6, 10: 4, 32: 4, 128: 3}  # by rank
CORES = sorted(os.sched_getaffinity(0))
CORE_COUNTS = sorted({1, len(CORES)})
OURS = "shmbridge"

Contestants = dict[str, Callable[[], Timing]]


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    os.sched_setaffinity(0, CORES[:count])
    yield
    os.sched_setaffinity(0, CORES)


def race(contestants: Contestants, rounds: int) -> dict[str, Timing]:
    """Median times. Runs alternate, so that noise hits all; a peer 50% behind the fastest drops out."""
    runs = {name: [run()] for name, run in contestants.items()}
    fastest = min((timings[0].seconds for name, timings in runs.items() if OURS not in name), default=0)
    for _ in range(rounds - 1):
        for name, timings in runs.items():
            if OURS in name or timings[0].seconds < 1.5 * fastest:
                timings.append(contestants[name]())
    return {name: Timing(statistics.median(t.seconds for t in ts), ts[0].quality) for name, ts in runs.items()}


def fastest(timings: dict[str, Timing], code: str) -> float | None:
    """Milliseconds of the best of a code's configurations."""
    return min((1000 * timing.seconds for name, timing in timings.items() if name.startswith(code)), default=None)


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"the codes differ in quality: expected {claim}")


class Comparison:
    """Of one tensor. Unless a method says otherwise, shmbridge solves through the bridge."""

    def __init__(self, args: argparse.Namespace, name: str, scratch: Path, results: Results) -> None:
        self.args, self.name, self.results = args, name, results
        self.text, self.arrays = scratch / f"{name}.tns", scratch / f"{name}.npz"
        self.text.write_bytes(gzip.decompress((args.data / f"{name}.tns.gz").read_bytes()))
        self.x = sb.read(self.text)
        np.savez(self.arrays, coords=self.x.coords, values=self.x.values, shape=self.x.shape)
        self.samples = max(1000, 3 * self.x.nnz // 1000)

    def ours(self, procs: int | None = 1, steps: int = 1, **fit: object) -> Timing:
        model = sb.decompose(self.x, procs=procs, tol=0, **{"method": "als"} | fit)
        return Timing(per_iteration([entry["seconds"] for entry in model.history]) / steps, model.fit or model.loss)

    def als(self, rank: int, cores: int) -> None:
        args, size, guess = self.args, (rank, ITERATIONS[rank]), guess_for(self.x.shape, rank)
        contestants = {OURS: partial(self.ours, init=guess, max_iters=ITERATIONS[rank])}
        for threads in {1, cores} if rank == 16 else {cores}:
            contestants[f"GenTen {threads}"] = partial(peers.in_python, "genten_als", self.arrays, threads, *size)
        if args.alto:
            contestants["ALTO"] = partial(peers.alto, args.alto, self.text, self.x.shape, *size, cores)
        for options in (["--csf", "two"], ["--csf", "all"]) if args.splatt else ():
            contestants[f"SPLATT {options}"] = partial(peers.splatt, args.splatt, self.text, options, *size, cores)
        with on_cores(cores):
            timings = race(contestants, args.rounds + 3 * (rank == 16))
        fits = {name.split()[0]: timing.quality for name, timing in timings.items()}
        require(abs(fits["GenTen"] - fits[OURS]) < 1e-6, f"the same fit from the same guess, found {fits}")
        if (rank, cores) == (16, 1):
            self.check_quality(fits)
        times = {code: fastest(timings, code) for code in ("ALTO", "SPLATT", "GenTen", OURS)}
        self.results.add_race("ALS iteration, ms", {"Tensor": self.name, "Rank": rank, "Cores": cores}, times)

    def check_quality(self, fits: dict[str, float]) -> None:
        """SPLATT and ALTO take no guess. SPLATT can show its first model; ALTO is held to the spread of our starts."""
        iterations, guess = ITERATIONS[16], guess_for(self.x.shape, 16)
        pyttb = peers.in_python("pyttb_als", self.arrays, 1, 16, 2)
        require(abs(pyttb.quality - self.ours(None, init=guess, max_iters=2).quality) < 1e-6, "pyttb's fit")
        if self.args.splatt:
            first = peers.splatt_first_model(self.args.splatt, self.text, 16, len(self.x.shape))
            fit = self.ours(None, init=first, max_iters=iterations - 1).quality
            require(abs(fit - fits["SPLATT"]) < 1e-4, f"SPLATT's fit of {fits['SPLATT']} from its start, found {fit}")
        starts = [self.ours(None, rank=16, seed=seed, max_iters=iterations).quality for seed in range(10)]
        near = abs(fits.get("ALTO", starts[0]) - statistics.mean(starts)) < 5 * statistics.stdev(starts)
        require(near, f"ALTO's fit among those of other starts, {starts}; found {fits}")
        row = {"Tensor": self.name, "GenTen and shmbridge": fits[OURS], "ALTO": fits.get("ALTO")}
        row |= {"shmbridge, ten starts": f"{min(starts):.3g} to {max(starts):.3g}", "pyttb, ms": 1000 * pyttb.seconds}
        self.results.add(f"Fit after {iterations} ALS iterations", row)

    def gcp(self) -> None:
        """GenTen's five epochs take minutes, so they run once, in the configuration with the fastest steps.

        They are timed by the lower of that run's and the short runs' time per step.
        """
        steps, best = min(300, 10**7 // sum(self.x.shape)), (np.inf, 1, True)
        ours = partial(self.ours, steps=1000, rank=16, method="gcp", loss="poisson", samples=self.samples, max_iters=2)
        genten = partial(peers.in_python, "genten_gcp", self.arrays)
        for cores in CORE_COUNTS:
            modes = {f"GenTen {t} {fused}": (t, fused) for t in {1, cores} for fused in (True, False)}
            contestants = {name: partial(genten, *mode, self.samples, 1, steps) for name, mode in modes.items()}
            contestants |= {f"{OURS}, {kind}": partial(ours, sampler=kind) for kind in ("semi-stratified", "weighted")}
            with on_cores(cores):
                timings = race(contestants, self.args.rounds)
            best = min(best, *((timings[name].seconds, *mode) for name, mode in modes.items()))
            times = {code: fastest(timings, code) for code in ("GenTen", *(n for n in timings if OURS in n))}
            self.results.add_race("GCP-Adam step, ms", {"Tensor": self.name, "Cores": cores}, times)

        step, loss = genten(*best[1:], self.samples, 5, 1000)
        five = sb.decompose(self.x, 16, method="gcp", loss="poisson", max_iters=5)
        exact = peers.poisson_loss(self.x, five.weights, five.factors)
        require(exact < loss and abs(exact / five.loss - 1) < 1e-9, f"a loss under {loss} after five epochs: {exact}")
        for cores in CORE_COUNTS:
            with on_cores(cores):
                prepare, solve = np.median([self.seconds_to(loss) for _ in range(self.args.rounds)], axis=0).tolist()
            row = {"Tensor": self.name, "Cores": cores, "GenTen's loss": loss, "Ours after five GCP epochs": exact}
            times = {
                "GenTen": 5000 * min(step, best[0]),
                f"{OURS}, solving": solve,
                f"{OURS}, with preparing": prepare + solve,
            }
            self.results.add_race("Seconds to GenTen's Poisson loss", row, times)

    def seconds_to(self, loss: float) -> tuple[float, float]:
        """Of preparing and of solving, by APR."""
        model = sb.decompose(self.x, procs=1, method="apr", max_iters=30)
        reached = [entry["seconds"] for entry in model.history if entry["loss"] <= loss]
        require(bool(reached), f"APR to pass the loss {loss}")
        return model.report["seconds"]["prepare"], reached[0]

    def whole_command(self, cores: int) -> None:
        def timed(command: list[object]) -> Timing:
            began = time.perf_counter()
            peers.output_of(command, cores)
            return Timing(time.perf_counter() - began, 0)

        ours = [sys.executable, "-m", "shmbridge", "run", self.text, "--method", "als", "--max-iters", 10, "--tol", 0]
        splatt = peers.splatt_command(self.args.splatt, self.text, 16, 10, cores)
        commands = {
            "SPLATT": [*splatt, "-s", self.text],
            "SPLATT --nowrite": [*splatt, "--nowrite"],
            OURS: [*ours, "-o", f"{self.text}.npz"],
        }
        with on_cores(cores):
            timings = race({name: partial(timed, command) for name, command in commands.items()}, self.args.rounds + 1)
        times = {name: timing.seconds for name, timing in timings.items()}
        self.results.add_race("The whole command, seconds", {"Tensor": self.name, "Cores": cores}, times)

    def scaling(self) -> None:
        """As a control, the same number of separate one-thread fits at once: what the machine itself can give."""
        count = len(CORES)
        for name, fit in {"ALS": {"max_iters": 20}, "APR": {"max_iters": 12, "method": "apr"}}.items():
            ours = partial(self.ours, rank=16, threads=1, **fit)

            def separate(ours: Callable[..., Timing] = ours) -> Timing:
                with ThreadPoolExecutor(count) as pool:
                    return max(pool.map(ours, [None] * count))

            layouts = {"one": ours, "threads": partial(ours, threads=count), "procs": partial(ours, procs=count)}
            layouts["separate"] = separate
            runs = [{key: run().seconds for key, run in layouts.items()} for _ in range(self.args.rounds + 3)]
            ratios = {key: statistics.median(run["one"] / run[key] for run in runs) for key in layouts}
            row = {"Tensor": self.name, "Method": name, f"{count} threads": ratios["threads"]}
            row |= {f"{count} procs": ratios["procs"], "Separate fits": count * ratios["separate"]}
            self.results.add("Speed-up over one thread", row)

    def bridge_cost(self) -> None:
        """In one process, iteration by iteration, since the effect is far below the noise between runs."""
        with sb.publish(self.x) as shared, sb.attach(shared.meta) as x, Threads(1) as threads, threadpool_limits(1):
            tensors, ratios = (x.distributed, DistributedTensor.alone(self.x)), []
            for _ in range(8):  # where the factors land in memory matters too
                options = options_for({"method": "als", "tol": 0, "max_iters": 15})
                fits = [Fit(Task(tensor, options, Engine(tensor.team, threads))) for tensor in tensors]
                list(zip(*(fit.pauses() for fit in fits), strict=True))
                bridge, private = (np.diff([entry["seconds"] for entry in fit.outcome().history]) for fit in fits)
                ratios.append(float(np.median(bridge / private)))
        ratio = f"{statistics.mean(ratios):.3f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.3f}"
        self.results.add("ALS iteration through the bridge", {"Tensor": self.name, "Against private arrays": ratio})


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with the tensors")
    parser.add_argument("output", type=Path, help="the folder for the tables and the plot")
    parser.add_argument("--alto", type=Path, nargs=2, metavar=("CPD64", "CPD128"), help="ALTO's two executables")
    parser.add_argument("--splatt", type=Path, help="SPLATT's executable")
    return parser


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tensors", nargs="+", default=TENSORS, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=2, help="headline figures get a few more")
    args = parser.parse_args()
    results = Results(args.output)
    for name in args.tensors:
        with tempfile.TemporaryDirectory() as scratch:
            comparison = Comparison(args, name, Path(scratch), results)
            for cores in CORE_COUNTS:
                for rank in ITERATIONS:
                    comparison.als(rank, cores)
                if args.splatt and name == args.tensors[0]:
                    comparison.whole_command(cores)
            comparison.scaling()
            comparison.bridge_cost()
            comparison.gcp()
    results.plot("ALS iteration, ms")


if __name__ == "__main__":
    main()
