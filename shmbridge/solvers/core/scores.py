"""Say how surprising a slice is, by comparing its misfit and its row with those of other slices.

A score is in robust standard deviations. Throughout, `gram` is the elementwise product G of the Gram matrices of the
other modes' factors, so that the model's slice for a row a has the norm |a| = √(aᵀ G a).
"""

import numpy as np

from shmbridge.kernels.thresholds import NORM_GUARD, ZERO_GUARD
from shmbridge.tensor import Matrix

NEIGHBOURS = 3  # a row is familiar once so many are near it, so that one odd slice does not excuse the next
MOST_MAGNIFICATION = 10  # of a small row's distance, which would otherwise be infinite for a row of zeros

# The spread is this quantile of the departures' magnitudes, over the same quantile for a standard normal distribution.
# The median would leave out a large minority, such as all weekends.
SPREAD_QUANTILE = 0.8
NORMAL_QUANTILE = 1.2816

# How exactly a misfit is known, as a share of its slice's norm. One that comes from a difference of sums has only half
# the digits. One that comes from each cell's own residual is limited by the damping in the solve for its row.
RESOLUTION = 1e-6
CELLWISE_RESOLUTION = 1e-10


def median(values: Matrix) -> float:
    """Return the median. For a few values this is much faster than numpy's, and a stream needs several in each step."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def squared_norms(rows: Matrix, gram: Matrix) -> Matrix:
    """Return |a|² = aᵀ G a for each of the `rows` a."""
    return np.asarray(np.abs(np.einsum("ir,ir->i", rows @ gram, rows)))


def squared_distances(rows: Matrix, known: Matrix, gram: Matrix) -> Matrix:
    """Return the matrix of |a - b|² for each of the `rows` a and each `known` row b."""
    centre = rows[0] if len(rows) == 1 else np.median(known, axis=0)  # or a baseline would take up all the digits
    rows = rows - centre
    known = known - centre
    sums_of_squares = squared_norms(rows, gram)[:, None] + squared_norms(known, gram)
    return np.asarray(np.abs(sums_of_squares - 2 * rows @ gram @ known.T))


def distances_to_familiar(rows: Matrix, known: Matrix, gram: Matrix, neighbours: int = NEIGHBOURS) -> Matrix:
    """Return |a - b| · clip(|b| / |a|, 1, 10) for each of the `rows` a.

    Here b is the farthest of the `neighbours` rows among the `known` ones that are nearest to a.
    The second factor makes a tenth of the usual row as far off as ten times it.
    """
    squares = squared_distances(rows, known, gram)
    position = min(neighbours, len(known)) - 1
    neighbour = np.argpartition(squares, position, axis=1)[:, position]
    neighbours_squares = squared_norms(known[neighbour], gram)
    own_squares = np.maximum(squared_norms(rows, gram), neighbours_squares / MOST_MAGNIFICATION**2 + ZERO_GUARD)
    squared_magnification = np.maximum(neighbours_squares / own_squares, 1)
    return np.asarray(np.sqrt(squares[np.arange(len(rows)), neighbour] * squared_magnification))


def departures(values: Matrix, usual: Matrix | float, rounding: Matrix | float) -> Matrix:
    """Return how far `values` lie above the `usual` one, as √(2 + 2 value / usual) - 2.

    The root shortens the long upper tail that misfits have. Differences within `rounding` count for little.
    """
    return np.asarray(2 * np.sqrt(1 + (values - usual) / (2 * usual + rounding + NORM_GUARD)) - 2)


def spread_of(known: Matrix) -> float:
    """Return a robust standard deviation of n `known` departures, plus 1 / (n + 1), since a few say little."""
    count = len(known)
    quantile = float(np.sort(np.abs(known))[int(SPREAD_QUANTILE * (count - 1))]) if count else 0.0
    return quantile / NORMAL_QUANTILE + 1 / (count + 1)


def score_of(misfits: Matrix, distances: Matrix) -> Matrix:
    """Return √(misfit² + max(distance, 0)²), for departures that were divided by their spreads.

    A misfit can be too small, as when sensors die, but no row is too familiar.
    """
    return np.asarray(np.hypot(misfits, np.maximum(distances, 0)))
