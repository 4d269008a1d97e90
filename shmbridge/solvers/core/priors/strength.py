"""This module says how strongly the prior acts on each row. It is there for the hidden cells, and fades with them.

With h the hidden share of the row's slice, or of the whole tensor if that is larger, the strength is

    min(1, h / FULL_STRENGTH_SHARE)

So a fit with a few missing cells is the complete fit, and a slice that is largely missing still gets the whole prior.
"""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.preparation.scaling import cells_by_slice
from shmbridge.tensor import Box, Matrix

FULL_STRENGTH_SHARE = 0.01
LEAST_STRENGTH = 1e-6  # which still decides whatever a row's cells leave open


class Strengths(NamedTuple):
    """Strengths are the shares of the whole prior that act on the rows."""

    by_row: list[Matrix]  # for each mode, of the rows in this proc's window
    mean: float  # over the rows of all procs


def strengths_for(hidden_shares: Matrix) -> Matrix:
    """Return the strengths for rows that have these shares h."""
    return np.clip(hidden_shares / FULL_STRENGTH_SHARE, 0, 1)


def prior_strengths(tensor: DistributedTensor, window: Box) -> Strengths:
    """Return the strengths for a tensor that has a mask. Collective."""
    all_cells = Box.whole(tensor.shape).cells
    hidden_share = (all_cells - tensor.cells) / all_cells
    if hidden_share >= FULL_STRENGTH_SHARE:
        return Strengths([np.ones(length) for length in window.lengths], 1.0)
    by_row = []
    total = 0.0
    for mode, length in enumerate(tensor.shape):
        seen = cells_by_slice(tensor, mode) / min(all_cells // length, 1e300)
        shares = np.maximum(1 - seen, hidden_share)
        strengths = np.maximum(strengths_for(shares), LEAST_STRENGTH)
        by_row.append(strengths[slice(*window[mode])].copy())
        total += strengths.sum()
    return Strengths(by_row, total / sum(tensor.shape))
