"""Tucker forms of dense tensors with missing cells."""

import numpy as np
import pytest
import xarray as xr
from helpers import from_dense, served, solver_of

import shmbridge as sb
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.judge.new_data import tucker as new_data
from shmbridge.tensor.losses import GAUSSIAN
from shmbridge.tensor.models.tucker import unfolded

SHAPE = 20, 18, 16
RANKS = 3, 4, 2
RANDOM = np.random.default_rng(0)
CLEAN = sb.TuckerModel(RANDOM.normal(size=RANKS), map(RANDOM.standard_normal, zip(SHAPE, RANKS, strict=True)))[...]
CLEAN = CLEAN / CLEAN.std()
NOISY = CLEAN + 0.01 * RANDOM.normal(size=SHAPE)
HOLES = RANDOM.random(SHAPE) < 0.6
LAND = np.broadcast_to(np.add.outer(np.arange(18), np.arange(16)) > 20, SHAPE)

each_method = pytest.mark.parametrize("method", ["tucker", "ht"])


def error_in(cells, model, array):
    return np.linalg.norm((model[...] - array)[cells]) / np.linalg.norm(array[cells])


def test_exact_data_are_completed_exactly():
    model = sb.decompose(CLEAN, RANKS, method="tucker", missing=HOLES)
    assert model.stop_reason == "converged"
    assert model.report["start"] == "coarse"
    assert error_in(HOLES, model, CLEAN) < 1e-9


@each_method
@pytest.mark.parametrize("settings", [{"rank": 7}, {"tol": 0.02}], ids=str)
def test_holes_are_predicted_to_the_noise_though_the_ranks_are_too_high_or_not_known(method, settings):
    model = sb.decompose(NOISY, method=method, missing=HOLES, **settings)
    assert model.error == pytest.approx(error_in(~HOLES, model, NOISY), rel=1e-6)
    assert error_in(HOLES, model, CLEAN) < 0.02


@each_method
@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_land_costs_no_more_numbers_than_the_sea_that_it_hides(method, size):
    field = xr.DataArray(np.where(LAND, np.nan, size * NOISY), dims=["time", "y", "x"])
    model = sb.decompose(field, method=method, tol=0.03)
    assert np.linalg.norm((model[...] / size - NOISY)[~LAND]) <= 0.03 * np.linalg.norm(NOISY[~LAND])
    assert model.numbers <= 1.5 * sb.decompose(NOISY, method=method, tol=0.03).numbers
    assert model.compression == pytest.approx((~LAND).sum() / model.numbers)


@pytest.mark.parametrize("order", "CF")
def test_the_worst_slices_count_only_observed_cells(order):
    model = sb.decompose(np.array(NOISY, order=order), method="tucker", tol=0.3, missing=HOLES)
    errors = [np.linalg.norm((model[i] - NOISY[i])[~HOLES[i]]) / np.linalg.norm(NOISY[i][~HOLES[i]]) for i in range(20)]
    assert model.report["worst_slices"][0] == {"index": np.argmax(errors), "error": pytest.approx(max(errors))}


@each_method
def test_a_slice_that_is_wholly_missing_gets_the_mean_slice(method):
    data = NOISY + CLEAN[0]
    model = sb.decompose(data, method=method, tol=0.05, missing=sb.Box([(5, 6), (0, 18), (0, 16)]))
    others = np.delete(data, 5, axis=0)
    assert np.linalg.norm(model[5] - others.mean(axis=0)) < 0.05 * np.linalg.norm(model[5])
    assert model.error == pytest.approx(
        np.linalg.norm(np.delete(model[...], 5, axis=0) - others) / np.linalg.norm(others)
    )


def test_hidden_values_have_no_effect_and_stay_as_they_were():
    wild = np.where(HOLES, 1e30, NOISY)
    found, expected = (sb.decompose(x, RANKS, method="tucker", missing=HOLES) for x in (wild, NOISY))
    assert np.array_equal(found[...], expected[...])
    assert (wild[HOLES] == 1e30).all()


def test_a_guess_is_continued():
    model = sb.decompose(NOISY, RANKS, method="tucker", missing=HOLES)
    resumed = sb.decompose(NOISY, init=model, missing=HOLES)
    assert resumed.report["start"] == "given"
    assert len(resumed.history) == 2
    assert resumed.error <= model.error


def test_a_guess_that_is_wrong_in_the_holes_does_not_trap_the_fit():
    guess = sb.decompose(NOISY * ~HOLES, 7, method="tucker")
    assert error_in(HOLES, sb.decompose(NOISY, init=guess, missing=HOLES), CLEAN) < 0.02


@pytest.mark.parametrize("settings", [{"rank": RANKS}, {"tol": 0.02}], ids=str)
def test_a_checkpoint_on_the_path_is_as_it_was_asked_for_and_changes_nothing(settings):
    with_nan = DistributedTensor.alone(sb.as_tensor(np.where(HOLES, np.nan, NOISY)))
    tensor, _ = as_observed(with_nan, sb.Missing(nan=True), GAUSSIAN)
    with solver_of(tensor, method="tucker", **settings) as solver:
        steps = solver.iterations()
        assert next(steps) == {}
        early = solver.model()
        assert early.ranks == RANKS if "rank" in settings else error_in(~HOLES, early, NOISY) <= 0.02
        list(steps)
        expected = sb.decompose(NOISY, method="tucker", missing=HOLES, threads=1, **settings)
        assert np.array_equal(solver.model()[...], expected[...])


@each_method
def test_procs_agree_with_one(processes, method):
    x = np.where(HOLES & LAND, np.nan, NOISY)
    boxes = [[(0, 20), rows, columns] for rows in ((0, 5), (5, 18)) for columns in ((0, 9), (9, 16))]
    with served(processes, 3, "small_pieces") as fit:
        for settings in {"rank": 2}, {"tol": 0.05, "scale": 1}:
            settings = settings | {"method": method, "missing": "nan"}
            found, expected = fit(x, {"boxes": boxes}, **settings), sb.decompose(x, **settings)
            assert np.abs(found[...] - expected[...]).max() < 1e-8
            assert found.error == pytest.approx(expected.error)


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("hidden", [HOLES, LAND], ids=["holes", "land"])
def test_new_slices_get_the_least_squares_rows_of_their_observed_cells(hidden, mode, monkeypatch):
    monkeypatch.setattr(new_data, "PIECE_CELLS", 100)
    fitted = sb.decompose(NOISY, RANKS, method="tucker")
    model = sb.TuckerModel(fitted.core, fitted.factors)  # which has no report, and so no prior
    new = model.transform(np.where(hidden, np.nan, NOISY), mode, missing="nan")
    directions = model.with_factors([np.eye(RANKS[k]) if k == mode else model.factors[k] for k in range(3)])
    design, data, seen = (unfolded(each, mode) for each in (directions[...], NOISY, ~hidden))
    for row, values, is_seen in zip(new.factors[mode], data, seen, strict=True):
        assert row == pytest.approx(np.linalg.lstsq(design.T[is_seen], values[is_seen])[0], abs=1e-6)
    assert new.error == pytest.approx(error_in(~hidden, new, NOISY))


def test_a_new_slice_of_few_cells_keeps_to_the_prior():
    data = CLEAN + 0.3 * np.random.default_rng(1).normal(size=SHAPE)
    hidden = np.random.default_rng(2).random(SHAPE) < 0.99
    new = sb.decompose(data, RANKS, method="tucker").transform(data, 0, missing=hidden)
    assert error_in(hidden, new, CLEAN) < 0.9


def test_a_guess_through_the_bridge_has_no_core_to_fill_the_holes_with(processes):
    guess = sb.decompose(NOISY, 7, method="tucker", missing=HOLES)
    assert error_in(HOLES, sb.decompose(NOISY, init=guess, missing=HOLES, procs=2), CLEAN) < 0.02


def test_a_sparse_tensor_with_missing_cells_is_fitted_as_a_dense_one():
    table = from_dense(NOISY * ~HOLES)
    model = sb.decompose(table, method="tucker", tol=0.05, missing="unlisted")
    assert model[...] == pytest.approx(sb.decompose(NOISY, method="tucker", tol=0.05, missing=HOLES)[...])
    assert model.transform(table, 0)[...] == pytest.approx(model.transform(NOISY, 0, missing=HOLES)[...])
    huge = sb.SparseTensor(table.coords, table.values, [10**6] * NOISY.ndim)
    with pytest.raises(sb.InputError, match="with missing cells, tucker fills in a sparse tensor's zeros"):
        sb.decompose(huge, 2, method="tucker", missing="unlisted")


def test_a_label_without_any_value_is_left_out_of_a_sparse_tucker_model():
    rows = {"day": [1, 1, 2, 2, 3], "shop": list("ababa"), "sales": [1, 2, 3, 5, np.nan]}
    x = sb.from_table(rows, ["day", "shop"], "sales")
    assert sb.decompose(x, 1, method="tucker").labels["day"] == ("1", "2")
    assert sb.decompose(x, method="tucker", tol=0.01)[1, 1] == pytest.approx(5, rel=0.02)
    assert sb.decompose(x, 1, method="tucker", missing=sb.Missing([[0], [0]])).shape == x.shape  # whose indices stay
