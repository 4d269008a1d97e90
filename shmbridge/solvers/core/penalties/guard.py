"""This module defines the guard against cancelling: a penalty on components that point against each other.

Many tensors have no best model of a given rank: the error falls ever more slowly as some components grow without bound
and cancel. The penalty vanishes with the squared error E, and is zero where nothing cancels. It is

    g log(1 + P / g),  with g = SATURATION E

where P is the sum of a barrier on each opposed pair and of a term for the model as a whole. Both are multiples of
s(v) = STRENGTH E log(1 + v / E), for some squared norm v.
"""

import math
import operator
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import NORM_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.penalty import NO_TERMS, Iterate, Penalty, Proximal, RowTerms
from shmbridge.tensor import Matrix

STRENGTH = 2e-4
OPPOSED = 0.3  # minus the cosine between two components, from which they count as cancelling
OUTWEIGHED = 2  # the sum of the components' squared norms over the model's, from which they all do
# Past this share of the squared error the penalty grows only logarithmically, so it cannot keep a fit from being exact.
SATURATION = 0.05
NEARLY_ONE = 1 + 1e-6  # keeps the penalty finite for a guess that cancels exactly


class Cancellation(NamedTuple):
    """A Cancellation is the guard's value at some factors, with its derivatives."""

    penalty: float
    slopes: Matrix  # its derivatives by the components' inner products
    curvatures: Matrix  # for each component, roughly its curvature as a multiple of the squared error's


class Guard(Penalty):
    """The Guard is that penalty as a sweep of ALS takes it: by its gradient, with a proximal term for its curvature."""

    def __init__(self, team: Team, sum_of_squares: float, mean_weight: float = 1.0) -> None:
        """The error and the `sum_of_squares` are of cells with this `mean_weight`, and so is the penalty."""
        self._team = team
        self._sum_of_squares = sum_of_squares
        self._mean_weight = mean_weight

    def value(self, at: Iterate) -> float:
        found = self._cancellation(at)
        return self._mean_weight * found.penalty if found else 0.0

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        if not at.residual < self._sum_of_squares:  # before the first sweep, the error is not known
            return NO_TERMS
        found = self._team.broadcast(self._cancellation(at))
        if not found:
            return NO_TERMS
        others = all_but(mode, at.grams)
        return RowTerms(proximal=Proximal(found.slopes * others, found.curvatures * others.diagonal()))

    def _cancellation(self, at: Iterate) -> Cancellation | None:
        return cancellation(Iterate(at.grams, at.residual / self._mean_weight))


def cancellation(at: Iterate) -> Cancellation | None:
    """Return the guard's value and its derivatives at a constant error E, or None if nothing cancels."""
    products = at.grams.prod(axis=0)  # of the components with each other, as tensors
    error = at.residual
    if not error > 0 or products.min() >= 0:
        return None
    parts = [part for part in (_of_pairs(products, error), _of_whole(products, error)) if part]
    if not parts:
        return None
    total = Cancellation(*map(operator.add, *parts)) if len(parts) == 2 else parts[0]
    limit = SATURATION * error
    ratio = total.penalty / limit
    return Cancellation(limit * math.log1p(ratio), total.slopes / (1 + ratio), total.curvatures / (1 + ratio))


def _price(squares: Matrix, error: float) -> tuple[Matrix, Matrix]:
    """Return s(v) at these squared norms, and its derivative."""
    return STRENGTH * error * np.log1p(squares / error), STRENGTH * error / (error + squares)


def _of_pairs(products: Matrix, error: float) -> Cancellation | None:
    """Return the sum of -s(h) log(1 - x²) over the pairs of components, or None if no pair is opposed.

    x goes from 0 to 1 as the pair's cosine goes from -OPPOSED to -1, and h is the harmonic mean of their squared norms.
    """
    squares = products.diagonal() + NORM_GUARD
    norms = np.sqrt(squares)
    outer_norms = norms * norms[:, None]
    opposition = -products / outer_norms
    if opposition.max() <= OPPOSED:
        return None
    opposition = opposition.clip(OPPOSED, 1)
    x = (opposition - OPPOSED) / (1 - OPPOSED)
    room = NEARLY_ONE - x**2
    barrier = np.log(NEARLY_ONE / room)
    barrier_slopes = 2 / (1 - OPPOSED) * x / room  # by the opposition
    shares = squares / (squares + squares[:, None])  # of the column's component, in its pair
    prices, price_slopes = _price(2 * shares * squares[:, None], error)
    by_opposition = prices * barrier_slopes / 2  # each pair stands twice in the matrix
    through_price = (2 * barrier * price_slopes * shares**2).sum(axis=1)
    through_cosines = (by_opposition * opposition).sum(axis=1) / squares
    slopes = -by_opposition / outer_norms
    np.fill_diagonal(slopes, through_price - through_cosines)
    curvatures = (by_opposition * (1 + barrier_slopes * (1 - opposition))).sum(axis=1) / squares
    return Cancellation(float(np.vdot(prices, barrier)) / 2, slopes, curvatures)


def _of_whole(products: Matrix, error: float) -> Cancellation | None:
    """Return s(‖M‖²) (q - OUTWEIGHED)², where the components' squared norms add up to q times the model's, ‖M‖².

    Return None if q is at most OUTWEIGHED. The term is there because many components can cancel
    with no pair far opposed.
    """
    apart = products.trace()
    together = max(products.sum(), (NEARLY_ONE - 1) * apart)
    excess = apart / together - OUTWEIGHED
    if excess <= 0:
        return None
    price, price_slope = _price(together, error)
    by_apart = 2 * price * excess / together
    slopes = by_apart * (np.eye(len(products)) - apart / together) + price_slope * excess**2
    return Cancellation(float(price * excess**2), slopes, np.full(len(products), by_apart))
