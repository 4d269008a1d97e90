import json

import naive
import numpy as np
import pytest
import scipy.optimize
from helpers import from_dense, in_process, listed, planted, random_model

import shmbridge as sb
from shmbridge.solvers.judge.new_data import cp, slabs
from shmbridge.tensor.losses import loss_named

SHAPE = (7, 6, 5)
NAMES = {"day": list("abcdefg"), "shop": list("hijklm"), "item": list("nopqr")}
TRUTH = random_model(SHAPE, 3)
COUNTS = np.random.default_rng(0).poisson(3 * naive.full(TRUTH)).astype(float)


def named(model=TRUTH):
    return sb.Model(model.weights, model.factors, labels=NAMES)


@pytest.mark.parametrize("kind", [np.asarray, from_dense])
@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("size", [1e-150, 1, 1e150])
def test_least_squares_rows_are_those_of_lstsq(kind, mode, size):
    model = sb.Model(size * np.array([3, 2, 1]), planted(SHAPE, 3).factors)
    plain = sb.Model([3, 2, 1], model.factors)
    new = model.transform(kind(size * COUNTS), mode)
    a, b = (factor for k, factor in enumerate(model.factors) if k != mode)
    design, slices = (
        np.einsum("ir,jr->ijr", a, b).reshape(-1, 3) * [3, 2, 1],
        np.moveaxis(COUNTS, mode, 0).reshape(SHAPE[mode], -1),
    )
    rows, errors, *_ = np.linalg.lstsq(design, slices.T)
    np.testing.assert_allclose(new.factors[mode], rows.T, atol=1e-7)
    np.testing.assert_allclose(new.scores, plain.transform(COUNTS, mode).scores, rtol=1e-4, atol=1e-6)
    assert new.fit == pytest.approx(1 - np.sqrt(errors.sum()) / np.linalg.norm(COUNTS))
    assert np.array_equal(new.weights, model.weights) and np.array_equal(new.factors[1], model.factors[1])


@pytest.mark.parametrize("loss", ["poisson", "bernoulli-logit", "gamma", "huber:0.5", "negative-binomial:2"])
def test_no_optimiser_finds_better_rows_for_a_loss(loss):
    data = {"bernoulli-logit": COUNTS > 1, "gamma": COUNTS + 0.5}.get(loss, COUNTS).astype(float)
    function, design = loss_named(loss), np.einsum("jr,kr->jkr", *TRUTH.factors[1:]).reshape(-1, 3)

    def of_slice(row, values):
        return sum(map(function.value, values.ravel(), design @ row))

    best = sum(scipy.optimize.minimize(of_slice, np.ones(3), (x,), bounds=[function.bounds] * 3).fun for x in data)
    for x in data, from_dense(data):
        new = TRUTH.transform(x, 0, loss=loss)
        assert new.loss == pytest.approx(sum(map(of_slice, new.factors[0], data)), rel=1e-6)
        assert new.loss <= best + 1e-6 and new.stop_reason == "converged"


def test_the_poisson_loss_of_tiny_values_has_the_stated_epsilon():
    new = TRUTH.transform(1e-9 * COUNTS, 0, loss="poisson")
    assert new.loss == pytest.approx((new[...] - 1e-9 * COUNTS * np.log(new[...] + 1e-10)).sum(), rel=1e-9)


def test_sampled_zeros_stand_for_all(monkeypatch):
    exact = TRUTH.transform(from_dense(COUNTS), 0, loss="negative-binomial:2")
    monkeypatch.setattr(cp, "FEW_CELLS", 1)
    monkeypatch.setattr(slabs, "SLAB_CELLS", 1000)
    sampled = TRUTH.transform(from_dense(COUNTS), 0, loss="negative-binomial:2")
    assert not sampled.report["loss_is_exact"] and sampled.loss == pytest.approx(exact.loss, rel=0.03)
    np.testing.assert_allclose(sampled[...].sum(axis=(1, 2)), exact[...].sum(axis=(1, 2)), rtol=0.15)


def test_the_fits_bounds_and_loss_carry_over():
    assert sb.decompose(COUNTS, 3, nonneg=True).transform(-naive.full(planted(SHAPE, 2)), 0).factors[0].min() == 0
    model = sb.decompose(COUNTS, 2, loss="poisson")
    assert model.transform(COUNTS, 1).loss == pytest.approx(model.loss, rel=1e-5)


def test_labels_pair_by_name_and_unseen_ones_are_counted(caplog):
    array = np.concatenate([naive.full(TRUTH)[:3, ::-1, 1:], np.ones((3, 2, 4))], axis=1).transpose(2, 0, 1)
    labels = {"Item": list("opqr"), "day": list("xyz"), "shop": list("mlkjihAB")}
    new = named().transform(sb.DenseTensor(array, labels), "day")
    np.testing.assert_allclose(new.factors[0], TRUTH.factors[0][:3], atol=1e-8)
    assert new.labels.by_name() == {**named().labels.by_name(), "day": tuple("xyz")}
    assert new.report["unseen"] == {"shop": 2}
    assert "2 of shop" in caplog.text
    assert new.scores.max() < 3

    as_zeros = naive.full(TRUTH)[:3] * (np.arange(5) > 0)  # a table has no rows for what did not happen
    sparse = named().transform(sb.DenseTensor(array, labels).to_sparse(), "day")
    np.testing.assert_allclose(sparse.factors[0], TRUTH.transform(as_zeros, 0).factors[0], atol=1e-8)


def test_one_slice_needs_no_mode_of_its_own():
    for x in naive.full(TRUTH)[:, 2], from_dense(naive.full(TRUTH)[:, 2]):
        np.testing.assert_allclose(named().transform(x, "shop").factors[1], TRUTH.factors[1][2:3], atol=1e-8)


def test_missing_cells_have_no_say():
    array, hidden = naive.full(TRUTH), np.random.default_rng(1).random(SHAPE) < 0.4
    for x, missing in (
        (np.where(hidden, np.nan, array), "nan"),
        (from_dense(array + hidden), hidden),
        (listed(array, ~hidden), "unlisted"),
    ):
        np.testing.assert_allclose(TRUTH.transform(x, 0, missing=missing).factors[0], TRUTH.factors[0], atol=1e-6)


def test_a_new_row_with_few_cells_keeps_to_the_prior():
    random, truth = np.random.default_rng(0), naive.full(planted((80, 12, 10), 3))
    noisy = truth + random.normal(size=truth.shape)
    model = sb.decompose(listed(noisy[:40], random.random((40, 12, 10)) < 0.5), 3, missing="unlisted")
    new = model.transform(listed(noisy[40:], random.random((40, 12, 10)) < 0.03), 0)
    assert np.linalg.norm(new[...] - truth[40:]) < 0.8 * np.linalg.norm(truth[40:])


@pytest.mark.parametrize(
    ("x", "mode", "message"),
    [
        (COUNTS[:, :5], 0, "shop has 6 indices in the model and 5 in the tensor"),
        (COUNTS[0, 0], 0, "the model has shape 7 x 6 x 5, but the tensor has 5"),
        (COUNTS, 3, "a number from 0 to 2"),
        (COUNTS, "hour", "no mode is called 'hour'"),
        (sb.DenseTensor(COUNTS, NAMES | {"shop": list("ABCDEF")}), 0, "none in common"),
        (sb.DenseTensor(COUNTS, NAMES | {"shop": list("hhjklm")}), 0, "labels of shop repeat"),
        (np.where(COUNTS, COUNTS, np.nan), 0, "must be finite"),
    ],
)
def test_what_cannot_be_paired_is_refused(x, mode, message):
    with pytest.raises(sb.InputError, match=message):
        named().transform(x, mode)


def test_worst_cells_and_diagnostics_pair_labels_too():
    array = naive.full(TRUTH)
    array[5, 1, 2] += 9
    some = np.concatenate([array[6:2:-1], np.ones((1, 6, 5))]).transpose(1, 0, 2)
    x = sb.DenseTensor(some, {"shop": NAMES["shop"], "day": list("gfedZ"), "item": NAMES["item"]})
    for data in x, x.to_sparse():
        first, second = sb.worst_cells(named(), data, 2)
        assert (first.cell, first.labels, round(first.excess), round(second.excess)) == ((5, 1, 2), tuple("fip"), 81, 0)
        assert sb.diagnose(named(), data).slices(0)[0].label == "f"
    assert sb.worst_cells(named(), x, 1, missing=x.labels.box(day="f", shop="i"))[0].excess < 1e-20


def test_score_lists_the_worst_slice_first():
    array = naive.full(TRUTH)
    array[4] = array[4, ::-1]
    sb.save_model(named(), "m.npz")
    sb.write(sb.DenseTensor(array, NAMES | {"day": ["\x1b[2J", *"BCDEFG"]}), "x.npz")
    result = json.loads(in_process("score", "m.npz", "x.npz", "--mode", "day", "--json", "-o", "new.npz"))
    assert [each["label"] for each in result["slices"] if each["score"] > 3] == ["E"]
    assert len(result["slices"]) == 7
    printed = in_process("score", "m.npz", "x.npz", "--mode", "0")
    assert "the worst are E (" in printed and "\x1b" not in printed
    assert "the worst are E (" in in_process("show", "new.npz", "--plot", "new.png")


def test_a_slice_with_nothing_to_judge_has_no_score():
    array = np.random.default_rng(0).random((3, 4, 2))
    model = sb.decompose(sb.DenseTensor(array, {"day": None, "shop": list("abcd"), "item": None}), 2)
    labels = {"day": None, "shop": ["a", "new"], "item": None}
    scores = model.transform(sb.SparseTensor([[0, 2], [0, 1], [0, 0]], [1.0, 1.0], (3, 2, 2), labels), "day").scores
    assert np.isnan(scores).tolist() == [False, False, True]
    array[1] = np.nan
    assert np.isnan(model.transform(array, 0, missing="nan").scores).tolist() == [False, True, False]


@pytest.mark.parametrize("method", [{}, {"method": "tucker"}], ids=["cp", "tucker"])
def test_a_model_that_is_scaled_in_the_mode_takes_a_slice_of_zeros(method):
    model = sb.decompose(COUNTS, 2, scale=0, **method)
    for lost in np.zeros((1, *SHAPE[1:])), from_dense(np.zeros((1, *SHAPE[1:]))):
        new = model.transform(lost, 0)
        np.testing.assert_allclose(new[...], 0, atol=1e-6)
        assert new.scores[0] > model.transform(COUNTS, 0).scores.max()
    with pytest.raises(sb.InputError, match="finite"):
        model.transform(np.full(SHAPE, np.inf), 0)


def test_own_rows_come_back_where_most_residuals_are_far_beyond_hubers_threshold():
    random = np.random.default_rng(0)
    factors = [random.random((length, 6)) for length in (20, 30, 4)]
    x = np.einsum("ir,jr,kr->ijk", *factors) * random.lognormal(0, 0.1, (20, 30, 4)) * [1, 10, 100, 1e5]
    x *= random.lognormal(0, 2, (30, 1))
    model = sb.decompose(x, 6, loss="huber:1", max_iters=30)
    again = model.transform(x, 0)

    def huber(fitted):
        size = np.abs(fitted[...] - x)
        return np.where(size < 1, size**2, 2 * size - 1).sum()

    assert again.stop_reason == "converged"
    assert huber(again) <= (1 + 1e-6) * huber(model)
