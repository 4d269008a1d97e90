"""From a model's value m to the mean of the data, for the losses under which the two differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


class Mean(NamedTuple):
    """``scale * curve(m)``. Without a curve, a sum of means needs only the sum of the values."""

    curve: Callable[[Values], Any] | None = None
    scale: float = 1.0

    def __call__(self, values: Values) -> Values:
        with np.errstate(over="ignore", divide="ignore"):
            return self.scale * np.asarray(self.curve(values) if self.curve else values, np.float64)


def _above_zero(rates: Values) -> Values:
    """Of a Poisson count that is known not to be 0."""
    return np.divide(rates, -np.expm1(-rates), out=np.ones_like(rates), where=rates != 0)


_MEANS: dict[str, Callable[[str], Mean]] = {  # from the loss's parameter
    "zero-truncated-poisson": lambda _: Mean(_above_zero),
    "poisson-log": lambda _: Mean(np.exp),
    "bernoulli-odds": lambda _: Mean(lambda odds: odds / (1 + odds)),
    "bernoulli-logit": lambda _: Mean(lambda logits: 1 / (1 + np.exp(-logits))),
    "negative-binomial": lambda failures: Mean(scale=float(failures)),
}


def mean_under(loss: str) -> Mean:
    """A built-in loss, as reports name it."""
    name, _, parameter = loss.partition(":")
    return _MEANS[name](parameter) if name in _MEANS else Mean()
