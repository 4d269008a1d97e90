"""A default fit is a finished answer, and every method stops only then."""

import logging

import naive
import numpy as np
import pytest
import tensorly.datasets
from helpers import from_dense, planted, random_model, random_tensor, served, shared_file

import shmbridge as sb
from shmbridge.kernels.runtime import threads
from shmbridge.solvers.core.factors import factors
from shmbridge.solvers.methods.als.gauss_newton import steps

SHAPE = 30, 20, 15
HOLE = sb.Box([(0, 5)] * 3)


def noisy(rank=3, noise=0.3):
    return naive.full(planted(SHAPE, rank)) + noise * np.random.default_rng(1).normal(size=SHAPE)


def counts():
    return np.random.default_rng(0).poisson(3 * naive.full(planted(SHAPE, 3, draw="sparse"))).astype(float)


def ones(rank):
    return sb.Model(np.ones(rank), [np.ones((length, rank)) for length in SHAPE])


@pytest.fixture(scope="module")
def kinetic():
    return np.ascontiguousarray(tensorly.datasets.load_kinetic().tensor, float)


@pytest.mark.parametrize(
    "fit", [{}, {"loss": "poisson"}, {"nonneg": True}, {"missing": sb.Box([(0, 90), (3, 4), (0, 105)])}]
)
@pytest.mark.quality
def test_more_iterations_change_nothing(flights, fit, caplog):
    model = sb.decompose(flights, 8, **fit)
    further = sb.decompose(flights, init=model, tol=0, max_iters=500, **fit)
    assert model.stop_reason == "converged" and naive.match_score(model, further) > 0.99 and not caplog.records


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.quality
def test_one_start_is_as_good_as_the_best_of_eight_plain_ones(flights, loss):
    method, sign = ("als", 1) if loss == "gaussian" else ("apr", -1)
    plain = sb.decompose(flights, 16, method=method, starts=8, max_iters=100, tol=0)
    models = [sb.decompose(flights, 16, loss=loss, seed=seed) for seed in range(3)]
    assert np.median([sign * (model.fit or model.loss) for model in models]) >= sign * (plain.fit or plain.loss)


@pytest.mark.parametrize("method", ["als", "auto"])
@pytest.mark.quality
def test_a_resumed_fit_goes_on_through_a_swamp(kinetic, method):
    early = sb.decompose(kinetic, 4, method="als", max_iters=100)
    resumed = sb.decompose(kinetic, init=early, method=method, max_iters=300)
    further = sb.decompose(kinetic, init=resumed, tol=0, max_iters=200)
    assert early.stop_reason == "max_iters" and resumed.report["start"] == "given"
    assert (resumed.stop_reason == "converged") == (naive.match_score(resumed, further) > 0.99) == (method == "auto")


@pytest.mark.parametrize("fit", [{}, {"missing": HOLE}, {"init": ones(4)}])
@pytest.mark.parametrize("convert", [np.asarray, from_dense])
def test_a_signal_on_a_baseline_is_fitted_exactly(fit, convert):
    signal = naive.full(planted(SHAPE, 3))
    for seed in range(4):
        model = sb.decompose(convert(signal + 300), 4, seed=seed, **fit)
        assert np.linalg.norm(naive.full(model) - 300 - signal) < 1e-3 * np.linalg.norm(signal)


def test_plain_als_does_not_take_a_fitted_baseline_for_the_end():
    assert sb.decompose(naive.full(planted(SHAPE, 3)) + 300, 4, method="als", max_iters=50).stop_reason == "max_iters"


def test_every_seed_finds_the_amino_acids():
    array = np.load(shared_file("data/aminoacid.npy"))
    assert min(sb.decompose(array, 3, seed=seed).fit for seed in range(30)) > 0.9749


@pytest.mark.parametrize("fit", [{}, {"method": "als"}, {"loss": "poisson"}, {"method": "apr"}])
def test_twins_and_zeros_in_a_guess_come_apart(fit):
    best = sb.decompose(counts(), 3, **fit)
    padded = sb.Model(best.weights, [factor * [1, 1, 0] for factor in best.factors])
    for guess in ones(3), padded:
        assert naive.match_score(sb.decompose(counts(), init=guess, **fit), best) > 0.95


def test_a_guess_is_continued_and_not_replaced():
    x = naive.full(sb.Model([3, 1], [np.eye(4, 2)] * 3))
    lesser = sb.Model([1], [np.eye(4, 1, -1) + 0.01] * 3)
    assert sb.decompose(x, init=lesser).weights == pytest.approx([1])
    assert sb.decompose(x, 1).weights == pytest.approx([3])


@pytest.mark.parametrize("fit", [{}, {"method": "als"}, {"loss": "poisson"}, {"method": "gcp", "epoch_iters": 10}])
def test_the_cap_warns_and_says_how_to_go_on(fit, caplog):
    model = sb.decompose(counts(), 3, max_iters=2, **fit)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "not finished" in record.message and "`init`" in record.message
    assert (len(model.history), model.stop_reason) == (2, "max_iters")
    sb.decompose(counts(), 3, max_iters=2, tol=0, **fit)
    assert len(caplog.records) == 1


def test_the_history_counts_the_seconds_of_the_start():
    model = sb.decompose(counts(), 3, loss="poisson", max_iters=3)
    assert model.history[-1]["seconds"] == pytest.approx(model.report["seconds"]["solve"], rel=1e-9)


@pytest.mark.parametrize(
    ("x", "fit", "ran"),
    [
        (noisy(), {}, ("gauss-newton", "wide", None)),
        (noisy(), {"nonneg": True}, ("als", "wide", True)),
        (noisy(), {"memory": "1K"}, ("als", "wide", True)),
        (random_tensor((3000, 20, 20), 9000), {}, ("als", "wide", True)),
        (noisy(), {"init": planted(SHAPE, 3)}, ("gauss-newton", "given", None)),
        (noisy(), {"method": "als"}, ("als", "random", None)),
        (counts(), {"loss": "poisson"}, ("apr", "wide", True)),
        (counts(), {"loss": "negative-binomial:2", "epoch_iters": 100}, ("gcp", "poisson", None)),
        (counts(), {"loss": "huber:1"}, ("newton", "random", True)),
    ],
)
def test_the_report_says_what_ran(x, fit, ran):
    report = sb.decompose(x, 3, max_iters=2, **fit).report
    assert (report["method"], report["start"], report.get("momentum")) == ran
    assert report["settings"]["method"] == fit.get("method", "auto")


def test_without_the_memory_for_a_wide_model_the_start_is_plain(monkeypatch):
    x = random_tensor((200_000, 20, 20), 9000)
    monkeypatch.setattr(factors, "available_memory", lambda: 150 << 20)
    assert sb.decompose(x, 8, max_iters=2).report["start"] == "random"


@pytest.mark.parametrize("entries_per_row", [0, 10**9], ids=["gauss-newton", "momentum"])
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, from_dense])
def test_both_ways_reach_the_minimum_on_any_threads(entries_per_row, convert, monkeypatch):
    monkeypatch.setattr(steps, "NONZEROS_PER_ROW", entries_per_row)
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 1)
    expected = sb.decompose(noisy(), init=planted(SHAPE, 3), method="als", tol=0, max_iters=100)
    for count in 1, 3:
        model = sb.decompose(convert(noisy()), 3, threads=count)
        assert naive.match_score(model, expected) > 0.9999 and model.fit == pytest.approx(naive.fit(noisy(), model))


@pytest.mark.parametrize("procs", [2, 3])
def test_procs_agree_with_one(processes, procs):
    swamp = naive.full(random_model(SHAPE, 3)) + 0.3 * np.random.default_rng(0).normal(size=SHAPE)
    with served(processes, procs) as ask:
        for x, fit in (
            *((x, {"loss": "gaussian"}) for x in (swamp, from_dense(swamp))),
            (swamp, {"memory": 0}),  # settings carry over from round to round
            *((x, {"loss": "poisson", "memory": "1G"}) for x in (counts(), from_dense(counts()))),
            (from_dense(counts()), {"loss": "gaussian", "nonneg": True}),
            (swamp, {"nonneg": False, "missing": HOLE}),
        ):
            model, alone = ask(x, {"parts": 4}, rank=3, **fit), sb.decompose(x, 3, **fit)
            assert model.stop_reason == "converged" and model.report["method"] == alone.report["method"]
            assert naive.match_score(model, alone) > 0.999


@pytest.mark.quality
def test_gcp_does_not_stop_in_a_flat_valley(flights):
    model = sb.decompose(flights, 4, method="gcp", loss="poisson")
    exact = sb.decompose(flights, init=model, loss="poisson")
    assert model.stop_reason == "converged" and naive.match_score(model, exact) > 0.95


@pytest.mark.quality
def test_another_loss_gains_from_the_poisson_start(flights):
    fit = {"loss": "negative-binomial:2", "max_iters": 8}
    assert sb.decompose(flights, 8, **fit).loss < sb.decompose(flights, 8, method="gcp", **fit).loss


def test_outliers_do_not_lead_a_robust_fit_astray():
    truth = planted(SHAPE, 3)
    x = naive.full(truth) + 1000 * (np.random.default_rng(0).random(SHAPE) < 0.002)
    assert naive.match_score(sb.decompose(x, 3, loss="huber:0.25"), truth) > 0.99
