"""Evaluate any loss f(x, m) on arrays of data x and of a model's values m."""

from functools import cached_property

import numpy as np

from shmbridge.kernels.cpu.basics.elementary import vectorisable
from shmbridge.kernels.cpu.newton.bisection import bisect_slope
from shmbridge.kernels.cpu.stochastic.sampling import weigh
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.kernels.thresholds import NEAR
from shmbridge.solvers.core.survey import Sums
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS, Loss

WIDE_STEP = 0.1  # of the model's value or of the typical residual: wide enough to see a kink such as Huber's
LEAST_CURVATURE = 1e-3  # of |slope| / (|m| + |x|), so that a Newton step is finite where the loss is a straight line
FAR = 50  # a model value beyond any logarithm or logit of a mean

# A robust loss is a straight line far from the datum, where its curvature would say nothing of how far to step. So the
# curvature is at least this share of the one that reweighted least squares would take, which is safe but slow.
SECANT_SHARE = 0.2


def inlined(loss: Loss, which: str) -> Inlined:
    """Return the loss's "value" or "derivative" as a constant for a kernel."""
    return Inlined(getattr(loss, which), f"{loss.name} {which}" if loss.built_in else None)


def vectorised(loss: Loss, which: str) -> Inlined:
    """Do as `inlined` does, for a loop on the CPU that takes several cells at a time."""
    function, name = inlined(loss, which)
    return Inlined(vectorisable(function), name and f"{name}, vectorised")


class ArrayLoss:
    """An ArrayLoss evaluates a loss by its closed form if it has one, and otherwise by its compiled functions.

    The data and the model that it is given are both `scale` times those in the user's units. Results have the shape
    of x. Where a cell lies outside the loss's domain, they are NaN or infinite, and there is no warning.
    """

    def __init__(self, record: Loss, mean: float = 1.0, scale: float = 1.0) -> None:
        """`mean` is that of the scaled data. Only a loss with a closed form may have a `scale` other than 1."""
        self.record = record
        self.scale = scale
        self.degree = record.degree
        self._form = record.closed_form
        self._mean = mean
        self._stated_epsilon = EPS * scale
        self._epsilon = min(self._stated_epsilon, NEAR * abs(mean))  # a larger one would swamp a very sparse model

    @classmethod
    def for_data(cls, record: Loss, data: Sums, cells: float) -> "ArrayLoss":
        """Return the loss at the scale that suits the `data`, of which so many `cells` count. They may be all zeros."""
        scale = data.scale if record.closed_form else 1.0
        mean = data.sum / cells * (scale / data.scale) if data.largest else 1.0
        return cls(record, mean, scale)

    @cached_property
    def constant(self) -> float:
        """Return the model value that best suits the data's mean, which is the baseline for what a model explains."""
        return float(self.best_for(np.array([self._mean]))[0])

    @np.errstate(all="ignore")
    def value(self, x: Matrix, m: Matrix) -> Matrix:
        if self._form:
            return self._form.value(x, m, self._epsilon)
        return self._compiled("value", x, m)

    @np.errstate(all="ignore")
    def slope(self, x: Matrix, m: Matrix) -> Matrix:
        """Return ∂f/∂m."""
        if self._form:
            return self._form.slope(x, m, self._epsilon)
        return self._compiled("derivative", x, m)

    @np.errstate(all="ignore")
    def slope_and_curvature(self, x: Matrix, m: Matrix) -> tuple[Matrix, Matrix]:
        """Return ∂f/∂m, and a curvature for Newton's method that is never negative.

        Without a closed form the curvature is |∂²f/∂m²|, by a difference, and it is zero only where the slope is.
        """
        slopes = self.slope(x, m)
        if self._form:
            return slopes, self._form.curvature(x, m, self._epsilon)
        sizes = np.abs(m) + NEAR * abs(self.constant)
        curvatures = np.abs(self.slope(x, m + NEAR * sizes) - slopes) / NEAR / sizes
        if self.record.may_be_robust:
            curvatures = np.maximum(curvatures, SECANT_SHARE * np.abs(slopes) / (np.abs(m - x) + NEAR * sizes))
        return slopes, np.maximum(curvatures, LEAST_CURVATURE * np.abs(slopes) / (sizes + np.abs(x)))

    @np.errstate(all="ignore")
    def smoothed_curvature(self, x: Matrix, m: Matrix) -> Matrix:
        """Return max(∂²f/∂m², 0), averaged over a step that is wide enough to see a kink and never crosses m = 0."""
        step = WIDE_STEP * np.minimum(np.abs(m), np.abs(x - m).mean()) + 1e-9 * np.abs(m)
        rise = self.slope(x, m + step) - self.slope(x, m - step)
        return np.asarray(np.nan_to_num(rise / (2 * step), posinf=0).clip(0))

    @np.errstate(all="ignore")
    def secant_slope(self, x: Matrix, m: Matrix, rise: Matrix) -> Matrix:
        """Return (f(x, m) - f(x, c)) / (m - c), where c is the `constant` and `rise` is the numerator."""
        distance = m - self.constant
        if self.record.is_least_squares:  # where the quotient simplifies, and so loses no digits
            return np.asarray(distance - 2 * (x - self.constant))
        is_near = np.abs(distance) <= NEAR * abs(self.constant)
        slopes = rise / np.where(is_near, 1, distance)
        slopes[is_near] = self.slope(x[is_near], self.constant + distance[is_near] / 2)
        return np.asarray(slopes)

    @np.errstate(all="ignore")
    def least(self, x: Matrix) -> Matrix:
        """Return the least of f(x, m) over all m. Twice the loss above that is the deviance."""
        if self._form:
            return self._form.least(x, self._epsilon)
        return self.value(x, self.best_for(x))

    @np.errstate(all="ignore")
    def best_for(self, x: Matrix) -> Matrix:
        """Return the m at which f(x, m) is least. For most losses that is x; otherwise the slope is bisected."""
        if self._form:
            return x
        falls_before = self.slope(x, x - NEAR * np.abs(x)) <= 0
        rises_after = self.slope(x, x + NEAR * np.abs(x)) >= 0
        is_elsewhere = ~(falls_before & rises_after)
        best = x.copy()
        if is_elsewhere.any():
            distinct, places = np.unique(x[is_elsewhere], return_inverse=True)
            best[is_elsewhere] = self._root_of_slope(distinct)[places]
        return best

    @cached_property
    def can_run_off(self) -> bool:
        """Say whether the loss of a 0 or of a 1 falls for ever as m grows in size, as it does for a logit."""
        data = np.array([0.0, 1.0])
        data = data[self.record.domain.contains(data)]
        return bool((np.abs(self.best_for(data)) > FAR / 2).any())

    @property
    def has_shortfall(self) -> bool:
        """Say whether `value` uses a smaller ε than the loss states."""
        return bool(self._form) and self.record.has_positive_model and self._epsilon != self._stated_epsilon

    @np.errstate(all="ignore")
    def shortfall(self, x: Matrix, m: Matrix) -> Matrix:
        """Return f(x, m) with the ε that the loss states, less `value`."""
        if not (self._form and self.has_shortfall):
            return np.zeros(x.shape)
        return self._form.value(x, m, self._stated_epsilon) - self.value(x, m)

    def unscaled(self, total: float, data_sum: float) -> float:
        """Return a `total` of the loss in the user's units. `data_sum` is the sum of the scaled data."""
        return self._form.unscaled(total, data_sum, self.scale) if self._form else total

    def _root_of_slope(self, x: Matrix) -> Matrix:
        high = 1e3 * np.abs(x, dtype=float) + FAR
        low = np.zeros_like(high) if self.record.bounds[0] >= 0 else -high
        bisect_slope(low, high, np.array(x, float), SLOPE=inlined(self.record, "derivative"))
        return high

    def _compiled(self, which: str, x: Matrix, m: Matrix) -> Matrix:
        terms = np.array(np.broadcast_to(m, x.shape), float, order="C")
        data = np.array(x, order="C")
        weigh(terms.reshape(-1), data.reshape(-1), np.ones(data.size), False, FUNCTION=inlined(self.record, which))
        return terms
