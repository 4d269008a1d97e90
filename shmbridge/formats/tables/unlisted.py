"""Judge from a table's values whether its cells without rows can be zeros.

They can if the values are counts or amounts, such as sales. If they are measurements, such as air pressures, then
zero lies far from all of them, and a cell without rows is more likely to be unknown.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import as_keyword
from shmbridge.tensor import Box, Matrix, Shape
from shmbridge.tensor.missing import Unlisted

log = logging.getLogger(__name__)

# Zero is far outside values of one sign if the standard deviation of their logarithms is under this.
NARROW = 0.25
# The share of the values that must have that sign. It is under 1 so that a stray -999 does not decide.
ONE_SIGN = 0.99
# From this share of cells with rows, a table looks like a grid with gaps, and values are also judged within slices.
WELL_FILLED = 0.25
# A standard deviation may be this many standard errors larger than it was measured, so a few values prove nothing.
STANDARD_ERRORS = 4
# Up to this mean, whole numbers are taken for counts however little they vary.
SMALL_COUNT = 10
# Values are all the same, but for rounding, if their standard deviation is at most this share of their mean.
_CONSTANT = 1e-12
# No table fills this many cells well. A larger number could overflow a float.
_MANY_CELLS = 2**100

SumOverProcs = Callable[[Any], Matrix]  # This adds up a list of numbers or arrays, item by item, over all procs.


def judge_unlisted(
    coords: NDArray[Any], values: Matrix, shape: Shape, missing: int, sum_over_procs: SumOverProcs, may_warn: bool
) -> Unlisted:
    """Return ZEROS if the cells without rows can be zeros, given the other cells, and otherwise IN_DOUBT.

    `missing` counts the cells that are known to be missing, and so are not in question.
    If the rest pass for zeros although the values may be measurements, and `may_warn` is set, log a warning.
    """
    own_fractions = np.count_nonzero(values != np.rint(values))
    count, fractions, total = sum_over_procs([values.size, own_fractions, values.sum()])
    are_whole = not fractions
    mean = total / count
    (squares,) = sum_over_procs([np.square(values - mean).sum()])
    deviation = np.sqrt(squares / count)
    is_constant = deviation <= _CONSTANT * abs(mean)  # the rows only mark their cells
    if is_constant or (are_whole and 0 <= mean <= SMALL_COUNT):
        return Unlisted.ZEROS

    listed = int(count)
    cells = Box.whole(shape).cells
    zeros = cells - listed - missing
    is_well_filled = listed >= WELL_FILLED * min(listed + zeros, _MANY_CELLS)
    is_far_from_zero = _log_spread(coords, values, shape, sum_over_procs, within_slices=is_well_filled) < NARROW
    # Counts vary at least as much as a Poisson's, whose variance is their mean. Half of that is let pass.
    may_be_counts = are_whole and mean > 0 and _upper_bound(deviation, count - 1) ** 2 >= mean / 2
    if is_far_from_zero and not may_be_counts:
        return Unlisted.IN_DOUBT

    may_be_measurements = is_far_from_zero or (is_well_filled and not are_whole)
    if may_be_measurements and zeros and may_warn:
        log.warning(
            "%s of %s cells have no row, and are zeros; if the values are measurements, use %s",
            f"{zeros:,}",
            f"{cells:,}",
            as_keyword("aggregate", "mean"),
        )
    return Unlisted.ZEROS


def _log_spread(
    coords: NDArray[Any], values: Matrix, shape: Shape, sum_over_procs: SumOverProcs, within_slices: bool
) -> float:
    """Return an upper bound on the standard deviation of log |value|, or infinity unless nearly all have one sign.

    With `within_slices`, the deviation is also taken within the slices of each mode, and the least is returned.
    One mode may be the quantity that is measured, and each quantity then has a scale of its own.
    """
    own_counts = [values.size, np.count_nonzero(values > 0), np.count_nonzero(values < 0)]
    count, positive, negative = sum_over_procs(own_counts)
    if max(positive, negative) < ONE_SIGN * count:
        return np.inf
    has_sign = values > 0 if positive > negative else values < 0
    logs = np.log(np.abs(values[has_sign]))
    (squares,) = sum_over_procs([np.square(logs).sum()])  # a dot product would wake BLAS's threads in every proc

    def pooled_deviation(groups: NDArray[Any], group_count: int) -> float:
        """Bound s, where s² = (Σ logs² - Σ_g S_g² / n_g) / Σ_g (n_g - 1), and the n_g logs of group g sum to S_g."""
        own_sizes = np.bincount(groups, minlength=group_count)
        own_sums = np.bincount(groups, logs, group_count)
        sizes, sums = sum_over_procs([own_sizes, own_sums])
        freedom = sizes.sum() - np.count_nonzero(sizes)
        squares_within = squares - np.sum(sums**2 / np.maximum(sizes, 1))
        return _upper_bound(np.sqrt(max(squares_within, 0) / max(freedom, 1)), freedom)

    spreads = [pooled_deviation(np.zeros(logs.size, np.int8), 1)]
    if within_slices:
        spreads += [pooled_deviation(indices[has_sign], length) for indices, length in zip(coords, shape, strict=True)]
    return min(spreads)


def _upper_bound(deviation: float, freedom: float) -> float:
    """Return how large a standard deviation may be, if it was measured as s with f degrees of freedom.

    The standard error of s is s / √(2f), so the bound is s · (1 + STANDARD_ERRORS / √(2f)).
    """
    if freedom <= 1:
        return np.inf
    return float(deviation * (1 + STANDARD_ERRORS / np.sqrt(2 * freedom)))
