import datetime

import naive
import numpy as np
import pandas as pd
import pytest
from helpers import planted

import shmbridge as sb

LABELS = {"day": ["2013-01-01", "2013-01-02", "2013-01-05"], "hour": [5, 0], "carrier": ["AA American", "UA United"]}


@pytest.fixture
def model():
    return sb.Model([2, -3], planted((3, 2, 2), 2).factors, labels=LABELS)


def test_predictions_by_index_label_and_table(model):
    full = naive.full(model)
    assert model.predict((2, 0, -1)) == pytest.approx(full[2, 0, 1])
    assert model.predict(np.indices(model.shape)) == pytest.approx(full)
    assert model.predict(("2013-01-05", 0, ["UA United", "AA American"])) == pytest.approx(full[2, 0, ::-1])
    assert model.predict(day=datetime.date(2013, 1, 2), Hour=0, carrier="UA United") == pytest.approx(full[1, 1, 1])
    table = pd.DataFrame(
        {"carrier": ["AA American", "UA United"], "hour": [5.0, 0.0], "day": pd.to_datetime(["2013-01-01"] * 2)}
    )
    assert model.predict(table) == pytest.approx([full[0, 0, 0], full[0, 1, 1]])
    assert model.total(carrier="UA", day=("2013-01-02", "2013-01-31")) == pytest.approx(full[1:, :, 1].sum())
    assert model.total([(0, 1), (0, 2), (0, 2)], carrier="UA") == pytest.approx(full[0, :, 1].sum())
    assert model.total() == pytest.approx(full.sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict((3, 0, 0)), "outside mode 0"),
        (lambda m: m["a":"c"], "cannot take slice"),
        (lambda m: m.predict((0, 0)), "each of the 3 modes"),
        (lambda m: m.total(carrier="DL"), "carrier has no single label 'DL'"),
        (lambda m: m.predict(day="2013-01-01", hour=5), "none for carrier"),
        (lambda m: m.total(dest="ATL"), "no mode is called 'dest'"),
        (lambda m: m.total(day=("2014-01-01", "2014-02-01")), "no labels from"),
        (lambda m: sb.Model(m.weights, m.factors, labels=[None, ["a"], None]), "2 indices, but 1 labels"),
        (lambda m: sb.Model(m.weights, m.factors, labels=[None, ["a", "b" * 2000], None]), "at most 1,024"),
    ],
)
def test_what_names_no_cell_is_refused(model, call, message):
    with pytest.raises(sb.InputError, match=message):
        call(model)


@pytest.mark.parametrize("key", [np.s_[...], np.s_[1], np.s_[2, 0, -1], np.s_[::-2, ..., 1], np.s_[:0]])
def test_slices(model, key):
    np.testing.assert_allclose(model[key], naive.full(model)[key], strict=True)


def test_the_standard_form_forgets_order_scale_and_signs():
    model = planted((6, 5, 4), 3)
    a, b, c = (factor[:, ::-1] for factor in model.factors)
    same = sb.Model([-1, 1, 0.5], [a * [-1e100, -1, 2], b * [1e-100, -1, 1], c]).normalized()
    standard = model.normalized()
    assert naive.full(standard) == pytest.approx(naive.full(model)) and (np.diff(standard.weights) <= 0).all()
    for ours, theirs in zip(standard.arrays().values(), same.arrays().values(), strict=True):
        assert ours == pytest.approx(theirs)
    assert all(np.linalg.norm(factor, axis=0) == pytest.approx(1) for factor in standard.factors)
    assert (sum((factor * abs(factor)).sum(axis=0) < 0 for factor in standard.factors) <= 1).all()


def test_the_match_score():
    a, b = planted((6, 5, 4), 3, 0), planted((6, 5, 4), 3, 1)
    assert sb.match_score(a, b) == pytest.approx(naive.match_score(a, b))
    assert sb.match_score(a, sb.Model(np.ones(3), [factor[:, ::-1] for factor in a.factors])) == pytest.approx(1)


def test_models_are_compared_by_label(model):
    day, hour, carrier = model.factors
    labels = {
        "Carrier": ["UA United", "DL", "AA American"],
        "day": ["Jan 5 2013", "Jan 2 2013", "Jan 1 2013"],
        "h": [6, 1],
    }
    other = sb.Model(model.weights, [np.array([carrier[1], [9, 9], carrier[0]]), day[::-1], hour], labels=labels)
    assert [sb.match_score(model, other), sb.match_score(other, model)] == pytest.approx([1, 1])
    with pytest.raises(sb.InputError, match="cannot be compared"):
        sb.match_score(model, sb.Model(model.weights, [day[:2], hour, carrier], labels=[["a", "b"], None, None]))


@pytest.mark.parametrize("procs", [None, 1])
def test_a_guess_goes_by_label(model, procs):
    day, hour, carrier = model.factors
    labels = {"hour": [0, 5], "day": ["2013-01-02", "2013-01-05", "2013-01-09", "2013-01-10"], "carrier": None}
    x = sb.SparseTensor([[0, 1]] * 3, [1, 2], (2, 4, 2), labels)
    start = sb.decompose(x, init=model, method="gcp", max_iters=0, procs=procs)
    expected = sb.Model(model.weights, [hour[::-1], [*day[1:], day.mean(axis=0), day.mean(axis=0)], carrier])
    assert naive.full(start) == pytest.approx(naive.full(expected)) and start.labels == x.labels


@pytest.mark.parametrize(
    ("labels", "is_ordered"),
    [(None, True), (LABELS["day"], True), ([0.5, 1, 1.5], True), ([2, 12, 19], False), (["9E", "AA", "B6"], False)],
)
def test_which_modes_are_ordered(labels, is_ordered):
    assert sb.Labels((3,), [labels]).is_ordered(0) == is_ordered
