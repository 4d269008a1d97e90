"""Describe how data scatter about a model's predictions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmbridge.on_demand import OnDemand
from shmbridge.tensor.losses.mean import Values

special = OnDemand("scipy.special")  # which is slow to import


def level_in(figures: Mapping[str, Any]) -> float | None:
    """Return the noise level for intervals among a fit's `figures`. It leaves out the outliers, if there are any."""
    level: float | None = figures.get("typical_noise", figures.get("noise"))
    return level


class Noise(NamedTuple):
    """A Noise is a family of distributions. `Noise()` is the normal one, with the same variance everywhere.

    A datum's standard deviation is the fit's noise level times `shape` of the datum's mean.
    Data that have a `lowest` value are taken to follow a Gamma distribution above it. If they can also be that
    value exactly, the noise `reaches_lowest`.
    """

    shape: Callable[[Values], Values] = np.ones_like
    lowest: float = -np.inf
    of_counts: bool = False
    is_binary: bool = False
    reaches_lowest: bool = False

    def bounds(self, means: Values, deviations: Values, share: float, are_whole: bool) -> tuple[Values, Values]:
        """Return the lower and upper bounds that hold this `share` of the data, with as much beyond each.

        If the data `are_whole` numbers, so are the bounds.
        """
        tail = (1 - share) / 2
        if self.is_binary:
            return (means > 1 - tail).astype(float), (means > tail).astype(float)
        if self.lowest == -np.inf:
            return means + special.ndtri(tail) * deviations, means - special.ndtri(tail) * deviations
        above_lowest = np.maximum(means - self.lowest, 1e-300)
        with np.errstate(over="ignore", divide="ignore"):
            gamma_shapes = np.clip((above_lowest / deviations) ** 2, 1e-6, 1e20)
        gamma_scales = above_lowest / gamma_shapes
        lower = self.lowest + gamma_scales * special.gammaincinv(gamma_shapes, tail)
        upper = self.lowest + gamma_scales * special.gammaincinv(gamma_shapes, 1 - tail)
        if are_whole:
            return lower.round(), upper.round()
        if self.reaches_lowest:
            # A Gamma distribution has no mass at its end. But a sum of a Poisson number of equal amounts, with the same
            # mean and variance, is empty with the chance exp(-shape).
            lower = np.where(np.exp(-gamma_shapes) > tail, self.lowest, lower)
        return lower, upper
