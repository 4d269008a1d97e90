"""Settings that are each right alone, and once went wrong together."""

import naive
import numpy as np
import pytest
from helpers import from_dense, listed, relative_error, served
from properties.brute_force import peaks_in

import shmbridge as sb
from shmbridge.solvers.methods.als.als import Als

SHAPE = 20, 12, 10
RANDOM = np.random.default_rng(5)
TRUTH = np.einsum("ir,jr,kr->ijk", *(RANDOM.gamma(1, 1, (length, 2)) for length in SHAPE))
NOISY = TRUTH + 0.05 * RANDOM.normal(size=SHAPE)
HOLES = RANDOM.random(SHAPE) < 0.1
UNEVEN = NOISY * np.geomspace(1, 1e4, 12)[:, None]


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("bound", [{"nonneg": True}, {"constraints": {0: "nonneg"}}, {}])
@pytest.mark.parametrize("method", ["auto", "als"])
def test_without_a_prior_a_missing_slice_is_zero_and_harms_no_other(bound, method):
    seen = np.ones(SHAPE, bool)
    seen[2] = False
    rest = sb.decompose(np.delete(NOISY, 2, axis=0), 2, method=method, **bound)
    for x, missing in (np.where(seen, NOISY, np.nan), "nan"), (listed(NOISY, seen), "unlisted"):
        model = sb.decompose(x, 2, method=method, missing=missing, prior="none", diagnostics=False, **bound)
        assert model.fit == pytest.approx(1 - relative_error(NOISY[seen], model[...][seen]), abs=1e-7)
        assert model.fit == pytest.approx(rest.fit, abs=1e-6)
        assert np.abs(model[2]).max() < 1e-6


@pytest.mark.parametrize("units", [1e-9, 1, 1e9])
@pytest.mark.parametrize("missing", [None, HOLES])
def test_a_constant_variable_stays_flat_when_centred_and_scaled(units, missing):
    x = NOISY.copy()
    x[:, 3] = 0.1
    x[::2, 3] = 0.3 - 0.2  # which differs in its last digits
    model = sb.decompose(x * units, 2, center=0, scale=1, missing=missing)
    errors = model[...] / units - x
    assert rms(errors) < 0.05
    assert rms(errors[:, 3]) < 1e-3


def test_data_that_centring_leaves_nothing_of_are_refused():
    with pytest.raises(sb.InputError, match="does not vary across the mode of `center`"):
        sb.decompose(np.broadcast_to(NOISY[0], SHAPE), 2, center=0)


def test_a_missing_slice_of_a_scaled_mode_is_predicted_in_the_datas_units():
    x = np.where(np.arange(12)[:, None] == 4, np.nan, NOISY)
    small, large = (sb.decompose(x * units, 2, scale=1, missing="nan")[:, 4] / units for units in (1e-6, 1e6))
    assert relative_error(small, large) < 1e-3
    assert 0.5 < small.mean() / np.nanmean(x) < 2


@pytest.mark.parametrize("text", ["unimodal", "smooth:3", "smooth+unimodal", "l1:0.01+unimodal"])
def test_a_shape_holds_for_the_factor_that_a_scaled_fit_returns(text):
    random = np.random.default_rng(0)
    peaks = np.exp(-(((np.arange(30)[:, None] - [8, 20]) / 3) ** 2))
    x = np.einsum("ir,jr,kr->ijk", random.random((15, 2)), peaks, random.random((10, 2)))
    model = sb.decompose(x + 0.02 * random.normal(size=x.shape), 2, constraints={1: text}, scale=1)
    if "unimodal" in text:
        assert [peaks_in(column, 1e-12) for column in model.factors[1].T] == [1, 1]
        return
    bends = np.square(np.diff(model.factors[1], 2, axis=0)).sum(axis=0)
    penalty = 3 * np.sum(model.weights**2 * bends) / np.mean(model.scale.sizes**2)
    assert model.report["penalty"] == pytest.approx(penalty / x.size)


@pytest.mark.parametrize("baseline", [1e7, 1e9])
@pytest.mark.parametrize(
    "fit",
    [{}, {"nonneg": True}, {"constraints": {0: "nonneg"}}, {"ridge": 0.01}, {"missing": HOLES, "prior": "none"}],
)
def test_a_signal_is_found_on_a_large_baseline(baseline, fit):
    model = sb.decompose(NOISY + baseline, 3, **fit)
    seen = ~fit.get("missing", np.zeros(SHAPE, bool))
    explained = 1 - rms((model[...] - baseline - NOISY)[seen]) ** 2 / NOISY[seen].var()
    assert model.stop_reason == "converged"
    assert explained > 0.999
    assert model.report["explained"] == pytest.approx(explained, abs=1e-6)


def test_a_baseline_may_differ_by_variable_and_the_fit_is_right_without_diagnostics():
    x = NOISY + np.linspace(1e7, 2e7, 12)[:, None]
    for form in np.asarray, from_dense:
        model = sb.decompose(form(x), 3, diagnostics=False)
        assert rms(model[...] - x) < 0.05
        assert 1 - model.fit == pytest.approx(relative_error(x, model[...]), rel=1e-5)


@pytest.mark.parametrize("diagnostics", [True, False])
def test_new_data_keep_the_prior_in_any_order_of_labels(diagnostics):
    random = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr->ijk", *(random.gamma(2, 1, (length, 3)) for length in (60, 12, 10)))
    x = truth + 3 * random.normal(size=truth.shape)
    x[random.random(x.shape) < np.where(np.arange(60) < 30, 0.3, 0.97)[:, None, None]] = np.nan
    names = list("abcdefghijkl")

    def labelled(array, texts):
        return sb.DenseTensor(array, {"sample": None, "w": texts, "k": None}, nan_is_missing=True)

    model = sb.decompose(labelled(x[:30], names), 3, diagnostics=diagnostics)
    in_order = model.transform(labelled(x[30:], names), "sample")
    reversed_ = model.transform(labelled(x[30:, ::-1], names[::-1]), "sample")
    assert relative_error(in_order[...], reversed_[...]) < 1e-9
    assert rms(in_order[...] - truth[30:]) < 8  # twice that without the prior


@pytest.mark.parametrize("method", ["als", "tucker"])
def test_a_guess_brings_its_scale_along_by_the_modes_name(method):
    labels = {"sample": None, "variable": list("abcdefghijkl"), "time": None}
    model = sb.decompose(sb.DenseTensor(UNEVEN, labels), 2, method=method, scale="variable")
    turned = sb.DenseTensor(UNEVEN.transpose(1, 0, 2), {name: labels[name] for name in ("variable", "sample", "time")})
    again = sb.decompose(turned, init=model)
    assert again.scale.mode == 0
    assert again.fit == pytest.approx(model.fit, abs=1e-6)
    assert sb.decompose(turned, init=model, scale="time").scale.mode == 2


def test_a_producers_request_comes_before_the_scale_of_its_guess(processes):
    model = sb.decompose(UNEVEN, 2, scale=1)
    with served(processes, 2) as fit:
        assert fit(UNEVEN, {"parts": 2}, init=model).scale.mode == 1
        assert fit(UNEVEN, {"parts": 2}, scale=2).scale.mode == 2
        assert fit(UNEVEN, {"parts": 2}, init=model).scale.mode == 2


def test_a_scaled_model_is_judged_as_it_was_fitted():
    x = UNEVEN.copy()
    x[3, 0, 4] += 2  # in the smallest variable, where it is forty times the noise
    model = sb.decompose(x, 2, scale=1)
    found, reported = sb.diagnose(model, x), model.diagnostics
    assert found.explained == pytest.approx(reported.explained)
    assert found.component_explained == pytest.approx(reported.component_explained)
    for ours, theirs in zip(found.slices(1), reported.slices(1), strict=True):
        assert ours == pytest.approx(theirs)
    assert sb.worst_cells(model, x, 1)[0].cell == (3, 0, 4)


@pytest.mark.parametrize(
    "fit",
    [
        {"nonneg": True},
        {"constraints": {1: "smooth", 2: "l1:0.01+nonneg"}},
        {"constraints": {2: "unimodal"}, "scale": 2, "center": 0},
        {"constraints": {2: "smooth"}, "missing": HOLES, "prior": "none"},
    ],
)
def test_als_resumes_as_if_it_had_not_stopped(fit):
    fit = fit | {"method": "als", "tol": 0}
    whole = sb.decompose(NOISY, 3, max_iters=8, **fit)
    resumed = sb.decompose(NOISY, init=sb.decompose(NOISY, 3, max_iters=3, **fit), max_iters=5, **fit)
    assert relative_error(whole[...], resumed[...]) < 1e-10


def test_a_centred_fit_with_missing_cells_goes_on_from_its_own_offsets():
    holes = HOLES | (np.quantile(NOISY, 0.9) < NOISY)  # so that the known cells' means are far off
    fit = {"method": "als", "missing": holes, "prior": "none"}
    model = sb.decompose(NOISY, 2, center=0, **fit)
    again = sb.decompose(NOISY, init=model, max_iters=1, tol=0, **fit)
    assert rms((again[...] - NOISY)[~holes]) <= rms((model[...] - NOISY)[~holes])


def spoil_sweeps(monkeypatch, spoil):
    """Call `spoil` with the solver, its number of sweeps and their last entry, after each sweep of ALS."""
    sweep = Als.sweep

    def spoilt(self):
        self.sweeps = getattr(self, "sweeps", 0) + 1
        entry = sweep(self)
        spoil(self, self.sweeps, entry)
        return entry

    monkeypatch.setattr(Als, "sweep", spoilt)


def test_the_last_pass_overrules_the_solvers_figure(monkeypatch):
    def boast(solver, _sweeps, entry):
        entry["fit"] = solver.figures["fit"] = 1.0

    spoil_sweeps(monkeypatch, boast)
    model = sb.decompose(NOISY, 2, method="als")
    assert model.fit == pytest.approx(naive.fit(NOISY, model))
    assert model.history[-1]["fit"] == model.fit


def test_a_fit_that_ends_worse_than_it_began_gives_its_best_iteration(monkeypatch, caplog):
    best = sb.decompose(NOISY, 2, method="als", max_iters=3, tol=0)

    def run_away(solver, sweeps, entry):
        if sweeps > 3:
            solver.work.set_rows([-rows for rows in solver.work.rows()])
            entry["fit"] = solver.figures["fit"] = -1.0

    spoil_sweeps(monkeypatch, run_away)
    model = sb.decompose(NOISY, 2, method="als", max_iters=50)
    assert model.stop_reason == "diverged"
    assert len(model.history) == 3
    assert np.array_equal(model[...], best[...])
    assert "ended worse than it began" in caplog.text


def test_the_last_pass_gives_a_very_sparse_poisson_loss_with_its_stated_epsilon():
    x = from_dense(1e-9 * np.random.default_rng(0).poisson(TRUTH))
    model = sb.decompose(x, 2, loss="poisson", max_iters=20, tol=0)
    assert model.loss == pytest.approx(naive.poisson_loss(x, model), rel=1e-9, abs=0)
