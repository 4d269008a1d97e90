"""Scores say how surprising a slice is, in a stream and for a finished model."""

import numpy as np
import pytest
from helpers import from_dense, shared_file

import shmbridge as sb
from shmbridge.solvers.core.scores import distances_to_familiar

ODD = 45


def daily_counts():
    """Return counts by day, shop and item. Weekends have a pattern of their own."""
    random = np.random.default_rng(0)
    is_weekend = np.arange(60) % 7 >= 5
    days = np.stack([np.where(is_weekend, 0.3, 1), np.where(is_weekend, 1, 0.2)], axis=1)
    days *= random.uniform(0.9, 1.1, days.shape)
    return random.poisson(20 * np.einsum("tr,ir,jr->tij", days, *(random.gamma(1, 1, (n, 2)) for n in (12, 10)))) * 1.0


def with_odd_day(change):
    array = daily_counts()
    array[ODD] = CHANGES[change](array[ODD])
    return array


CHANGES = {
    "lost": lambda day: 0 * day,
    "a tenth": lambda day: np.round(day / 10),
    "tenfold": lambda day: 10 * day,
    "shuffled": lambda day: np.random.default_rng(0).permuted(day, axis=1),
    "one shop lost": lambda day: day * (np.arange(12) != day.sum(axis=1).argmax())[:, None],
}
FITS = {"squares": {}, "poisson": {"loss": "poisson"}, "tucker": {"method": "tucker"}}


def stands_out(scores, place):
    return scores[place] > 2 * np.nanmax(np.delete(scores, place))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.quality
def test_an_odd_step_stands_out(change, loss):
    scores = sb.decompose(with_odd_day(change), 2, stream=0, loss=loss).scores
    assert np.isnan(scores).tolist() == [True] * 2 + [False] * 58
    assert stands_out(scores, ODD)


@pytest.mark.parametrize("loss", ["bernoulli-odds", "bernoulli-logit", "huber:3"])
def test_a_lost_step_scores_worst_under_other_losses(loss):
    array = 1.0 * (with_odd_day("lost") > 15)
    assert np.nanargmax(sb.decompose(from_dense(array), 3, stream=0, loss=loss).scores) == ODD


def test_a_lost_step_stands_out_among_steps_whose_mean_is_zero():
    random = np.random.default_rng(0)
    array = np.einsum("tr,ir,jr->tij", *(random.normal(size=(n, 2)) for n in (60, 12, 10)))
    array += random.normal(size=array.shape) / 10
    array[ODD] = 0
    assert np.nanargmax(sb.decompose(array, 2, stream=0).scores) == ODD


@pytest.mark.parametrize("baseline", [0, 300])
def test_a_hot_spot_stands_out_in_a_diffusing_field(baseline):
    fields = [np.kron(np.random.default_rng(0).random((4, 4)), np.ones((5, 5)))]
    for _ in range(59):
        neighbours = sum(np.roll(fields[-1], shift, axis) for shift in (-1, 1) for axis in (0, 1))
        fields.append(0.2 * (fields[-1] + neighbours))
    array = baseline + np.array(fields)
    array[ODD, 5:7, 5:7] += 0.5
    assert stands_out(sb.decompose(array, 5, stream=0).scores, ODD)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_young_model_raises_no_alarm(seed, loss):
    random = np.random.default_rng(seed)
    rates = np.einsum("tr,ir,jr->tij", *(random.gamma(4, 1, (n, 3)) for n in (60, 12, 10)))
    scores = sb.decompose(random.poisson(rates) * 1.0, 3, stream=0, loss=loss).scores
    assert np.nanmax(scores[:8]) < 3


def test_an_earlier_wild_value_or_outage_hides_no_later_one():
    array = with_odd_day("lost")
    array[10, 0, 0] = -1e7
    array[30] = 0
    assert set(np.argsort(-sb.decompose(array, 3, stream=0).scores)[:3]) == {10, 30, ODD}


@pytest.mark.parametrize("left", [0, 0.02])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_days_after_a_long_outage_are_ordinary(loss, left):
    array = daily_counts()
    array[ODD : ODD + 5] = np.round(left * array[ODD : ODD + 5])
    scores = sb.decompose(array, 2, stream=0, loss=loss).scores
    assert scores[ODD] > 10
    assert scores[ODD + 5 :].max() < 4


def test_every_day_of_two_outages_stands_out():
    array = daily_counts()
    lost = [*range(40, 46), 52]
    array[lost] = 0
    scores = sb.decompose(array, 2, stream=0).scores
    assert scores[lost].min() > 2 * np.nanmax(np.delete(scores, lost))


def test_empty_days_are_ordinary_where_they_are_common():
    array = daily_counts()
    array[np.arange(60) % 7 >= 5] = 0
    assert sb.decompose(array, 2, stream=0).scores[28:].max() < 4


def test_a_stream_goes_on_after_more_empty_steps_than_it_remembers():
    array = np.concatenate([daily_counts()[:10], np.zeros((110, 12, 10)), daily_counts()[:20]])
    assert np.isfinite(sb.decompose(array, 2, stream=0).scores[121:]).all()


@pytest.mark.parametrize("shape", [(12, 10), (4, 3)], ids=["fitted at once", "waiting"])
def test_a_baseline_hides_no_hot_spot(shape):
    random = np.random.default_rng(0)
    array = np.einsum("tr,ir,jr->tij", *(random.uniform(1, 3, (n, 2)) for n in (60, *shape)))
    array += random.normal(size=array.shape) / 10
    array[ODD, 1, 1] += 10
    array += 1e7
    assert stands_out(sb.decompose(array, 3, stream=0).scores, ODD)
    assert stands_out(sb.decompose(array[:40], 3).transform(array[40:], 0).scores, ODD - 40)


def test_few_ordinary_steps_score_over_3():
    random = np.random.default_rng(0)
    rates = random.gamma(4, 1, (400, 3)) @ random.gamma(2, 1, (3, 12))
    scores = sb.decompose(1.0 * random.poisson(rates), 4, stream=0).scores[2:]
    assert np.mean(scores > 3) < 0.06
    assert np.mean(scores > 5) < 0.02


def test_the_blizzard_is_among_the_worst_days_for_taxis():
    x = sb.read(shared_file("data/taxi.csv.gz"), modes=["timestamp:day", "timestamp:hour"], value="value")
    for rank in 3, 16:
        worst = np.argsort(-sb.decompose(x, rank, stream=0).scores)[:5]
        assert "2015-01-27" in [x.labels.text(0, day) for day in worst]


@pytest.mark.parametrize("fit", FITS)
def test_an_odd_new_slice_stands_out_among_others_and_alone(fit):
    model = sb.decompose(daily_counts()[:40], 2, **FITS[fit])
    calm = max(model.transform(day, 0).scores[0] for day in daily_counts()[40:47])
    assert calm < 3
    for change in CHANGES:
        array = with_odd_day(change)
        assert stands_out(model.transform(from_dense(array[40:]), 0).scores, ODD - 40), change
        for day in array[ODD], from_dense(array[ODD]):
            assert model.transform(day, 0).scores[0] > 2 * calm, change


def test_distances_are_those_between_slices():
    random = np.random.default_rng(0)
    rows, known, design = (random.normal(size=shape) for shape in ((6, 3), (9, 3), (3, 20)))
    for row, distance in zip(rows @ design, distances_to_familiar(rows, known, design @ design.T), strict=True):
        third = sorted(known @ design, key=lambda other: np.linalg.norm(other - row))[2]
        magnified = np.clip(np.linalg.norm(third) / np.linalg.norm(row), 1, 10)
        assert distance == pytest.approx(np.linalg.norm(third - row) * magnified)
