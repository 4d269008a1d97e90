"""What the CP solvers share: the exact value and gradient, and the memory that they reserve."""

import tracemalloc

import naive
import numpy as np
import pytest
from helpers import random_model, random_tensor, served, solver_of

import shmbridge as sb
from shmbridge.kernels.device import Device
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.tensor.losses import loss_named
from shmbridge.tensor.missing import Marked, Mask

SHAPE = 7, 6, 5
COUNTS = random_tensor(SHAPE, 150, values=lambda n: 1.0 + np.arange(n) % 5)
HOLES = sb.Missing(np.random.default_rng(0).integers(5, size=(3, 20)), [[(1, 4), (2, 4), (0, 5)]])


def hiding(x, missing):
    tensor = DistributedTensor.alone(sb.as_tensor(x))
    return masked(tensor, Mask(Marked(missing, x.shape), missing.unlisted)) if missing else tensor


def naive_value_and_gradient(data, seen, factors, loss):
    cells, loss = np.array(np.nonzero(seen)), loss_named(loss)
    pairs = data[seen], naive.predict(factors, cells)
    slopes = np.vectorize(loss.derivative)(*pairs)
    return np.vectorize(loss.value)(*pairs).sum(), [naive.mttkrp(cells, slopes, factors, mode) for mode in range(3)]


@pytest.mark.parametrize(
    ("is_dense", "loss", "missing"),
    [
        *(
            (dense, loss, holes)
            for dense in (False, True)
            for loss in ("gaussian", "poisson")
            for holes in (None, HOLES)
        ),
        *((False, loss, sb.Missing(unlisted=True)) for loss in ("gaussian", "poisson", "zero-truncated-poisson")),
    ],
)
def test_the_value_and_gradient_are_exact_wherever_the_factors_are(is_dense, loss, missing):
    data, seen = naive.dense(COUNTS), naive.observed_cells(SHAPE, missing, COUNTS)
    with solver_of(
        hiding(data if is_dense else COUNTS, missing), rank=3, loss=loss, method="als" if loss == "gaussian" else "apr"
    ) as solver:
        work = solver.work
        for seed in 1, 2:
            *_, value, gradient = work.visit(factors := random_model(SHAPE, 3, seed).factors)
            expected_value, expected_gradient = naive_value_and_gradient(data, seen, factors, loss)
            assert value == pytest.approx(expected_value, rel=1e-7)  # the naive loss has its ε
            np.testing.assert_allclose(np.vstack(gradient), np.vstack(expected_gradient), rtol=1e-5, atol=1e-6)


def test_procs_share_out_the_same_gradient(processes):
    guess = random_model(SHAPE, 3)
    with served(processes, 3, "exact_gradient") as fit:
        for method, loss in ("als", "gaussian"), ("apr", "poisson"):
            found = fit(COUNTS, {"parts": 4}, method=method, loss=loss, init=guess)
            value, gradient = naive_value_and_gradient(naive.dense(COUNTS), np.ones(SHAPE, bool), guess.factors, loss)
            assert found.report["value"] == pytest.approx(value, rel=1e-7)
            np.testing.assert_allclose(np.vstack(found.factors), np.vstack(gradient), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("missing", [None, sb.Missing(boxes=[[(0, 9), (0, 9), (0, 9)]]), sb.Missing(unlisted=True)])
@pytest.mark.parametrize(
    "fit",
    [
        {},
        {"nonneg": True},
        {"loss": "poisson"},
        {"method": "als"},
        {"method": "gcp", "loss": "poisson", "epoch_iters": 2},
    ],
)
@pytest.mark.system
def test_a_fit_takes_about_the_memory_that_it_reserved(fit, missing, monkeypatch):
    """One long mode with every row in use, so that the factors outweigh all else."""
    length = 60_000
    values = 1 + np.arange(length) % 3
    x = sb.SparseTensor([np.arange(length), *np.random.default_rng(0).integers(20, size=(2, length))], values)
    monkeypatch.setattr(Device, "zeros", lambda _, shape, dtype: np.zeros(shape, dtype))  # which tracemalloc sees

    def reserved():
        with solver_of(tensor, rank=8, max_iters=2, **fit) as solver:
            at_first, iterations = solver.work.factors.reserved, solver.iterations()
            next(iterations)
            solver.model()  # as for a checkpoint during the start
            next(filter(None, iterations))
            solver.model()
            return max(at_first, solver.work.factors.reserved)

    tensor = hiding(x, missing)
    reserved()  # compiles
    tracemalloc.start()
    total, peak = reserved(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total / 2 < peak <= total
