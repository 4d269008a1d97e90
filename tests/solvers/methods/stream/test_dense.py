"""Streams of dense data under losses whose curvature differs from cell to cell."""

import numpy as np
import pytest

import shmbridge as sb
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.methods.stream.state.records import decoded, encoded
from shmbridge.tensor.losses import loss_named

SIZES = np.logspace(0, 3, 8)  # of the variables


def planted_means(seed, steps=30):
    random = np.random.default_rng(seed)
    return np.einsum("tr,ir,jr->tij", *(random.exponential(size=(length, 3)) for length in (steps, 20, 8)))


def with_noise(means, seed=0):
    return means * np.random.default_rng(seed).gamma(100, 1 / 100, means.shape)


def excess(loss, x, values):
    array_loss = ArrayLoss(loss_named(loss))
    return (array_loss.value(x.ravel(), values.ravel()) - array_loss.least(x.ravel())).mean()


@pytest.mark.parametrize("loss", ["huber:1", "gamma", "rayleigh", "beta:0.5", "negative-binomial:100"])
@pytest.mark.parametrize("seed", range(2))
def test_variables_of_very_different_sizes_are_fitted_nearly_as_well_as_whole(loss, seed):
    x = with_noise(planted_means(seed) * SIZES, seed)
    streamed, whole = (sb.decompose(x, 3, loss=loss, stream=mode)[...] for mode in (0, None))
    assert excess(loss, x, streamed) < 1.5 * excess(loss, x, whole)


def test_a_rank_that_is_too_low_is_spent_as_the_loss_would_spend_it():
    random = np.random.default_rng(0)
    x = with_noise(np.ones((20, 1, 1)) * random.lognormal(size=(20, 8)) * SIZES)
    streamed, whole = (sb.decompose(x, 1, loss="gamma", stream=mode)[...] for mode in (0, None))
    assert excess("gamma", x, streamed) < 1.05 * excess("gamma", x, whole)


def test_wild_cells_pull_a_huber_stream_less_than_least_squares():
    random = np.random.default_rng(0)
    means = planted_means(1)
    x = means + random.normal(size=means.shape) * np.where(random.random(means.shape) < 0.03, 100, 0.1)
    robust, plain = (sb.decompose(x, 3, loss=loss, stream=0)[...] for loss in ("huber:0.2", "gaussian"))
    assert np.median(abs(robust - means)) < np.median(abs(plain - means)) / 2


def test_a_huber_stream_can_have_non_negative_factors():
    means = planted_means(0) * SIZES
    x = with_noise(means)
    model = sb.decompose(x, 3, loss="huber:1", stream=0, nonneg=True)
    assert min(map(np.min, model.factors)) >= 0
    assert excess("huber:1", x, model[...]) < 1.5 * excess("huber:1", x, means)


def test_steps_that_the_narrow_factors_were_not_fitted_to_get_their_rows():
    means = planted_means(0, steps=130) * SIZES
    x = with_noise(means)
    assert excess("gamma", x, sb.decompose(x, 3, loss="gamma", stream=0)[...]) < 1.5 * excess("gamma", x, means)


@pytest.mark.parametrize("loss", ["huber:1", "gamma"])
def test_a_stream_goes_on_as_if_it_had_never_stopped(loss):
    x = with_noise(planted_means(0, steps=12))
    resumed = sb.decompose(x[6:], stream=0, init=sb.decompose(x[:6], 3, loss=loss, stream=0))
    np.testing.assert_allclose(resumed[...], sb.decompose(x, 3, loss=loss, stream=0)[...], rtol=1e-4)


def test_a_state_without_a_density_goes_on():
    means = planted_means(0)
    x = with_noise(means)
    model = sb.decompose(x[:10], 3, loss="gamma", stream=0)
    first, *waiting = decoded(model.stream_state)
    del first["density"]
    model.stream_state = encoded([first, *waiting])
    assert excess("gamma", x, sb.decompose(x, stream=0, init=model)[-30:]) < 1.5 * excess("gamma", x, means)


@pytest.mark.parametrize("loss", ["huber:1", "negative-binomial:20"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_stream_may_change_between_sparse_and_dense_steps(loss, order):
    random = np.random.default_rng(0)
    levels = np.repeat([0.003, 30], [30, 5] if order < 0 else [2, 33])[::order]
    means = levels[:, None, None] * planted_means(0, steps=35)
    counts = 1.0 * random.poisson(means)
    model = sb.decompose(counts, 3, loss=loss, stream=0)
    assert np.linalg.norm(model.to_mean()(model[...]) - means) < 0.2 * np.linalg.norm(means)
