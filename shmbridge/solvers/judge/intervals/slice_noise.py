"""This module estimates how the variance of the noise differs between the slices of each mode."""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Matrix

# A slice counts as having so many more cells, with the noise of the whole tensor. A few cells may be close by chance.
PRIOR_CELLS = 2


class SliceResiduals(NamedTuple):
    """SliceResiduals are two sums over each slice in this proc's stripe of a mode, whose ratio is a variance."""

    squares: Matrix  # of the residuals, each divided by about the variance that its loss expects at the noise level 1
    cells: Matrix  # what those squares would add up to at that level, which is about the number of cells


def relative_variances(residuals: SliceResiduals, team: Team) -> Matrix:
    """Return the variance of the noise in each slice, over that in the whole tensor. Collective.

    With r a slice's mean square over that of all slices, and n its cells, that is

        (n r + PRIOR_CELLS) / (n + PRIOR_CELLS)
    """
    squares = residuals.squares.clip(0)  # a sum in closed form is a difference, which may be slightly negative
    cells = residuals.cells.clip(0)
    all_squares, all_cells = team.sum(np.array([squares.sum(), cells.sum()]))
    if not 0 < all_squares < np.inf:
        return np.ones_like(cells)
    return np.asarray((squares / all_squares * all_cells + PRIOR_CELLS) / (cells + PRIOR_CELLS))
