"""This module declares the record of a loss, which is public as `shmbridge.Loss`."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.on_demand import OnDemand
from shmbridge.tensor.losses.closed_form import ClosedForm
from shmbridge.tensor.losses.mean import Mean, Values
from shmbridge.tensor.losses.noise import Noise

serialize = OnDemand("numba.core.serialize")  # a producer needs it only to send a user's own loss

# Bounds for the entries of the factors.
FREE = (-math.inf, math.inf)
NONNEGATIVE_FACTORS = (0.0, math.inf)

Elementwise = Callable[[float, float], float]
SMALL_MEAN = 1e-3  # up to which a loss is tried for being a straight line


class Domain(NamedTuple):
    """A Domain is the set of data that a loss accepts. It has words for errors, and a test for an array of values."""

    description: str
    contains: Callable[[NDArray[Any]], NDArray[np.bool_]]


REAL = Domain("finite", np.isfinite)
NONNEGATIVE = Domain("at least 0", lambda x: x >= 0)
POSITIVE = Domain("above 0", lambda x: x > 0)
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1))


def _identity_link(mean: float) -> float:
    return mean


@dataclass(frozen=True)
class Loss:
    """``value(x, m)`` is the loss of model value m at datum x, and ``derivative(x, m)`` its slope in m.

    Both take two floats, and Numba must be able to compile them. `bounds` hold for every factor entry.
    `link` turns the data's mean into the model value to start from.
    `mean` turns an array of model values into the data's means, for predictions; by default they are the same.
    """

    value: Elementwise
    derivative: Elementwise
    bounds: tuple[float, float] = FREE
    domain: Domain = REAL
    link: Callable[[float], float] = _identity_link
    name: str = "custom"
    needs_listed_cells: bool = False  # the loss itself implies that cells which are not listed are unknown
    built_in: bool = False  # the name identifies the loss: in requests, in reports and in the cache of kernels
    mean: Callable[[Values], Any] | Mean | None = None
    noise: Noise = Noise()  # noqa: RUF009, since a NamedTuple is immutable
    closed_form: ClosedForm | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.value, "__code__") and hasattr(self.derivative, "__code__")):
            raise InputError("a loss's value and derivative are Python functions of (x, m)")
        if len(self.bounds) != 2 or None in self.bounds or not self.bounds[0] < self.bounds[1]:
            raise InputError(f"a loss's bounds are two ascending numbers, which may be infinite, found {self.bounds}")
        try:
            self.to_mean(np.ones(2))
        except (TypeError, ValueError) as error:
            raise InputError(f"a loss's mean takes an array, as numpy.exp does: {error}") from None

    def bounds_if(self, nonneg: bool) -> tuple[float, float]:
        """Return the `bounds`, with the lower one raised to zero if the entries are to be `nonneg`."""
        lower, upper = self.bounds
        if nonneg and upper <= 0:
            raise InputError(f"the loss's bounds {self.bounds} leave no room for factors that are `nonneg`")
        return max(lower, 0.0) if nonneg else lower, upper

    def is_one_of(self, *names: str) -> bool:
        """Say whether this is one of these built-in losses. A fast path asks so if it has their formulas written in."""
        return self.built_in and self.name in names

    @property
    def is_least_squares(self) -> bool:
        return self.is_one_of("gaussian")

    @property
    def degree(self) -> int | None:
        """Return the p for which f(0, m) = mᵖ, or None if the loss has no closed form."""
        return self.closed_form.degree if self.closed_form else None

    @property
    def has_positive_model(self) -> bool:
        """Say whether m is known to be a positive quantity, such as a rate, to which the loss adds ε."""
        return self.built_in and self.bounds[0] == 0

    @property
    def slope_at_zero(self) -> float:
        """Return the c for which f(0, m) is about c m while m is small, or 0 if the loss is not known to have one."""
        if not self.has_positive_model:
            return 0.0
        at_zero, nearby = (self.derivative(0.0, m) for m in (0.0, SMALL_MEAN))
        return float(at_zero) if math.isclose(at_zero, nearby, rel_tol=2 * SMALL_MEAN) else 0.0

    @property
    def to_mean(self) -> Mean:
        """Return the function from a model's values to the data's means."""
        return self.mean if isinstance(self.mean, Mean) else Mean(self.mean)

    @property
    def mean_for_model(self) -> Callable[[Values], Any] | None:
        """Return what a fitted model must carry as its `mean`. A built-in loss is found again by its name instead."""
        return None if self.built_in else cast(Callable[[Values], Any] | None, self.mean)

    @property
    def hides_its_mean(self) -> bool:
        """Say whether m is not the data's mean, and a model's report cannot say what is."""
        return not self.built_in and (self.mean is not None or self.link is not _identity_link)

    @property
    def models_the_mean(self) -> bool:
        """Say whether m itself predicts the datum."""
        return self.to_mean == Mean() and not self.hides_its_mean

    @property
    def may_be_robust(self) -> bool:
        """Say whether this may be a loss of the residual that grows as slowly as Huber's. A user's own may be one."""
        return self.models_the_mean and not (self.has_positive_model or self.closed_form)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle lambdas and closures by value, so that a loss can reach the procs that `decompose` launches."""
        return _unpickled, (serialize.dumps(vars(self)),)


def _unpickled(fields: bytes) -> Loss:
    return Loss(**pickle.loads(fields))
