"""The guard against components that cancel, and what is said when they still do."""

import naive
import numpy as np
import pytest
import tensorly.datasets
from helpers import planted, random_model

import shmbridge as sb
from shmbridge.solvers.core.penalties import guard
from shmbridge.solvers.core.penalties.penalty import Iterate
from shmbridge.solvers.methods.als.gauss_newton import steps
from shmbridge.tensor.models.cancelling import cancelling


def opposed(spread):
    """Two large components that nearly undo each other, and a small one."""
    random = np.random.default_rng(0)
    factors = [random.normal(size=(length, 3)) for length in (12, 11, 10)]
    for factor in factors:
        factor[:, 1] = factor[:, 0] + spread * factor[:, 1]
    return sb.Model([10, -10, 1], factors).normalized()


@pytest.fixture(scope="module")
def serology():
    return np.ascontiguousarray(tensorly.datasets.load_covid19_serology().tensor, float)


@pytest.mark.parametrize("entries_per_row", [0, 10**9], ids=["gauss-newton", "momentum"])
@pytest.mark.quality
def test_the_guard_keeps_components_within_the_datas_size(serology, entries_per_row, monkeypatch, caplog):
    monkeypatch.setattr(steps, "NONZEROS_PER_ROW", entries_per_row)
    plain = sb.decompose(serology, 3, method="als", max_iters=2000)
    assert plain.weights[0] > 3 * np.linalg.norm(serology) and plain.report["cancelling"] == [0, 1]
    assert "components 1 and 2 mostly cancel" in caplog.text
    caplog.clear()
    model = sb.decompose(serology, init=plain)
    assert model.stop_reason == "converged" and model.weights[0] < 1.1 * np.linalg.norm(serology)
    assert model.fit == pytest.approx(naive.fit(serology, model), abs=1e-10)
    assert model.fit > plain.fit - 1e-3 and "cancelling" not in model.report and not caplog.records


def test_exact_data_that_cancel_are_fitted_exactly_and_reported(caplog):
    truth = opposed(0.2)
    model = sb.decompose(naive.full(truth), 3)
    assert model.fit > 1 - 1e-6 and naive.match_score(model, truth) > 0.999
    assert model.report["cancelling"] == [0, 1] and "cannot be read as separate patterns" in caplog.text


def test_which_components_count_as_cancelling():
    assert cancelling(opposed(0.1)) == [0, 1]
    assert not any(
        cancelling(model.normalized()) for model in (opposed(2), planted((9, 8, 7), 4), random_model((9, 8), 4))
    )
    spokes = np.array([np.cos(angles := np.arange(3) * 2 * np.pi / 3), np.sin(angles), np.full(3, 0.05)])
    assert cancelling(sb.Model(np.ones(3), [spokes, np.ones((2, 3))]).normalized()) == [0, 1, 2]  # with no pair opposed


@pytest.mark.parametrize("spread", [0.1, 0.6])
def test_the_guards_slopes_are_those_of_its_penalty(spread):
    model = opposed(spread)
    products = np.prod([factor.T @ factor for factor in model.factors], axis=0) * np.outer(model.weights, model.weights)
    found, change = guard.cancellation(Iterate(products[None], 50.0)), np.random.default_rng(0).normal(size=(3, 3))
    change = 1e-7 * (change + change.T) * products
    above, below = (guard.cancellation(Iterate((products + side * change)[None], 50.0)).penalty for side in (1, -1))
    assert found.penalty > 0
    assert (above - below) / 2 == pytest.approx(np.vdot(found.slopes, change), rel=1e-4)
    assert guard.cancellation(Iterate(products[None], 0.0)) is None
    assert guard.cancellation(Iterate(np.abs(products)[None], 50.0)) is None
