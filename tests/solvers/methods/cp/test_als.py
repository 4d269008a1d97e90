import naive
import numpy as np
import pytest
from helpers import from_dense, random_model, random_tensor

import shmbridge as sb


@pytest.mark.quality
def test_five_iterations_give_pyttbs_fit(flights):
    import pyttb

    guess = random_model(flights.shape, 16)
    theirs = pyttb.sptensor(flights.coords.T.astype(int), flights.values[:, None].copy(), flights.shape)
    start = pyttb.ktensor([factor.copy() for factor in guess.factors])
    *_, report = pyttb.cp_als(theirs, 16, init=start, maxiters=5, stoptol=0, printitn=0)
    assert sb.decompose(flights, init=guess, method="als", max_iters=5, tol=0).fit == pytest.approx(
        report["fit"], abs=1e-8
    )


@pytest.mark.parametrize(
    ("shape", "rank"), [((9,), 1), ((9, 7), 3), ((9, 1, 7), 3), ((2, 3) * 4, 3), ((40, 900, 30), 3), ((30, 25, 20), 70)]
)
def test_any_order_and_rank_match_the_naive_solver(shape, rank):
    x, guess = random_tensor(shape, 400), random_model(shape, rank)  # the long mode has empty slices
    model = sb.decompose(x, init=guess, method="als", max_iters=3, tol=0)
    expected = sb.Model(np.ones(rank), naive.als(x, guess.factors, 3))
    np.testing.assert_allclose(naive.full(model), naive.full(expected), atol=1e-7)
    assert model.fit == pytest.approx(naive.fit(x, model), abs=1e-7)


def test_the_model_is_normalised_sorted_and_read_only(flights):
    model = sb.decompose(flights, 16, max_iters=3)
    assert np.allclose([np.linalg.norm(factor, axis=0) for factor in model.factors], 1)
    assert (np.diff(model.weights) <= 0).all() and not model.factors[0].flags.writeable


def test_a_seed_repeats_and_inputs_are_unchanged(flights):
    guess = random_model(flights.shape, 16)
    before = [array.copy() for array in (flights.values, flights.coords, *guess.factors)]
    sb.decompose(flights, init=guess, max_iters=2)
    assert all(map(np.array_equal, before, (flights.values, flights.coords, *guess.factors)))
    a, b, c = (sb.decompose(flights, 16, seed=seed, max_iters=3, threads=2) for seed in (5, 5, 6))
    assert all(map(np.array_equal, a.factors, b.factors)) and a.fit != c.fit


@pytest.mark.quality
def test_it_converges_on_a_planted_model():
    random = np.random.default_rng(0)
    truth = sb.Model([3, 2, 1], [random.normal(size=(length, 3)) for length in (12, 11, 10)])
    starts = (
        sb.decompose(naive.full(truth), 3, method="als", seed=seed) for seed in range(5)
    )  # some find local minima
    model = max(starts, key=lambda start: start.fit)
    assert model.stop_reason == "converged" and naive.match_score(model, truth) > 0.999
    assert (np.diff([entry["fit"] for entry in model.history]) > -1e-7).all()


def test_tol_zero_runs_every_iteration():
    model = sb.decompose(from_dense(np.ones((3, 3, 3))), 1, tol=0, max_iters=9)
    assert (len(model.history), model.stop_reason) == (9, "max_iters")


def test_a_very_sparse_fit_is_not_stopped_by_its_slow_start():
    model = sb.decompose(random_tensor((20_000,) * 3, 3000), 3, method="als")
    assert model.history[0]["fit"] < 1e-5 and model.fit > 1e-3


@pytest.mark.parametrize(
    ("array", "rank"),
    [(np.ones((3, 3, 3)), 2), (np.random.default_rng(0).random((2, 3, 2)), 16), (np.arange(6.0).reshape(2, 3), 4)],
)
@pytest.mark.parametrize("method", ["als", "auto"])
def test_singular_systems(array, rank, method):
    x = from_dense(array)
    model = sb.decompose(x, rank, method=method, tol=0, max_iters=50)
    assert model.fit == pytest.approx(1, abs=1e-6) and naive.fit(x, model) == pytest.approx(1, abs=1e-6)


@pytest.mark.quality
def test_float32_stays_true_where_the_rank_is_above_the_datas():
    x = from_dense(naive.full(random_model((20, 20, 20), 2)))
    for seed in range(4):
        model = sb.decompose(x, 16, dtype="float32", seed=seed)
        assert naive.fit(x, model) > 0.999 and model.fit == pytest.approx(naive.fit(x, model), abs=1e-3)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_scale_of_the_values_does_not_matter(size):
    x = random_tensor((9, 8, 7), 200)
    plain, scaled = (sb.decompose(sb.SparseTensor(x.coords, x.values * s), 3, max_iters=5) for s in (1, size))
    assert scaled.fit == pytest.approx(plain.fit, abs=1e-12)
    np.testing.assert_allclose(scaled.weights / size, plain.weights, rtol=1e-9)


def test_an_all_zero_tensor_is_refused():
    for x in sb.SparseTensor([[0], [1], [1]], [0]), sb.SparseTensor(np.empty((3, 0), int), [], (2, 2, 2)):
        with pytest.raises(sb.InputError, match="all zeros"):
            sb.decompose(x, 1)


@pytest.mark.parametrize("method", ["als", "apr", "gcp"])
def test_a_model_too_large_for_memory_is_refused(method):
    with pytest.raises(sb.InputError, match=r"rank-1000 model of a 3000000000 x 2 tensor needs .* GiB"):
        sb.decompose(sb.SparseTensor([[2_999_999_999], [1]], [1]), 1000, method=method)
