"""This module estimates how the variance of the noise differs between the slices of each mode."""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.stripes import Striped
from shmbridge.parallel.team import Team
from shmbridge.tensor import Matrix

# These limit how many cells with the noise of the whole tensor are added to each slice's own.
LEAST_PRIOR_CELLS = 4  # however much the slices differ, since a few cells may be close by chance
MOST_PRIOR_CELLS = 1e6  # if they differ no more than by chance
# The parameters that a slice decides are only estimated, so at least this share of its cells counts as left over.
LEAST_FREE_SHARE = 0.25


class SliceResiduals(NamedTuple):
    """SliceResiduals are two sums over each slice in this proc's stripe of a mode, whose ratio is a variance."""

    squares: Matrix  # of the residuals, each divided by about the variance that its loss expects at the noise level 1
    cells: Matrix  # what those squares would add up to at that level, which is about the number of cells


def relative_variances(residuals: SliceResiduals, model: Striped, mode: int, parameters: float) -> Matrix:
    """Return the variance of the noise in each slice of a `mode`, over that in the whole tensor. Collective.

    Let n be a slice's cells less the `parameters` that were spent on it, and q its squares, scaled so that Σq = Σn.
    With c prior cells, the result is (q + c) / (n + c). It is exactly 1 for a slice without cells.
    """
    team = model.team
    # A sum in closed form is a difference, which for a slice without cells may be slightly off zero.
    has_cells = residuals.cells > 0.5
    cells = residuals.cells * has_cells
    squares = residuals.squares.clip(0) * has_cells
    free_cells = np.maximum(cells - _parameters_spent(model, mode, cells, parameters), LEAST_FREE_SHARE * cells)
    all_squares, all_free_cells = team.sum(np.array([squares.sum(), free_cells.sum()]))
    if not (0 < all_squares < np.inf and 0 < all_free_cells < np.inf):
        return np.ones(squares.size)
    squares = squares / all_squares * all_free_cells
    prior_cells = _prior_cells(squares, free_cells, team)
    return np.asarray((squares + prior_cells) / (free_cells + prior_cells))


def _parameters_spent(model: Striped, mode: int, cells: Matrix, parameters: float) -> Matrix:
    """Return how many of the `parameters` each slice of a `mode` decides, given its `cells`. Collective.

    It decides those of its own row. A slice that has a component to itself also decides that component's other
    factors, which then fit its noise. In general it decides them by its share of Σ cells a² over the column a.
    """
    rows = model.stripes[mode]
    column_sums = model.team.sum(np.einsum("i,ir,ir->r", cells, rows, rows))
    is_alive = (model.weights != 0) & (column_sums > 0)
    inverses = np.divide(1, column_sums * is_alive.sum(), out=np.zeros(model.rank), where=is_alive)
    shares = cells * np.einsum("ir,ir,r->i", rows, rows, inverses)
    all_rows = sum(model.shape)
    rows_decided = 1 + shares * (all_rows - model.shape[mode])
    return np.asarray(rows_decided * parameters / all_rows)


def _prior_cells(squares: Matrix, cells: Matrix, team: Team) -> float:
    """Return how many cells it is worth to know that a slice is one of its mode. Collective.

    A mean of n normal squares has the variance 2 / n by chance. If the slices' true ratios have the variance t
    besides, that is worth 2 / t cells.
    """
    tells = cells >= 1
    scatter = np.sum(cells[tells] * np.square(squares[tells] / cells[tells] - 1))
    scatter, slices, all_cells = team.sum(np.array([scatter, tells.sum(), cells[tells].sum()]))
    beyond_chance = scatter - 2 * (slices - 1)
    if beyond_chance <= 0:
        return MOST_PRIOR_CELLS
    return float(np.clip(2 * all_cells / beyond_chance, LEAST_PRIOR_CELLS, MOST_PRIOR_CELLS))
