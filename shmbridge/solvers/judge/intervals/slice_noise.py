"""This module estimates how the variance of the noise differs between the slices of each mode."""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.stripes import Striped
from shmbridge.tensor import Matrix

# A slice counts as having so many more cells, with the noise of the whole tensor. A few cells may be close by chance.
PRIOR_CELLS = 4


class SliceResiduals(NamedTuple):
    """SliceResiduals are two sums over each slice in this proc's stripe of a mode, whose ratio is a variance."""

    squares: Matrix  # of the residuals, each divided by about the variance that its loss expects at the noise level 1
    cells: Matrix  # what those squares would add up to at that level, which is about the number of cells


def relative_variances(residuals: SliceResiduals, model: Striped, mode: int, parameters: float) -> Matrix:
    """Return the variance of the noise in each slice of a `mode`, over that in the whole tensor. Collective.

    Let q be a slice's squares, and n its cells less the `parameters` that were spent on it. The result is

        (q Σn / Σq + PRIOR_CELLS) / (n + PRIOR_CELLS)

    It is exactly 1 for a slice without cells.
    """
    # A sum in closed form is a difference, which for a slice without cells may be slightly off zero.
    has_cells = residuals.cells > 0.5
    squares = np.where(has_cells, residuals.squares.clip(0), 0)
    free_cells = np.where(has_cells, (residuals.cells - _parameters_spent(model, mode, parameters)).clip(0), 0)
    all_squares, all_free_cells = model.team.sum(np.array([squares.sum(), free_cells.sum()]))
    if not (0 < all_squares < np.inf and all_free_cells < np.inf):
        return np.ones_like(squares)
    return np.asarray((squares / all_squares * all_free_cells + PRIOR_CELLS) / (free_cells + PRIOR_CELLS))


def _parameters_spent(model: Striped, mode: int, parameters: float) -> Matrix:
    """Return how many of the other modes' parameters each slice of a `mode` decides.

    A slice that has a component to itself decides that component's other factors, which then fit its noise. In
    general it decides them by its share a² of the component's unit column.
    """
    is_alive = model.weights != 0
    rows = model.stripes[mode]
    shares = np.einsum("ir,ir,r->i", rows, rows, is_alive / max(is_alive.sum(), 1))
    of_other_modes = parameters * (1 - model.shape[mode] / sum(model.shape))
    return np.asarray(of_other_modes * shares)
