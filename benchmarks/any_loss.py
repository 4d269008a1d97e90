"""Judge the default fit under losses other than least squares and Poisson, against sampling and against L-BFGS-B.

Every fit has one thread, and its seconds are the processor's, until the call returns. Losses are given above the least
that the data allow, which is half of the deviance.

python benchmarks/any_loss.py DATA_FOLDER [minima] [pyttb] [genten] [zeros]
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from real import read, run_parts
from scipy.optimize import minimize

import shmbridge as sb
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.tensor.losses import loss_named

SEEDS = 5
SAMPLED_SEEDS = 8
SAMPLED = {"epoch_iters": 1000}  # This is the default's value, and asks for GCP with its best start.


class Case(NamedTuple):
    name: str
    array: np.ndarray  # of three modes, with NaN in missing cells
    loss: str
    rank: int

    def fit(self, **settings: object) -> tuple[sb.Model, float]:
        """Return a model and its seconds. Missing cells get no prior, so that there is a minimum to compare with."""
        is_sparse = not np.isnan(self.array).any() and not self.array.all()
        x = sb.DenseTensor(self.array, nan_is_missing=True)
        x = x.to_sparse() if is_sparse else x
        began = time.process_time()
        model = sb.decompose(x, self.rank, loss=self.loss, prior="none", threads=1, **settings)
        return model, time.process_time() - began

    def least(self) -> float:
        values, counts = np.unique(self.array[~np.isnan(self.array)], return_counts=True)
        return float(ArrayLoss(loss_named(self.loss)).least(values) @ counts)

    def excess(self, m: np.ndarray) -> float:
        return float(np.nansum(ArrayLoss(loss_named(self.loss)).value(self.array, m))) - self.least()


def cases(folder: Path) -> Iterator[Case]:
    crimes, kinship = (sb.to_scipy(read(folder, name)).toarray() for name in ("chicago-crime-3d", "kinship"))
    amino = read(folder, "aminoacid")
    yield Case("chicago-crime-3d", crimes, "negative-binomial:10", 8)
    yield Case("chicago-crime-3d", crimes, "poisson-log", 5)
    yield Case("chicago-crime-3d", crimes, "huber:50", 5)
    yield Case("chicago-crime-3d plus 1", crimes + 1, "gamma", 5)
    yield Case("chicago-crime-3d over 20", 1.0 * (crimes > 20), "bernoulli-logit", 3)
    yield Case("kinship", kinship, "bernoulli-odds", 10)
    yield Case("kinship", kinship, "bernoulli-logit", 10)
    yield Case("infant-microbiome", read(folder, "infant-microbiome"), "negative-binomial:1", 5)
    with_outliers = amino + 2000 * (np.random.default_rng(0).random(amino.shape) < 0.02)
    yield Case("aminoacid with outliers", with_outliers, "huber:5", 3)
    yield Case("indian-pines, thinned", read(folder, "indian-pines")[::3, ::3, ::6].copy(), "gamma", 6)


def left_to_gain(case: Case, model: sb.Model) -> float:
    """Return the share of the model's deviance that 200 iterations of L-BFGS-B take away."""
    loss = ArrayLoss(loss_named(case.loss))
    least = case.least()
    seen = ~np.isnan(case.array)

    def with_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        a, b, c = np.split(flat.reshape(-1, case.rank), np.cumsum(case.array.shape[:-1]))
        pairs = a[:, None] * b
        m = pairs @ c.T
        slopes = np.where(seen, loss.slope(case.array, m), 0)
        by_pair = slopes @ c
        gradients = (by_pair * b).sum(1), (by_pair * a[:, None]).sum(0), np.tensordot(slopes, pairs, ((0, 1), (0, 1)))
        return np.sum(loss.value(case.array, m), where=seen) - least, np.concatenate(gradients).ravel()

    start = np.concatenate([factor * model.weights ** (1 / 3) for factor in model.factors]).ravel()
    bounds = [loss.record.bounds] * start.size
    found = minimize(with_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 200})
    return 1 - found.fun / with_gradient(start)[0]


def minima(folder: Path) -> None:
    print("| Data | Loss | Rank | Median | Sampled: median | best | Seconds | Sampled | Left to gain | Match |")
    for case in cases(folder):
        case.fit(max_iters=1), case.fit(max_iters=1, **SAMPLED)  # which compiles the kernels
        models, seconds = zip(*(case.fit(seed=seed) for seed in range(SEEDS)), strict=True)
        sampled, their_seconds = zip(*(case.fit(seed=seed, **SAMPLED) for seed in range(SAMPLED_SEEDS)), strict=True)
        ours, theirs = ([case.excess(model[...]) for model in each] for each in (models, sampled))
        left = max(left_to_gain(case, model) for model in models)
        least_match = min(sb.match_score(model, case.fit(init=model, tol=0, max_iters=500)[0]) for model in models)
        print(
            f"| {case.name} | `{case.loss}` | {case.rank} | {np.median(ours):,.1f} | {np.median(theirs):,.1f} "
            f"| {min(theirs):,.1f} | {np.median(seconds):.2g} | {np.median(their_seconds):.2g} "
            f"| {left:.3%} | {least_match:.3f} |",
            flush=True,
        )


def pyttb(folder: Path) -> None:
    """Run pyttb's `gcp_opt` with L-BFGS-B and its defaults, and find when the default fit passes its final loss."""
    import pyttb as ttb
    from pyttb.gcp.optimizers import LBFGSB

    print("| Data | Loss | pyttb's loss | Its seconds | Seeds that pass it | Their median seconds to it |")
    for case in cases(folder):
        loss = ArrayLoss(loss_named(case.loss))  # whose compiled functions are faster than pyttb's own
        seen = ~np.isnan(case.array)
        np.random.seed(0)
        data = ttb.tensor(np.nan_to_num(case.array))
        mask = None if seen.all() else ttb.tensor(seen.astype(float))
        case.fit(max_iters=1), loss.value(case.array, case.array), loss.slope(case.array, case.array)
        began = time.process_time()
        objective = loss.value, loss.slope, loss.record.bounds[0]
        theirs, *_ = ttb.gcp_opt(data, case.rank, objective, LBFGSB(), mask=mask, printitn=0)
        their_seconds = time.process_time() - began
        print_race(case, theirs.full().data, their_seconds)


def genten(folder: Path) -> None:
    """Do the same with GenTen's `gcp_opt`, for those of the losses that it has."""
    os.environ["OMP_NUM_THREADS"] = "1"
    import pygenten
    import pyttb as ttb

    print("| Data | Loss | GenTen's loss | Its seconds | Seeds that pass it | Their median seconds to it |")
    for case in cases(folder):
        if name := {"gamma": "gamma", "bernoulli-odds": "bernoulli"}.get(case.loss):
            case.fit(max_iters=1)
            data = ttb.tensor(case.array)
            began = time.process_time()
            theirs = pygenten.gcp_opt(data, rank=case.rank, loss_function_type=name, seed=1, printitn=0)[0]
            their_seconds = time.process_time() - began
            print_race(case, theirs.full().data, their_seconds)


def print_race(case: Case, their_values: np.ndarray, their_seconds: float) -> None:
    """Print when the default fit passes the loss of a peer's model."""
    goal = case.excess(their_values)
    least = case.least()
    passing = []
    for seed in range(SEEDS):
        model, seconds = case.fit(seed=seed)
        later = [entry["seconds"] for entry in model.history if entry["loss"] - least <= goal]
        if later:
            passing.append(seconds * later[0] / model.history[-1]["seconds"])
    soon = f"{np.median(passing):.2g}" if passing else ""
    print(f"| {case.name} | `{case.loss}` | {goal:,.1f} | {their_seconds:.2g} | {len(passing)} | {soon} |", flush=True)


def zeros(folder: Path) -> None:
    """Among many zeros, set the default, which is GCP, beside Newton with a sample, and finish both on all cells."""
    contacts = sb.to_scipy(read(folder, "contacts")).toarray()
    print("| Loss | Method | Median loss | Seconds | Left to gain | Match |")
    for loss in "bernoulli-odds", "negative-binomial:1":
        case = Case("contacts", contacts, loss, 8)
        for method in "auto", "newton":
            case.fit(max_iters=1, method=method)
            models, seconds = zip(*(case.fit(seed=seed, method=method) for seed in range(SEEDS)), strict=True)
            finished = [sb.decompose(contacts, init=model, loss=loss, max_iters=30) for model in models]
            before, after = (np.array([case.excess(model[...]) for model in each]) for each in (models, finished))
            print(
                f"| `{loss}` | {models[0].report['method']} | {np.median(before):,.0f} | {np.median(seconds):.2g} "
                f"| {max(1 - after / before):.2%} | {min(map(sb.match_score, models, finished)):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    run_parts(__doc__, minima, pyttb, genten, zeros)
