import naive
import numpy as np
import pytest
from helpers import from_dense, planted, random_tensor

import shmbridge as sb
from shmbridge.solvers.core.factors import balance

X = random_tensor((9, 8, 7), 250, values=lambda n: np.random.default_rng(0).normal(1, size=n))


def balanced(model):
    return [factor * model.weights ** (1 / 3) for factor in model.factors]


@pytest.mark.parametrize("fit", [{"ridge": 0.7}, {"nonneg": True}, {"nonneg": True, "ridge": 0.7}])
@pytest.mark.parametrize("method", ["als", "auto"])
@pytest.mark.quality
def test_the_result_is_a_minimum_of_the_stated_objective(fit, method):
    model, ridge = sb.decompose(X, 3, method=method, tol=0, max_iters=1500, **fit), fit.get("ridge", 0)
    factors = balanced(model)
    for factor, slope in zip(factors, naive.gradient(X, factors, lambda x, m: 2 * (m - x)), strict=True):
        slope += 2 * ridge * factor
        assert np.abs(np.minimum(factor, slope) if "nonneg" in fit else slope).max() < 1e-5
    assert model.report["method"] == "als" and model.fit == pytest.approx(naive.fit(X, model))
    penalty = ridge * sum((factor**2).sum() for factor in factors)
    assert model.report.get("penalty", 0) * X.norm**2 == pytest.approx(penalty)


def test_a_planted_model_with_zeros_is_recovered():
    truth = planted((20, 15, 12), 3, draw="sparse")
    model = sb.decompose(from_dense(naive.full(truth)), 3, nonneg=True, tol=1e-8)
    assert naive.match_score(model, truth) > 0.9999 and min(factor.min() for factor in model.factors) >= 0


def test_components_that_the_bound_kills_come_back():
    signed = naive.full(planted((20, 16, 12), 3))
    assert all(sb.decompose(signed, 4, nonneg=True, seed=seed).weights.min() > 1 for seed in range(5))


def test_a_ridge_keeps_its_meaning_at_any_scale():
    huge = sb.SparseTensor(X.coords, X.values * 1e150, X.shape)
    assert sb.decompose(huge, 3, ridge=0.7e200).fit == pytest.approx(sb.decompose(X, 3, ridge=0.7).fit)


@pytest.mark.parametrize("fit", [{"ridge": 0.7}, {"nonneg": True}])
def test_a_fit_resumes_where_it_stopped(fit):
    fit = fit | {"method": "als"}
    first, whole = (sb.decompose(X, 3, tol=0, max_iters=count, **fit) for count in (3, 7))
    assert sb.decompose(X, init=first, tol=0, max_iters=4, **fit).fit == pytest.approx(whole.fit, abs=1e-10)


@pytest.mark.parametrize("fit", [{"ridge": 1e9}, {"nonneg": True}])
def test_a_model_that_can_explain_nothing_is_zero(fit):
    model = sb.decompose(sb.SparseTensor(X.coords, -np.abs(X.values), X.shape), 3, **fit)
    assert model.fit == pytest.approx(0) and model.weights == pytest.approx(0)


def test_components_that_a_ridge_drives_out_end_at_zero():
    x = np.array([[0, np.nan], [0, 0], [np.nan, 0], [np.nan, 0], [0.9755202712926291, 0]])
    fit = {"nonneg": True, "ridge": 0.1, "missing": "nan", "method": "als", "max_iters": 100}
    assert sb.decompose(x, 7, prior="none", **fit).predict((4, 0)) == pytest.approx(0.9755 - 0.1, abs=0.02)
    assert sb.decompose(x, 7, **fit).weights[-1] == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.parametrize("ridge", [0, 1e-6, 0.1, 10])
@pytest.mark.quality
def test_more_components_than_the_data_need_stay_finite(dtype, nonneg, ridge):
    for seed in range(12):
        random = np.random.default_rng(seed)
        x = random.random(random.integers(2, 7, 2 + seed % 2)) * 10.0 ** random.choice([0, 0, 3, -100])
        x.flat[1:] *= random.random(x.size - 1) < 0.3
        x.flat[1:] += np.where(random.random(x.size - 1) < 0.3 * (seed % 3 > 0), np.nan, 0)
        fit = {"missing": "nan", "nonneg": nonneg, "ridge": ridge, "dtype": dtype, "tol": 0, "max_iters": 60}
        model, seen = sb.decompose(x, 7, seed=seed, **fit), ~np.isnan(x)
        error = np.linalg.norm((model[...] - x)[seen] / x.flat[0]) / np.linalg.norm(x[seen] / x.flat[0])
        assert model.fit == pytest.approx(1 - error, abs=0.02) and error**2 + model.report.get("penalty", 0) < 1.05


@pytest.mark.parametrize("fit", [{}, {"nonneg": True}, {"ridge": 0.7}, {"missing": sb.Box([(0, 3)] * 3)}])
@pytest.mark.parametrize("x", [random_tensor((30, 60, 40), 60_000), naive.dense(X)], ids=["fibers", "dense"])
def test_balancing_the_columns_leaves_the_fit_as_it_was(x, fit, monkeypatch):
    if isinstance(x, sb.SparseTensor):  # fibers along the middle mode, whose sums outlast an iteration
        order = np.lexsort(x.coords[[1, 2, 0]])
        part = sb.Part(x.coords[:, order], x.values[order], sb.Box.whole(x.shape), sorted_by=(0, 2, 1))
        monkeypatch.setattr(x, "as_part", lambda: part)
    fit = fit | {"method": "als"}
    plain = sb.decompose(x, 3, tol=0, max_iters=5, **fit)
    monkeypatch.setattr(balance, "MOST_DRIFT", -1000)
    np.testing.assert_allclose(sb.decompose(x, 3, tol=0, max_iters=5, **fit)[...], plain[...], atol=1e-9)
