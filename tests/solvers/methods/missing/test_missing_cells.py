from dataclasses import replace
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import FLIGHTS_TABLE, from_dense, listed, planted, random_model, random_tensor

import shmbridge as sb
from shmbridge.kernels.runtime import threads as threading
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.solvers.judge.diagnostics.account import Accountant
from shmbridge.tensor.losses import loss_named
from shmbridge.tensor.missing import HALVES, HELD_OUT, TRAINING, Fold, Marked, Mask

SHAPE = 11, 9, 7
BOXES = [[(2, 8), (3, 5), (0, 7)], [(0, 11), (4, 6), (2, 3)], [(10, 11), (0, 9), (0, 7)]]
CELLS = np.random.default_rng(0).integers(7, size=(3, 60))
KINDS = {
    "boxes": sb.Missing(boxes=BOXES),
    "both": sb.Missing(CELLS, BOXES),
    "unlisted": sb.Missing(unlisted=True),
    "unlisted and marked": sb.Missing(CELLS, unlisted=True),
}
COUNTS = random_tensor(SHAPE, 500, values=lambda n: 1.0 + np.arange(n) % 5)


def hiding(missing, fold):
    mask = Mask(Marked(missing, SHAPE), missing.unlisted)
    tensor, seen = masked(DistributedTensor.alone(COUNTS), mask), naive.observed_cells(SHAPE, missing, COUNTS)
    if fold:
        return masked(tensor, replace(mask, fold=fold)), seen & fold.contains(np.indices(SHAPE))
    assert tensor.cells == seen.sum()
    return tensor, seen


@pytest.mark.parametrize("missing", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("fold", [None, Fold(0, HELD_OUT), Fold(0, TRAINING), Fold(1, HALVES[1])])
@pytest.mark.parametrize("outer", [False, True])
def test_sums_over_the_observed_cells(missing, fold, outer, monkeypatch):
    monkeypatch.setattr(threading, "MIN_TASK_WORK", 1)
    monkeypatch.setattr(
        "shmbridge.solvers.core.factors.factors.CACHED_BYTES", 2**20 if fold else 0
    )  # 0 makes it prefetch
    (tensor, seen), model = hiding(missing, fold), planted(SHAPE, 3)
    factors = Factors(tensor, sb.Box.whole(SHAPE), 3)
    guess.fill_with_weights(factors, Striped.of(model, tensor.team))
    held = [factors.of(mode)[:, :3] for mode in range(3)]
    with threading.Threads(3) as threads:
        observed = Observed(tensor, factors, np.ones(sum(SHAPE), bool), outer, threads)
        observed.note_all()
        for mode in range(3):
            expected = naive.sums_by_row(seen, held, mode, outer)
            expected = np.einsum("ir,irs->is", held[mode], expected) if outer else expected
            np.testing.assert_allclose(observed(mode), expected, atol=1e-10)
        assert observed.total() == pytest.approx((naive.full(model)[seen] ** (1 + outer)).sum())


@pytest.mark.parametrize("missing", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("fit", [{}, {"nonneg": True}, {"loss": "poisson"}, {"loss": "poisson", "epoch_iters": 100}])
def test_figures_count_only_observed_cells_and_hidden_values_have_no_effect(missing, fit):
    seen, data = naive.observed_cells(SHAPE, missing, COUNTS), naive.dense(COUNTS)
    model = sb.decompose(COUNTS, 3, missing=missing, max_iters=4, **fit)
    x, m = data[seen], naive.full(model)[seen]
    if "loss" in fit:
        assert model.loss == pytest.approx((m - x * np.log(m + 1e-10)).sum())
    else:
        assert model.fit == pytest.approx(1 - np.linalg.norm(x - m) / np.linalg.norm(x))
    changed = sb.SparseTensor(COUNTS.coords, np.where(seen[tuple(COUNTS.coords)], COUNTS.values, -1e9), SHAPE)
    assert np.array_equal(naive.full(sb.decompose(changed, 3, missing=missing, max_iters=4, **fit)), naive.full(model))


@pytest.mark.parametrize(("loss", "tolerance"), [("gaussian", 1e-9), ("poisson", 1e-9), ("huber:0.5", 0.02)])
def test_the_held_out_score(loss, tolerance):
    (tensor, seen), model = hiding(KINDS["both"], Fold(0, HELD_OUT)), random_model(SHAPE, 3)
    x, m = naive.dense(COUNTS)[seen], naive.full(model)[seen]
    expected = np.vectorize(loss_named(loss).value)(x, m).sum()
    account = Accountant(tensor, Striped.of(model, tensor.team), loss_named(loss), threading.Threads(1)).account()
    assert account.loss == pytest.approx(expected, rel=tolerance)
    assert loss != "gaussian" or account.fit == pytest.approx(1 - np.sqrt(expected / (x @ x)))


@pytest.mark.parametrize("scale", [1, 1e200])
@pytest.mark.parametrize("way", ["unlisted", "cells", "box"])
def test_exact_data_are_completed_exactly(way, scale):
    truth = naive.full(planted((20, 15, 12), 3))
    keep = np.random.default_rng(0).random(truth.shape) < 0.3
    if way == "box":
        keep[:] = True
        keep[:12, :9] = False
    missing = {"unlisted": "unlisted", "cells": ~keep, "box": sb.Box([(0, 12), (0, 9), (0, 12)])}[way]
    model = sb.decompose(listed(truth * scale, keep), 3, missing=missing, starts=3, tol=1e-9)
    np.testing.assert_allclose(naive.full(model) / scale, truth, atol=1e-4)


@pytest.mark.parametrize("fit", [{}, {"method": "gcp", "epoch_iters": 300}])
@pytest.mark.quality
def test_truncated_counts_give_back_their_rates(fit):
    rates = 3 * naive.full(planted((30, 25, 20), 2, draw="sparse"))
    counts = from_dense(np.random.default_rng(0).poisson(rates).astype(float))
    truncated = sb.decompose(counts, 2, loss="zero-truncated-poisson", **fit)
    plain = sb.decompose(counts, 2, loss="poisson", missing="unlisted")
    errors = [np.linalg.norm(naive.full(model) - rates) / np.linalg.norm(rates) for model in (truncated, plain)]
    assert errors[0] < 0.15 and errors[0] < errors[1] / 2
    x, m = counts.values, naive.full(truncated)[tuple(counts.coords)]
    assert truncated.loss == pytest.approx((m - x * np.log(m + 1e-10) + np.log(1 - np.exp(-m) + 1e-10)).sum())


@pytest.mark.parametrize(("shape", "rank", "share"), [((10, 8, 6), 16, 0), ((20, 15), 3, 0), ((20, 15), 3, 0.4)])
@pytest.mark.quality
def test_the_prior_does_not_shrink_signed_data_away(shape, rank, share):
    truth = naive.full(planted(shape, 3))
    unknown = np.random.default_rng(0).random(shape) < share
    unknown.flat[0] = True
    assert min(sb.decompose(truth, rank, missing=unknown, seed=seed).fit for seed in range(4)) > 0.99


def test_gamma_takes_a_sparse_tensor_only_if_the_rest_is_unknown():
    with pytest.raises(sb.InputError, match="`missing='unlisted'`"):
        sb.decompose(COUNTS, 3, loss="gamma")
    assert sb.decompose(COUNTS, 3, loss="gamma", missing="unlisted", max_iters=0).report["loss_is_exact"]


@pytest.mark.parametrize("fit", [{}, {"loss": "poisson"}])
def test_a_slice_that_is_all_unknown_is_predicted_as_a_typical_one(flights, fit):
    model = sb.decompose(flights, 4, missing=sb.Box([(100, 101), (0, 16), (0, 105)]), max_iters=20, **fit)
    assert model.total([(100, 101), (0, 16), (0, 105)]) == pytest.approx(model.total() / 365, rel=0.01)


@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.quality
def test_a_quarter_of_one_carrier_is_predicted(rank):
    x = sb.read(FLIGHTS_TABLE, modes=["date", "carrier", "dest"])
    Path("unknown.csv").write_text("carrier,date\nUA,2013-07-01..2013-09-30\n")
    for seed in range(2):
        model = sb.decompose(x, rank, loss="poisson", missing="unknown.csv", seed=seed, threads=1)
        assert model.total(carrier="UA", date=("2013-07-01", "2013-09-30")) == pytest.approx(14_884, rel=0.1)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        (sb.Box.whole(SHAPE), "every stored entry is missing"),
        (sb.Box([(0, 12), (0, 1), (0, 1)]), "not inside a 11 x 9 x 7 tensor"),
        (sb.Missing([[0], [-1], [0]]), "not inside"),
        (sb.Missing([[0], [0]]), "has 2 modes"),
        (np.ones((2, 2), bool), "11 x 9 x 7 boolean array"),
        ("unlisetd", "cannot read unlisetd"),
    ],
)
def test_bad_marks_are_refused(missing, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(COUNTS, 3, missing=missing)
