"""How data scatter about a model's predictions, under each loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmbridge.tensor.models.means import Values


class Noise(NamedTuple):
    """A datum's standard deviation is the fit's noise level times `shape` of its mean."""

    shape: Callable[[Values], Values] = np.ones_like
    lowest: float = -np.inf  # of the data. Above it they follow a Gamma distribution, and without it a normal one
    of_counts: bool = False
    is_binary: bool = False

    def bounds(self, means: Values, deviations: Values, share: float) -> tuple[Values, Values]:
        """Between which lies this `share` of the data, with as much on either side."""
        from scipy.special import gammaincinv, ndtri  # slow to import

        tail = (1 - share) / 2
        if self.is_binary:
            return (means > 1 - tail).astype(float), (means > tail).astype(float)
        if self.lowest == -np.inf:
            return means + ndtri(tail) * deviations, means - ndtri(tail) * deviations
        above = np.maximum(means - self.lowest, 1e-300)
        with np.errstate(over="ignore", divide="ignore"):
            shapes = np.clip((above / deviations) ** 2, 1e-6, 1e20)
        lower, upper = (self.lowest + above / shapes * gammaincinv(shapes, below) for below in (tail, 1 - tail))
        return lower, upper


_COUNTS = Noise(np.sqrt, 0, of_counts=True)
_NOISES: dict[str, Callable[[str], Noise]] = {  # from the loss's parameter
    **dict.fromkeys(("poisson", "poisson-log"), lambda _: _COUNTS),
    **dict.fromkeys(("gamma", "rayleigh"), lambda _: Noise(np.abs, 0)),
    **dict.fromkeys(
        ("bernoulli-odds", "bernoulli-logit"), lambda _: Noise(lambda p: np.sqrt(p * (1 - p)), 0, is_binary=True)
    ),
    "zero-truncated-poisson": lambda _: Noise(lambda mean: np.sqrt(np.maximum(mean - 1, 0)), 1, of_counts=True),
    "negative-binomial": lambda failures: _COUNTS._replace(
        shape=lambda mean: np.sqrt(mean + mean**2 / float(failures))
    ),
    "beta": lambda power: Noise(lambda mean: np.maximum(mean, 1e-30) ** (1 - float(power) / 2), 0),
}


def noise_under(loss: str) -> Noise:
    """A loss as reports name it. Those of the user's own are taken to have normal noise."""
    name, _, parameter = loss.partition(":")
    return _NOISES[name](parameter) if name in _NOISES else Noise()
