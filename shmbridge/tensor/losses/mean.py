"""Turn a model's values into the means of the data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


class Mean(NamedTuple):
    """A Mean is the function ``scale * curve(m)`` of a model's value m. `Mean()` is the identity.

    Without a curve it is linear, so that a sum of means needs only the sum of the values.
    """

    curve: Callable[[Values], Any] | None = None
    scale: float = 1.0

    def __call__(self, values: Values) -> Values:
        with np.errstate(over="ignore", divide="ignore"):
            return self.scale * np.asarray(self.curve(values) if self.curve else values, np.float64)
