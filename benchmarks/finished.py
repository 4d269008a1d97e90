"""How good a default fit is, and how soon it gets there, beside the plain methods and the peers.

python benchmarks/finished.py DATA_FOLDER OUTPUT_FOLDER [--alto CPD64 CPD128] [--splatt SPLATT]  (needs the bench extra)
"""

import argparse
import logging
import math
import subprocess
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from statistics import geometric_mean, median
from timeit import timeit

import numpy as np
import peers
from compare import CORES, OURS, parser_for
from matplotlib.figure import Figure
from peers import Timing
from real import read
from results import Results, cell

import shmbridge as sb
from shmbridge.tensor.models.agreement import component_scores

COUNTS = "flights-3d", "chicago-crime-3d", "retail-promotions", "flights-3m", "retail-sales", "gcide-trigrams"
RANKS = dict.fromkeys((*COUNTS, "indian-pines"), 16) | {"kinetic": 4, "covid-19": 3}
PLAIN = {"gaussian": "als", "poisson": "apr"}
SEEDS, LONG, MORE = range(5), 800, 500
PATIENCE, LEAST_LIMIT, MOST_LIMIT = 100, 3, 40  # a peer gets so many times our time, within these seconds
MOST_DENSE_CELLS = 2e7  # for TensorLy

Curve = list[Timing]  # with the loss negated, so that higher is better


def curve_of(model: sb.Model) -> Curve:
    return [Timing(entry["seconds"], entry["fit"] if "fit" in entry else -entry["loss"]) for entry in model.history]


def seconds_to(goal: float, curves: list[Curve]) -> float:
    """The median. A fit that ends short of the goal counts as infinite."""
    return median(next((each.seconds for each in curve if each.quality >= goal), math.inf) for curve in curves)


def per_iteration(run: Callable[[int], Timing]) -> Timing:
    """These programs print few digits, so short iterations are timed from outside."""
    if (timing := run(5)).seconds > 0.01:
        return timing
    short, long = (timeit(partial(run, count), number=1) for count in (5, 5 + LONG))
    return timing._replace(seconds=(long - short) / LONG)


class AtLeast(float):
    """The seconds after which a peer was stopped, or a ratio to them."""


def shown(value: float | None) -> str:
    return "never" if value == math.inf else "> " * isinstance(value, AtLeast) + cell(value)


class Case:
    """One tensor and one loss. Seconds are those of solving, which include the search for a start."""

    def __init__(self, args: argparse.Namespace, name: str, x: sb.SparseTensor | np.ndarray, loss: str) -> None:
        self.args, self.name, self.x, self.loss, self.rank = args, name, x, loss, RANKS[name]
        self.figure = "{:.5f}".format if loss == "gaussian" else lambda quality: f"{-quality:,.0f}"
        self.fit(max_iters=4), self.fit(method=PLAIN[loss], max_iters=2)  # loads the kernels
        self.models = [self.fit(seed=seed) for seed in SEEDS]
        self.ours = list(map(curve_of, self.models))
        self.eight = self.fit(method=PLAIN[loss], starts=8, max_iters=100)
        self.is_moving = median(start["stop_reason"] == "max_iters" for start in self.eight.report["starts"]) >= 0.5
        self.tensorly: list[Curve] = []

    @cached_property
    def plain(self) -> list[Curve]:
        return [curve_of(self.fit(method=PLAIN[self.loss], seed=seed, max_iters=LONG, tol=0)) for seed in SEEDS]

    @cached_property
    def goal(self) -> float:
        return median(curve[-1].quality for curve in self.plain)

    @property
    def seconds(self) -> float:
        return seconds_to(self.goal, self.ours)

    @property
    def limit(self) -> float:
        return float(np.clip(PATIENCE * self.seconds, LEAST_LIMIT, MOST_LIMIT))

    def fit(self, **settings: object) -> sb.Model:
        return sb.decompose(self.x, self.rank, loss=self.loss, **settings)

    def answer(self) -> dict[str, object]:
        further = (self.fit(init=model, tol=0, max_iters=MORE) for model in self.models)
        best, ends = curve_of(self.eight)[-1].quality, [curve[-1] for curve in self.ours]
        return {
            "Tensor": self.name,
            "Converged": sum(model.stop_reason == "converged" for model in self.models),
            "Longest, s": max(end.seconds for end in ends),
            "Least match": f"{min(scores.mean() for scores in map(component_scores, self.models, further)):.3f}",
            "Median": self.figure(median(end.quality for end in ends)),
            "Best of eight": self.figure(best),
            "Seconds to it": shown(seconds_to(best, self.ours)),
            "The eight, s": self.eight.report["seconds"]["solve"],
        }

    def race(self, scratch: Path) -> dict[str, float | None]:
        """The peers' seconds to the goal."""
        text, arrays = scratch / f"{self.name}.tns", scratch / f"{self.name}.npz"
        if isinstance(self.x, sb.SparseTensor) and not text.exists():
            sb.write(self.x, text)
            np.savez(arrays, coords=self.x.coords, values=self.x.values, shape=self.x.shape)
        return (self._race_by_squares if self.loss == "gaussian" else self._race_by_poisson)(text, arrays)

    def _race_by_squares(self, text: Path, arrays: Path) -> dict[str, float | None]:
        """All but TensorLy make plain ALS's iterations, so a few are timed, each code in its best configuration."""
        args, x, cores = self.args, self.x, len(CORES)
        runs: dict[str, list[Callable[[], Timing]]] = {code: [] for code in ("ALTO", "SPLATT", "GenTen")}
        if isinstance(x, sb.SparseTensor):
            for threads in {1, cores}:
                runs["GenTen"] += [partial(peers.in_python, "genten_als", arrays, threads, self.rank, 5)]
                alto = partial(peers.alto, args.alto, text, x.shape, self.rank, threads=threads)
                runs["ALTO"] += [partial(per_iteration, alto)] * bool(args.alto)
                splatt = partial(peers.splatt, args.splatt, text, ["--csf", "all"], self.rank, threads=threads)
                runs["SPLATT"] += [partial(per_iteration, splatt)] * bool(args.splatt)
        runs["pyttb"] = [partial(peers.pyttb_als, x, self.rank, 2 if math.prod(x.shape) > MOST_DENSE_CELLS else 10)]
        times = {code: min((LONG * run().seconds for run in own), default=0) or None for code, own in runs.items()}
        if math.prod(x.shape) <= MOST_DENSE_CELLS:
            array = x if isinstance(x, np.ndarray) else x[tuple(np.indices(x.shape, sparse=True))]
            for seed in SEEDS if self.limit < MOST_LIMIT / 2 else SEEDS[:1]:
                self.tensorly.append(peers.tensorly_fits(array, self.rank, seed, self.goal, self.limit))
        seconds = seconds_to(self.goal, self.tensorly) if self.tensorly else None
        return times | {"TensorLy": AtLeast(self.limit) if seconds == math.inf else seconds}

    def _race_by_poisson(self, text: Path, arrays: Path) -> dict[str, float | None]:
        def pyttb(iterations: int, timeout: float) -> Timing:
            return peers.in_python("pyttb_apr", arrays, 1, iterations, timeout=timeout)

        alto = partial(peers.alto_apr, self.args.alto, text, self.x.shape, len(CORES))
        return {"ALTO": self._search(alto) if self.args.alto else None, "pyttb": self._search(pyttb)}

    def _search(self, run: Callable[[int, float], Timing]) -> float:
        """They report only their last loss, so runs of several lengths find the longest that falls short."""
        short, enough, seconds, iterations = 0, math.inf, 0.0, 1
        while enough > 1.3 * short + 1:
            try:
                timing = run(iterations, 2 * self.limit + 5)
            except subprocess.TimeoutExpired:
                return AtLeast(max(seconds, self.limit))
            if -timing.quality >= self.goal:
                enough = iterations
            else:
                short, seconds = iterations, timing.seconds
            if enough == math.inf and (seconds > self.limit / 2 or short > 10**5):
                return AtLeast(seconds)
            longer = min(30 * short, math.ceil(short * self.limit / timing.seconds))
            iterations = longer if enough == math.inf else (short + enough) // 2
        return seconds

    def draw(self, axes) -> None:
        kinds = {f"{OURS}, default": self.ours, f"{OURS}, --method als": self.plain, "TensorLy": self.tensorly}
        for number, (label, curves) in enumerate(kinds.items()):
            for seed, curve in enumerate(curves):
                axes.plot(*zip(*curve, strict=True), color=f"C{number}", linewidth=1, label=None if seed else label)
        best = max(curve[-1].quality for curve in self.ours + self.plain)
        span = best - min(curve[20].quality for curve in self.plain)
        axes.axhline(self.goal, color="grey", linestyle=":", label=f"ALS after {LONG} iterations")
        axes.set(title=self.name, xlabel="Seconds", xscale="log", ylim=(best - span, best + span / 10))


def exact_cases(folder: Path) -> dict[str, object]:
    amino_acids, random = read(folder, "aminoacid"), np.random.default_rng(0)
    signal = sb.Model(np.ones(3), [random.normal(size=(length, 3)) for length in (30, 20, 15)])[...]
    errors = [np.linalg.norm(sb.decompose(signal + 300, 4, seed=seed)[...] - 300 - signal) for seed in SEEDS]
    return {
        "aminoacid at 0.9749, of 30": sum(sb.decompose(amino_acids, 3, seed=seed).fit >= 0.9749 for seed in range(30)),
        "The baseline's worst error, over the signal": float(max(errors) / np.linalg.norm(signal)),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tensors", nargs="+", default=RANKS, choices=RANKS, metavar="NAME")
    parser.add_argument("--losses", nargs="+", default=PLAIN, choices=PLAIN)
    parser.add_argument("--answers-only", action="store_true", help="leave out the races, and the plot")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # the plain fits hit their caps
    results, figure = Results(args.output, "finished"), Figure(figsize=(10, 3.2), layout="constrained")
    panels = dict(zip(("flights-3d", "indian-pines", "gcide-trigrams"), figure.subplots(1, 3), strict=True))
    results.add("Known answers", exact_cases(args.data))
    for loss in args.losses:
        ratios = []
        for name in (name for name in args.tensors if loss == "gaussian" or name in COUNTS):
            case = Case(args, name, read(args.data, name), loss)
            results.add(f"Answers, {loss}", case.answer())
            if args.answers_only:
                continue
            with tempfile.TemporaryDirectory() as scratch:
                theirs = case.race(Path(scratch))
            plain, best = median(curve[-1].seconds for curve in case.plain), min(filter(None, theirs.values()))
            gains = {"Sooner than plain": plain / case.seconds, "Than the best peer": type(best)(best / case.seconds)}
            times = {"Default": case.seconds, "Plain": plain} | theirs | gains
            row = {"Tensor": name + "*" * (not case.is_moving), "Goal": case.figure(case.goal)}
            results.add(f"Seconds to the plain fit after {LONG}, {loss}", row | {k: shown(v) for k, v in times.items()})
            ratios += [gains] * (case.is_moving and case.seconds < math.inf)
            if loss == "gaussian" and name in panels:
                case.draw(panels[name])
        if ratios:
            means = {key: geometric_mean(gains[key] for gains in ratios) for key in ratios[0]}
            results.add("Geometric means, where the goal was reached", {"Loss": loss, "Tensors": len(ratios)} | means)
        if loss == "gaussian" and not args.answers_only:
            panels["flights-3d"].set_ylabel("Fit")
            panels["flights-3d"].legend(fontsize=8, loc="lower right")
            figure.savefig(args.output / "finished.png", dpi=100)


if __name__ == "__main__":
    main()
