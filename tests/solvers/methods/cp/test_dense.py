import tracemalloc

import naive
import numpy as np
import pytest
import tensorly
from helpers import from_dense, planted, random_model, relative_error, shared_file

import shmbridge as sb
from shmbridge.kernels.cpu.dense import dimension_tree
from shmbridge.kernels.runtime import threads

FEW = {"max_iters": 3, "tol": 0}
COUNTS = np.random.default_rng(0).poisson(3 * naive.full(planted((9, 8, 7), 3, draw="sparse")))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 1)
    monkeypatch.setattr(dimension_tree, "LONG_TILE", 5)
    monkeypatch.setattr(dimension_tree, "CACHED_CELLS", 64)
    monkeypatch.setattr(dimension_tree, "SMALL_PRODUCT", 120)


@pytest.mark.parametrize("shape", [(7,), (6, 5), (9, 4, 5), (3, 4, 20), (5, 1, 6), (4, 3, 5, 4), (3, 2, 3, 2, 3, 4)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [1, 3])
def test_als_matches_the_naive_twin(shape, order, count, small_tiles):
    array, guess = np.random.default_rng(0).normal(size=shape).copy(order), planted(shape, min(len(shape), 3))
    model = sb.decompose(array, init=guess, method="als", threads=count, **FEW)
    expected = sb.Model(guess.weights, naive.als(from_dense(array), guess.factors, 3))
    np.testing.assert_allclose(naive.full(model), naive.full(expected), atol=1e-9)
    assert model.fit == pytest.approx(naive.fit(array, model), abs=1e-7) and model.report["kind"] == "dense"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("count", [1, 3])
def test_apr_matches_the_sparse_one(order, count, small_tiles):
    dense, sparse = (
        sb.decompose(x, init=random_model(COUNTS.shape, 3), loss="poisson", threads=count, **FEW)
        for x in (COUNTS.copy(order), from_dense(COUNTS))
    )
    np.testing.assert_allclose(naive.full(dense), naive.full(sparse), atol=1e-9)
    assert dense.loss == pytest.approx(naive.poisson_loss(COUNTS, dense))


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda a, kind=kind: a.astype(kind) for kind in ("u2", "i1", ">f8", "f4", "f2", "g")),
        lambda a: np.repeat(a, 2, axis=1).astype(float)[:, ::2],
        lambda a: a * 1e200,
        lambda a: a * 1e-200,
    ],
)
def test_any_type_layout_and_scale_gives_the_same_fit(convert, small_tiles):
    before = (array := convert(COUNTS)).copy()
    for method, rounding in ("als", 1e-12), ("auto", 1e-9):
        found, expected = (sb.decompose(x, 3, method=method, **FEW).fit for x in (array, COUNTS * 1.0))
        assert found == pytest.approx(expected, abs=rounding)
    assert np.array_equal(array, before)


def test_float32():
    single, double = (sb.decompose(COUNTS, 3, method="als", dtype=dtype, **FEW).fit for dtype in ("float32", "float64"))
    assert single == pytest.approx(double, abs=1e-4) and single != double


def test_aminoacid_converges_and_follows_tensorly():
    array = np.load(shared_file("data/aminoacid.npy"))
    model = sb.decompose(array, 3)
    assert model.stop_reason == "converged" and model.fit == pytest.approx(0.97495, abs=1e-5)
    guess = random_model(array.shape, 3)
    for count in 1, 2, 10:
        theirs = tensorly.decomposition.parafac(array, 3, n_iter_max=count, init=sb.to_tensorly(guess), tol=0)
        ours = sb.decompose(array, init=guess, method="als", max_iters=count, tol=0)
        assert relative_error(tensorly.cp_to_tensor(theirs), naive.full(ours)) < 1e-9


@pytest.mark.parametrize("sampler", ["weighted", "semi-stratified"])
def test_gcp_nears_the_exact_minimum(sampler):
    model = sb.decompose(np.asfortranarray(COUNTS), 3, loss="poisson", sampler=sampler, max_iters=6)
    assert model.loss == pytest.approx(naive.poisson_loss(COUNTS, model)) and model.report["loss_is_exact"]
    assert model.loss == pytest.approx(sb.decompose(COUNTS, init=model, loss="poisson").loss, rel=2e-3)


@pytest.mark.parametrize("fit", [{"method": "als"}, {"method": "als", "nonneg": True}, {"method": "apr"}])
def test_unknown_cells_count_as_in_a_sparse_tensor(fit):
    unknown = np.random.default_rng(1).random(COUNTS.shape) < 0.2
    holed, fit = np.where(unknown, np.nan, COUNTS), {"rank": 3} | FEW | fit
    expected = naive.full(sb.decompose(from_dense(COUNTS), missing=unknown, **fit))
    for missing in "nan", unknown:
        np.testing.assert_allclose(naive.full(sb.decompose(holed, missing=missing, **fit)), expected, atol=1e-8)


@pytest.mark.parametrize("rank", [2, [1, 2]])
def test_nan_and_marks_together_count_each_cell_once(rank):
    is_nan, is_marked = np.random.default_rng(1).random((2, *COUNTS.shape)) < 0.2
    holed, both = np.asfortranarray(np.where(is_nan, np.nan, COUNTS)), sb.Missing(np.nonzero(is_marked), nan=True)
    expected = sb.decompose(COUNTS, rank, missing=is_nan | is_marked, **FEW)
    np.testing.assert_allclose(
        naive.full(sb.decompose(holed, rank, missing=both, **FEW)), naive.full(expected), atol=1e-8
    )


def test_nan_costs_little_more_than_one_copy():
    array = np.random.default_rng(0).random((150, 150, 150))
    array[array < 0.5] = np.nan
    sb.decompose(array[:5, :5, :5], 2, missing="nan", max_iters=1)  # loads the kernels
    tracemalloc.start()
    sb.decompose(array, 2, missing="nan", max_iters=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * array.nbytes


def test_a_mask_is_never_dropped():
    for make in sb.as_tensor, sb.DenseTensor:
        x = make(np.ma.masked_equal([[1, -999]], -999))
        assert x.nan_is_missing and np.array_equal(x.array, [[1, np.nan]], equal_nan=True)


@pytest.mark.quality
def test_starts_and_sweeps_find_a_planted_model():
    truth = planted((20, 15, 12), 3)
    model = sb.decompose(naive.full(truth) + np.random.default_rng(0).normal(size=truth.shape) / 10, [2, 3, 4])
    assert model.rank == 3 and naive.match_score(model, truth) > 0.99 and len(model.report["starts"]) == 3


def test_gcp_leaves_unknown_cells_out_of_its_loss_and_its_domain():
    array = naive.full(random_model((9, 8, 7), 2))
    holed = np.where(np.random.default_rng(1).random(array.shape) < 0.2, np.nan, array)
    model = sb.decompose(holed, 3, loss="gamma", missing="nan", max_iters=4)
    rebuilt = naive.full(model) + 1e-10
    assert model.loss == pytest.approx(np.nansum(holed / rebuilt + np.log(rebuilt)))
    assert relative_error(array, rebuilt) < 0.05


@pytest.mark.parametrize(
    ("array", "fit", "message"),
    [
        (np.array([[1, 2], [np.nan, 4]]), {}, r"found nan at \(1, 0\).*missing='nan'"),
        (np.asfortranarray([[1, -2], [3, 4]]), {"loss": "poisson"}, r"at least 0, found -2 at \(0, 1\)"),
        (np.array([[1, np.inf]]), {"missing": "nan"}, "must be finite"),
        (np.zeros((2, 2)), {}, "all zeros"),
        (np.ones((2, 0)), {}, "mode lengths"),
        (np.ones((2, 2), complex), {}, "real numbers"),
        (np.ones((2, 2)), {"missing": "unlisted"}, "lists every cell"),
        (from_dense(np.ones((2, 2))), {"missing": "nan"}, "applies to dense"),
    ],
)
def test_bad_input_is_refused(array, fit, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(array, 1, **fit)
