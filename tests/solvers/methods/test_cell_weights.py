"""Cell weights under every loss and method, against the weighted loss written out over a whole array."""

import numpy as np
import pytest
from helpers import listed, planted

import shmbridge as sb
from shmbridge.solvers.core.rows import conjugate
from shmbridge.tensor.losses import loss_named

SHAPE = 9, 8, 7
RANK = 2
LOSSES = "gaussian", "poisson", "negative-binomial:2"


def counts_and_weights(seed=0):
    """About half of the counts are zeros, and most of those have the weight 1."""
    random = np.random.default_rng(seed)
    counts = random.poisson(4 * planted(SHAPE, RANK, seed, "sparse")[...] + 0.2).astype(float)
    is_weighted = (counts > 0) | (random.random(SHAPE) < 0.2)
    return counts, np.where(is_weighted, random.lognormal(size=SHAPE), 1)


def stored_as(storage, counts):
    return listed(counts, counts > 0) if storage == "sparse" else np.asarray(counts, order=storage)


def weighted_loss(name, model, x, weights):
    return np.sum(weights * np.vectorize(loss_named(name).value)(x, model[...]))


def distance(a, b):
    return np.linalg.norm(a[...] - b[...]) / np.linalg.norm(a[...])


@pytest.mark.parametrize("storage", ["C", "F", "sparse"])
@pytest.mark.parametrize(
    ("loss", "method"),
    [*((loss, None) for loss in LOSSES), ("gaussian", "als"), ("poisson", "apr"), ("poisson", "newton")],
)
def test_a_fit_ends_where_the_weighted_loss_is_flat(loss, method, storage):
    x, weights = counts_and_weights()
    model = sb.decompose(stored_as(storage, x), RANK, loss=loss, method=method, cell_weights=weights, tol=1e-8)
    total = weighted_loss(loss, model, x, weights)
    if loss == "gaussian":
        assert model.fit == pytest.approx(1 - np.sqrt(total / np.sum(weights * x**2)))
    else:
        assert model.loss == pytest.approx(total)
    slopes = weights * np.vectorize(loss_named(loss).derivative)(x, model[...])
    by_scaling_an_entry = [
        np.einsum(f"ijk,r,ir,jr,kr->{mode}r", slopes, model.weights, *model.factors) for mode in "ijk"
    ]
    assert np.abs(np.vstack(by_scaling_an_entry)).max() < 1e-4 * np.sum(weights * x)


@pytest.mark.parametrize("storage", ["C", "sparse"])
def test_sampling_nears_the_weighted_minimum(storage):
    x, weights = counts_and_weights()
    settings = {"rank": RANK, "loss": "negative-binomial:2"}
    best = sb.decompose(x, cell_weights=weights, **settings)
    plain = sb.decompose(x, **settings)
    sampled = sb.decompose(
        stored_as(storage, x), cell_weights=weights, method="gcp", init=plain, epoch_iters=100, **settings
    )
    found, of_plain = (weighted_loss(settings["loss"], model, x, weights) for model in (sampled, plain))
    assert found - best.loss < 0.05 * (of_plain - best.loss)
    assert sampled.loss == pytest.approx(found, rel=0.01)


def test_rates_weighted_by_their_exposures_give_the_rates_of_the_counts():
    random = np.random.default_rng(0)
    truth = 1e-4 * (planted(SHAPE, RANK, 0, "sparse")[...] + 0.2)
    exposures = 10 ** random.uniform(2, 7, SHAPE)
    rates = random.poisson(truth * exposures) / exposures
    weighted, plain = (sb.decompose(rates, RANK + 1, loss="poisson", cell_weights=w) for w in (exposures, None))
    assert distance(truth, weighted) < 0.1 < distance(truth, plain)


def test_the_prior_does_not_take_a_slice_of_little_exposure_for_hidden():
    random = np.random.default_rng(0)
    levels = np.where(np.arange(SHAPE[0]) == 0, 100, 1)[:, None, None]
    truth = levels * sb.Model([5, 5], [random.uniform(0.1, 1.1, (length, RANK)) for length in SHAPE])[...]
    exposures = 1000 / levels * (random.random(SHAPE) > 0.2)
    rates = random.poisson(truth * exposures) / np.maximum(exposures, 1)
    fits = (sb.decompose(rates, RANK, loss="poisson", cell_weights=exposures, prior=p) for p in ("learned", "none"))
    with_prior, without = (distance(truth, model) for model in fits)
    assert with_prior < 1.2 * without


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("storage", ["C", "sparse"])
def test_a_weight_of_zero_is_a_missing_cell(loss, storage):
    x, _ = counts_and_weights()
    is_hidden = np.random.default_rng(1).random(SHAPE) < 0.2
    spoilt = np.where(is_hidden, np.nan if storage == "C" else 1e6, x)
    settings = {"rank": RANK, "loss": loss, "init": sb.decompose(x, RANK, loss=loss), "max_iters": 8, "tol": 0}
    by_mask = sb.decompose(stored_as(storage, x), missing=is_hidden, **settings)
    by_weights = sb.decompose(stored_as(storage, spoilt), cell_weights=~is_hidden, **settings)
    assert distance(by_mask, by_weights) < 1e-6
    assert by_weights.report["noise"] == pytest.approx(by_mask.report["noise"], rel=1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"missing": "nan"},
        {"missing": "nan", "prior": "none", "constraints": {0: "l1", 1: "smooth"}},
        {"center": 0, "scale": 1},
        {"loss": "poisson"},
        {"loss": "negative-binomial:2"},
    ],
    ids=str,
)
def test_the_unit_of_the_weights_changes_nothing(settings, unit):
    x, weights = counts_and_weights()
    if "missing" in settings:
        x[np.random.default_rng(1).random(SHAPE) < 0.2] = np.nan
    expected, found = (sb.decompose(x, RANK, cell_weights=each * weights, **settings) for each in (1, unit))
    assert distance(expected, found) < 1e-4
    assert found.report["noise"] == pytest.approx(expected.report["noise"], rel=1e-3)
    assert found.report["explained"] == pytest.approx(expected.report["explained"], rel=1e-3)


@pytest.mark.parametrize("shape", [(60, 50), (20, 18, 17)])
def test_conjugate_gradients_end_where_exact_solves_do(shape, monkeypatch):
    random = np.random.default_rng(0)
    ones = listed(np.ones(shape), random.random(shape) < 0.1)
    ones = ones.with_cell_weights(random.uniform(0.5, 20, ones.nnz))
    model = sb.decompose(ones, conjugate.LEAST_RANK + 1, ridge=2, tol=1e-10, diagnostics=False)
    weights = np.ones(shape)
    weights[tuple(ones.coords)] = ones.cell_weights
    error = weighted_loss("gaussian", model, 1.0 * (weights != 1), weights)
    assert model.fit == pytest.approx(1 - np.sqrt(error / ones.cell_weights.sum()))
    monkeypatch.setattr(conjugate, "LEAST_RANK", 100)
    assert distance(model, sb.decompose(ones, init=model, ridge=2, method="als", tol=0, max_iters=30)) < 0.01


@pytest.mark.parametrize(
    ("unit", "settings"),
    [
        (10, {"missing": sb.Missing([[1], [1], [1]])}),
        (10, {"missing": sb.Missing([[1], [1], [1]]), "method": "newton"}),
        (1e7, {}),
        (1e-7, {}),
    ],
    ids=str,
)
def test_inverse_variances_fit_slices_in_different_units(unit, settings):
    random = np.random.default_rng(0)
    units = np.where(np.arange(SHAPE[0]) == 0, unit, 1)[:, None, None]
    truth = sb.Model([1, 1], [random.uniform(0.2, 2, (length, RANK)) for length in SHAPE])[...]
    x = units * (truth + 0.01 * random.normal(size=SHAPE))
    model = sb.decompose(x, RANK, cell_weights=units**-2.0, **settings)
    assert np.abs(model[...] / units - truth).max() < 0.03


def test_centring_takes_weighted_offsets():
    random = np.random.default_rng(0)
    factors = list(planted(SHAPE, RANK).factors)
    factors[0] = factors[0] - factors[0].mean(axis=0)
    truth = sb.Model(np.ones(RANK), factors)[...] + 10 * random.normal(size=SHAPE[1:])
    deviations = np.where(random.random(SHAPE) < 0.1, 3, 0.01)
    x = truth + deviations * random.normal(size=SHAPE)
    model = sb.decompose(x, RANK, center=0, cell_weights=deviations**-2)
    assert np.abs(model[...] - truth).std() < 0.02


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("storage", ["C", "sparse"])
def test_a_models_own_data_and_weights_give_its_rows_and_figures_back(loss, storage):
    x, weights = counts_and_weights()
    x = stored_as(storage, x)
    model = sb.decompose(x, RANK, loss=loss, cell_weights=weights, ridge=0.1, tol=1e-8)
    assert distance(model, model.transform(x, 1, cell_weights=weights)) < 1e-4
    assert sb.diagnose(model, x, cell_weights=weights).explained == pytest.approx(model.report["explained"], rel=0.01)


def test_that_holds_under_penalties_where_the_weights_differ_by_slice():
    x, _ = counts_and_weights()
    weights = np.geomspace(1, 1000, SHAPE[2])[None, None]
    model = sb.decompose(x, RANK, cell_weights=weights, constraints={0: "l1", 1: "smooth"}, scale=2, tol=1e-9)
    assert distance(model, model.transform(x, 0, cell_weights=weights)) < 1e-4


def test_new_data_without_weights_count_as_the_fits_mean_cell(caplog):
    x, _ = counts_and_weights()
    model = sb.decompose(x, RANK, cell_weights=np.full((1, 1, 1), 1e6), ridge=1e6, tol=1e-8)
    assert distance(model, model.transform(x, 0)) < 1e-4
    assert "fitted with `cell_weights`" in caplog.text


def test_the_worst_cells_go_by_their_weights():
    x, weights = counts_and_weights()
    model = sb.decompose(x, RANK, cell_weights=weights)
    excesses = weights * (x - model[...]) ** 2
    worst = sb.worst_cells(model, stored_as("sparse", x), 5, cell_weights=weights)
    assert [cell.excess for cell in worst] == pytest.approx(np.sort(excesses, axis=None)[::-1][:5])


def test_weights_do_not_make_unlisted_cells_known():
    x, weights = counts_and_weights()
    ratings = listed(x, x > 0)
    of_entries = ratings.with_cell_weights(weights[x > 0])
    expected = sb.decompose(of_entries, RANK, missing="unlisted")
    assert distance(expected, sb.decompose(ratings, RANK, missing="unlisted", cell_weights=weights)) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "tucker"}, "tucker takes no `cell_weights`"),
        ({"stream": 0}, "stream takes no `cell_weights`"),
        ({"method": "gcp", "sampler": "semi-stratified"}, "counts all cells alike"),
        ({"cell_weights": np.zeros(SHAPE)}, "every stored entry is missing"),
        ({"cell_weights": np.full(SHAPE, 1e-200)}, "must average 1e-30 or more"),
    ],
)
def test_what_cannot_take_weights_refuses_them(settings, message):
    x, weights = counts_and_weights()
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(x, RANK, **({"cell_weights": weights} | settings))


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("constraints", [{0: "l1"}, {1: "l1"}, {1: "smooth:10"}], ids=str)
def test_a_penalty_shrinks_a_mostly_missing_slice_no_more_than_others(constraints, loss):
    random = np.random.default_rng(0)
    truth = sb.Model([50, 10], [random.uniform(1, 2, (length, 2)) for length in (30, 14, 12)])[...]
    x = random.poisson(truth).astype(float)
    x[-3:][random.random((3, 14, 12)) < 0.95] = np.nan
    settings = {"rank": RANK, "loss": loss, "constraints": constraints}
    joint = sb.decompose(x, missing="nan", **settings)[...][-3:]
    earlier = sb.decompose(x[:-3], **settings)
    new = earlier.transform(x[-3:], 0, missing="nan")[...]
    usual = earlier[...].sum() / truth[:-3].sum()
    assert joint.sum() / truth[-3:].sum() == pytest.approx(usual, abs=0.1)
    assert new.sum() / truth[-3:].sum() == pytest.approx(usual, abs=0.1)
