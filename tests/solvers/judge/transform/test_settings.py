"""`transform` is the fit with the other modes fixed, and so honours the fit's settings."""

import naive
import numpy as np
import pytest
from helpers import from_dense, listed, random_model
from properties.brute_force import peaks_in

import shmbridge as sb
from shmbridge.solvers.judge.new_data import slabs

SHAPE = 14, 6, 5
RANDOM = np.random.default_rng(0)
CLEAN = naive.full(random_model(SHAPE, 2))
NOISY = CLEAN + 0.1 * RANDOM.normal(size=SHAPE)
COUNTS = RANDOM.poisson(2 * CLEAN).astype(float)
HIDDEN = RANDOM.random(SHAPE) < 0.3
EXACTLY = {"method": "als", "tol": 1e-10, "max_iters": 3000}

SEPARABLE = [
    {"ridge": 0.5},
    {"constraints": {0: "l1:0.2"}},
    {"constraints": {0: "l1+nonneg", 1: "smooth"}, "ridge": 0.1},
    {"constraints": {1: "l1", 2: "smooth:5"}},
    {"constraints": {0: "l1"}, "scale": 1},
]
ON_WHOLE_COLUMNS = [
    {"constraints": {0: "smooth:3"}},
    {"constraints": {0: "smooth+l1+nonneg"}},
    {"constraints": {0: "unimodal"}},
    {"constraints": {0: "smooth"}, "scale": 0},
    {"constraints": {0: "smooth"}, "center": 0},
]


def assert_same_slices(found, expected, tolerance=1e-4):
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("settings", SEPARABLE + ON_WHOLE_COLUMNS, ids=str)
def test_the_fits_own_data_get_the_fits_own_rows(settings):
    sb.save_model(sb.decompose(NOISY, 2, **settings, **EXACTLY), "m.npz")
    model = sb.load_model("m.npz")
    new = model.transform(NOISY, 0)
    assert new.stop_reason == "converged"
    assert new.fit == pytest.approx(model.fit, abs=1e-5)
    assert_same_slices(new[...], model[...])
    assert np.array_equal(new.factors[0] == 0, model.factors[0] == 0)


@pytest.mark.parametrize("size", [1e-100, 1e100])
@pytest.mark.parametrize("form", ["nan", "unlisted"])
@pytest.mark.quality
def test_that_holds_with_missing_cells_and_in_any_units(form, size):
    x = np.where(HIDDEN, np.nan, size * NOISY) if form == "nan" else listed(size * NOISY, ~HIDDEN)
    settings = {"constraints": {0: "smooth+l1"}, "ridge": 0.1 * size ** (4 / 3), "missing": form, "prior": "none"}
    model = sb.decompose(x, 2, **settings, **EXACTLY)
    assert_same_slices(model.transform(x, 0)[...], model[...])


@pytest.mark.parametrize("settings", SEPARABLE, ids=str)
def test_a_slice_gets_the_same_row_whatever_comes_with_it(settings):
    model = sb.decompose(NOISY, 2, **settings, **EXACTLY)
    beside_huge = np.stack([NOISY[3], 100 * NOISY[4]])
    for x in NOISY[3], beside_huge, from_dense(beside_huge):
        assert_same_slices(model.transform(x, 0)[0], model[3])


def test_a_model_that_does_not_state_its_datas_size_takes_its_own():
    model = sb.decompose(NOISY, 2, constraints={0: "l1:0.1"}, **EXACTLY)
    del model.report["data_size"]
    assert_same_slices(model.transform(NOISY, 0)[...], model[...], tolerance=0.03)


def test_a_mode_that_was_fixed_gets_new_rows():
    truth = random_model(SHAPE, 2)
    model = sb.decompose(CLEAN, init=truth, constraints={0: "fixed"})
    assert_same_slices(model.transform(3 * CLEAN[:4], 0)[...], 3 * CLEAN[:4])


def test_another_loss_keeps_the_hard_limits_and_reports_no_penalty(caplog):
    model = sb.decompose(COUNTS, 2, constraints={0: "unimodal+l1", 1: "smooth"}, ridge=0.1, nonneg=True)
    new = model.transform(COUNTS, 0, loss="poisson")
    assert new.report["settings"]["ridge"] == 0
    assert sorted(new.report["settings"]["constraints"].values()) == ["nonneg", "nonneg", "unimodal+nonneg"]
    assert "dropped the penalties" in caplog.text
    assert all(peaks_in(column, 1e-9) <= 1 for column in new.factors[0].T)
    assert new.loss < naive.poisson_loss(from_dense(COUNTS), model)


@pytest.mark.parametrize("missing", [None, HIDDEN, sb.Missing(boxes=[[(2, 9), (0, 3), (1, 5)]])], ids=type)
@pytest.mark.parametrize("loss", ["gaussian", "poisson", "negative-binomial:2"])
@pytest.mark.parametrize("kind", [np.asarray, from_dense])
def test_slabs_change_nothing(kind, loss, missing, monkeypatch):
    model = random_model(SHAPE, 2)
    whole = model.transform(kind(COUNTS), 0, loss=loss, missing=missing)
    monkeypatch.setattr(slabs, "SLAB_CELLS", 100)
    in_slabs = model.transform(kind(COUNTS), 0, loss=loss, missing=missing)
    np.testing.assert_allclose(in_slabs.factors[0], whole.factors[0], atol=1e-7)
    np.testing.assert_allclose(in_slabs.scores, whole.scores, atol=1e-5)


@pytest.mark.parametrize("missing", [HIDDEN, sb.Missing(boxes=[[(2, 9), (0, 3), (1, 5)]])], ids=type)
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_zeros_beside_missing_cells_are_summed_exactly_in_slices_of_any_size(loss, missing, monkeypatch):
    model = random_model(SHAPE, 2)
    expected = model.transform(COUNTS, 0, loss=loss, missing=missing)
    monkeypatch.setattr("shmbridge.solvers.judge.new_data.cp.FEW_CELLS", 1)
    monkeypatch.setattr(slabs, "SLAB_CELLS", 50)
    found = model.transform(from_dense(COUNTS), 0, loss=loss, missing=missing)
    np.testing.assert_allclose(found.factors[0], expected.factors[0], atol=1e-5)
    assert found.report.get("loss_is_exact", True)


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_model_of_complete_data_predicts_slices_that_are_mostly_missing(loss):
    random = np.random.default_rng(0)
    means = 10 * naive.full(random_model((120, 6, 5), 3))
    data = random.poisson(means)
    hidden = random.random((60, 6, 5)) < 0.9
    hidden[0] = False

    def error(predicted):
        return np.linalg.norm((predicted - means[60:])[hidden])

    model = sb.decompose(data[:60], 3, loss=loss)
    new = model.transform(data[60:], 0, missing=hidden)
    assert error(new[...]) < error(data[:60].mean(axis=0))
    assert_same_slices(new[0], model.transform(data[60], 0)[0])  # a complete slice gets no prior
    plain = sb.decompose(data[:60], 3, loss=loss, prior="none").transform(data[60:], 0, missing=hidden)
    assert error(plain[...]) > 1.5 * error(new[...])


def test_a_smooth_mode_does_not_hide_a_lost_slice():
    model = sb.decompose(NOISY + 1, 2, constraints={0: "smooth:100"})
    data = NOISY + 1
    data[6] = 0
    scores = model.transform(data, 0).scores
    assert scores[6] > 2 * np.delete(scores, 6).max()


def test_the_result_of_a_transform_has_the_same_l1_for_further_data():
    model = sb.decompose(NOISY, 2, constraints={0: "l1:0.2"})
    assert_same_slices(model.transform(NOISY[:1], 0).transform(NOISY, 0)[...], model.transform(NOISY, 0)[...])
