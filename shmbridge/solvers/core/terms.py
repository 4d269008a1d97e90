"""A loss on arrays of data and of a model's values."""

import numpy as np

from shmbridge.kernels.losses import EPS, GAUSSIAN, Loss
from shmbridge.solvers.core import deviance
from shmbridge.tensor import Matrix

NEAR = 1e-6  # of a value: closer than this, a difference gives way to the derivative


class Terms:
    """The two losses that the fastest methods fit need no compiling, and take data of any size."""

    def __init__(self, loss: Loss, mean: float, scale: float) -> None:
        """`mean` is of the data times `scale`."""
        self._loss = loss
        self._stated_epsilon = EPS * scale
        self._epsilon = min(self._stated_epsilon, NEAR * abs(mean))  # or it would swamp a very sparse model
        self.is_squares, self.is_poisson = (loss.built_in and loss.name == name for name in (GAUSSIAN.name, "poisson"))
        self.constant = self.best_for(np.array([mean]))[0]

    def best_for(self, x: Matrix) -> Matrix:
        return x if self.is_squares or self.is_poisson else deviance.best_for(self._loss, x)

    def value(self, x: Matrix, m: Matrix) -> Matrix:
        if self.is_squares or self.is_poisson:
            return (m - x) ** 2 if self.is_squares else m - x * np.log(m + self._epsilon)
        return deviance.evaluate(self._loss, "value", x, m)

    def shortfall(self, x: Matrix, m: Matrix) -> float:
        """Return the sum of the loss with its stated ε, less that of `value`."""
        if not self.is_poisson or self._epsilon == self._stated_epsilon:
            return 0.0
        return float(np.vdot(x, np.log((m + self._epsilon) / (m + self._stated_epsilon))))

    def least(self, x: Matrix) -> Matrix:
        return self.value(x, x) if self.is_squares or self.is_poisson else deviance.least(self._loss, x)

    def slope_and_bend(self, x: Matrix, m: Matrix) -> tuple[Matrix, Matrix]:
        """The first derivative in m, and a second that is never negative, nor zero where the first is not."""
        if self.is_squares:
            return 2 * (m - x), np.full(m.shape, 2.0)
        if self.is_poisson:
            ratios = x / (m + self._epsilon)
            return 1 - ratios, ratios / (m + self._epsilon)
        sizes = np.abs(m) + NEAR * abs(self.constant)
        slopes, beyond = (deviance.evaluate(self._loss, "derivative", x, m + share * sizes) for share in (0, NEAR))
        return slopes, np.maximum(np.abs(beyond - slopes) / NEAR / sizes, 1e-3 * np.abs(slopes) / (sizes + np.abs(x)))

    def fall(self, x: Matrix, m: Matrix, gain: Matrix) -> Matrix:
        """The `gain` over the constant, for each unit of the way from there to m."""
        way = m - self.constant
        if self.is_squares:
            return np.asarray(2 * (x - self.constant) - way)
        is_near = np.abs(way) <= NEAR * abs(self.constant)
        falls, middle = gain / np.where(is_near, 1, way), self.constant + way[is_near] / 2
        if self.is_poisson:
            falls[is_near] = x[is_near] / middle - 1
        else:
            falls[is_near] = -deviance.evaluate(self._loss, "derivative", x[is_near], middle)
        return np.asarray(falls)
