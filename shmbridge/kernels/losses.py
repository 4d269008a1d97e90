"""GCP losses. Each is a value, a derivative and a domain, as scalar functions that Numba can compile."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.models.means import Mean, mean_under

EPS = 1e-10
FREE = (-math.inf, math.inf)
NONNEGATIVE_FACTORS = (0.0, math.inf)

Elementwise = Callable[[float, float], float]


class Domain(NamedTuple):
    """The data that a loss accepts: its name in errors, and a test on an array of values."""

    description: str
    contains: Callable[[NDArray[Any]], NDArray[np.bool_]]


REAL = Domain("finite", np.isfinite)
NONNEGATIVE = Domain("at least 0", lambda x: x >= 0)
POSITIVE = Domain("above 0", lambda x: x > 0)
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1))


def _the_mean_itself(mean: float) -> float:
    return mean


@dataclass(frozen=True)
class Loss:
    """``value(x, m)`` is the loss of model value m at datum x, and ``derivative(x, m)`` its slope in m.

    `bounds` hold for every factor entry. `link` turns the data's mean into the model value to start from.
    `mean` turns an array of model values into the data's means, for predictions; by default they are the same.
    """

    value: Elementwise
    derivative: Elementwise
    bounds: tuple[float, float] = FREE
    domain: Domain = REAL
    link: Callable[[float], float] = _the_mean_itself
    name: str = "custom"
    needs_listed_cells: bool = False  # it says itself that cells which are not listed are unknown
    built_in: bool = False  # then the name identifies the functions, and their kernels can be cached
    mean: Callable[[NDArray[np.float64]], Any] | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.value, "__code__") and hasattr(self.derivative, "__code__")):
            raise InputError("a loss's value and derivative are Python functions of (x, m)")
        if len(self.bounds) != 2 or None in self.bounds or not self.bounds[0] < self.bounds[1]:
            raise InputError(f"a loss's bounds are two ascending numbers, which may be infinite, found {self.bounds}")
        try:
            Mean(self.mean)(np.ones(2))
        except (TypeError, ValueError) as error:
            raise InputError(f"a loss's mean takes an array, as numpy.exp does: {error}") from None

    @property
    def to_mean(self) -> Mean:
        return mean_under(self.name) if self.built_in else Mean(self.mean)

    @property
    def hides_its_mean(self) -> bool:
        """Whether m is not the data's mean, and a model's report cannot say what is."""
        return not self.built_in and (self.mean is not None or self.link is not _the_mean_itself)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle lambdas and closures by value, so that a loss can reach the procs that `decompose` launches."""
        if self.built_in:
            return loss_named, (self.name,)
        from numba.core.serialize import dumps

        return _unpickled, (dumps(vars(self)),)


def _unpickled(fields: bytes) -> Loss:
    return Loss(**pickle.loads(fields))


def gaussian() -> Loss:
    return Loss(lambda x, m: (m - x) ** 2, lambda x, m: 2 * (m - x))


def poisson() -> Loss:
    return Loss(
        lambda x, m: m - x * math.log(m + EPS), lambda x, m: 1 - x / (m + EPS), NONNEGATIVE_FACTORS, NONNEGATIVE
    )


def zero_truncated_poisson() -> Loss:
    return Loss(
        lambda x, m: m - x * math.log(m + EPS) + math.log(EPS - math.expm1(-m)),
        lambda x, m: 1 - x / (m + EPS) + math.exp(-m) / (EPS - math.expm1(-m)),
        NONNEGATIVE_FACTORS,
        Domain("at least 1", lambda x: x >= 1),
        needs_listed_cells=True,
    )


def poisson_log() -> Loss:
    return Loss(lambda x, m: math.exp(m) - x * m, lambda x, m: math.exp(m) - x, FREE, NONNEGATIVE, _log_link)


def bernoulli_odds() -> Loss:
    return Loss(
        lambda x, m: math.log1p(m) - x * math.log(m + EPS),
        lambda x, m: 1 / (m + 1) - x / (m + EPS),
        NONNEGATIVE_FACTORS,
        BINARY,
        _odds,
    )


def bernoulli_logit() -> Loss:
    return Loss(
        lambda x, m: max(m, 0.0) + math.log1p(math.exp(-abs(m))) - x * m,  # exp(m) overflows past 709
        lambda x, m: math.exp(min(m, 0.0)) / (1 + math.exp(-abs(m))) - x,
        FREE,
        BINARY,
        lambda mean: _log_link(_odds(mean)),
    )


def rayleigh() -> Loss:
    return Loss(
        lambda x, m: 2 * math.log(m + EPS) + math.pi / 4 * (x / (m + EPS)) ** 2,
        lambda x, m: 2 / (m + EPS) - math.pi / 2 * x**2 / (m + EPS) ** 3,
        NONNEGATIVE_FACTORS,
        POSITIVE,
    )


def gamma() -> Loss:
    return Loss(
        lambda x, m: x / (m + EPS) + math.log(m + EPS),
        lambda x, m: 1 / (m + EPS) - x / (m + EPS) ** 2,
        NONNEGATIVE_FACTORS,
        POSITIVE,
    )


def huber(t: float) -> Loss:
    _require(t > 0, "huber's threshold must be above 0")
    return Loss(
        lambda x, m: (m - x) ** 2 if abs(m - x) < t else 2 * t * abs(m - x) - t**2,
        lambda x, m: 2 * min(max(m - x, -t), t),
    )


def negative_binomial(r: float) -> Loss:
    _require(r > 0, "negative-binomial's number of failures must be above 0")
    return Loss(
        lambda x, m: (r + x) * math.log1p(m) - x * math.log(m + EPS),
        lambda x, m: (r + x) / (m + 1) - x / (m + EPS),
        NONNEGATIVE_FACTORS,
        NONNEGATIVE,
        lambda mean: mean / r,
    )


def beta(b: float) -> Loss:
    _require(b not in (0, 1), "beta:0 is the gamma loss and beta:1 the poisson loss; use those names")
    return Loss(
        lambda x, m: (m + EPS) ** b / b - x * (m + EPS) ** (b - 1) / (b - 1),
        lambda x, m: (m + EPS) ** (b - 1) - x * (m + EPS) ** (b - 2),
        NONNEGATIVE_FACTORS,
        NONNEGATIVE if b > 0 else POSITIVE,
    )


_DEFINITIONS: tuple[Callable[..., Loss], ...] = (
    gaussian,
    poisson,
    zero_truncated_poisson,
    poisson_log,
    bernoulli_odds,
    bernoulli_logit,
    rayleigh,
    gamma,
    huber,
    negative_binomial,
    beta,
)
LOSSES = {definition.__name__.replace("_", "-"): definition for definition in _DEFINITIONS}


def takes_parameter(name: str) -> bool:
    return LOSSES[name].__code__.co_argcount > 0


def spellings() -> str:
    return ", ".join(f"{name}:X" if takes_parameter(name) else name for name in LOSSES)


def loss_named(text: str) -> Loss:
    """A built-in loss; its parameter follows a colon, as in ``huber:0.25``."""
    name, colon, parameter = text.lower().partition(":")
    _require(name in LOSSES, f"unknown loss {text!r}; choose from {spellings()}")
    if not takes_parameter(name):
        _require(not colon, f"the {name} loss takes no parameter, found {text!r}")
        return replace(LOSSES[name](), name=name, built_in=True)
    try:
        number = float(parameter)
    except ValueError:
        number = math.nan
    _require(math.isfinite(number), f"the {name} loss needs a number after a colon, as in {name}:0.5; found {text!r}")
    return replace(LOSSES[name](number), name=f"{name}:{number!r}".removesuffix(".0"), built_in=True)


def _odds(mean: float) -> float:
    return mean / max(1 - mean, 0.01)


def _log_link(mean: float) -> float:
    """Kept away from 0, since all-zero factors have no gradient."""
    return math.copysign(max(abs(math.log(mean)), 0.1), mean - 1)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


GAUSSIAN = loss_named("gaussian")
