"""Choose the earlier steps that a refit replays."""

import numpy as np

from shmbridge.solvers.core.cells.samples.drawing import systematic_sample
from shmbridge.tensor import Coords, Matrix


def rows_to_replay(
    earlier_rows: Matrix, count: int, forget: float, later: int, random: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """Return up to `count` rows that stand for all earlier ones, and the weight of each after `later` more steps."""
    ages = np.arange(len(earlier_rows), dtype=float)[::-1]
    positions, weights = drawn(earlier_rows, forget**ages, count, random)
    return earlier_rows[positions], weights * forget**later


def drawn(rows: Matrix, weights: Matrix, count: int, random: np.random.Generator) -> tuple[Coords, Matrix]:
    """Return the positions and new weights of up to `count` rows that stand for all. A row can be drawn twice."""
    if len(rows) <= count:
        return np.arange(len(rows)), weights
    probabilities = _probabilities(rows, weights)
    return _reweighted(systematic_sample(probabilities.cumsum(), count, random), weights, probabilities)


def thinned(rows: Matrix, weights: Matrix, count: int, random: np.random.Generator) -> tuple[Coords, Matrix]:
    """Do as `drawn` does, but take no row twice, and so return about `count` or fewer.

    A row that weighs enough is sure to stay as it is, so a sample can be thinned again and again, as a reservoir is.
    """
    if len(rows) <= count:
        return np.arange(len(rows)), weights
    chances = np.minimum(count * _probabilities(rows, weights), 1)
    return _reweighted(np.flatnonzero(random.random(len(rows)) < chances), weights, chances)


def _reweighted(positions: Coords, weights: Matrix, chances: Matrix) -> tuple[Coords, Matrix]:
    """Return the `positions` that were drawn with these `chances`, and weights for them with the sum of all."""
    new_weights = weights[positions] / chances[positions]
    return positions, new_weights * (weights.sum() / new_weights.sum())


def _probabilities(rows: Matrix, weights: Matrix) -> Matrix:
    """Return the probability of drawing each row, of which half follows its weight, and half its leverage.

    A component that only a few steps use could otherwise be moved without regard to them, and their rows would then
    hold a pattern that they never had.
    """
    shares = weights / weights.sum()
    probabilities = shares + _leverages(rows * np.sqrt(shares)[:, None])
    return np.asarray(probabilities / probabilities.sum())


def _leverages(rows: Matrix) -> Matrix:
    """Return each row's share of the space that the `rows` span. The shares add up to 1, unless all rows are zero."""
    leverages = np.einsum("ir,ir->i", rows @ np.linalg.pinv(rows.T @ rows, hermitian=True), rows).clip(0)
    return np.asarray(leverages / (leverages.sum() or 1))
