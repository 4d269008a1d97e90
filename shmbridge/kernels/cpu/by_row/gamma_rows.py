"""Update non-negative rows under a Gamma prior, in one pass with the sums from which that prior is learned.

An entry is measured by the count that it puts on its slice. Its prior has the mean c l, where c is its column's
*centre* and l is its row's *level*, and counts for as much as w observed counts, its *weight*. The weight is the Gamma
distribution's shape times the *noise* φ. The data give the entry n counts, and the share e of it lies in observed
cells, so that the prior expects E = e c l counts. The entry's posterior mean is then

    c l (w + n) / (w + E)

The levels have a Gamma prior of their own, with the mean 1. docs/missing.md describes the model.
"""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, rows, square_root
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.tensor import Matrix

COLUMNS: int = constant()

ROWS_PER_LOGARITHM = 8  # a sum of logarithms is taken as the logarithm of a product, which stays in range for so many
OWN_STEP_SHARE = 0.01  # how much of a step's own square counts as progress, beside its product with the step before

# The rows of `given`. Each has a number for each component.
TO_COUNTS = 0  # the count that a factor entry of 1 puts on its slice
CENTRE = 1  # c
WEIGHT = 2  # w
ANCHOR_COUNTS = 3  # made-up data that hold a mostly hidden component: n gains this times e times the factor entry
ANCHOR_SHARE = 4  # and e gains this

# The columns of `levels`, which has a row for each listed row.
LEVEL = 0  # l
LEVEL_COUNTS = 1  # the counts from which l was estimated
LEVEL_EXPECTED = 2  # what a level of 1 would expect of them

# The rows of `totals`. Each has a sum over the listed rows for each component. The first six are of `terms_of`.
COUNT_SHARES = 0
EXPECTED_SHARES = 1
RATIOS_LESS_ONE = 2
GAP_DECREASES = 3
LOG_RATIOS = 4
LOG_SHAPE_RATIOS = 5
PROGRESS = 6  # the inner product of this step with the one before, in the square roots of the entries
NEW_ENTRIES = 7


@helper
def terms_of(counts: Any, expected: Any, weights: Any, noise: float) -> Any:
    """Return the five terms from which the prior is learned, for rows in a kernel or for numpy's arrays.

    With n the `counts`, E the `expected` counts, w the `weights` and φ the `noise`, they are:

    - the count share, n / (w + E);
    - the expected share, E / (w + E);
    - the ratio of the posterior's mean to the prior's, (w + n) / (w + E);
    - the decrease of `_log_gap` from the prior's shape w / φ to the posterior's, (w + n) / φ;
    - the ratio of those shapes, (w + n) / w.
    """
    inverse = 1.0 / (weights + expected)
    posterior_weights = weights + counts
    gap_decrease = _log_gap(weights / noise) - _log_gap(posterior_weights / noise)
    return inverse * counts, inverse * expected, inverse * posterior_weights, gap_decrease, posterior_weights / weights


@helper
def _log_gap(shapes: Any) -> Any:
    """Return log E[x] - E[log x] = log k - ψ(k) for a Gamma variable x of shape k, to within 1.5% (Minka 2002)."""
    return (1.0 + 3.0 * shapes) / (shapes * (1.0 + 6.0 * shapes))


@Kernel
def update_by_prior(
    factor: Rows,
    sums: Rows,
    variances: Matrix,
    listed: Indices,
    observed_shares: Matrix,
    roots: Matrix,
    levels: Matrix,
    strengths: Matrix,
    given: Matrix,
    level_weight: float,
    noise: float,
    totals: Matrix,
) -> None:
    """Change the listed rows of `sums` so that the plain multiplicative update gives each entry its posterior mean.

    An entry's n is its value in `factor` times its value in `sums`. `variances` gets each entry's posterior variance
    over its squared mean, and `totals` is added to. `level_weight` is the weight of the levels' prior.

    These arguments have a row for each listed row:

    - `observed_shares` holds e.
    - `roots` holds the square roots of the counts that the last update gave the entries, and gets this update's.
    - `levels` is updated before the entries are.
    - `strengths` multiplies w, but only in the new entries. The variances and the totals are those of the whole prior.
    """
    entries = rows(factor, COLUMNS, COLUMNS, 0)
    sum_rows = rows(sums, COLUMNS, COLUMNS, 0)
    variance_rows = rows(variances, COLUMNS, COLUMNS, 0)
    share_rows = rows(observed_shares, COLUMNS, COLUMNS, 0)
    root_rows = rows(roots, COLUMNS, COLUMNS, 0)
    given_rows = rows(given, COLUMNS, COLUMNS, 0)
    total_rows = rows(totals, COLUMNS, COLUMNS, 0)
    to_counts = given_rows[TO_COUNTS]
    centres = given_rows[CENTRE]
    weights = given_rows[WEIGHT]
    products = np.ones((2, COLUMNS))  # of the ratios and of the shape ratios, since their logarithms were last taken
    product_rows = rows(products, COLUMNS, COLUMNS, 0)
    for j, i in enumerate(listed):
        entry = as_row(given_rows, entries[i])
        share = share_rows[j]
        counts = entry * (drain(sum_rows, sums.shape, i) + given_rows[ANCHOR_COUNTS] * share)
        expected = (share + given_rows[ANCHOR_SHARE]) * centres  # at a level of 1

        # An entry tells of its row's level as far as the prior, and not its own counts, decides it.
        shrinkage = weights / (weights + expected * levels[j, LEVEL])
        level_counts = lane_sum(shrinkage * counts)
        level_expected = lane_sum(shrinkage * expected)
        level = (level_weight + level_counts) / (level_weight + level_expected)
        levels[j, LEVEL] = level
        levels[j, LEVEL_COUNTS] = level_counts
        levels[j, LEVEL_EXPECTED] = level_expected

        terms = terms_of(counts, expected * level, weights, noise)
        count_shares, expected_shares, ratios, gap_decreases, shape_ratios = terms
        row_weights = strengths[j] * weights
        new = (row_weights + counts) / (row_weights + expected * level) * centres * level
        sum_rows[i] = new / (entry + MASS_GUARD)

        # The level's variance is common to a row's components, so it counts once for each one that matters.
        # Their effective number is 1 over the sum of the squares of their parts of the row.
        parts = new / (lane_sum(new) + MASS_GUARD)
        from_level = shrinkage * shrinkage / (lane_sum(parts * parts) * (level_weight + level_counts) + MASS_GUARD)
        variance_rows[i] = noise * (1.0 / (weights + counts) + from_level)

        old_root = square_root(entry * to_counts)
        new_root = square_root(new)
        step = new_root - old_root
        total_rows[PROGRESS] += step * (old_root - root_rows[j] + OWN_STEP_SHARE * step)
        root_rows[j] = new_root

        total_rows[COUNT_SHARES] += count_shares
        total_rows[EXPECTED_SHARES] += expected_shares
        total_rows[RATIOS_LESS_ONE] += ratios - 1.0
        total_rows[GAP_DECREASES] += gap_decreases
        total_rows[NEW_ENTRIES] += new
        product_rows[0] *= ratios
        product_rows[1] *= shape_ratios
        if (j + 1) % ROWS_PER_LOGARITHM == 0 or j + 1 == listed.size:
            for r in range(COLUMNS):
                totals[LOG_RATIOS, r] += math.log(products[0, r])
                totals[LOG_SHAPE_RATIOS, r] += math.log(products[1, r])
            product_rows[0] = product_rows[1] = as_row(product_rows, 1.0)
