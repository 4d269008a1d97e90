import logging
import tracemalloc

import naive
import numpy as np
import pytest
from helpers import from_dense, random_model, random_tensor, random_tucker, relative_error, shared_file

import shmbridge as sb

SMOOTH = 1 / (1 + np.indices((14, 11, 13, 12)).T @ [1, 1.5, 0.7, 2.2])
NOISY = random_tucker((14, 30, 9), (3, 4, 3))[...] + np.random.default_rng(0).normal(size=(14, 30, 9))
KINDS = pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, from_dense])


def tucker(x, rank=None, **fit):
    return sb.decompose(x, rank, method="tucker", **fit)


@KINDS
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((9,), (1,)),
        ((8, 7), (3, 3)),
        ((20, 15, 12), (3, 4, 2)),
        ((4, 300, 5), (2, 4, 2)),
        ((6, 5, 7, 1, 4), (2, 3, 2, 1, 2)),
    ],
)
def test_planted_models_are_recovered(kind, shape, ranks):
    array = random_tucker(shape, ranks, filled=0.9)[...]
    for model in tucker(kind(array), list(ranks)), tucker(kind(array), 4):
        assert relative_error(array, model[...]) < 1e-10 and model.error < 1e-7 and model.stop_reason == "converged"
        assert model.report["rank"] == list(model.ranks)
        for factor in model.factors:
            np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-9)


@KINDS
def test_it_ends_where_plain_hooi_finds_nothing_more(kind):
    model = tucker(kind(NOISY), [2, 3, 2])
    assert model.error == pytest.approx(relative_error(NOISY, model[...]), rel=1e-12) and model.fit == 1 - model.error
    assert model.error == pytest.approx(naive.hooi(NOISY, model.factors, 30), rel=1e-4)
    assert np.diff([entry["fit"] for entry in model.history]).min() > -1e-14
    for mode in range(3):
        gram = (slices := naive.unfolding(model.core, mode)) @ slices.T
        np.testing.assert_allclose(gram, np.diag(np.sort(gram.diagonal())[::-1]), atol=1e-8)
    assert len(tucker(kind(NOISY), 2, tol=0, max_iters=40).history) == 40


@pytest.mark.parametrize("seed", range(12))
def test_a_very_sparse_tensor_keeps_its_largest_entries_and_a_true_error(seed):
    random = np.random.default_rng(seed)
    x = random_tensor((40, 50, 45, 30), 60, seed, lambda count: random.lognormal(0, 3, count))
    model = tucker(x, 4, tol=0, max_iters=15)
    assert model.error == pytest.approx(relative_error(naive.dense(x), model[...]), abs=1e-7)
    assert model.error <= np.linalg.norm(np.sort(x.values)[:-4]) / x.norm + 1e-7


@pytest.mark.parametrize("tol", [0.1, 1e-4, 1e-8, 1e-13])
def test_tolerances_are_met(tol):
    model = tucker(SMOOTH, tol=tol)
    assert (error := relative_error(SMOOTH, model[...])) <= tol and model.error == pytest.approx(error, 1e-3, 1e-14)
    assert relative_error(SMOOTH, tucker(SMOOTH, [max(rank - 2, 1) for rank in model.ranks])[...]) > tol


@KINDS
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_scale(kind, scale):
    assert relative_error(tucker(NOISY, 3)[...], tucker(kind(NOISY * scale), 3)[...] / scale) < 1e-2


def test_float32():
    assert tucker(NOISY.astype("f4"), 3, dtype="float32").error == pytest.approx(tucker(NOISY, 3).error, rel=1e-4)


def test_ranks_are_cut_to_what_can_be_used():
    assert tucker(NOISY, [2, 30, 3]).ranks == (2, 6, 3) and tucker(NOISY).ranks == (14, 16, 9)
    model = tucker(sb.SparseTensor([[0, 7], [1, 1], [2, 5]], [3.0, 4.0], (9, 9, 9)))
    assert model.ranks == (2, 1, 2) and model[7, 1, 5] == pytest.approx(4)


@KINDS
def test_a_fit_resumes_from_its_model_at_the_same_ranks_or_others(kind):
    x, whole = kind(NOISY), tucker(kind(NOISY), [2, 3, 2], tol=0, max_iters=4)
    tucker(x, [2, 3, 2], tol=0, max_iters=2, output="m.npz")
    resumed = sb.decompose(x, init="m.npz", tol=0, max_iters=2)
    assert resumed.ranks == (2, 3, 2) and resumed.error == pytest.approx(whole.error, abs=1e-8)
    assert tucker(x, [3, 4, 3], init=resumed).error == pytest.approx(tucker(x, [3, 4, 3]).error, rel=1e-4)
    assert sb.decompose(x, 1, init=resumed).ranks == (1, 1, 1)


def test_a_guess_follows_its_modes_and_labels():
    labels = {name: [f"{name}{i}" for i in range(length)] for name, length in zip("abc", NOISY.shape, strict=True)}
    model = tucker(sb.DenseTensor(NOISY, labels), [2, 4, 3])
    turned = sb.DenseTensor(NOISY.T[::-1], {"c": labels["c"][::-1], "b": labels["b"], "a": labels["a"]})
    again = sb.decompose(turned, init=model, tol=0, max_iters=1)
    assert again.ranks == (3, 4, 2) and again.error <= model.error


def test_long_modes_take_little_more_memory_than_their_factors():
    x, ranks = random_tensor((50_000, 40_000, 30, 30), 100_000), [4, 4, 20, 20]
    tucker(x, ranks, max_iters=1)  # compiles
    tracemalloc.start()
    model, peak = tucker(x, ranks, tol=0, max_iters=2), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 8 * model.numbers  # one unfolded product would be over 200 times


def test_a_small_variable_is_named_and_scale_mends_it(caplog):
    random = np.random.default_rng(0)
    field = np.stack([SMOOTH[..., 0], 1e-3 * (SMOOTH[..., 0] + 0.02 * random.normal(size=SMOOTH.shape[:3]))], axis=1)
    x = sb.DenseTensor(field, {"x": None, "variable": ["heat", "salt"], "y": None, "z": None})
    for method in "tucker", "ht":
        with caplog.at_level(logging.WARNING):
            plain = sb.decompose(x, method=method, tol=0.01)
        errors = [relative_error(field[:, k], plain[:, k]) for k in range(2)]
        assert plain.report["worst_slices"][1] == {"index": 1, "error": pytest.approx(errors[1])} and errors[1] > 0.1
        assert "but variable salt has an error of" in caplog.text and "larger" not in caplog.text
        caplog.clear()
        scaled = sb.decompose(x, method=method, tol=0.01, scale="variable")
        assert np.hypot(*(relative_error(field[:, k], scaled[:, k]) for k in range(2))) / 2**0.5 == pytest.approx(
            scaled.error
        )
        assert scaled.error <= 0.01 and "salt" not in caplog.text
        caplog.clear()


def test_a_model_that_is_larger_than_its_data_says_so(caplog):
    for x, fit, cure in (
        (NOISY, {"tol": 1e-3}, "larger `tol`"),
        (random_tensor((90, 80, 70), 99), {"rank": 4}, "lower `rank`"),
    ):
        assert tucker(x, **fit).compression < 1 and f"A {cure}" in caplog.text


def test_indian_pines():
    assert tucker(np.load(shared_file("data/indian-pines.npy")), [30, 30, 10]).error < 0.048324  # TensorLy's: 0.048325


@pytest.mark.parametrize(
    ("x", "fit", "message"),
    [
        (sb.SparseTensor([[0], [0]], [1.0], (5000, 5000)), {"tol": 0.1}, "with `tol`, tucker fills in"),
        (from_dense(SMOOTH), {"missing": "nan"}, "applies to dense tensors"),
        (from_dense(SMOOTH), {"dtype": "float32"}, "float64 only"),
        (random_tensor((20,) * 6, 50), {}, "at most 4,194,304 cells, and 16 x 16 x 16 x 16 x 16 x 16 is 16,777,216"),
        (sb.SparseTensor([[0], [0]], [1.0], (2**50, 2)), {}, "GiB of memory"),
        (SMOOTH, {"rank": 3, "tol": 0.1}, "either `rank`"),
        (SMOOTH, {"rank": [1, 2]}, "each of the 4 modes; found 1,2"),
        (SMOOTH, {"rank": {(0,): 1}}, "one for each mode"),
        (SMOOTH, {"starts": 2}, "does not apply to the method tucker"),
        (SMOOTH, {"scale": 4}, "from 0 to 3"),
        (SMOOTH, {"init": random_model(SMOOTH.shape, 2)}, "must be a Tucker model"),
        (SMOOTH, {"init": random_tucker(SMOOTH.shape, [2] * 4), "method": "als"}, "must be a CP model"),
        (SMOOTH * 0, {}, "all zeros"),
        (np.array([[1, np.nan]]), {"scale": 0}, "must be finite"),
    ],
)
def test_bad_input_is_refused(x, fit, message):
    with pytest.raises(sb.ShmBridgeError, match=message):
        sb.decompose(x, **{"method": "tucker"} | fit)
