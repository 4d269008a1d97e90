"""Streams of zeros and ones."""

import naive
import numpy as np
import pytest
from helpers import from_dense, planted, shared_file

import shmbridge as sb
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.binary import BinarySampler
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.tensor.losses import loss_named

LOSSES = "bernoulli-odds", "bernoulli-logit"
SHAPE = (30, 24, 20)
ODDS = naive.full(planted(SHAPE, 3, draw="sparse")) / 2
CHANCES = {
    "bernoulli-odds": ODDS / (1 + ODDS),
    "bernoulli-logit": 1 / (1 + np.exp(2 - naive.full(planted(SHAPE, 2)))),
}
ONES = {loss: 1.0 * (np.random.default_rng(0).random(SHAPE) < chances) for loss, chances in CHANCES.items()}


def gain(chances, ones):
    """Return the share of a constant's loss that these chances take away."""
    losses = [-np.log(np.where(ones, each, 1 - each) + 1e-10).sum() for each in (chances, ones.mean())]
    return 1 - losses[0] / losses[1]


def chances_of(model):
    return model.to_mean()(model[...])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", [np.asarray, from_dense])
def test_one_pass_gains_about_what_the_truth_does(loss, kind):
    chances = chances_of(sb.decompose(kind(ONES[loss]), 3, stream=0, loss=loss))
    assert gain(chances, ONES[loss]) > 0.95 * gain(CHANCES[loss], ONES[loss])
    assert chances.sum() == pytest.approx(ONES[loss].sum(), rel=0.05)


@pytest.mark.parametrize(("loss", "whole_gain"), [("bernoulli-odds", 0.302), ("bernoulli-logit", 0.806)])
@pytest.mark.quality
def test_contacts_get_four_fifths_of_the_whole_fits_gain(loss, whole_gain):
    """The whole fits take too long to repeat here. benchmarks/streams.py measures them."""
    x = sb.read(shared_file("data/contacts.tns.gz"))
    assert sb.diagnose(sb.decompose(x, 8, stream=0, loss=loss), x).explained > 0.8 * whole_gain


@pytest.mark.parametrize(("loss", "least"), [("bernoulli-odds", 0.15), ("bernoulli-logit", 0.08)])
@pytest.mark.quality
def test_very_sparse_steps_with_hubs_and_rare_indices(loss, least):
    random = np.random.default_rng(0)
    groups = 1000 * random.integers(2, size=6000)
    indices = [(groups + 2000 ** random.random(groups.size)).astype(int) % 2000 for _ in range(2)]
    coords = np.unique([random.integers(6, size=groups.size), *indices], axis=1)
    x = sb.SparseTensor(coords, np.ones(coords.shape[1]), (6, 2000, 2000))
    assert sb.diagnose(sb.decompose(x, 3, stream=0, loss=loss), x).explained > least


@pytest.mark.parametrize("loss", LOSSES)
def test_stopping_and_going_on_changes_nothing(loss):
    resumed = sb.decompose(ONES[loss][13:], stream=0, init=sb.decompose(ONES[loss][:13], 3, stream=0, loss=loss))
    np.testing.assert_allclose(resumed[...], sb.decompose(ONES[loss], 3, stream=0, loss=loss)[...], rtol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.quality
def test_forgetting_follows_a_change(loss):
    ones = np.concatenate([ONES[loss], ONES[loss][:12, ::-1, ::-1]])
    keeping, forgetting = (chances_of(sb.decompose(ones, 3, stream=0, loss=loss, forget=f)) for f in (1, 0.8))
    assert gain(forgetting[-4:], ones[-4:]) > 0.8 * gain(CHANCES[loss][8:12, ::-1, ::-1], ones[-4:])
    assert gain(forgetting[-4:], ones[-4:]) > gain(keeping[-4:], ones[-4:])


@pytest.mark.parametrize("loss", LOSSES)
def test_steps_without_ones_are_unlikely_to_have_any(loss):
    ones = ONES[loss].copy()
    ones[[0, 1, 20]] = 0
    assert chances_of(sb.decompose(from_dense(ones), 3, stream=0, loss=loss))[[0, 1, 20]].mean() < ones.mean() / 5


def test_logits_can_be_kept_from_being_negative():
    ones = 1 - ONES["bernoulli-logit"]
    free = sb.decompose(ones, 3, stream=0, loss="bernoulli-logit")
    for init in None, free:
        model = sb.decompose(ones, 3, stream=0, loss="bernoulli-logit", nonneg=True, init=init)
        assert min(map(np.min, model.factors)) >= 0
        assert gain(chances_of(model)[-30:], ones) > 0


def test_a_sample_stands_for_all_cells():
    ones = ONES["bernoulli-odds"]
    model = planted(SHAPE, 2, draw="sparse")
    stack = Stack([model.factors[0] * model.weights, *model.factors[1:]])
    steps = CellList(np.argwhere(ones), np.ones(int(ones.sum())))
    sampler = BinarySampler(steps, 500, loss_named("bernoulli-odds").to_mean, np.random.default_rng(0))
    samples = CellList.joined([sampler.new(stack, range(30)).cells for _ in range(50)])
    assert np.array_equal(samples.values, ones[*samples.coords.T])
    assert samples.weights @ samples.values / 50 == pytest.approx(ones.sum(), rel=0.03)
    assert samples.weights @ samples.model(stack) / 50 == pytest.approx(model[...].sum(), rel=0.03)


def test_zeros_are_drawn_only_where_the_model_has_rows():
    random = np.random.default_rng(0)
    stack = Stack([random.random((length, 2)) for length in (1, 100, 100)])
    ones = CellList(np.array([[0, 100, 3], [0, 5, 100], [0, 7, 7]]), np.ones(3))  # two have indices that are new
    cells = BinarySampler(ones, 1000, loss_named("bernoulli-odds").to_mean, random).new(stack, range(1)).cells
    assert cells.values.sum() == 3
    assert cells.coords[cells.values == 0].max(axis=0).tolist() == [0, 99, 99]


@pytest.mark.parametrize(("before", "after", "seed"), [(0.5, 0.97, 0), (0.5, 0.97, 1), (0.3, 0.9, 0)])
@pytest.mark.quality
def test_logits_stay_right_after_a_change_of_regime(before, after, seed):
    chances = np.full((200, 12, 10), before)
    chances[100:] = after
    ones = 1.0 * (np.random.default_rng(seed).random(chances.shape) < chances)
    model = sb.decompose(ones, 2, stream=0, loss="bernoulli-logit")
    assert gain(chances_of(model), ones) > 0.95 * gain(chances, ones)


@pytest.mark.parametrize("value", [0, 1])
def test_small_steps_that_are_all_alike_get_their_logits(value):
    ones = np.full((8, 4, 3), float(value))
    ones[-1, 0, 0] = 1
    assert abs(chances_of(sb.decompose(ones, 2, stream=0, loss="bernoulli-logit")).mean() - value) < 0.15


def test_sure_steps_do_not_grow_surer_with_every_refit():
    chances = np.full((400, 4, 3), 0.5)
    chances[100:] = 0.97
    ones = 1.0 * (np.random.default_rng(0).random(chances.shape) < chances)
    assert np.abs(sb.decompose(ones, 2, stream=0, loss="bernoulli-logit")[...]).max() < 30
