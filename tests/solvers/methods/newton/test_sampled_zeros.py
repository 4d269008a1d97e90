"""Among many zeros, Newton samples them. It must end where a visit to every zero does."""

import numpy as np
import pytest
from helpers import from_dense, planted

import shmbridge as sb
from shmbridge.solvers.methods.newton import method, problem

SHAPE = 60, 50, 40
LOSS = "negative-binomial:2"
SAMPLED = "the listed cells, and the zeros in closed form, with a growing sample"


@pytest.fixture
def with_few_zeros_sampled(monkeypatch):
    monkeypatch.setattr(method, "FEW_ZEROS", 0)
    monkeypatch.setattr(method, "ZEROS_PER_ENTRY", 0)
    monkeypatch.setattr(problem, "LEAST_SAMPLES", 0)
    return monkeypatch


def counts(mean):
    means = planted(SHAPE, 2, 0, "sparse")[...]
    return from_dense(np.random.default_rng(0).negative_binomial(2, 2 / (2 + mean * means / means.mean())) * 1.0)


@pytest.mark.parametrize("uneven", [False, True], ids=["plain", "with a hole and weights"])
def test_a_sample_leads_near_the_minimum(with_few_zeros_sampled, uneven):
    x = counts(0.02)
    settings = {"loss": LOSS, "ridge": 0.01, "prior": "none"}
    if uneven:
        x = x.with_cell_weights(np.random.default_rng(1).uniform(0.5, 2, x.nnz))
        settings["missing"] = sb.Box([(0, 20), (0, 20), (0, 40)])
    sampled = sb.decompose(x, 2, **settings)
    assert sampled.report["plan"] == [SAMPLED] and not sampled.report["loss_is_exact"]
    with_few_zeros_sampled.undo()
    exact = sb.decompose(x, init=sampled, **settings)
    assert exact.report["loss_is_exact"] and sb.match_score(sampled, exact) > 0.98
    assert sampled.loss == pytest.approx(exact.loss, rel=5e-3)
    assert exact.history[0]["loss"] == pytest.approx(exact.loss, rel=1e-3)


def test_a_sample_that_cannot_stand_for_the_zeros_gives_way_to_all_of_them(with_few_zeros_sampled):
    x = counts(0.05)
    settings = {"rank": 2, "loss": "negative-binomial:0.001", "method": "newton"}  # whose model is 1000 times the mean
    model = sb.decompose(x, **settings)
    assert model.report["plan"] == ["every cell, in dense tiles"] and model.report["loss_is_exact"]
    with_few_zeros_sampled.setattr(problem, "MOST_ZEROS", 1000)
    with pytest.raises(sb.InputError, match="must visit every zero"):
        sb.decompose(x, **settings)
    with_few_zeros_sampled.undo()
    assert model.loss == pytest.approx(sb.decompose(x, **settings).loss, rel=1e-4)
