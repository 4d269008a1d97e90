"""Three losses from outside the package. Each is one record, which a test enters in the table for its own duration."""

import math

import numpy as np

from shmbridge.tensor.losses import EPS, ClosedForm, Loss, Noise
from shmbridge.tensor.losses.record import BINARY, NONNEGATIVE, NONNEGATIVE_FACTORS, POSITIVE


def gamma_log():
    """Return the Gamma loss for a model of the mean's logarithm, which has a mean and a noise of its own."""
    return Loss(
        value=lambda x, m: x * math.exp(-m) + m,
        derivative=lambda x, m: 1 - x * math.exp(-m),
        domain=POSITIVE,
        link=math.log,
        mean=np.exp,
        noise=Noise(np.abs, lowest=0),
    )


class HellingerForm(ClosedForm):
    """The loss is f(x, m) = m - 2 √(x (m + ε)) + x, which is (√m - √x)² but for ε."""

    degree = 1

    def value(self, x, m, epsilon):
        return m - 2 * np.sqrt(x * (m + epsilon)) + x

    def slope(self, x, m, epsilon):
        return 1 - np.sqrt(x / (m + epsilon))

    def curvature(self, x, m, epsilon):
        return np.sqrt(x / (m + epsilon)) / (m + epsilon) / 2


def hellinger():
    """Return the squared Hellinger distance, which has a closed form for the zeros."""
    return Loss(
        value=lambda x, m: m - 2 * math.sqrt(x * (m + EPS)) + x,
        derivative=lambda x, m: 1 - math.sqrt(x / (m + EPS)),
        bounds=NONNEGATIVE_FACTORS,
        domain=NONNEGATIVE,
        noise=Noise(np.sqrt, lowest=0),
        closed_form=HellingerForm(),
    )


def presence():
    """Return the loss for whether a Poisson count of the rate m is above zero. Its data are binary."""
    return Loss(
        value=lambda x, m: (1 - x) * m - x * math.log(EPS - math.expm1(-m)),
        derivative=lambda x, m: 1 - x - x * math.exp(-m) / (EPS - math.expm1(-m)),
        bounds=NONNEGATIVE_FACTORS,
        domain=BINARY,
        link=lambda chance: -math.log1p(-min(chance, 0.99)),
        mean=lambda rates: -np.expm1(-rates),
        noise=Noise(lambda chance: np.sqrt(chance * (1 - chance)), lowest=0, is_binary=True),
    )


TOY_LOSSES = {"gamma-log": gamma_log, "hellinger": hellinger, "presence": presence}
