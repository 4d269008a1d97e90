import math

import naive
import numpy as np
import pytest
from helpers import from_dense, random_model, random_tensor, solver_of, two_box_tensor, very_sparse_counts

import shmbridge as sb
from shmbridge.kernels.runtime import threads
from shmbridge.solvers.methods.gcp.cpu import routes
from shmbridge.solvers.methods.gcp.method import SAMPLERS
from shmbridge.tensor.losses import LOSSES, loss_named, takes_parameter

QUICK = {"method": "gcp", "epoch_iters": 50, "max_iters": 3, "samples": 200}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.quality
def test_flights_pass_the_peers_loss_in_five_epochs(flights, sampler):
    model = sb.decompose(flights, 16, method="gcp", loss="poisson", max_iters=5, sampler=sampler)
    assert model.loss < -172_475 and model.report["loss_is_exact"]
    assert model.loss == pytest.approx(naive.poisson_loss(flights, model), rel=1e-10)


@pytest.mark.quality
def test_the_default_sampler_nears_a_very_sparse_model_where_uniform_zeros_do_not():
    x, truth = very_sparse_counts()
    best = sb.decompose(x, init=truth, loss="poisson", max_iters=0).loss
    default, uniform = (  # about two starts in five avoid a local minimum
        min(sb.decompose(x, 3, method="gcp", loss="poisson", max_iters=4, sampler=name, seed=s).loss for s in range(6))
        for name in (None, "stratified")
    )
    assert default - best < (uniform - best) / 3


@pytest.mark.quality
def test_the_estimate_of_a_very_sparse_loss_finds_the_models_mass():
    x, truth = very_sparse_counts()
    exact, estimate = (
        sb.decompose(x, init=truth, method="gcp", loss=n, max_iters=0) for n in ("gaussian", "huber:1e9")
    )
    assert not estimate.report["loss_is_exact"] and estimate.loss == pytest.approx(exact.loss, rel=0.01)


def test_a_guess_keeps_its_meaning_under_bounds(caplog):
    x, guess = two_box_tensor(), random_model((8, 6, 7), 3)
    a, b, c = guess.factors
    flipped = sb.decompose(x, init=sb.Model(-guess.weights, [a, -b, c]), loss="poisson", max_iters=0)
    assert flipped.loss == pytest.approx(naive.poisson_loss(x, guess)) and "clipped" not in caplog.text
    with pytest.raises(sb.InputError, match="cannot move"):
        sb.decompose(x, init=sb.Model(guess.weights, [a, -b, c]), method="gcp", loss="poisson")
    assert "clipped" in caplog.text


@pytest.mark.quality
def test_a_planted_poisson_model_is_recovered():
    random = np.random.default_rng(0)
    truth = sb.Model([8000, 6000, 5000, 4000], [random.dirichlet([0.3] * length, 4).T for length in (40, 35, 30)])
    model = sb.decompose(from_dense(random.poisson(naive.full(truth))), 4, method="gcp", loss="poisson")
    assert model.stop_reason == "converged" and naive.match_score(model, truth) >= 0.9


@pytest.mark.parametrize("name", [f"{name}:0.5" if takes_parameter(name) else name for name in LOSSES])
def test_every_loss_falls_and_is_reported_truly(name):
    loss, counts = loss_named(name), np.random.default_rng(0).poisson(naive.full(random_model((9, 8, 7), 3)))
    allowed = (array for array in (counts, counts > 0, counts + 0.5, counts + 1) if loss.domain.contains(array).all())
    x = from_dense(next(allowed))
    start, model = (sb.decompose(x, 3, **QUICK | {"loss": name, "max_iters": epochs}) for epochs in (0, 3))
    true_loss = naive.loss(x, model, loss.value)
    assert model.loss < start.loss and min(factor.min() for factor in model.factors) >= min(loss.bounds[0], 0)
    assert model.report["loss_is_exact"] == (
        name in ("gaussian", "poisson", "zero-truncated-poisson", "gamma", "rayleigh")
    )
    assert model.loss == pytest.approx(true_loss, rel=1e-9 if model.report["loss_is_exact"] else 0.02)


def test_a_users_loss_with_bounds():
    loss = sb.Loss(lambda x, m: math.log(math.cosh(m - x)), lambda x, m: math.tanh(m - x), bounds=(0.25, 0.5))
    x = from_dense(np.full((4, 3, 2), 9.0))
    model = sb.decompose(x, 1, loss=loss, **QUICK, rate=0.1)
    np.testing.assert_allclose(naive.full(model), 0.5**3)
    assert model.loss == pytest.approx(24 * math.log(math.cosh(9 - 0.125)))


def test_a_loss_that_cannot_be_compiled_is_refused():
    with pytest.raises(sb.InputError, match="Numba cannot compile"):
        sb.decompose(two_box_tensor(), 3, loss=sb.Loss(lambda x, m: open(x), lambda x, m: 0.0), **QUICK)  # noqa: SIM115


def test_nonneg_bounds_a_free_loss():
    x = random_tensor((9, 8, 7), 300, values=lambda count: np.cos(np.arange(count)))
    free, bounded = (sb.decompose(x, 3, **QUICK, rate=0.05, nonneg=nonneg) for nonneg in (False, True))
    assert min(map(np.min, free.factors)) < 0 <= min(map(np.min, bounded.factors))


def test_an_epoch_that_diverges_is_rolled_back():
    x, settings = two_box_tensor(), QUICK | {"loss": "poisson-log", "rate": 1e4}
    start, failed, later = (sb.decompose(x, 3, **settings | {"max_iters": epochs}) for epochs in (0, 1, 12))
    assert failed.history[0]["rolled_back"] and all(map(np.array_equal, failed.factors, start.factors))
    assert [entry["rate"] for entry in later.history[:3]] == pytest.approx([1e4, 1e3, 1e2])
    assert later.loss < start.loss and (np.diff([entry["loss"] for entry in later.history]) <= 0).all()


def test_a_fit_resumes_where_a_model_left_off():
    first = sb.decompose(two_box_tensor(), 3, loss="poisson", **QUICK)
    resumed = sb.decompose(two_box_tensor(), loss="poisson", init=first, **QUICK | {"max_iters": 0})
    assert resumed.loss == pytest.approx(first.loss, rel=1e-12)


@pytest.mark.parametrize(
    ("shape", "count", "sharing"), [((8, 6, 7), 2, (1, 1)), ((8, 6, 7), 4, (2, 1)), ((300, 200, 250), 6, (1, 3))]
)
def test_threads_change_only_the_rounding(shape, count, sharing, monkeypatch):
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 100)
    x = random_tensor(shape, 300)
    one, many, again = (sb.decompose(x, 3, loss="poisson", threads=t, **QUICK) for t in (1, count, count))
    with solver_of(x, rank=3, loss="poisson", threads=count, **QUICK) as gcp:
        assert (gcp.epochs.gradient.copies, gcp.epochs.gradient.ranges) == sharing
    assert all(map(np.array_equal, many.factors, again.factors))
    np.testing.assert_allclose(np.vstack(many.factors), np.vstack(one.factors), atol=1e-6)


def test_catching_up_is_plain_adam(monkeypatch):
    x = random_tensor((3000, 20, 500), 2000)
    models, fit = [], {"rank": 3, "loss": "poisson", "sampler": "stratified", **QUICK}  # its draws ignore the factors
    for is_lazy in True, False:
        monkeypatch.setattr(routes, "SAMPLES_PER_ROW", int(is_lazy))
        with solver_of(x, **fit) as gcp:
            assert isinstance(gcp.epochs.routes, routes.TouchedRows) == is_lazy
        models.append(sb.decompose(x, **fit))
    lazy, plain = models
    assert not lazy.history[-1]["rolled_back"] and lazy.loss == pytest.approx(plain.loss, rel=1e-9)
    np.testing.assert_allclose(np.vstack(lazy.factors), np.vstack(plain.factors), atol=1e-7)


@pytest.mark.parametrize("shape", [(30,), (2, 1, 3, 2) * 2])
def test_other_orders(shape):
    x = random_tensor(shape, 20)
    model = sb.decompose(x, 3, loss="poisson", **QUICK)
    assert model.loss == pytest.approx(naive.poisson_loss(x, model))


def test_more_cells_than_64_bits_can_count():
    x = random_tensor((1605, 4198, 1631, 4209, 868131), 500, values=np.ones)
    start, model = (sb.decompose(x, 1, loss="poisson", max_iters=epochs, epoch_iters=3) for epochs in (0, 2))
    total = model.weights @ np.prod([factor.sum(axis=0) for factor in model.factors], axis=0)
    at_nonzeros = model.weights[0] * naive.predict(model.factors, x.coords)
    assert model.loss == pytest.approx(total - np.log(at_nonzeros + 1e-10).sum())
    assert model.loss < start.loss < 20_000


@pytest.mark.parametrize(
    ("value", "loss", "message"),
    [
        (-1, "poisson", r"poisson loss needs every value to be at least 0, found -1 at \(1, 1, 1\)"),
        (2, "bernoulli-odds", "bernoulli-odds loss needs every value to be 0 or 1, found 2"),
        (2, "gamma", "gamma loss needs every cell to be above 0, but 6 cells are not listed"),
        (1e200, "gaussian", "rescale the data"),
    ],
)
def test_data_outside_the_domain_is_refused(value, loss, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(sb.SparseTensor([[0, 1]] * 3, [1, value]), 3, loss=loss, **QUICK)
