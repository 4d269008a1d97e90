"""A default fit returns once it has nothing significant to gain, and names the components that still drift."""

import logging
from types import SimpleNamespace

import naive
import numpy as np
import pytest
from helpers import planted

import shmbridge as sb
from shmbridge.parallel.team import Team
from shmbridge.solvers.methods.recipes.recipe import RecipeSolver
from shmbridge.solvers.methods.recipes.settling import Settling
from shmbridge.solvers.methods.recipes.stopping import Plateau
from shmbridge.tensor.models.agreement import component_scores
from shmbridge.tensor.models.undetermined import undetermined, undetermined_in_words


def with_spare_room(seed=0):
    """Return three strong components in noise, beside which any more can fit only that noise."""
    signal = naive.full(planted((40, 30, 20), 3))
    return signal + signal.std() / 10 * np.random.default_rng(seed).normal(size=signal.shape)


def with_long_modes():
    """Return events of four kinds, each of which favours its own indices in two long modes."""
    random = np.random.default_rng(0)
    kinds = random.integers(4, size=60_000)
    coords = [(random.zipf(1.5, kinds.size) + length // 4 * kinds) % length for length in (5000, 5000, 12)]
    return sb.SparseTensor(coords, np.ones(kinds.size), (5000, 5000, 12))


def lasts(costs, limit=1.0):
    plateau = Plateau(patience=20)
    flags = [plateau.is_flat(cost, limit) and plateau.is_lasting() for cost in costs]
    return flags.index(True) if any(flags) else None


def test_a_plateau_lasts_only_if_its_gains_are_small_and_steady():
    steps = np.arange(1.0, 60)
    assert lasts(-0.1 * np.sqrt(steps)) == 26
    assert lasts(-10 * np.sqrt(steps)) is None  # gains too much
    assert lasts(-0.1 * 1.05 ** steps[:40]) is None  # leaves a saddle point
    assert lasts(0.8 ** steps[:20]) is None  # is about to settle
    assert lasts(2 * (steps % 2)) is None  # swings, though it ends where it began


@pytest.mark.parametrize(("gain", "is_still"), [(1e-4, True), (1e-2, False)])
def test_a_plateau_is_still_if_it_gains_next_to_nothing(gain, is_still):
    plateau = Plateau(patience=20)
    for step in range(8):
        plateau.is_flat(-gain * step, 1.0)
    assert plateau.is_still() == is_still


@pytest.mark.parametrize("fit", [{}, {"loss": "poisson"}])
@pytest.mark.quality
def test_a_fit_returns_sooner_than_under_a_tight_tolerance_with_the_same_components(fit):
    x = with_long_modes()
    model = sb.decompose(x, 4, **fit)
    tight = sb.decompose(x, 4, tol=1e-9, **fit)
    assert len(model.history) < len(tight.history)
    assert not undetermined(model)
    assert component_scores(model, tight).min() > 0.98


@pytest.mark.quality
def test_spare_components_are_named_and_the_others_are_finished(caplog):
    x = with_spare_room()
    with caplog.at_level(logging.WARNING):
        model = sb.decompose(x, 16)
    assert model.stop_reason == "converged"
    assert len(model.history) < 1000
    assert undetermined(model)
    assert undetermined_in_words(model) in caplog.text
    assert undetermined_in_words(model) in model._repr_html_()
    scores = component_scores(model, sb.decompose(x, init=model, tol=0, max_iters=500))
    assert np.delete(scores, undetermined(model)).min(initial=1) > 0.95
    assert model.fit > sb.decompose(x, 16, method="als", tol=0, max_iters=800).fit - 1e-4


def test_a_fit_of_the_right_rank_names_no_component():
    assert "component_determined" not in sb.decompose(with_spare_room(), 3).report


@pytest.mark.parametrize("scale", [None, 0])
def test_the_marks_follow_the_components_into_their_sorted_order(monkeypatch, scale):
    """The solver's last column is the largest component, though not once the first mode's slices are scaled."""
    _, *others = planted((12, 10, 8), 3).normalized().factors
    first = np.repeat(np.eye(3), [6, 5, 1], axis=0)
    truth = sb.Model([1.0, 3.0, 90.0], [first, *others])
    x = naive.full(truth) + 1e-3 * np.random.default_rng(0).normal(size=truth.shape)
    monkeypatch.setattr(RecipeSolver, "undetermined", lambda _: np.arange(3) == 2)
    assert undetermined(sb.decompose(x, init=truth, scale=scale)) == [0]


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ([True, True, True], None),
        ([True, False, True], "the data do not determine component 2"),
        ([False, True, False], "the data do not determine components 1 and 3"),
        ([False, False, False], "the data determine the components' sum, but none of them by itself"),
    ],
)
def test_undetermined_components_are_counted_from_one(marks, words):
    model = sb.decompose(with_spare_room(), 3, max_iters=3)
    model.report["component_determined"] = marks
    assert undetermined_in_words(model) == words


@pytest.mark.parametrize("marks", [5, None, [False] * 6])
def test_marks_that_do_not_suit_the_model_are_ignored(marks):
    model = sb.decompose(with_spare_room(), 3, max_iters=3)
    model.report["component_determined"] = marks
    assert undetermined_in_words(model.normalized()) is None


def test_the_marks_follow_the_components_when_a_model_is_normalized():
    report = {"shmbridge": 1, "component_determined": [False, True]}
    assert undetermined(sb.Model([1.0, 2.0], [np.eye(2)] * 3, report=report).normalized()) == [1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quality
def test_nearly_parallel_components_are_either_finished_or_named(seed):
    random = np.random.default_rng(seed)
    truth = sb.Model(np.ones(3), [1 + 0.15 * random.normal(size=(15, 3)) for _ in range(3)])
    x = naive.full(truth) + 0.003 * random.normal(size=truth.shape)
    model = sb.decompose(x, 3, nonneg=True)
    scores = component_scores(model, sb.decompose(x, init=model, nonneg=True, tol=0, max_iters=500))
    assert np.delete(scores, undetermined(model)).min(initial=1) > 0.95


def test_components_that_speed_up_are_not_calm():
    """Under the prior, components can turn far for next to no gain, and they begin slowly."""
    factors = SimpleNamespace(team=Team(), dtype=np.float64, rank=1, float64_bytes=0, reserve=lambda _: None)
    for angles, is_calm in [(1e-5 * np.arange(8) ** 2, False), (1e-3 * np.sqrt(np.arange(8)), True)]:
        settling = Settling(factors, 1e-5)
        for angle in angles:
            settling.is_finished(1.0, lambda angle=angle: [np.array([[np.cos(angle)], [np.sin(angle)]])])
        assert settling.is_calm() == is_calm
