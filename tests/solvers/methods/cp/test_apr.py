import naive
import numpy as np
import pytest
from helpers import from_dense, random_model, random_tensor, two_box_tensor, very_sparse_counts

import shmbridge as sb


def total(model):
    return model.weights @ np.prod([factor.sum(axis=0) for factor in model.factors], axis=0)


def test_the_poisson_loss_alone_picks_apr_which_passes_the_peers_loss(flights):
    model = sb.decompose(flights, 16, loss="poisson", max_iters=10)
    assert model.report["method"] == "apr" and model.report["loss_is_exact"] and model.loss < -224_740
    assert model.loss == pytest.approx(naive.poisson_loss(flights, model), rel=1e-12)


def test_a_converged_model_meets_the_conditions_for_a_minimum():
    x = two_box_tensor()
    model = sb.decompose(x, 3, method="apr", tol=1e-9, max_iters=5000)
    assert model.stop_reason == "converged" and model.report["kkt_violation"] < 1e-9
    for mode, factor in enumerate(model.factors):
        ratios = naive.multiplicative_update(x, model, mode)[1]
        assert ratios.max() < 1 + 1e-6 and np.abs(factor * (1 - ratios)).max() < 1e-6


@pytest.mark.quality
def test_a_very_sparse_planted_model_is_recovered():
    x, truth = very_sparse_counts()
    model = min((sb.decompose(x, 3, method="apr", seed=seed) for seed in range(3)), key=lambda start: start.loss)
    assert model.stop_reason == "converged" and naive.match_score(model, truth) > 0.99


@pytest.mark.parametrize("zeros", [(0, 0), (0, slice(None)), (slice(None), 0)], ids=["entry", "row", "column"])
def test_factors_do_not_stay_at_zero(zeros):
    truth = random_model((9, 8, 7), 2)
    x, damaged = from_dense(100 * naive.full(truth)), truth.factors[1].copy()
    damaged[zeros] = 0
    guess = sb.Model(truth.weights, [truth.factors[0], damaged, truth.factors[2]])
    model = sb.decompose(x, init=guess, method="apr", tol=1e-8, max_iters=5000)
    assert model.stop_reason == "converged" and naive.fit(x, model) > 0.9999


def test_a_fit_resumes_where_a_model_left_off(flights):
    first = sb.decompose(flights, 16, method="apr", max_iters=30)
    assert sb.decompose(flights, method="apr", init=first, max_iters=1).loss < first.loss


def test_a_guess_keeps_its_meaning_or_is_clipped(caplog):
    x, guess = two_box_tensor(), random_model((8, 6, 7), 3)
    a, b, c = guess.factors
    same = guess, sb.Model(-guess.weights, [a, -b, c]), sb.Model(guess.weights * 1e200, [a * 1e-300, b, c])
    assert np.ptp([sb.decompose(x, init=init, method="apr", max_iters=1).loss for init in same]) < 1e-9
    assert "clipped" not in caplog.text
    with pytest.raises(sb.InputError, match="cannot move"):
        sb.decompose(x, init=sb.Model(guess.weights, [a, -b, c]), method="apr")
    assert "clipped" in caplog.text


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_scale_of_the_values_does_not_matter(size):
    x = two_box_tensor()
    tensors = x, sb.SparseTensor(x.coords, x.values * size, x.shape)
    plain, scaled = (sb.decompose(each, 3, method="apr", max_iters=5) for each in tensors)
    np.testing.assert_allclose(scaled.weights / size, plain.weights, rtol=1e-9)
    assert scaled.loss == pytest.approx(naive.poisson_loss(tensors[1], scaled), rel=1e-12)


def test_a_model_far_below_the_losss_epsilon_keeps_its_mass():
    x = random_tensor((1605, 4198, 1631, 4209, 868131), 5000, values=np.ones)
    model = sb.decompose(x, 3, method="apr", max_iters=5)
    assert total(model) == pytest.approx(5000)


def test_one_mode_and_stored_zeros():
    x = sb.SparseTensor([[0, 2, 3]], [4, 0, 1], (5,))
    np.testing.assert_allclose(naive.full(sb.decompose(x, 2, method="apr")), [4, 0, 0, 1, 0])


def test_a_start_from_als_which_leaves_rows_near_zero_loses_none():
    x = random_tensor((2000,) * 3, 2000, values=np.ones)
    model = sb.decompose(x, init=sb.decompose(x, 3), method="apr")
    assert total(model) == pytest.approx(x.nnz) and naive.predict(model.factors, x.coords).all()


def test_float32_keeps_a_rare_slice():
    coords = np.hstack([np.random.default_rng(0).integers(10, size=(5, 20_000)), np.full((5, 1), 10)])
    x = sb.SparseTensor(coords, np.append(np.full(20_000, 1e5), 1))
    model = sb.decompose(x, 3, method="apr", dtype="float32", max_iters=20)
    others = np.prod([factor.sum(axis=0) for factor in model.factors[1:]], axis=0)
    assert model.factors[0][10] @ (model.weights * others) == pytest.approx(1, rel=0.05)
