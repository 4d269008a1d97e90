"""What the learned prior predicts, and how sure it says it is."""

import naive
import numpy as np
import pytest
from helpers import from_dense, listed, planted, random_model, random_tensor, served

import shmbridge as sb

SHAPE = 40, 30, 20
SIGNED, RATES = naive.full(planted(SHAPE, 3)), 10 * naive.full(planted(SHAPE, 3, draw="sparse"))
FEW = np.random.default_rng(1).random(SHAPE) < 0.12
HIDDEN = np.nonzero(~FEW)
GCP = {"epoch_iters": 200, "max_iters": 60}


def drawn(kind):
    random = np.random.default_rng(2)
    if kind == "normal":
        return SIGNED, SIGNED + random.normal(size=SHAPE)
    if kind == "gamma":
        return RATES + 1, (RATES + 1) * random.gamma(8, 1 / 8, SHAPE)
    return (
        (RATES, RATES + 3 * random.normal(size=SHAPE)) if kind == "nonneg" else (RATES + 5, random.poisson(RATES + 5.0))
    )


@pytest.mark.parametrize(
    ("kind", "fit"),
    [
        ("normal", {}),
        ("normal", {"method": "als"}),
        ("normal", {"dtype": "float32"}),
        ("normal", {"loss": "huber:2", **GCP}),
        ("nonneg", {"nonneg": True}),
        ("counts", {"loss": "poisson"}),
        ("gamma", {"loss": "gamma", **GCP}),
    ],
)
@pytest.mark.quality
def test_spare_components_do_no_harm_and_intervals_hold_their_share(kind, fit):
    truth, data = drawn(kind)
    learned, plain = (
        sb.decompose(listed(data, FEW), 8, missing="unlisted", prior=prior, **{"max_iters": 300} | fit)
        for prior in ("learned", "none")
    )
    errors = [np.abs(model.predict(HIDDEN) - truth[HIDDEN]).mean() for model in (learned, plain)]
    assert errors[0] < 0.7 * errors[1] and errors[0] < 0.5 * np.abs(data - truth).mean()
    value, lower, upper = learned.predict(HIDDEN, interval=0.9)
    assert np.array_equal(value, learned.predict(HIDDEN))
    assert 0.85 < ((lower <= data[HIDDEN]) & (data[HIDDEN] <= upper)).mean() < 0.95
    assert not fit.get("nonneg") or min(factor.min() for factor in learned.factors) >= 0


@pytest.mark.parametrize("hidden", [FEW, np.zeros(SHAPE, bool)])
@pytest.mark.parametrize(("level", "dispersion"), [(0.02, 1), (1, 1), (10, 1), (10, 3)])
@pytest.mark.quality
def test_the_noise_of_counts_is_measured_without_visiting_zeros(level, dispersion, hidden):
    random = np.random.default_rng(0)
    rates = level * RATES if dispersion == 1 else random.gamma(level * RATES / (dispersion - 1), dispersion - 1)
    counts = random.poisson(rates)
    for x in counts, from_dense(counts):
        model = sb.decompose(x, 5, loss="poisson", missing=hidden, max_iters=600)
        assert model.report["noise"] ** 2 == pytest.approx(dispersion, rel=0.2)
        _, lower, upper = model.predict(HIDDEN, interval=0.9)
        assert (upper - lower).mean() < 1.2 * 3.3 * np.sqrt(dispersion * level * RATES).mean() + 0.5


def test_components_that_the_data_do_not_support_fade():
    model = sb.decompose(listed(drawn("normal")[1], FEW), 8, missing="unlisted")
    assert model.weights[3] < model.weights[0] / 10 and model.weights[-1] == 0 and model.stop_reason == "converged"
    assert model.report["noise"] == pytest.approx(1, rel=0.05)


@pytest.mark.quality
def test_ratings_with_a_long_tail_beat_their_offsets():
    random, shape = np.random.default_rng(0), (150, 600)
    users, films = (random.normal(size=(length, 3)) for length in shape)
    offsets = 3.5 + 0.4 * (users[:, :1] + films[:, 0])
    truth = offsets + 0.4 * users[:, 1:] @ films[:, 1:].T
    rated = random.random(shape) < 20 / (20 + np.arange(600))
    model = sb.decompose(listed(truth + 0.6 * random.normal(size=shape), rated), missing="unlisted")
    assert (model[...] - truth)[~rated].std() < 0.8 * (offsets - truth).std()


@pytest.mark.parametrize(("shape", "fit"), [((11, 10), {"rank": 2}), ((20, 15, 10), {"loss": "poisson"})])
@pytest.mark.quality
def test_a_few_values_among_zeros_predict_nothing_wild(shape, fit):
    peaks = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        x = (random.poisson(3, shape) if "loss" in fit else random.normal(size=shape)) * (random.random(shape) < 0.1)
        model = sb.decompose(x, missing=random.random(shape) < 0.25, seed=seed, **fit)
        peaks.append(np.abs(model[...]).max() / np.abs(x).max())
    assert max(peaks) < 2


def test_lost_days_are_predicted_though_each_day_has_its_own_wobble():
    random, hours = np.random.default_rng(0), np.linspace(0, np.pi, 48)
    waves = np.sin(hours[:, None] * np.arange(1, 4))
    truth = naive.full(sb.Model([10, 3, 1], [1 + random.random((25, 3)), 1 + random.random((20, 3)), waves]))
    data = truth + random.normal(size=(25, 20, 6)) @ np.cos(np.arange(6)[:, None] * hours)
    lost = np.broadcast_to(random.random((25, 20, 1)) < 0.3, data.shape)
    model = sb.decompose(data, 8, missing=lost.copy())
    assert (model[...] - data)[lost].std() < 1.15 * (truth - data).std()


def test_a_component_of_counts_does_not_grow_in_a_hidden_fiber():
    """A busy origin and a busy destination, which one component could serve by a peak where they cross."""
    x = np.zeros((12, 12, 40))
    x[0], x[:, 0] = np.random.default_rng(0).poisson(40, (2, 12, 40))
    fit = {"loss": "poisson", "missing": sb.Box([(0, 1), (0, 1), (0, 40)]), "max_iters": 200}
    learned, plain = (sb.decompose(x, 2, prior=prior, **fit)[0, 0].mean() for prior in ("learned", "none"))
    assert learned == pytest.approx(80, rel=0.1) and plain > 10_000


@pytest.mark.quality
def test_plain_least_squares_never_loses_ground_where_rows_have_too_few_cells():
    x = random_tensor((200, 150, 4), 1500)
    model = sb.decompose(x, 16, missing="unlisted", prior="none", max_iters=30)
    error = np.linalg.norm(model.predict(x.coords) - x.values) / x.norm
    assert error < 1e-3 and np.abs(model.predict(np.indices((50, 50, 4)))).max() < 1e3


def test_a_weak_component_is_not_lost_beside_strong_ones():
    exact = 0
    for seed in range(10):
        truth = naive.full(sb.Model([1, 0.1, 0.01], planted((20, 15, 12), 3, seed).factors))
        model = sb.decompose(truth, 3, missing=np.random.default_rng(seed).random(truth.shape) > 0.4, seed=seed)
        exact += np.allclose(model[...], truth, atol=1e-4)
    assert exact >= 9  # about one start in twenty ends in another minimum; without redrawing, most do


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_prior_is_the_same_in_any_unit(loss, scale):
    fit = {"loss": loss, "missing": "unlisted", "max_iters": 15, "tol": 0}
    data = drawn("counts")[1] + 1 / 3  # These are whole in none of the units, since true counts get other bounds.
    ones, others = (sb.decompose(listed(data * unit, FEW), 3, **fit) for unit in (1, scale))
    np.testing.assert_allclose(
        np.divide(others.predict(HIDDEN, interval=0.8), scale), ones.predict(HIDDEN, interval=0.8), 1e-3
    )


@pytest.mark.parametrize("missing", ["unlisted", "nan"])
@pytest.mark.quality
def test_without_the_prior_it_is_plain_masked_least_squares(missing):
    data, guess, seen = drawn("normal")[1], random_model(SHAPE, 3), np.random.default_rng(0).random(SHAPE) < 0.5
    factors = [factor.copy() for factor in guess.factors]
    for mode in [0, 1, 2] * 3:
        sides = naive.mttkrp(np.array(np.nonzero(seen)), data[seen], factors, mode)
        factors[mode] = np.linalg.solve(naive.sums_by_row(seen, factors, mode, True), sides[..., None])[..., 0]
    x = listed(data, seen) if missing == "unlisted" else np.where(seen, data, np.nan)
    model = sb.decompose(x, init=guess, missing=missing, prior="none", method="als", max_iters=3, tol=0)
    np.testing.assert_allclose(model[...], sb.Model(np.ones(3), factors)[...], atol=1e-6)
    assert not model.variances


def test_intervals_are_wider_where_less_was_seen_and_last_in_a_file():
    seen = FEW.copy()
    seen[0, 2:] = False
    sb.save_model(model := sb.decompose(listed(drawn("normal")[1], seen), 3, missing="unlisted"), "m.npz")
    cells = np.indices((2, 30, 20))
    _, lower, upper = found = model.predict(cells, interval=0.9)
    assert (upper - lower)[0].mean() > 1.1 * (upper - lower)[1].mean() and np.load("m.npz")["format_version"] == 4
    np.testing.assert_allclose(sb.load_model("m.npz").normalized().predict(cells, interval=0.9), found, atol=1e-12)


def test_procs_agree_with_one(processes):
    """Enough rows lie on two procs for their systems to travel in several turns."""
    random, shape = np.random.default_rng(0), (9000, 12, 10)
    data = random.poisson(20 * naive.full(planted(shape, 2, draw="sparse"))) + 1.0
    x, few = listed(data, random.random(shape) < 0.06), {"max_iters": 12, "tol": 0}
    across = {"boxes": [[(0, 9000), (first, first + 4), (0, 10)] for first in (0, 4, 8)]}
    small, holes = (
        np.where(random.random(SHAPE) < 0.2, np.nan, RATES),
        sb.Missing(nan=True, boxes=[[(0, 9), (3, 9), (0, 20)]]),
    )
    with served(processes, 3) as fit:
        for tensor, layout, settings in (
            (x, across, {"method": "als", "rank": 16, "missing": "unlisted"}),
            (x, across, {"method": "apr", "rank": 3, "missing": "unlisted"}),
            (small, {"parts": 3}, {"method": "auto", "loss": "gaussian", "rank": 2, "missing": holes}),
        ):
            model, alone = fit(tensor, layout, **settings, **few), sb.decompose(tensor, **settings, **few)
            cells = [random.integers(length, size=500) for length in tensor.shape]
            np.testing.assert_allclose(*(each.predict(cells, interval=0.9) for each in (model, alone)), 1e-5, 1e-5)
            for key in "evidence", "explained", "component_explained", "core_consistency":
                assert model.report[key] == (alone.report[key] and pytest.approx(alone.report[key], 1e-5, 1e-7))
            assert model.diagnostics.slices(1)[0].residual == pytest.approx(
                alone.diagnostics.slices(1)[0].residual, 1e-4
            )
        truth, data = drawn("normal")
        model = fit(
            listed(data, FEW), {"parts": 3}, method="gcp", rank=5, missing="unlisted", epoch_iters=50, max_iters=15
        )
        assert (model[...] - truth).std() < 0.5
