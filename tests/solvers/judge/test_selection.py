import naive
import numpy as np
import pytest
from helpers import from_dense, listed, planted, random_model, random_tensor, shared_file, solver_of

import shmbridge as sb
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.tensor.missing import HALVES, TRAINING, Fold, Marked, Mask

SHAPE = 30, 25, 20


def test_the_best_start_is_kept_and_compared_with_the_others():
    x = random_tensor((12, 10, 8), 300)
    each = [sb.decompose(x, 3, seed=seed) for seed in range(5, 9)]
    model, best = sb.decompose(x, 3, seed=5, starts=4), max(each, key=lambda model: model.fit)
    assert np.array_equal(naive.full(model), naive.full(best)) and model.report["seed"] == best.report["seed"]
    scores = [naive.match_score(best, other) for other in each]
    assert [start["match"] for start in model.report["starts"]] == pytest.approx(scores)
    fits = [other.fit for other in each]  # from the last pass, which rounds otherwise than the solver
    assert [start["fit"] for start in model.report["starts"]] == pytest.approx(fits, rel=1e-14)
    assert model.report["agreement"] == pytest.approx((sum(scores) - 1) / 3) and model.report["agreement"] < 0.9
    assert np.mean(model.report["component_agreement"]) == pytest.approx(model.report["agreement"])


def test_starts_agree_on_a_planted_model():
    assert sb.decompose(from_dense(naive.full(planted(SHAPE, 3))), 3, starts=3).report["agreement"] > 0.99


@pytest.mark.parametrize("case", ["exact", "noisy", "counts", "completion"])
@pytest.mark.quality
def test_a_sweep_finds_a_planted_rank(case):
    random, fit = np.random.default_rng(1), {}
    array = naive.full(planted(SHAPE, 3, draw="sparse" if case == "counts" else "normal"))
    if case == "counts":
        array, fit = random.poisson(3 * array).astype(float), {"loss": "poisson"}
    elif case != "exact":
        array += random.normal(size=SHAPE) / 2
    x = from_dense(array)
    if case == "completion":
        x, fit = listed(array, random.random(SHAPE) < 0.4), {"missing": "unlisted"}
    model = sb.decompose(x, [4, 1, 3, 2], **fit)
    sweep = model.report["sweep"]
    assert (model.rank, sweep["best"], sweep["still_improving"]) == (3, 3, False)
    assert (sweep["reliable"], sweep["saved"]) == (3, "best" if case == "completion" else "reliable")
    assert [entry["rank"] for entry in sweep["ranks"]] == [1, 2, 3, 4] and model.report["nnz"] == x.nnz
    assert naive.match_score(model, sb.decompose(x, 3, starts=3, **fit)) > 0.99  # it was fitted to every cell
    assert sb.decompose(x, "1,2", starts=1, **fit).report["sweep"]["still_improving"]


@pytest.mark.quality
def test_a_weak_component_counts_beside_a_large_constant_in_the_loss():
    rates = naive.full(sb.Model([1e4, 1e4, 1e3], random_model((20, 16, 12), 3).factors))
    assert sb.decompose(np.random.default_rng(0).poisson(rates), [2, 3], loss="poisson").rank == 3


@pytest.mark.parametrize("shape", [(4, 3, 2), (3, 3, 3)])
@pytest.mark.quality
def test_small_tensors_have_cells_to_hold_out(shape):
    assert all(sb.decompose(np.ones(shape), [1, 2], seed=seed, starts=1).rank == 1 for seed in range(8))


def test_a_sweep_needs_entries_to_hold_out():
    with pytest.raises(sb.InputError, match="too few entries"):
        sb.decompose(sb.SparseTensor([[0], [0]], [1]), [1, 2])


@pytest.mark.quality
def test_three_chemicals_are_reliable_though_more_components_predict_better():
    model = sb.decompose(np.load(shared_file("data/aminoacid.npy")), [2, 3, 4], starts=1)
    assert (model.rank, model.report["sweep"]["reliable"], model.report["sweep"]["best"]) == (3, 3, 4)
    two, three, four = model.report["sweep"]["ranks"]
    assert four["halves"] is None  # since its spare component rules it out
    assert three["halves"] > 0.99
    assert two["halves"] is None  # since a higher rank is reliable


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.quality
def test_a_baseline_is_one_more_component(noise):
    data = 2000 + naive.full(planted(SHAPE, 3)) + noise * np.random.default_rng(0).normal(size=SHAPE)
    model = sb.decompose(data, [1, 3, 4, 5], starts=1)
    assert model.rank == model.report["sweep"]["best"] == 4


@pytest.mark.parametrize("draw", ["normal", "sparse"])
@pytest.mark.quality
def test_a_matrix_has_no_reliable_components_since_they_can_be_rotated(draw):
    model = sb.decompose(naive.full(planted((60, 50), 4, draw=draw)), [1, 4, 5], starts=1)
    sweep = model.report["sweep"]
    assert (model.rank, sweep["reliable"], sweep["saved"]) == (4, None, "best")


@pytest.mark.quality
def test_low_core_consistency_does_not_veto_components_that_explain_much():
    """The rank is as high as three modes are long, so noise alone makes the core far from diagonal."""
    random = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr,lr->ijkl", *(random.random((length, 6)) ** 3 for length in (200, 6, 6, 6)))
    model = sb.decompose(truth / truth.std() + 0.3 * random.normal(size=truth.shape), [2, 4, 6], nonneg=True)
    assert model.rank == 6
    assert model.diagnostics.core_consistency < 50
    assert "core" not in repr(model.diagnostics)


@pytest.mark.quality
def test_trial_fits_of_counts_wait_for_their_prior(flights):
    """They settle while it is still next to nothing, and would then differ by their noise."""
    ranks = sb.decompose(flights, [3, 4], loss="poisson").report["sweep"]["ranks"]
    assert ranks[-1]["halves"] > 0.95


@pytest.mark.quality
def test_a_rank_is_judged_alike_in_any_list():
    x = np.load(shared_file("data/grape-hplc.npy"))
    assert [sb.decompose(x, ranks, nonneg=True).rank for ranks in ([3, 6], [2, 3, 6])] == [6, 6]


@pytest.mark.quality
def test_a_sweep_sees_that_higher_ranks_predict_kinship_better():
    model = sb.decompose(sb.read(shared_file("data/kinship.tns.gz")), [8, 20], loss="poisson", starts=1)
    assert model.report["sweep"]["best"] == 20


@pytest.mark.quality
def test_nearly_parallel_components_are_reliable_though_core_consistency_fails():
    kinetic = pytest.importorskip("tensorly.datasets").load_kinetic()
    x = np.where(kinetic.missing_values_position, np.nan, kinetic.tensor)[:, :, :, ::5]
    sweep = sb.decompose(x, [3, 4], missing="nan", starts=1, max_iters=200).report["sweep"]
    assert sweep["reliable"] == 4 and all(entry["core_consistency"] < 0 for entry in sweep["ranks"])


@pytest.mark.quality
def test_a_gain_within_the_noise_does_not_win():
    random = np.random.default_rng(0)
    noise = [sb.decompose(5 + random.normal(size=SHAPE), [1, 2, 3], seed=seed, starts=1) for seed in range(3)]
    assert [model.report["sweep"]["best"] for model in noise] == [1, 1, 1]


@pytest.mark.quality
def test_a_spare_component_that_only_the_prior_holds_up_is_not_reliable():
    for seed in range(3):
        random = np.random.default_rng(seed)
        rates = 3 * np.einsum("ir,jr,kr->ijk", *(random.gamma(0.5, size=(n, 2)) for n in (20, 15, 10)))
        ranks = sb.decompose(random.poisson(rates), [2, 3], loss="poisson").report["sweep"]["ranks"]
        assert [(entry["halves"] or 0) >= 0.8 for entry in ranks] == [True, False]


@pytest.mark.parametrize("rank", [2, 4])
@pytest.mark.quality
def test_a_guess_beside_a_list_of_ranks_starts_only_the_last_fit(rank):
    data = naive.full(planted(SHAPE, 2)) + np.random.default_rng(0).normal(size=SHAPE) / 10
    plain = sb.decompose(data, [1, 2, 4], starts=1)
    resumed = sb.decompose(data, [1, 2, 4], starts=1, init=sb.decompose(data, rank, max_iters=3))
    assert resumed.report["sweep"] == plain.report["sweep"] and resumed.fit == pytest.approx(plain.fit)
    with pytest.raises(sb.InputError, match="has rank 2, but rank"):
        sb.decompose(data, [1, 3], init=plain)


@pytest.mark.parametrize("totals", [TRAINING, HALVES[0]])
def test_gauss_newton_finds_the_minimum_of_a_fold(totals):
    data = naive.full(planted(SHAPE, 3)) + np.random.default_rng(0).normal(size=SHAPE) / 10
    fold = Fold(0, totals)
    whole = DistributedTensor.alone(sb.DenseTensor(data))
    tensor = masked(whole, Mask(Marked(sb.Missing(), SHAPE), False, fold))
    with solver_of(tensor, None, rank=3, prior="none") as solver:
        list(solver.iterations())
        assert solver.report_entries["method"] == "gauss-newton"
        model = solver.model().gathered()
    by_als = sb.decompose(data, init=model, missing=~fold.contains(np.indices(SHAPE)), prior="none", tol=1e-9)
    assert naive.match_score(model, by_als) > 0.999
    assert solver.figures["fit"] == pytest.approx(by_als.fit, abs=1e-6)


@pytest.mark.quality
def test_the_fits_of_each_rank_are_compared_with_each_other():
    data = naive.full(planted(SHAPE, 3)) + np.random.default_rng(0).normal(size=SHAPE) / 10
    model = sb.decompose(data, [3, 4])
    assert model.report["sweep"]["ranks"][0]["agreement"] > 0.99
    assert model.report["sweep"]["ranks"][1]["agreement"] is not None
    assert len(model.report["starts"]) == 3


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.quality
def test_a_spare_component_is_noticed_though_its_trial_ended_early(seed):
    x = np.load(shared_file("data/aminoacid.npy")).astype(float)
    is_scatter = abs(np.arange(250, 451)[:, None] - np.arange(240, 301)) <= 10
    x[:, is_scatter] = np.nan
    assert sb.decompose(x, [3, 4], nonneg=True, missing="nan", seed=seed).rank == 3


@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.quality
def test_components_that_fit_peaks_of_noise_do_not_run_wild_in_held_out_cells(nonneg):
    random = np.random.default_rng(0)
    signal = naive.full(sb.Model(np.ones(4), [random.gamma(0.5, size=(length, 4)) for length in (12, 150, 10, 10)]))
    model = sb.decompose(signal * random.gamma(10, 0.1, signal.shape), [4, 6, 8], nonneg=nonneg)
    assert min(score["held_out_explained"] for score in model.report["sweep"]["ranks"]) > 0.3
