"""Under least squares, the rows' losses follow from one measurement for as long as that keeps their digits."""

import naive
import numpy as np
import pytest
from helpers import from_dense, planted

from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.judge.new_data import cp

MODEL = planted((9, 8, 7), 3)
EXACT = naive.full(MODEL)
NOISY = EXACT + EXACT.std() * np.random.default_rng(0).normal(size=EXACT.shape) / 3


@pytest.mark.parametrize("store", [np.asarray, from_dense])
@pytest.mark.parametrize("data", [NOISY, EXACT, NOISY * np.logspace(-9, 0, 9)[:, None, None]])
def test_the_rows_are_those_of_a_pass_at_every_step(data, store, monkeypatch):
    quick = MODEL.transform(store(data), 0)
    monkeypatch.setattr(cp, "QuadraticSlices", lambda slices, rows: slices)
    plain = MODEL.transform(store(data), 0)
    np.testing.assert_allclose(quick.factors[0], plain.factors[0], rtol=1e-6)
    np.testing.assert_allclose(quick.scores, plain.scores, rtol=1e-6, atol=1e-6)


def test_noisy_data_are_measured_once(monkeypatch):
    passes = []
    losses = Slices.losses
    monkeypatch.setattr(Slices, "losses", lambda slices: passes.append(slices) or losses(slices))
    MODEL.transform(NOISY, 0)
    assert len(passes) == 1
