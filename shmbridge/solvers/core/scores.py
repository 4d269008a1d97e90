"""How surprising a slice is: its misfit and its row, each against those of other slices.

A score is in robust standard deviations. docs/streams.md has the formulas.
"""

import numpy as np

from shmbridge.tensor import Matrix

NEIGHBOURS = 3  # a row is familiar once so many are near it, so that one odd slice does not excuse the next
MOST_MAGNIFIED = 10  # the distance of a row that is far smaller than its neighbour
ORDINARY = 0.8  # the share of departures that give the spread. A median would leave out all weekends
DEVIATIONS_OF_ORDINARY = 1.2816  # that share of a normal distribution lies within so many standard deviations
RESOLUTION = 1e-6  # of a slice's norm, for a misfit that comes from a difference of sums and so has half the digits
CELLWISE_RESOLUTION = (
    1e-10  # for one that comes from each cell's own residual. The damping of a row's solve leaves that
)


def median(values: Matrix) -> float:
    """Return the median. For a few values this is much faster than numpy's, and a stream needs several in each step."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def squared_distances(rows: Matrix, known: Matrix, gram: Matrix) -> Matrix:
    """Return (a - b)ᵀ `gram` (a - b) for each of the `rows` a and each `known` one b."""
    centre = rows[0] if len(rows) == 1 else np.median(known, axis=0)  # or a baseline would take up all the digits
    rows = rows - centre
    known = known - centre
    return np.asarray(np.abs(_squares(rows, gram)[:, None] + _squares(known, gram) - 2 * rows @ gram @ known.T))


def _squares(rows: Matrix, gram: Matrix) -> Matrix:
    return np.asarray(np.abs(np.einsum("ir,ir->i", rows @ gram, rows)))


def distances_to_familiar(rows: Matrix, known: Matrix, gram: Matrix, neighbours: int = NEIGHBOURS) -> Matrix:
    """Return each row's distance from its third nearest among the `known` ones, or from the farthest if they are fewer.

    The distance between rows a and b is that between the slices which they stand for: √((a - b)ᵀ `gram` (a - b)).
    If a is the smaller, this is multiplied by |b| / |a|, so that a tenth of the usual is as far off as ten times.
    """
    squares = squared_distances(rows, known, gram)
    place = min(neighbours, len(known)) - 1
    nearest = np.argpartition(squares, place, axis=1)[:, place]
    theirs = _squares(known[nearest], gram)
    ratios = theirs / np.maximum(_squares(rows, gram), theirs / MOST_MAGNIFIED**2 + 1e-300)
    return np.asarray(np.sqrt(squares[np.arange(len(rows)), nearest] * np.maximum(ratios, 1)))


def departures(values: Matrix, usual: Matrix | float, rounding: Matrix | float) -> Matrix:
    """Return how far `values` lie above the `usual` one, as √(2 + 2 value / usual) - 2.

    The root shortens the long upper tail that misfits have. Differences within `rounding` count for little.
    """
    return np.asarray(2 * np.sqrt(1 + (values - usual) / (2 * usual + rounding + 1e-150)) - 2)


def spread_of(known: Matrix) -> float:
    """Return the standard deviation of the `known` departures, robustly. It is made wider the fewer they are."""
    ordinary = float(np.sort(np.abs(known))[int(ORDINARY * (len(known) - 1))]) if len(known) else 0.0
    return ordinary / DEVIATIONS_OF_ORDINARY + 1 / (len(known) + 1)


def score_of(misfits: Matrix, distances: Matrix) -> Matrix:
    """Join two standardised departures. A misfit can be too small, as when sensors die, but no row is too familiar."""
    return np.asarray(np.hypot(misfits, np.maximum(distances, 0)))
