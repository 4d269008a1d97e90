"""A new loss is one record in one table. Fits, streams, predictions, diagnostics and `transform` need nothing more."""

import numpy as np
import pytest
from toys.loss import TOY_LOSSES

import shmbridge as sb
from shmbridge.tensor.losses import EPS, LOSSES

SHAPE = 20, 15, 10
SHORT = {"epoch_iters": 200, "max_iters": 30}
VARIATION = 0.1  # of the Gamma data: their standard deviation over their mean


@pytest.fixture(autouse=True)
def toys_in_the_table(monkeypatch):
    for name, definition in TOY_LOSSES.items():
        monkeypatch.setitem(LOSSES, name, definition)


def planted(random, lowest):
    return np.einsum("ir,jr,kr->ijk", *(random.uniform(lowest, 1.5, (length, 2)).clip(0) for length in SHAPE))


def test_a_loss_with_its_own_mean_and_noise():
    random = np.random.default_rng(0)
    means = np.exp(planted(random, 0.3))
    data = random.gamma(VARIATION**-2, means * VARIATION**2)
    sb.save_model(sb.decompose(data, 2, loss="gamma-log", **SHORT), "model.npz")
    model = sb.load_model("model.npz")  # whose report names the loss, and so leads back to its record
    logs = model[...]
    assert model.loss == pytest.approx((data * np.exp(-logs) + logs).sum())

    predicted, lower, upper = model.predict(tuple(np.indices(SHAPE)), interval=0.9)
    assert predicted == pytest.approx(np.exp(logs))
    assert np.abs(predicted / means - 1).mean() < VARIATION / 3
    assert model.report["noise"] == pytest.approx(VARIATION, rel=0.1)
    assert ((lower <= data) & (data <= upper)).mean() == pytest.approx(0.9, abs=0.03)

    def deviance(fitted):
        return (data / fitted - np.log(data / fitted) - 1).sum()

    assert model.diagnostics.explained == pytest.approx(1 - deviance(predicted) / deviance(data.mean()))

    new_means = np.exp(1.2 * np.log(means[:5]))  # the same components, with other rows of mode 0
    new = model.transform(random.gamma(VARIATION**-2, new_means * VARIATION**2), 0)
    assert np.abs(np.exp(new[...]) / new_means - 1).mean() < VARIATION / 3


def test_a_loss_with_a_closed_form_counts_the_zeros_exactly():
    random = np.random.default_rng(0)
    rates = 50 * planted(random, -1)
    data = random.poisson(rates).astype(float)
    assert (data == 0).mean() > 0.3
    x = sb.as_tensor(data).to_sparse()
    model = sb.decompose(x, 2, loss="hellinger", **SHORT)

    def distance(fitted):
        return (fitted - 2 * np.sqrt(data * (fitted + EPS)) + data).sum()

    fitted = model.predict(tuple(np.indices(SHAPE)))
    assert np.linalg.norm(fitted - rates) < 0.05 * np.linalg.norm(rates)
    assert model.report["loss_is_exact"]
    assert model.loss == pytest.approx(distance(fitted))
    assert model.diagnostics.explained == pytest.approx(1 - distance(fitted) / distance(data.mean()))
    of_dense = sb.diagnose(model, data)
    assert model.diagnostics.component_explained == pytest.approx(of_dense.component_explained)

    new_rates = 2 * rates[:5]
    new_data = random.poisson(new_rates).astype(float)
    new = model.transform(sb.as_tensor(new_data).to_sparse(), 0)
    assert np.linalg.norm(new[...] - new_rates) < 0.05 * np.linalg.norm(new_rates)
    assert model.transform(new_data, 0)[...] == pytest.approx(new[...], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(("name", "lookalike"), [("hellinger", "poisson"), ("presence", "bernoulli-odds")])
def test_a_stream_lowers_the_new_loss_and_not_one_that_looks_like_it(name, lookalike):
    random = np.random.default_rng(0)
    counts = random.poisson(planted(random, 0.1) / 2)
    data = counts.clip(0, 1 if name == "presence" else None).astype(float)

    def loss_of(model):
        return np.vectorize(TOY_LOSSES[name]().value)(data, model[...]).sum()

    model = sb.decompose(data, 2, loss=name, stream=0)
    assert loss_of(model) < loss_of(sb.decompose(data, 2, loss=lookalike, stream=0))
