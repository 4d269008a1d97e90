"""Fits under any loss end at a minimum, and take every penalty."""

import math
from dataclasses import replace

import naive
import numpy as np
import pytest
from helpers import from_dense, listed, planted, relative_error, served, shared_file, solver_of
from properties.brute_force import peaks_in
from scipy.optimize import minimize

import shmbridge as sb
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import gathered
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.methods.any_loss.priors.outliers import Excesses
from shmbridge.solvers.methods.newton import method, objective
from shmbridge.tensor.losses import loss_named

SHAPE = 14, 12, 10
NEGATIVE_BINOMIAL = "negative-binomial:2"

DRAWS = {
    NEGATIVE_BINOMIAL: lambda random, m: random.negative_binomial(2, 1 / (1 + 3 * m)),
    "bernoulli-odds": lambda random, m: random.random(m.shape) < m / (1 + m),
    "bernoulli-logit": lambda random, m: random.logistic(size=m.shape) < planted(SHAPE, 2)[...],
    "poisson-log": lambda random, m: random.poisson(np.exp(1 + np.sqrt(m))),
    "gamma": lambda random, m: random.gamma(5, m / 5),
    "rayleigh": lambda random, m: random.rayleigh(m),
    "beta:0.5": lambda random, m: random.gamma(5, m / 5),
    "huber:0.2": lambda random, m: m + 0.1 * random.standard_t(2, m.shape),
}


def drawn(loss):
    random = np.random.default_rng(0)
    means = sb.Model(np.ones(2), [random.gamma(2, 0.4, (length, 2)) for length in SHAPE])[...]
    return DRAWS[loss](random, means).astype(float)


def share_left_to_gain(array, model, name, seen=True, ridge=0.0):
    """Return the share of the objective above the least loss that L-BFGS-B takes away, starting from the model."""
    loss = ArrayLoss(loss_named(name))
    least = np.sum(loss.least(array), where=seen)

    def with_gradient(flat):
        a, b, c = np.split(flat.reshape(-1, model.rank), np.cumsum(array.shape[:-1]))
        m = np.einsum("ir,jr,kr->ijk", a, b, c)
        slopes = np.where(seen, loss.slope(array, m), 0)
        by_mode = [("ijk,jr,kr->ir", b, c), ("ijk,ir,kr->jr", a, c), ("ijk,ir,jr->kr", a, b)]
        gradient = np.concatenate([np.einsum(spec, slopes, *others) for spec, *others in by_mode]).ravel()
        return np.sum(loss.value(array, m), where=seen) - least + ridge * flat @ flat, gradient + 2 * ridge * flat

    start = np.concatenate([factor * model.weights ** (1 / 3) for factor in model.factors]).ravel()
    bounds = [loss.record.bounds] * start.size
    found = minimize(with_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 200})
    return 1 - found.fun / with_gradient(start)[0]


@pytest.mark.parametrize(
    "loss", [NEGATIVE_BINOMIAL, *(pytest.param(name, marks=pytest.mark.quality) for name in list(DRAWS)[1:])]
)
def test_the_default_ends_at_a_minimum(loss):
    array = drawn(loss)
    model = sb.decompose(array, 2, loss=loss)
    assert (model.report["method"], model.stop_reason) == ("newton", "converged")
    assert share_left_to_gain(array, model, loss) < 1e-3
    further = sb.decompose(array, loss=loss, init=model, tol=0, max_iters=200)
    assert naive.match_score(model, further) > 0.95


@pytest.mark.parametrize("storage", ["dense", "sparse", "listed"])
def test_a_plain_fit_with_missing_cells_ends_at_a_minimum_over_the_others(storage):
    array = drawn(NEGATIVE_BINOMIAL)
    seen = np.random.default_rng(1).random(SHAPE) < 0.7
    x = sb.DenseTensor(np.where(seen, array, np.nan), nan_is_missing=True)
    x, missing = {"dense": (x, None), "sparse": (x.to_sparse(), None), "listed": (listed(array, seen), "unlisted")}[
        storage
    ]
    model = sb.decompose(x, 2, loss=NEGATIVE_BINOMIAL, missing=missing, prior="none")
    assert share_left_to_gain(array, model, NEGATIVE_BINOMIAL, seen) < 1e-5


def test_a_slice_without_cells_has_a_row_of_zeros_in_a_plain_fit():
    array = drawn(NEGATIVE_BINOMIAL)
    array[3] = np.nan
    assert not sb.decompose(array, 2, loss=NEGATIVE_BINOMIAL, missing="nan", prior="none").factors[0][3].any()


@pytest.mark.parametrize("loss", [NEGATIVE_BINOMIAL, "poisson"])
def test_a_ridge_joins_the_loss(loss):
    array = drawn(NEGATIVE_BINOMIAL)
    x = from_dense(array)
    model = sb.decompose(x, 2, loss=loss, ridge=3)
    assert model.report["penalty"] == pytest.approx(3 * 3 * np.sum(model.weights ** (2 / 3)))
    assert share_left_to_gain(array, model, loss, ridge=3) < 1e-6


@pytest.mark.parametrize("penalty", [{"ridge": 3}, {"constraints": {0: "l1:0.2", 1: "smooth"}}])
@pytest.mark.parametrize(("loss", "unit"), [(NEGATIVE_BINOMIAL, 1), ("poisson", 1), ("poisson", 1e7)])
def test_transform_of_the_fitted_data_gives_the_fit(loss, unit, penalty):
    x = from_dense(unit * drawn(NEGATIVE_BINOMIAL))
    if "ridge" in penalty:
        penalty = {"ridge": penalty["ridge"] * unit ** (1 / 3)}
    model = sb.decompose(x, 2, loss=loss, **penalty)
    assert model.transform(x, 0)[...] == pytest.approx(model[...], rel=1e-2, abs=1e-2 * unit)


def test_the_poisson_loss_takes_penalties_among_any_number_of_zeros():
    random = np.random.default_rng(0)
    x = sb.SparseTensor(random.integers(5000, size=(3, 300)), np.full(300, 2.0), (5000,) * 3)
    model = sb.decompose(x, 2, loss="poisson", ridge=1e-3, max_iters=10, tol=0)
    assert model.loss == pytest.approx(model.total() - x.values @ np.log(model.predict(tuple(x.coords)) + 1e-10))
    with pytest.raises(sb.InputError, match=r"must visit every zero.*1\.2e\+11"):
        sb.decompose(x, 2, loss="poisson-log", ridge=1)


@pytest.mark.parametrize("constraints", [{0: "smooth"}, {1: "l1:0.1"}, {0: "smooth:3", 2: "l1"}])
def test_under_least_squares_the_constraints_mean_what_they_do_in_als(constraints):
    array = drawn("huber:0.2")
    by_als = sb.decompose(array, 2, constraints=constraints, tol=1e-7)
    by_newton = sb.decompose(array, method="newton", constraints=constraints, init=by_als)
    assert by_newton[...] == pytest.approx(by_als[...], abs=1e-3)
    assert by_newton.report["penalty"] == pytest.approx(by_als.report["penalty"] * np.sum(array**2), rel=1e-3)


@pytest.mark.parametrize("constraint", ["smooth:5", "unimodal", "smooth+unimodal"])
def test_a_true_constraint_brings_a_fit_of_few_counts_nearer_to_the_truth(constraint):
    random = np.random.default_rng(0)
    bumps = np.exp(-(((np.arange(60)[:, None] - [20, 40]) / 9) ** 2))
    rates = sb.Model(np.ones(2), [bumps, *random.gamma(0.7, size=(2, 8, 2))])[...]
    x = from_dense(random.poisson(rates).astype(float))
    plain, constrained = (sb.decompose(x, 2, loss="poisson", constraints=each) for each in (None, {0: constraint}))
    assert np.linalg.norm(constrained[...] - rates) < 0.85 * np.linalg.norm(plain[...] - rates)


def test_a_fixed_mode_stays_and_the_others_are_found():
    truth = planted(SHAPE, 2, draw="sparse")
    guess = sb.Model(np.ones(2), [np.zeros((14, 2)), truth.factors[1], np.zeros((10, 2))])
    model = sb.decompose(truth[...], loss=NEGATIVE_BINOMIAL, init=guess, constraints={1: "fixed"})
    assert 2 * model[...] == pytest.approx(truth[...], abs=1e-3)


@pytest.mark.quality
@pytest.mark.parametrize("loss", ["bernoulli-odds", "bernoulli-logit"])
def test_data_that_can_be_separated_have_a_finite_model(loss):
    array = np.zeros(SHAPE)
    array[:6, :5, :4] = array[6:, 5:, 4:] = 1
    model = sb.decompose(array, 3, loss=loss)
    further = sb.decompose(array, loss=loss, init=model, tol=0, max_iters=300)
    assert model.stop_reason == "converged"
    assert model.predict(np.indices(SHAPE).tolist()) == pytest.approx(array, abs=0.01)
    assert np.abs(further[...]).max() < 1000


@pytest.mark.quality
def test_a_small_signal_on_a_baseline_is_found():
    random = np.random.default_rng(0)
    signal = planted(SHAPE, 2, draw="sparse")[...]
    model = sb.decompose(1000 + signal + 0.01 * random.normal(size=SHAPE), 3, loss="gamma")
    assert np.std(model[...] - 1000 - signal) < 0.005


@pytest.mark.quality
def test_the_guard_keeps_components_from_cancelling(monkeypatch):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 3, 10))
    columns = [np.column_stack([b[mode] if mode == r else a[mode] for r in range(3)]) for mode in range(3)]
    array = sb.Model(np.ones(3), columns)[...] + 0.3 * random.normal(size=(10, 10, 10))  # with no best model of rank 2
    guarded = sb.decompose(array, 2, loss="huber:0.5")
    monkeypatch.setattr(objective, "Guard", lambda *_: None)
    unguarded = sb.decompose(array, 2, loss="huber:0.5")
    assert guarded.weights.max() < 0.7 * unguarded.weights.max()
    assert guarded.loss < 1.02 * unguarded.loss


def test_an_own_loss_keeps_its_bounds_and_finds_the_truth_among_outliers():
    log_cosh = sb.Loss(
        value=lambda x, m: abs(m - x) + math.log1p(math.exp(-2 * abs(m - x))) - math.log(2),
        derivative=lambda x, m: math.tanh(m - x),
        bounds=(0, 50),
    )
    truth = 10 * planted(SHAPE, 2, draw="sparse")[...]
    array = truth + 500 * (np.random.default_rng(0).random(SHAPE) < 0.02)
    model = sb.decompose(array, 2, loss=log_cosh)
    assert min(factor.min() for factor in model.factors) >= 0
    assert np.linalg.norm(model[...] - truth) < 0.02 * np.linalg.norm(truth)


def test_sampling_takes_over_where_zeros_are_too_many_unless_a_setting_needs_newton(monkeypatch):
    monkeypatch.setattr(method, "FEW_ZEROS", 0)
    x = from_dense(drawn(NEGATIVE_BINOMIAL) * (np.random.default_rng(0).random(SHAPE) < 0.02))

    def method_of(**settings):
        return sb.decompose(x, 2, loss=NEGATIVE_BINOMIAL, max_iters=1, **settings).report["method"]

    assert method_of() == method_of(ridge=0, constraints="none") == "gcp"
    assert [method_of(ridge=1), method_of(method="newton"), method_of(missing="unlisted")] == ["newton"] * 3
    assert sb.decompose(x, 2, loss="huber:1", missing="unlisted", max_iters=1).report["method"] == "gcp"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"center": 0}, "`center` applies only to least squares, and the loss is gamma"),
        ({"ridge": 1, "samples": 100}, "`samples` does not go with `ridge` under the gamma loss"),
        ({"ridge": 1, "max_iters": 0}, "needs at least one iteration"),
        ({"ridge": 1, "device": "gpu"}, "gpu"),
    ],
)
def test_who_names_only_a_loss_is_not_sent_to_als(settings, message):
    with pytest.raises(sb.InputError, match=message) as refusal:
        sb.decompose(np.ones(SHAPE), 2, loss="gamma", **settings)
    assert "als" not in str(refusal.value)


def test_a_vector_is_fitted_too():
    counts = np.arange(14.0)
    assert 2 * sb.decompose(counts, 1, loss=NEGATIVE_BINOMIAL)[...] == pytest.approx(counts, abs=1e-3)


def test_the_zeros_beside_a_dense_part_count_once():
    array = drawn(NEGATIVE_BINOMIAL)
    array[10:] = 0
    tensor = replace(DistributedTensor.alone(sb.as_tensor(array[:10])), shape=SHAPE)
    with solver_of(tensor, rank=2, loss="poisson", ridge=1e-6) as solver:
        list(solver.iterations())
        assert gathered(solver.model()).total() == pytest.approx(array.sum(), rel=1e-4)


def test_a_model_from_the_search_for_a_start_meets_the_constraints():
    x = from_dense(drawn(NEGATIVE_BINOMIAL))
    settings = {"rank": 2, "loss": NEGATIVE_BINOMIAL, "constraints": {0: "unimodal"}, "max_iters": 3, "tol": 0}
    with solver_of(x, **settings) as solver:
        steps = solver.iterations()
        while not next(steps):
            assert max(peaks_in(column, 1e-9) for column in gathered(solver.model()).factors[0].T) <= 1
        next(steps), next(steps)
        assert solver.figures["loss"] == pytest.approx(sb.decompose(x, **settings).loss, rel=1e-12)


@pytest.mark.quality
def test_a_robust_loss_spends_no_component_on_an_outlier():
    errors = []
    for seed in range(6):
        truth = planted((30, 25, 20), 4, seed, "sparse")[...]
        array = truth + 500 * (np.random.default_rng(seed).random(truth.shape) < 0.02)
        errors.append(relative_error(truth, sb.decompose(array, 4, loss="huber:0.5")[...]))
    assert max(errors) < 0.05


@pytest.mark.quality
def test_a_fit_goes_on_past_a_saddle_point():
    """With this seed, the best start has found two of the three amino acids, and gains very slowly at first."""
    spectra = np.load(shared_file("data/aminoacid.npy"))
    array = spectra + 2000 * (np.random.default_rng(0).random(spectra.shape) < 0.02)
    assert relative_error(spectra, sb.decompose(array, 3, loss="huber:5", seed=0)[...]) < 0.03


@pytest.mark.quality
@pytest.mark.parametrize("settings", [{}, {"epoch_iters": 200}])
def test_outliers_do_not_strengthen_the_prior_of_a_robust_loss(settings):
    random = np.random.default_rng(0)
    truth = planted(SHAPE, 2)[...]
    array = (
        truth + 0.05 * random.normal(size=SHAPE) + 50 * (random.random(SHAPE) < 0.03) * random.choice([-1, 1], SHAPE)
    )
    model = sb.decompose(array, 2, loss="huber:0.1", missing=random.random(SHAPE) < 0.5, **settings)
    assert relative_error(truth, model[...]) < 0.05


def test_the_cap_on_excesses_leaves_noise_alone_and_takes_outliers_away():
    noise = np.random.default_rng(0).normal(size=10_000) ** 2
    excesses = Excesses()
    excesses.add(noise)
    assert excesses.above_cap(Team()) < 0.01 * noise.sum()
    excesses.add(np.full(300, 1e9))
    assert 300e9 - excesses.above_cap(Team()) == pytest.approx(300 * 10 * noise.sum() / (10_300 - 3000), rel=0.1)


@pytest.mark.quality
@pytest.mark.parametrize("loss", ["poisson-log", "bernoulli-logit"])
def test_the_prior_keeps_the_components_of_sparse_data_under_a_link(loss):
    random = np.random.default_rng(0)
    truth = 1.5 * planted((30, 25, 20), 3)[...].clip(-4, 3) - 2
    is_binary = loss == "bernoulli-logit"
    array = random.logistic(size=truth.shape) < truth if is_binary else random.poisson(np.exp(truth))
    hidden = random.random(truth.shape) < 0.2
    model = sb.decompose(array.astype(float), 4, loss=loss, missing=hidden)
    assert np.corrcoef(model[...][hidden], truth[hidden])[0, 1] > 0.85


def test_procs_take_the_same_steps(processes):
    array = drawn(NEGATIVE_BINOMIAL)
    with_holes = sb.DenseTensor(
        np.where(np.random.default_rng(1).random(SHAPE) < 0.2, np.nan, array), nan_is_missing=True
    )
    cases = [
        (from_dense(array), {"loss": NEGATIVE_BINOMIAL}),
        (from_dense(array), {"loss": "poisson", "constraints": {0: "smooth", 1: "l1"}}),
        (
            listed(array, array > 0),
            {"loss": "huber:1", "missing": "unlisted", "init": sb.decompose(array, 2), "prior": "none"},
        ),
        (with_holes, {"loss": NEGATIVE_BINOMIAL, "ridge": 1}),
    ]
    for x, settings in cases:
        settings |= {"rank": 2, "max_iters": 6, "tol": 0}
        with served(processes, 3) as fit:
            assert fit(x, {"parts": 4}, **settings)[...] == pytest.approx(sb.decompose(x, **settings)[...], abs=1e-4)
