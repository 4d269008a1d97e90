"""The kernels of Newton's method, each against plain numpy or scipy."""

import math

import naive
import numpy as np
import pytest
from helpers import from_dense, listed
from scipy.optimize import lsq_linear

import shmbridge as sb
from shmbridge.formats.weighting import with_cell_weights
from shmbridge.kernels.cpu.basics.elementary import vectorisable
from shmbridge.kernels.cpu.newton.steps import bounded_steps
from shmbridge.kernels.cpu.stochastic.sampling import weigh
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells import passes
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.regions import regions_of
from shmbridge.tensor.losses import loss_named

EDGES = [0.0, -1.0, 1.0, np.inf, -np.inf, np.nan, 700.0, -700.0, 720.0, -800.0, 1e300, 1e-300]


def elementary(which, m):
    if which == 0:
        return math.log(m)
    if which == 1:
        return math.log1p(m)
    return math.exp(m) if which == 2 else math.expm1(m)


@pytest.mark.parametrize(("which", "exact"), list(enumerate([np.log, np.log1p, np.exp, np.expm1])))
def test_the_elementary_functions_are_numpys(which, exact):
    sizes = 10 ** np.random.default_rng(0).uniform(-20, 2.8, 5000)
    numbers = np.concatenate([sizes, -sizes, EDGES])
    found = numbers.copy()
    function = Inlined(vectorisable(elementary), "elementary")
    weigh(found, np.full(numbers.size, float(which)), np.ones(numbers.size), False, FUNCTION=function)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, exact(numbers), rtol=2e-15)


def as_stored(array, holes, storage):
    if storage == "listed":
        return listed(array, ~holes), sb.Missing(unlisted=True)
    if storage == "sparse":
        return from_dense(array * ~holes), sb.Missing(cells=np.array(np.nonzero(holes)))
    dense = np.asfortranarray(array * ~holes, np.float32) if storage == "fortran" else array * ~holes
    return sb.DenseTensor(dense), sb.Missing(cells=np.array(np.nonzero(holes)))


@pytest.mark.parametrize("storage", ["c", "fortran", "sparse", "listed"])
@pytest.mark.parametrize(("shape", "rank"), [((7, 33), 1), ((5, 18, 9), 6), ((3, 1, 11, 6), 19)])
def test_a_pass_has_each_rows_loss_gradient_and_hessian(monkeypatch, shape, rank, storage):
    monkeypatch.setattr(passes, "TILE_CELLS", 100)
    random = np.random.default_rng(0)
    array = random.poisson(1.0, shape).astype(float)
    holes = random.random(shape) < 0.2
    loss = loss_named("negative-binomial:2")
    x, missing = as_stored(array, holes, storage)
    weights = random.uniform(0.5, 2, shape) if rank > 1 else np.ones(shape)
    x = with_cell_weights(x, weights if rank > 1 else None, only_listed=storage == "listed")
    tensor, _ = as_observed(DistributedTensor.alone(x), missing, loss)
    regions, window = regions_of(tensor)
    factors = Factors(tensor, window, rank)
    rows = [random.uniform(0.2, 1, (length, rank)) for length in shape]
    with Threads(1) as threads:
        take_pass = passes.Passes(passes.Visited(tensor, regions, 0.0, threads), factors, loss, 1.0, threads)
        for mode, own in enumerate(rows):
            factors.of(mode)[:, :rank] = own
            take_pass.note(mode)
        results = [take_pass(mode) for mode in range(len(shape))]

    coords = np.array(np.nonzero(~holes))
    data = array[~holes]
    m = naive.predict(rows, coords)
    values = weights[tuple(coords)] * np.vectorize(loss.value)(data, m)
    slopes = weights[tuple(coords)] * np.vectorize(loss.derivative)(data, m)
    curvatures = weights[tuple(coords)] * np.abs(data / m**2 - (2 + data) / (m + 1) ** 2)
    outer = [np.einsum("ir,is->irs", own, own).reshape(len(own), -1) for own in rows]
    for mode, (losses, sums) in enumerate(results):
        for each, length in enumerate(shape):
            assert losses[factors.span(each)] == pytest.approx(np.bincount(coords[each], values, length))
        assert sums[:, :rank] == pytest.approx(naive.mttkrp(coords, slopes, rows, mode))
        hessians = sums[:, take_pass.packing.places].reshape(shape[mode], -1)
        assert hessians == pytest.approx(naive.mttkrp(coords, curvatures, outer, mode), rel=1e-4)


def steps_for(gradients, hessians, lowest):
    steps = np.empty_like(gradients)
    hessians = np.broadcast_to(hessians, (len(steps), *hessians.shape))
    diagonals = np.einsum("irr->ir", hessians).copy()
    bounded_steps(steps, gradients, hessians, diagonals, lowest, np.full_like(steps, np.inf))
    return steps


def test_a_step_without_bounds_solves_its_system_at_any_scale():
    random = np.random.default_rng(0)
    products = random.normal(size=(30, 5)) * 10.0 ** np.array([-40, -3, 0, 3, 40])
    solutions = random.normal(size=(4, 5)) / np.abs(products).max(axis=0)
    hessian = products.T @ products
    assert steps_for(-solutions @ hessian, hessian, np.full((4, 5), -np.inf)) == pytest.approx(
        solutions, rel=1e-8, abs=0
    )


@pytest.mark.parametrize("cells", [30, 3])
def test_repeated_steps_within_bounds_reach_the_minimum(cells):
    random = np.random.default_rng(0)
    products = random.random((cells, 5))
    targets = random.normal(1, size=(20, cells))
    rows = np.ones((20, 5))
    for _ in range(8):
        rows += steps_for((rows @ products.T - targets) @ products, products.T @ products, -rows)
    best = np.array([lsq_linear(products, target, (0, np.inf), "bvls").x for target in targets])
    assert rows.min() >= 0
    assert rows @ products.T == pytest.approx(best @ products.T, abs=1e-6)
