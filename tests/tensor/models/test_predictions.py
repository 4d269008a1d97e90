"""Predictions are in the data's units, whatever the loss."""

import math

import numpy as np
import pytest
from helpers import random_model
from scipy import stats

import shmbridge as sb
from shmbridge.formats.models.model_file import as_guess
from shmbridge.tensor.losses import LOSSES, loss_named, takes_parameter
from shmbridge.tensor.models import fitted

NAMES = [f"{name}:5" if takes_parameter(name) else name for name in LOSSES]
RANDOM = np.random.default_rng(0)
COUNTS, COINS = RANDOM.poisson(2, (12, 10, 8)) + 1.0, (RANDOM.random((12, 10, 8)) < 0.3) + 0.0


def fitted_under(name, model):
    return sb.Model(model.weights, model.factors, report={"shmbridge": 1, "settings": {"loss": name}})


@pytest.mark.parametrize("name", NAMES)
def test_a_prediction_is_the_datum_that_the_value_fits_best(name):
    """But for Rayleigh's, whose loss is least at a datum that is 2 / sqrt(pi) times its mean."""
    for m in 0.2, 1.0, 3.0:
        mean = fitted_under(name, sb.Model([m], [[[1]]])).predict((0,))
        best = mean * (2 / math.sqrt(math.pi) if name == "rayleigh" else 1)
        assert loss_named(name).derivative(best, m) == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "data"),
    [("negative-binomial:5", COUNTS), ("poisson-log", COUNTS), ("bernoulli-odds", COINS), ("bernoulli-logit", COINS)],
)
def test_a_fits_predictions_average_as_its_data_do(name, data):
    sb.decompose(data, 1, loss=name, epoch_iters=200, output="m.npz")
    model = sb.load_model("m.npz").normalized()
    predictions = model.predict(np.indices(data.shape))
    assert predictions.mean() == pytest.approx(data.mean(), rel=0.02) and model.total() == pytest.approx(
        predictions.sum()
    )
    assert model[...].mean() != pytest.approx(data.mean(), rel=0.2)
    assert all(cell.predicted == pytest.approx(predictions[cell.cell]) for cell in sb.worst_cells(model, data))


@pytest.mark.parametrize("name", NAMES)
def test_a_total_is_the_sum_of_the_predictions(name, monkeypatch):
    monkeypatch.setattr(fitted, "_TILE_CELLS", 7)
    model = fitted_under(name, random_model((5, 6, 7), 2))
    assert model.total([(1, 4), (0, 6), (2, 7)]) == pytest.approx(
        model.predict(np.indices((5, 6, 7)))[1:4, :, 2:].sum()
    )
    assert model.total([(1, 1), (0, 6), (2, 7)]) == 0


def test_a_total_that_would_visit_too_many_cells_is_refused():
    huge = sb.Model([1], [np.ones((2000, 1))] * 3)
    assert fitted_under("negative-binomial:5", huge).total() == 5 * 2000**3
    with pytest.raises(sb.InputError, match="visits every cell, up to 1,000,000,000"):
        fitted_under("poisson-log", huge).total()


@pytest.mark.parametrize("procs", [None, 1])
def test_a_loss_of_ones_own_brings_its_mean(procs, caplog):
    loss = sb.Loss(lambda x, m: math.exp(m) - x * m, lambda x, m: math.exp(m) - x, link=math.log, mean=np.exp)
    model = sb.decompose(COUNTS, 1, loss=loss, epoch_iters=100, output="m.npz", procs=procs)
    assert model.normalized().total() == pytest.approx(COUNTS.sum(), rel=0.02) and not caplog.records
    loaded = sb.load_model("m.npz")
    assert loaded.predict((0, 0, 0)) == pytest.approx(loaded[0, 0, 0]) and "set model.mean" in caplog.text
    loaded.mean = np.exp
    assert loaded.total() == pytest.approx(model.total())


def test_another_loss_judges_the_predictions_and_text_says_what_it_loses(caplog):
    model = fitted_under("negative-binomial:5", sb.Model([2], [[[1]]]))
    (cell,) = sb.worst_cells(model, np.array([7.0]), loss="gaussian")
    assert (cell.predicted, cell.excess) == pytest.approx((10, 9))
    sb.write(model, "m.txt")
    assert "no place for the loss" in caplog.text
    with pytest.raises(sb.InputError, match="takes an array"):
        sb.Loss(lambda x, m: m, lambda x, m: 1, mean=math.exp)


def test_a_label_that_is_new_counts_as_the_typical_row(caplog):
    factors = [[[1, 2], [3, 6], [5, 1]], [[1, 0], [2, 1]]]
    model = sb.Model([1, 1], factors, labels={"who": ["Al Ash", "Al Birch", "Bo"], "when": None})
    assert model.predict({"who": ["Bo", "Cy", "Cy", "Bo"], "when": [1, 1, 0, 0]}).tolist() == [11, 9, 3, 5]
    assert "2 of 4 rows have a label of who that" in caplog.text
    for stranger in 7, -1, None, math.nan:
        with pytest.raises(sb.InputError, match="when has no single label"):
            model.predict(who="Bo", when=stranger)
    assert model.predict(("Cy", -1)) == 9
    assert model.predict(who="Al", when=0) == 3
    with pytest.raises(sb.InputError, match="outside mode 1"):
        model.predict(("Cy", 2))


def test_a_first_word_finds_a_label_only_where_a_miss_is_an_error(caplog):
    labels = {"country": ["Guinea Bissau", "Mali"], "year": ["2000"]}
    model = sb.Model([1], [[[1], [3]], [[1]]], labels=labels)
    assert model.predict(country="Guinea", year="2000") == 2
    assert "country has no label 'Guinea'; if 'Guinea Bissau' is meant" in caplog.text
    assert model.predict((["Guinea", "Guinea Bissau"], "2000")).tolist() == [2, 1]
    assert model.total(country="Guinea") == 1
    assert model.labels.index(0, "Guinea") == 0

    new = sb.DenseTensor([[50.0], [6.0]], {"country": ["Guinea", "Mali"], "year": ["2001"]})
    assert model.transform(new, "year").report["unseen"] == {"country": 1}
    assert as_guess(model, new.labels).factors[0].tolist() == [[2], [3]]


def test_a_label_that_occurs_twice_is_refused():
    model = sb.Model([1], [[[1], [3]]], labels={"who": ["Al", "Al"]})
    with pytest.raises(sb.InputError, match="no single label 'Al'"):
        model.predict(who="Al")


def with_noise(loss, mean, **report):
    return sb.Model([mean], [[[1]], [[1]]], report={"shmbridge": 1, "settings": {"loss": loss}, "noise": 1} | report)


@pytest.mark.parametrize(
    ("loss", "value", "report", "distribution"),
    [
        ("gaussian", 3, {"noise": 2}, stats.norm(3, 2)),
        ("gamma", 3, {}, stats.expon(scale=3)),
        *(("poisson", rate, {"whole_numbers": True}, stats.poisson(rate)) for rate in (0.02, 0.2, 1, 3, 100)),
        ("negative-binomial:4", 2, {"whole_numbers": True}, stats.nbinom(4, 1 / 3)),
        *(("bernoulli-odds", odds, {}, stats.bernoulli(odds / (1 + odds))) for odds in (0.01, 1, 99)),
    ],
)
def test_an_interval_follows_the_noise_of_the_loss(loss, value, report, distribution):
    found = with_noise(loss, value, **report).predict((0, 0), interval=0.9)
    assert found == pytest.approx((distribution.mean(), *distribution.interval(0.9)))


def test_an_interval_needs_a_share_and_a_noise_level():
    with pytest.raises(sb.InputError, match="between 0 and 1"):
        with_noise("gaussian", 1).predict((0, 0), interval=90)
    with pytest.raises(sb.InputError, match="needs the noise"):
        sb.Model([1], [[[1]]]).predict((0,), interval=0.9)


def test_a_mode_may_be_called_interval():
    assert sb.Model([2], [[[1], [3]]], labels={"interval": [0.5, 0.9]}).predict(interval=0.9) == 6


def test_the_interval_of_a_new_label_includes_the_spread_of_the_offsets():
    random = np.random.default_rng(0)
    levels = 50 + 10 * random.normal(size=(200, 1))
    x = levels + random.normal(size=(200, 1)) * np.linspace(-1, 1, 12) + 0.1 * random.normal(size=(200, 12))
    labels = {"country": [f"c{number}" for number in range(100)], "year": list(map(str, range(12)))}
    model = sb.decompose(sb.DenseTensor(x[:100], labels), 1, center="year")
    _, lower, upper = model.predict(country="new", year=labels["year"], interval=0.9)
    assert 0.8 < ((lower <= x[100:]) & (x[100:] <= upper)).mean() < 0.97
    _, lower, upper = model.predict(country="c0", year="3", interval=0.9)
    assert upper - lower < 1
