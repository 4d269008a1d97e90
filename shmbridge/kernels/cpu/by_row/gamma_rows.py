"""The update of non-negative rows under a Gamma prior, in one pass with the sums from which that prior is learned."""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices, drain
from shmbridge.kernels.cpu.rows import filled, rows, square_root, total
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.kernels.thresholds import TINY
from shmbridge.tensor import Matrix

COLUMNS: int = constant()

ROWS_PER_LOGARITHM = 8  # whose product stays in range


@helper
def terms_of(counts: Any, expected: Any, weights: Any, noise: float) -> Any:
    """Of counts beside those that the prior expects, for rows or arrays.

    Each of the two as a share of all that is known; the new entry over the prior's; how far the counts narrow the
    entry down, in `_log_gap`; and by what factor they raise its precision.
    """
    share = 1.0 / (weights + expected)
    known = weights + counts
    narrowing = _log_gap(weights / noise) - _log_gap(known / noise)
    return share * counts, share * expected, share * known, narrowing, known / weights


@helper
def _log_gap(shapes: Any) -> Any:
    """The logarithm of a Gamma variable's mean less the mean of its logarithm, to within 1.5% (Minka 2002)."""
    return (1.0 + 3.0 * shapes) / (shapes * (1.0 + 6.0 * shapes))


@Kernel
def update_by_prior(
    factor: Rows,
    sums: Rows,
    variances: Matrix,
    listed: Indices,
    seen_shares: Matrix,
    roots: Matrix,
    levels: Matrix,
    strengths: Matrix,
    given: Matrix,
    level_weight: float,
    noise: float,
    totals: Matrix,
) -> None:
    """Change the listed `sums` so that the plain update gives each entry its mean under the prior.

    `seen_shares`, `roots`, `levels` and `strengths` have a row for each listed one. `roots` keeps the new entries'
    square roots, and `levels` each row's level with its counts and their expectation. `variances` get the entries'
    relative ones. The rows of `given` are, for each component: what turns an entry into counts; its centre; the prior's
    weight in counts; and the counts and the share that its anchor adds. A row's strength multiplies that weight in the
    new entries alone, so that the variances and the totals are those of the whole prior.

    To `totals` are added the sums of the first four `terms_of`, with the third less 1; of the logarithms of the third
    and the last; of how far the entries went on the way that they had come; and of the new entries.
    """
    entries, right = rows(factor, COLUMNS, COLUMNS, 0), rows(sums, COLUMNS, COLUMNS, 0)
    unsure, shares = rows(variances, COLUMNS, COLUMNS, 0), rows(seen_shares, COLUMNS, COLUMNS, 0)
    earlier, each, added = (
        rows(roots, COLUMNS, COLUMNS, 0),
        rows(given, COLUMNS, COLUMNS, 0),
        rows(totals, COLUMNS, COLUMNS, 0),
    )
    to_counts, centres, weights = each[0], each[1], each[2]
    held = np.ones((2, COLUMNS))
    products = rows(held, COLUMNS, COLUMNS, 0)
    for j, i in enumerate(listed):
        entry, seen = filled(each, entries[i]), shares[j]
        counts = entry * (drain(right, sums.shape, i) + each[3] * seen)
        expected = (seen + each[4]) * centres
        trust = weights / (weights + expected * levels[j, 0])  # in the prior
        of_row, of_prior = total(trust * counts), total(trust * expected)
        level = (level_weight + of_row) / (level_weight + of_prior)
        levels[j, 0], levels[j, 1], levels[j, 2] = level, of_row, of_prior

        found, due, ratios, narrowing, sharpening = terms_of(counts, expected * level, weights, noise)
        acting = strengths[j] * weights
        new = (acting + counts) / (acting + expected * level) * centres * level
        right[i] = new / (entry + TINY)
        # The level's doubt is common to a row's components, so it counts once for each that matters.
        parts = new / (total(new) + TINY)
        of_level = trust * trust / (total(parts * parts) * (level_weight + of_row) + TINY)
        unsure[i] = noise * (1.0 / (weights + counts) + of_level)
        before, after = square_root(entry * to_counts), square_root(new)
        added[6] += (after - before) * (before - earlier[j] + 0.01 * (after - before))
        earlier[j] = after

        added[0] += found
        added[1] += due
        added[2] += ratios - 1.0
        added[3] += narrowing
        added[7] += new
        products[0] *= ratios
        products[1] *= sharpening
        if (j + 1) % ROWS_PER_LOGARITHM == 0 or j + 1 == listed.size:
            for r in range(COLUMNS):
                totals[4, r] += math.log(held[0, r])
                totals[5, r] += math.log(held[1, r])
            products[0] = products[1] = filled(products, 1.0)
