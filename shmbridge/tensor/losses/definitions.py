"""Define the built-in losses. Each function returns one record, and may take one number as its parameter."""

import math

import numpy as np

from shmbridge.errors import InputError
from shmbridge.tensor.losses.closed_form import ClosedForm
from shmbridge.tensor.losses.mean import Mean, Values
from shmbridge.tensor.losses.noise import Noise
from shmbridge.tensor.losses.record import BINARY, NONNEGATIVE, NONNEGATIVE_FACTORS, POSITIVE, Domain, Loss

EPS = 1e-10  # the ε that keeps logarithms and ratios finite at m = 0, as in Hong, Kolda and Duersch (2020)

_COUNT_NOISE = Noise(np.sqrt, lowest=0, of_counts=True, reaches_lowest=True)
_BINARY_NOISE = Noise(lambda chance: np.sqrt(chance * (1 - chance)), lowest=0, is_binary=True)
_PROPORTIONAL_NOISE = Noise(np.abs, lowest=0)


class GaussianForm(ClosedForm):
    """The loss is f(x, m) = (m - x)²."""

    degree = 2

    def value(self, x: Values, m: Values, epsilon: float) -> Values:
        return (m - x) ** 2

    def slope(self, x: Values, m: Values, epsilon: float) -> Values:
        return 2 * (m - x)

    def curvature(self, x: Values, m: Values, epsilon: float) -> Values:
        return np.full(m.shape, 2.0)


def gaussian() -> Loss:
    return Loss(
        value=lambda x, m: (m - x) ** 2,
        derivative=lambda x, m: 2 * (m - x),
        closed_form=GaussianForm(),
    )


class PoissonForm(ClosedForm):
    """The loss is f(x, m) = m - x log(m + ε)."""

    degree = 1

    def value(self, x: Values, m: Values, epsilon: float) -> Values:
        return m - x * np.log(m + epsilon)

    def slope(self, x: Values, m: Values, epsilon: float) -> Values:
        return 1 - x / (m + epsilon)

    def curvature(self, x: Values, m: Values, epsilon: float) -> Values:
        return x / (m + epsilon) / (m + epsilon)

    def unscaled(self, total: float, data_sum: float, scale: float) -> float:
        """Return Σ f(x, m), which follows from f(sx, sm) = s f(x, m) - sx log s."""
        return (total + data_sum * math.log(scale)) / scale


def poisson() -> Loss:
    return Loss(
        value=lambda x, m: m - x * math.log(m + EPS),
        derivative=lambda x, m: 1 - x / (m + EPS),
        bounds=NONNEGATIVE_FACTORS,
        domain=NONNEGATIVE,
        noise=_COUNT_NOISE,
        closed_form=PoissonForm(),
    )


def zero_truncated_poisson() -> Loss:
    def mean(rates: Values) -> Values:
        """Return m / (1 - exp(-m)), the mean of a Poisson count of the rate m that is known not to be 0."""
        return np.divide(rates, -np.expm1(-rates), out=np.ones_like(rates), where=rates != 0)

    return Loss(
        value=lambda x, m: m - x * math.log(m + EPS) + math.log(EPS - math.expm1(-m)),
        derivative=lambda x, m: 1 - x / (m + EPS) + math.exp(-m) / (EPS - math.expm1(-m)),
        bounds=NONNEGATIVE_FACTORS,
        domain=Domain("at least 1", lambda x: x >= 1),
        needs_listed_cells=True,
        mean=mean,
        noise=Noise(lambda mean: np.sqrt(np.maximum(mean - 1, 0)), lowest=1, of_counts=True, reaches_lowest=True),
    )


def poisson_log() -> Loss:
    return Loss(
        value=lambda x, m: math.exp(m) - x * m,
        derivative=lambda x, m: math.exp(m) - x,
        domain=NONNEGATIVE,
        link=_log_link,
        mean=np.exp,
        noise=_COUNT_NOISE,
    )


def bernoulli_odds() -> Loss:
    return Loss(
        value=lambda x, m: math.log1p(m) - x * math.log(m + EPS),
        derivative=lambda x, m: 1 / (m + 1) - x / (m + EPS),
        bounds=NONNEGATIVE_FACTORS,
        domain=BINARY,
        link=_odds,
        mean=lambda odds: odds / (1 + odds),
        noise=_BINARY_NOISE,
    )


def bernoulli_logit() -> Loss:
    def derivative(x: float, m: float) -> float:
        lesser_odds = math.exp(-abs(m))  # which the value has too, so that a kernel computes it once
        return (1.0 if m > 0 else lesser_odds) / (1 + lesser_odds) - x

    return Loss(
        value=lambda x, m: max(m, 0.0) + math.log1p(math.exp(-abs(m))) - x * m,  # exp(m) overflows past 709
        derivative=derivative,
        domain=BINARY,
        link=lambda mean: _log_link(_odds(mean)),
        mean=lambda logits: 1 / (1 + np.exp(-logits)),
        noise=_BINARY_NOISE,
    )


def rayleigh() -> Loss:
    return Loss(
        value=lambda x, m: 2 * math.log(m + EPS) + math.pi / 4 * (x / (m + EPS)) ** 2,
        derivative=lambda x, m: 2 / (m + EPS) - math.pi / 2 * x**2 / (m + EPS) ** 3,
        bounds=NONNEGATIVE_FACTORS,
        domain=POSITIVE,
        noise=_PROPORTIONAL_NOISE,
    )


def gamma() -> Loss:
    return Loss(
        value=lambda x, m: x / (m + EPS) + math.log(m + EPS),
        derivative=lambda x, m: 1 / (m + EPS) - x / (m + EPS) ** 2,
        bounds=NONNEGATIVE_FACTORS,
        domain=POSITIVE,
        noise=_PROPORTIONAL_NOISE,
    )


def huber(t: float) -> Loss:
    if t <= 0:
        raise InputError("huber's threshold must be above 0")
    return Loss(
        value=lambda x, m: (m - x) ** 2 if abs(m - x) < t else 2 * t * abs(m - x) - t**2,
        derivative=lambda x, m: 2 * min(max(m - x, -t), t),
    )


def negative_binomial(r: float) -> Loss:
    if r <= 0:
        raise InputError("negative-binomial's number of failures must be above 0")
    return Loss(
        value=lambda x, m: (r + x) * math.log1p(m) - x * math.log(m + EPS),
        derivative=lambda x, m: (r + x) / (m + 1) - x / (m + EPS),
        bounds=NONNEGATIVE_FACTORS,
        domain=NONNEGATIVE,
        link=lambda mean: mean / r,
        mean=Mean(scale=r),
        noise=Noise(lambda mean: np.sqrt(mean + mean**2 / r), lowest=0, of_counts=True, reaches_lowest=True),
    )


def beta(b: float) -> Loss:
    if b in (0, 1):
        raise InputError("beta:0 is the gamma loss and beta:1 the poisson loss; use those names")
    return Loss(
        value=lambda x, m: (m + EPS) ** b / b - x * (m + EPS) ** (b - 1) / (b - 1),
        derivative=lambda x, m: (m + EPS) ** (b - 1) - x * (m + EPS) ** (b - 2),
        bounds=NONNEGATIVE_FACTORS,
        domain=NONNEGATIVE if b > 0 else POSITIVE,
        noise=Noise(lambda mean: np.maximum(mean, 1e-30) ** (1 - b / 2), lowest=0, reaches_lowest=b > 0),
    )


def _odds(chance: float) -> float:
    """Return the odds, which are capped at 100 so that data of all ones have a finite start."""
    return chance / max(1 - chance, 0.01)


def _log_link(mean: float) -> float:
    """Return the logarithm, kept away from 0 since all-zero factors have no gradient."""
    return math.copysign(max(abs(math.log(mean)), 0.1), mean - 1)
