"""Streams of dense data under losses whose curvature differs from cell to cell."""

import numpy as np
import pytest

import shmbridge as sb
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.methods.stream.state.records import decoded, encoded
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.state.step_rows import StepRows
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


def with_normal_noise(means, seed):
    return means + np.random.default_rng(seed).normal(0, 0.1, means.shape)


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("size", [100, 1e4])
@pytest.mark.parametrize("seed", range(3))
def test_wild_cells_leave_a_huber_stream_within_the_noise(size, seed):
    random = np.random.default_rng(seed)
    means = planted_means(seed)
    x = means + random.normal(size=means.shape) * np.where(random.random(means.shape) < 0.03, size, 0.1)
    assert np.median(abs(sb.decompose(x, 3, loss="huber:0.2", stream=0)[...] - means)) < 0.1


@pytest.mark.parametrize("size", [1e3, 1e12])
@pytest.mark.parametrize("wild_steps", [[5], [15], [29], [10, 11, 20]])
@pytest.mark.parametrize("seed", range(2))
def test_wild_steps_do_not_harm_the_others_in_a_huber_stream(size, wild_steps, seed):
    means = planted_means(seed)
    x = with_normal_noise(means, seed)
    x[wild_steps] = np.random.default_rng(seed).normal(0, size, x[wild_steps].shape)
    errors = sb.decompose(x, 3, loss="huber:1", stream=0)[...] - means
    assert rms(np.delete(errors, wild_steps, axis=0)) < 0.1


@pytest.mark.parametrize("seed", range(2))
def test_a_huber_stream_learns_a_huge_change_that_lasts(seed):
    random = np.random.default_rng(seed)
    means = planted_means(seed, steps=45)
    means[35:] += 100 * np.einsum("t,i,j->tij", 1 + random.random(10), 1 + random.random(20), 1 + random.random(8))
    errors = sb.decompose(with_normal_noise(means, seed), 4, loss="huber:1", stream=0)[...] - means
    assert rms(errors[40:]) < 0.02 * rms(means[40:])


@pytest.mark.parametrize("loss", ["huber:1", "gamma"])
def test_a_refit_reads_a_bounded_sample_of_the_earlier_steps(loss, monkeypatch):
    whole = StepRows.whole
    lengths = set()

    def noted_whole(self):
        rows = whole(self)
        lengths.add(len(rows))
        return rows

    monkeypatch.setattr(StepRows, "whole", noted_whole)
    model = sb.decompose(with_noise(planted_means(0, steps=150)), 1, loss=loss, stream=0)
    assert lengths <= {0, 150}
    kept = StreamState.of(model.stream_state).summary.kept
    assert len(kept.rows) < 100
    assert kept.weights.sum() == pytest.approx(150)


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


def test_a_state_without_a_density_or_kept_steps_goes_on():
    means = planted_means(0)
    x = with_noise(means)
    model = sb.decompose(x[:10], 3, loss="gamma", stream=0)
    first, *waiting = decoded(model.stream_state)
    for key in "density", "kept_rows", "kept_weights", "kept_credibilities":
        del first[key]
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
