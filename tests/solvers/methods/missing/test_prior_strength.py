"""The prior guards the hidden cells, and does not cost a model that the data support."""

import numpy as np
import pytest
from helpers import from_dense, listed, served, shared_file

import shmbridge as sb

SHAPE = 40, 30, 20
EPOCHS = {"epoch_iters": 200, "max_iters": 40}


def rates(shape=SHAPE, rank=3, seed=0):
    random = np.random.default_rng(seed)
    return np.einsum("ir,jr,kr->ijk", *(random.gamma(1, 1, (length, rank)) for length in shape))


def one_cell(shape):
    hole = np.zeros(shape, bool)
    hole[0, 0, 0] = True
    return hole


def many_small_blocks():
    """Return binary data with 24 components of about 40 ones each, which a prior that begins strong flattens."""
    random = np.random.default_rng(0)
    x = np.zeros((40, 12, 40))
    for block in range(24):
        x[np.ix_(random.choice(40, 7, replace=False), [block % 12], random.choice(40, 7, replace=False))] = 1
    return x * (random.random(x.shape) < 0.8)


@pytest.mark.parametrize(
    "fit", [{}, {"nonneg": True}, {"constraints": {1: "nonneg"}}, {"method": "als"}, {"loss": "poisson"}]
)
@pytest.mark.quality
def test_the_fit_goes_to_the_complete_fit_as_the_missing_share_goes_to_zero(fit):
    random = np.random.default_rng(1)
    x = random.poisson(rates() / 10)
    fit = fit | {"tol": 1e-7}  # or the two would also differ by what the noise makes insignificant
    complete, draws = sb.decompose(x, 3, **fit), random.random(SHAPE)
    distances = []
    for hidden in draws < 0.05, draws < 0.001, one_cell(SHAPE):
        model = sb.decompose(x, 3, missing=hidden, **fit)
        distances.append(np.linalg.norm(model[...] - complete[...]) / np.linalg.norm(complete[...]))
    assert distances == sorted(distances, reverse=True)
    assert distances[-1] < 0.005


@pytest.mark.parametrize("loss", ["bernoulli-odds", "huber:1"])
@pytest.mark.quality
def test_one_missing_cell_costs_other_losses_nothing(loss):
    x = from_dense(many_small_blocks())
    complete, model = (sb.decompose(x, 12, loss=loss, missing=hole, **EPOCHS) for hole in (None, one_cell(x.shape)))
    assert model.report["explained"] > 0.95 * complete.report["explained"]


@pytest.mark.parametrize("fit", [{"loss": "poisson"}, {"method": "apr"}, {"loss": "bernoulli-odds", **EPOCHS}])
@pytest.mark.quality
def test_many_small_components_survive_the_whole_prior(fit):
    x = many_small_blocks()
    hidden = np.random.default_rng(1).random(x.shape) < 0.1
    learned, plain = (sb.decompose(from_dense(x), 24, missing=hidden, prior=p, **fit) for p in ("learned", "none"))
    assert np.count_nonzero(learned.weights) >= 20
    errors = [np.square(model.predict(np.nonzero(hidden)) - x[hidden]).mean() for model in (learned, plain)]
    assert errors[0] < 1.3 * errors[1]


@pytest.mark.quality
def test_one_missing_cell_leaves_kinship_its_components():
    x = sb.read(shared_file("data/kinship.tns.gz"))
    model = sb.decompose(x, 20, loss="poisson", missing=one_cell(x.shape))
    assert model.weights.all()
    assert model.report["explained"] > 0.5


@pytest.mark.parametrize("fit", [{}, {"constraints": {1: "nonneg"}}])
@pytest.mark.quality
def test_a_slice_that_is_largely_missing_gets_the_whole_prior_among_many_whole_ones(fit):
    random = np.random.default_rng(0)
    truth = rates((2000, 6, 5), 4)
    x = truth + 2 * random.normal(size=truth.shape)
    hidden = np.zeros(x.shape, bool)
    hidden[:10] = random.random((10, 6, 5)) < 0.85
    learned, plain = (
        sb.decompose(x, 4, missing=hidden, prior=prior, max_iters=60, **fit) for prior in ("learned", "none")
    )
    errors = [(model[...] - truth)[hidden].std() for model in (learned, plain)]
    assert errors[0] < 0.7 * errors[1]


def test_one_missing_cell_does_not_cost_a_small_component():
    random = np.random.default_rng(0)
    x = np.zeros((21, 13, 11))
    x[:20, :12, :10] = random.poisson(30 * rates((20, 12, 10), 2) * random.gamma(2, 0.5, (20, 12, 10)))
    x[20, 12, 10] = 100
    large = sb.decompose(x, 2, loss="poisson")
    factors = [np.column_stack([factor, np.eye(len(factor))[-1]]) for factor in large.factors]
    model = sb.decompose(x, init=sb.Model([*large.weights, 100], factors), loss="poisson", missing=one_cell(x.shape))
    assert model[20, 12, 10] == pytest.approx(100, rel=0.1)


@pytest.mark.quality
def test_components_that_differ_little_from_a_large_common_one_stay_apart():
    random = np.random.default_rng(0)
    truth = 100 * np.einsum("ir,jr,kr->ijk", *(random.uniform(0.5, 1.5, (length, 6)) for length in (30, 16, 12)))
    x = random.poisson(truth)
    hidden = random.random(x.shape) < 0.1
    learned, plain = (
        sb.decompose(x, 6, loss="poisson", missing=hidden, prior=p, max_iters=500) for p in ("learned", "none")
    )
    assert (learned[...] - x)[hidden].std() < 1.03 * (plain[...] - x)[hidden].std()


@pytest.mark.quality
def test_components_that_truly_peak_on_a_hidden_diagonal_are_not_held_down():
    random = np.random.default_rng(0)
    origins, preferences = random.gamma(0.3, 1, (2, 30, 3))
    truth = 30 * np.einsum("ir,jr,kr->ijk", origins, origins * preferences, random.gamma(2, 1, (20, 3)))
    hidden = np.broadcast_to(np.eye(30, dtype=bool)[..., None], truth.shape).copy()
    model = sb.decompose(random.poisson(truth), 8, loss="poisson", missing=hidden, max_iters=600)
    assert model[...][hidden].sum() == pytest.approx(truth[hidden].sum(), rel=0.04)


def test_a_dozen_counts_settle_at_their_sum():
    random = np.random.default_rng(1)
    x = random.poisson(0.003 * np.einsum("ir,jr,kr->ijk", *(random.gamma(0.5, 1, (n, 2)) for n in SHAPE)))
    hidden = random.random(SHAPE) < 0.1
    model = sb.decompose(x, 2, loss="poisson", missing=hidden)
    assert model.stop_reason == "converged"
    assert model[...][~hidden].sum() == pytest.approx(x[~hidden].sum(), rel=0.05)


def test_the_prior_finds_a_signal_on_a_large_baseline():
    random = np.random.default_rng(0)
    x = rates((20, 12, 10), 2) + 0.05 * random.normal(size=(20, 12, 10))
    hidden = random.random(x.shape) < 0.1
    model = sb.decompose(x + 1e7, 3, missing=hidden)
    assert (model[...] - 1e7 - x)[hidden].std() < 0.07


@pytest.mark.parametrize("prior", ["learned", "none"])
@pytest.mark.quality
def test_counts_over_many_orders_of_magnitude_leave_their_poisson_start(prior):
    """No model of the right rank can do much better than the true one, and the Poisson fit does far worse."""
    random = np.random.default_rng(0)
    means = np.einsum("ir,jr,kr->ijk", *(random.lognormal(0, 2, (length, 2)) for length in (20, 30, 10))) / 20
    x = random.negative_binomial(1, 1 / (1 + means))
    seen = random.random(x.shape) < 0.8
    model = sb.decompose(x, 2, loss="negative-binomial:1", missing=~seen, prior=prior, max_iters=30)
    true_loss = ((1 + x) * np.log1p(means) - x * np.log(means))[seen].sum()
    assert model.loss < true_loss


@pytest.mark.quality
def test_the_negative_binomial_leaves_its_poisson_start_on_the_microbiome():
    x = np.load(shared_file("data/infant-microbiome.npy"))
    assert sb.decompose(x, 3, loss="negative-binomial:1", missing="nan", max_iters=75, epoch_iters=100).loss < 600_000


def test_procs_agree_on_a_prior_that_is_weak_in_most_rows(processes):
    x = np.random.default_rng(0).poisson(3 * rates()) + 1.0
    hidden = np.zeros(SHAPE, bool)
    hidden[3, 5:8] = True
    few = {"rank": 3, "missing": "unlisted", "max_iters": 12, "tol": 0}
    with served(processes, 2) as fit:
        for method in "als", "apr":
            model = fit(listed(x, ~hidden), {"parts": 2}, method=method, **few)
            np.testing.assert_allclose(model[...], sb.decompose(listed(x, ~hidden), method=method, **few)[...], 1e-6)
        model = fit(listed(x, ~hidden), {"parts": 2}, method="gcp", loss="poisson", epoch_iters=300, **few)
        assert (model[...] - x)[hidden].std() < 1.2 * (3 * rates() - x)[hidden].std()
