import math
import pickle

import numpy as np
import pytest

import shmbridge as sb
from shmbridge.kernels.cpu.stochastic.sampling import weigh
from shmbridge.solvers.core.loss import inlined
from shmbridge.tensor.losses import EPS, LOSSES, loss_named, takes_parameter

NAMES = [f"{name}:0.5" if takes_parameter(name) else name for name in LOSSES]


def points(loss):
    random = np.random.default_rng(0)
    data = np.array([0, 1, 0.3, 2, 7, -1.5])
    x = random.choice(data[loss.domain.contains(data)], 200)
    return x, random.uniform(max(loss.bounds[0] + 0.05, -4), 4, x.size)


def compiled(loss, which, x, m):
    terms = np.array(m, float)
    weigh(terms, np.array(x, float), np.ones(terms.size), 0, FUNCTION=inlined(loss, which))
    return terms


@pytest.mark.parametrize("name", [*NAMES, "beta:-1", "beta:2.5"])
def test_the_derivative_matches_finite_differences(name):
    loss = loss_named(name)
    for x, m in zip(*points(loss), strict=True):
        slope = (loss.value(x, m + 1e-6) - loss.value(x, m - 1e-6)) / 2e-6
        assert loss.derivative(x, m) == pytest.approx(slope, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", [*NAMES, "huber:2"])
def test_the_kernel_computes_what_python_does(name):
    loss = loss_named(name)
    x, m = points(loss)
    for which in "value", "derivative":
        assert compiled(loss, which, x, m) == pytest.approx(np.vectorize(getattr(loss, which))(x, m), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "x", "log_likelihood"),
    [
        ("gaussian", 1.5, lambda stats, x, m: stats.norm.logpdf(x, m, math.sqrt(0.5))),
        ("poisson", 3, lambda stats, x, m: stats.poisson.logpmf(x, m)),
        ("zero-truncated-poisson", 3, lambda stats, x, m: stats.poisson.logpmf(x, m) - stats.poisson.logsf(0, m)),
        ("poisson-log", 3, lambda stats, x, m: stats.poisson.logpmf(x, math.exp(m))),
        ("bernoulli-odds", 1, lambda stats, x, m: stats.bernoulli.logpmf(x, m / (1 + m))),
        ("bernoulli-logit", 1, lambda stats, x, m: stats.bernoulli.logpmf(x, 1 / (1 + math.exp(-m)))),
        ("rayleigh", 1.5, lambda stats, x, m: stats.rayleigh.logpdf(x, scale=m / math.sqrt(math.pi / 2))),
        ("gamma", 1.5, lambda stats, x, m: stats.expon.logpdf(x, scale=m)),
        ("negative-binomial:4", 3, lambda stats, x, m: stats.nbinom.logpmf(x, 4, 1 / (1 + m))),
        ("beta:2", 1.5, lambda stats, x, m: stats.norm.logpdf(x, m)),
    ],
)
def test_a_loss_is_its_distributions_negative_log_likelihood(name, x, log_likelihood):
    from scipy import stats

    constants = [loss_named(name).value(x, m) + log_likelihood(stats, x, m) for m in (0.3, 1, 2.5)]
    assert np.ptp(constants) < 1e-7


def test_the_logit_loss_is_finite_far_out():
    loss, x, m = loss_named("bernoulli-logit"), [0, 1, 0, 1], [800, 800, -800, -800]
    assert compiled(loss, "value", x, m).tolist() == [800, 0, 0, 800]
    assert compiled(loss, "derivative", x, m).tolist() == [1, 0, 0, -1]


def test_two_losses_of_the_users_are_not_confused():
    losses = [pickle.loads(pickle.dumps(sb.Loss(lambda x, m, k=k: k * m, lambda x, m: 0.0))) for k in (2.0, 3.0)]
    assert [compiled(loss, "value", [0], [1])[0] for loss in losses] == [2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("poison", "unknown loss 'poison'; choose from gaussian"),
        ("huber", "needs a number"),
        ("huber:nan", "needs a number"),
        ("huber:0", "above 0"),
        ("beta:1", "poisson"),
        ("poisson:2", "takes no parameter"),
    ],
)
def test_bad_names(text, message):
    with pytest.raises(sb.InputError, match=message):
        loss_named(text)


@pytest.mark.parametrize("name", [name for name in NAMES if loss_named(name).closed_form])
def test_a_closed_form_keeps_its_promises(name):
    loss = loss_named(name)
    form = loss.closed_form
    x, m = points(loss)
    assert form.value(x, m, EPS) == pytest.approx(compiled(loss, "value", x, m))
    assert form.slope(x, m, EPS) == pytest.approx(compiled(loss, "derivative", x, m))
    differences = (form.slope(x, m + 1e-6, EPS) - form.slope(x, m - 1e-6, EPS)) / 2e-6
    assert form.curvature(x, m, EPS) == pytest.approx(differences, rel=1e-5, abs=1e-6)
    assert form.value(np.zeros_like(m), m, EPS) == pytest.approx(m**form.degree)
    assert (form.least(x, EPS) <= form.value(x, m, EPS)).all()
    scaled = form.value(8 * x, 8 * m, 8 * EPS).sum()
    assert form.unscaled(scaled, 8 * x.sum(), 8) == pytest.approx(form.value(x, m, EPS).sum())
