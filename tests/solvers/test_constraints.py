import naive
import numpy as np
import pytest
from helpers import from_dense, planted, random_tensor

import shmbridge as sb

X = random_tensor((9, 8, 7), 250, values=lambda n: np.random.default_rng(0).normal(1, size=n))


def balanced(model):
    return [factor * model.weights ** (1 / 3) for factor in model.factors]


@pytest.mark.parametrize("fit", [{"ridge": 0.7}, {"nonneg": True}, {"nonneg": True, "ridge": 0.7}])
def test_the_result_is_a_minimum_of_the_stated_objective(fit):
    model, ridge = sb.decompose(X, 3, tol=0, max_iters=1500, **fit), fit.get("ridge", 0)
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
    first, whole = (sb.decompose(X, 3, tol=0, max_iters=count, **fit) for count in (3, 7))
    assert sb.decompose(X, init=first, tol=0, max_iters=4, **fit).fit == pytest.approx(whole.fit, abs=1e-10)


@pytest.mark.parametrize("fit", [{"ridge": 1e9}, {"nonneg": True}])
def test_a_model_that_can_explain_nothing_is_zero(fit):
    model = sb.decompose(sb.SparseTensor(X.coords, -np.abs(X.values), X.shape), 3, **fit)
    assert model.fit == pytest.approx(0) and model.weights == pytest.approx(0)
