"""The guard against cancelling: a penalty on components that point against each other.

Many tensors have no best model of a given rank: the error falls ever more slowly as some components grow without bound
and cancel. The penalty vanishes with the residual, and is zero where nothing cancels. docs/fitting.md has its formula.
"""

import math
import operator
from typing import NamedTuple

import numpy as np

from shmbridge.tensor import Matrix

STRENGTH = 2e-4
OPPOSED = 0.3  # minus the cosine between two components, from which they count as cancelling
OUTWEIGHED = 2  # the sum of the components' squared norms over the model's, from which they all do
GIVES_WAY = 0.05  # of the residual: past it the penalty grows slowly, or it would keep a residual to live on
_NEARLY_ONE = 1 + 1e-6  # keeps the penalty finite for a guess that cancels exactly


class Guard(NamedTuple):
    penalty: float  # to add to the squared error
    slopes: Matrix  # its derivatives by the components' inner products
    stiffness: Matrix  # about its curvature, over the squared error's, when each component moves alone


def guard_of(grams: Matrix, residual: float) -> Guard | None:
    """None if nothing cancels."""
    products = grams.prod(axis=0)
    if not residual > 0 or products.min() >= 0:
        return None
    pairs, whole = _of_pairs(products, residual), _of_all(products, residual)
    if not (both := Guard(*map(operator.add, pairs, whole)) if pairs and whole else pairs or whole):
        return None
    strain = both.penalty / (GIVES_WAY * residual)
    return Guard(GIVES_WAY * residual * math.log1p(strain), both.slopes / (1 + strain), both.stiffness / (1 + strain))


def penalty_of(grams: Matrix, residual: float) -> float:
    return guard.penalty if (guard := guard_of(grams, residual)) else 0.0


def _stake(squares: Matrix, residual: float) -> tuple[Matrix, Matrix]:
    """What cancelling costs at these squared norms, and its derivative. It grows slowly past the residual."""
    return STRENGTH * residual * np.log1p(squares / residual), STRENGTH * residual / (residual + squares)


def _of_pairs(products: Matrix, residual: float) -> Guard | None:
    """A barrier on each pair's cosine, which holds small components too."""
    squares = products.diagonal() + 1e-150
    sizes = np.sqrt(squares)
    areas = sizes * sizes[:, None]
    if (opposition := -products / areas).max() <= OPPOSED:
        return None
    opposition = opposition.clip(OPPOSED, 1)
    excess = (opposition - OPPOSED) / (1 - OPPOSED)
    room = _NEARLY_ONE - excess**2
    barrier, rise = np.log(_NEARLY_ONE / room), 2 / (1 - OPPOSED) * excess / room
    shares = squares / (squares + squares[:, None])  # of the column's component, in its pair
    stakes, by_squares = _stake(2 * shares * squares[:, None], residual)  # the pair's harmonic mean
    forces = stakes * rise / 2
    slopes = -forces / areas
    np.fill_diagonal(slopes, (2 * barrier * by_squares * shares**2).sum(1) - (forces * opposition).sum(1) / squares)
    stiffness = (forces * (1 + rise * (1 - opposition))).sum(axis=1) / squares
    return Guard(float(np.vdot(stakes, barrier)) / 2, slopes, stiffness)


def _of_all(products: Matrix, residual: float) -> Guard | None:
    """On how far the components' squared norms outweigh the model's. Many can cancel with no pair far opposed."""
    apart = products.trace()
    whole = max(products.sum(), (_NEARLY_ONE - 1) * apart)
    if (excess := apart / whole - OUTWEIGHED) <= 0:
        return None
    stake, by_whole = _stake(whole, residual)
    force = 2 * stake * excess / whole
    slopes = force * (np.eye(len(products)) - apart / whole) + by_whole * excess**2
    return Guard(float(stake * excess**2), slopes, np.full(len(products), force))
