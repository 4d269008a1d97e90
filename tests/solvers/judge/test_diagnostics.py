import logging

import naive
import numpy as np
import pytest
from helpers import from_dense, listed, planted, random_model, random_tensor
from scipy.optimize import minimize_scalar

import shmbridge as sb
from shmbridge.kernels.runtime import threads as threading
from shmbridge.tensor.losses import loss_named

SHAPE = 11, 9, 7
RATES = planted(SHAPE, 3, draw="sparse").normalized()
COUNTS = np.random.default_rng(0).poisson(2 * naive.full(RATES)).astype(float)
HOLES = sb.Missing(np.random.default_rng(0).integers(7, size=(3, 40)), [[(2, 8), (3, 5), (0, 7)]])


def excess_of(loss, x, m):
    value = np.vectorize(loss_named(loss).value)
    return value(x, m) - value(x, x / 2 if loss.startswith("negative") else x)


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "negative-binomial:2"])
@pytest.mark.parametrize(
    ("x", "missing"),
    [
        *((x, missing) for x in (COUNTS, from_dense(COUNTS)) for missing in (None, HOLES)),
        (from_dense(COUNTS), sb.Missing(unlisted=True)),
    ],
)
def test_shares_and_slices_are_those_of_the_dense_arithmetic(x, missing, loss, monkeypatch):
    monkeypatch.setattr(threading, "MIN_TASK_WORK", 1)
    monkeypatch.setattr("shmbridge.solvers.core.cells.batching.TILE_CELLS", 100)
    found, seen = (
        sb.diagnose(RATES, x, missing=missing, loss=loss),
        naive.observed_cells(SHAPE, missing, from_dense(COUNTS)),
    )
    data, model, near = (
        COUNTS[seen],
        naive.full(RATES)[seen],
        {"rel": 0.02, "abs": 0.003} if "neg" in loss else {"abs": 1e-6},
    )
    constant = minimize_scalar(lambda c: excess_of(loss, data, c).sum(), bounds=(0, 50), options={"xatol": 1e-9}).x
    excess, of_constant = excess_of(loss, COUNTS, naive.full(RATES)) * seen, excess_of(loss, data, constant)
    assert found.explained == pytest.approx(1 - excess.sum() / of_constant.sum(), **near)

    parts = np.einsum("r,ir,jr,kr->rijk", RATES.weights, *RATES.factors)[:, seen]
    parts -= parts.mean(axis=1, keepdims=True) + (constant - model.mean()) / 3
    shares = parts @ ((of_constant - excess[seen]) / (model - constant)) / of_constant.sum()
    assert found.component_explained == pytest.approx(shares, **near)
    assert sum(found.component_explained) == pytest.approx(found.explained)

    for mode in range(3):
        others = tuple({0, 1, 2} - {mode})
        slices = found.slices(mode)
        places, cells = [each.position for each in slices], seen.sum(axis=others)
        assert sorted(places) == np.flatnonzero(cells).tolist()
        residuals = excess.sum(axis=others)[places] / cells[places] / excess[seen].mean()
        assert [each.residual for each in slices] == pytest.approx(residuals, **near | {"abs": 1e-5})


@pytest.mark.parametrize("shape", [(12, 9, 7), (6, 5, 7, 4)])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_core_consistency_leverage_and_residuals_agree_with_tlviz(shape, rank):
    tlviz, random = pytest.importorskip("tlviz"), np.random.default_rng(0)
    data = (naive.full(planted(shape, 3)) + random.normal(size=shape) / 3) * (random.random(shape) < 0.9)
    for x in data, np.asfortranarray(data), from_dense(data):
        model = sb.decompose(x, rank)
        pair = np.array(model.weights), [np.array(factor) for factor in model.factors]
        assert model.diagnostics.core_consistency == pytest.approx(tlviz.model_evaluation.core_consistency(pair, data))
    slices = sorted(model.diagnostics.slices(1))
    assert [each.leverage for each in slices] == pytest.approx(tlviz.outliers.compute_leverage(pair[1][1]))
    shares = tlviz.outliers.compute_slabwise_sse(model[...], data, mode=1)
    assert [each.residual for each in slices] == pytest.approx(shares * shape[1], abs=1e-5)


def test_the_weakest_share_is_what_dropping_a_component_costs():
    model = planted((9, 8, 7), 3)
    data = naive.full(model)
    losses = []
    for mode, dropped in np.ndindex(3, 3):
        others = [np.delete(factor, dropped, axis=1) for k, factor in enumerate(model.factors) if k != mode]
        design = np.einsum("ir,jr->ijr", *others).reshape(-1, 2)
        losses.append(np.linalg.lstsq(design, np.moveaxis(data, mode, -1).reshape(len(design), -1))[1].sum())
    assert sb.diagnose(model, data).weakest == pytest.approx(min(losses) / data.var() / data.size, rel=1e-6)


def test_core_consistency_is_not_given_under_another_loss():
    found = sb.decompose(COUNTS, 2, loss="poisson").diagnostics
    assert found.core_consistency is None
    assert found.weakest is None


def test_the_core_takes_missing_cells_to_be_as_the_model_has_them():
    filled = np.where(naive.observed_cells(SHAPE, HOLES), COUNTS, naive.full(RATES))
    found = [sb.diagnose(RATES, x, missing=HOLES).core_consistency for x in (COUNTS, from_dense(COUNTS))]
    assert found == pytest.approx([sb.diagnose(RATES, filled).core_consistency] * 2)
    assert sb.diagnose(RATES, from_dense(COUNTS), missing="unlisted").core_consistency is None


def test_the_odd_sample_comes_first():
    random = np.random.default_rng(0)
    data = naive.full(planted((20, 15, 12), 2)) + random.normal(size=(20, 15, 12)) / 10
    data[7] += random.normal(size=(15, 12)) / 5
    x = sb.DenseTensor(data, labels={"sample": list("abcdefghijklmnopqrst"), "y": None, "z": None})
    first, second, *_ = sb.decompose(x, 2).diagnostics.slices("sample")
    assert first.label == "h" and first.residual > 3 * second.residual


def test_a_vast_sparse_tensor_is_never_made_dense():
    x = random_tensor((20_000, 20_000, 20_000, 20_000), 3000)
    model = sb.decompose(x, 2, max_iters=3)
    assert model.diagnostics.explained == pytest.approx(1 - (1 - model.fit) ** 2)
    assert len(model.diagnostics.slices(3)) == 1000 and len(sb.diagnose(model, x).slices(3)) == 20_000


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_diagnostics_are_the_same_at_any_scale(scale):
    plain, scaled = (sb.decompose(from_dense(COUNTS * each), 2).report for each in (1, scale))
    assert scaled["noise"] / scale == pytest.approx(plain["noise"])
    assert all(scaled[key] == pytest.approx(plain[key], rel=1e-4) for key in ("explained", "core_consistency"))


def test_they_can_be_left_out():
    assert sb.decompose(COUNTS, 2, diagnostics=False).diagnostics is None


def test_ratings_that_were_fitted_as_mostly_zeros_get_a_hint(caplog):
    random = np.random.default_rng(0)
    x = listed(random.integers(1, 6, (100, 200)), random.random((100, 200)) < 0.03)
    with caplog.at_level(logging.WARNING):
        sb.decompose(x, 2, missing="unlisted")
        sb.decompose(from_dense(COUNTS), 2)
        assert not caplog.text
        sb.decompose(x, 2)
    assert "table of ratings" in caplog.text and "missing='unlisted'" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.diagnose(random_model((3, 3), 2), COUNTS), "has shape 3 x 3"),
        (lambda: sb.diagnose(planted(SHAPE, 2), COUNTS, loss="poisson"), "not negative"),
        (lambda: sb.diagnose(sb.decompose(COUNTS, 2, method="ht"), COUNTS), "need a CP model"),
        (lambda: sb.diagnose(RATES, COUNTS).slices(3), "from 0 to 2"),
        (lambda: sb.diagnose(RATES, COUNTS).slices("day"), "no mode is called"),
    ],
)
def test_what_cannot_be_diagnosed_is_refused(call, message):
    with pytest.raises(sb.InputError, match=message):
        call()


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "gamma"])
def test_constant_data_leave_nothing_to_explain(loss):
    found = sb.diagnose(RATES, np.full(SHAPE, 3.0), loss=loss)
    assert (found.explained, found.component_explained) == (1, [0, 0, 0])


def test_no_slice_of_an_exact_model_stands_out():
    found = sb.diagnose(RATES, naive.full(RATES))
    assert {each.residual for each in found.slices(np.int64(0))} == {1}
