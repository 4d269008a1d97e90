"""Outliers leave the other cells' intervals alone, and slices that are truly noisy keep their noise."""

import naive
import numpy as np
import pytest
from helpers import from_dense, planted, served

import shmbridge as sb

SHAPE = 30, 7, 48
TRUTH = planted(SHAPE, 2, draw="sparse")
MEANS = naive.full(TRUTH)
DEVIATION = 0.05 * MEANS.std()
DATA = MEANS + DEVIATION * np.random.default_rng(0).normal(size=SHAPE)
CELLS = tuple(np.indices(SHAPE))


def judged(x, truth=TRUTH, **settings):
    """Return the true model with the noise that it leaves in `x`, so that no outlier can bend it."""
    return sb.decompose(x, truth.rank, method="gcp", init=truth, max_iters=0, **settings)


def widths_of(model):
    _, lower, upper = model.predict(CELLS, interval=0.9)
    return upper - lower


def with_outlier(x, value):
    x = x.copy()
    x[3, 4, 5] = value
    return x


@pytest.mark.parametrize("store", [np.asarray, from_dense])
@pytest.mark.parametrize("loss", ["gaussian", "huber:1"])
@pytest.mark.parametrize("size", [30, 1e3, 1e12])
def test_one_outlier_leaves_the_intervals_as_they_were(size, loss, store):
    clean = judged(store(DATA), loss=loss)
    model = judged(store(with_outlier(DATA, MEANS[3, 4, 5] + size * DEVIATION)), loss=loss)
    assert "typical_noise" not in clean.report
    assert model.report["noise"] > model.report["typical_noise"] == pytest.approx(clean.report["noise"], rel=0.01)
    np.testing.assert_allclose(widths_of(model), widths_of(clean), rtol=0.02)


@pytest.mark.parametrize("store", [np.asarray, from_dense])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_an_outlier_among_counts_with_zeros_is_left_out(loss, store):
    truth = sb.Model(TRUTH.weights * 5 / MEANS.mean(), TRUTH.factors)
    x = np.random.default_rng(0).poisson(naive.full(truth)).astype(float)
    clean = judged(store(x), truth, loss=loss)
    model = judged(store(with_outlier(x, 10_000)), truth, loss=loss)
    assert model.report["typical_noise"] == pytest.approx(clean.report["noise"], rel=0.02)
    assert np.median(widths_of(model) - widths_of(clean)) == pytest.approx(0, abs=0.1)


def test_many_outliers_do_not_hide_each_other():
    is_outlier = np.random.default_rng(1).random(SHAPE) < 0.03
    model = judged(np.where(is_outlier, 1e4 * DEVIATION, DATA), loss="huber:1")
    assert np.median(widths_of(model) / widths_of(judged(DATA))) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("multiple", [20, 1e6])
def test_a_slice_that_is_far_noisier_than_the_rest_has_no_outliers(multiple):
    x = DATA.copy()
    x[:, :, 0] = MEANS[:, :, 0] + multiple * (DATA - MEANS)[:, :, 0]
    assert "typical_noise" not in judged(x).report


def test_a_hidden_cell_is_no_outlier():
    model = judged(with_outlier(DATA, 1e9), missing=with_outlier(np.zeros(SHAPE, bool), True))
    assert "typical_noise" not in model.report


def test_procs_find_the_outliers_that_one_does(processes):
    x = np.where(np.random.default_rng(1).random(SHAPE) < 0.01, 1e3 * DEVIATION, DATA)
    x[20] += 20 * (DATA - MEANS)[20]  # whose suspects are let back in
    with served(processes, 3) as fit:
        for tensor in x, from_dense(x):
            model = fit(tensor, {"parts": 3}, rank=2, max_iters=3)
            alone = sb.decompose(tensor, 2, max_iters=3)
            assert model.report["typical_noise"] == pytest.approx(alone.report["typical_noise"])
            np.testing.assert_allclose(widths_of(model), widths_of(alone), rtol=1e-4)
