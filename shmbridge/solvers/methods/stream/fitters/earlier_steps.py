"""Choose the earlier steps that a refit replays."""

import numpy as np

from shmbridge.solvers.core.cells.samples.drawing import systematic_sample
from shmbridge.tensor import Matrix


def rows_to_replay(
    earlier_rows: Matrix, count: int, forget: float, later: int, random: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """Return up to `count` rows that stand for all earlier ones, and the weight of each after `later` more steps.

    Half are drawn by leverage. A component that only a few steps use could otherwise be moved without regard to
    them, and their rows would then hold a pattern that they never had.
    """
    ages = np.arange(len(earlier_rows), dtype=float)[::-1]
    weights = forget ** (later + ages)
    if len(earlier_rows) <= count:
        return earlier_rows, weights
    shares = forget**ages
    shares /= shares.sum()
    probabilities = shares + _leverages(earlier_rows * np.sqrt(shares)[:, None])
    probabilities /= probabilities.sum()
    drawn = systematic_sample(probabilities.cumsum(), count, random)
    drawn_weights = shares[drawn] / probabilities[drawn]
    return earlier_rows[drawn], drawn_weights * (weights.sum() / drawn_weights.sum())


def _leverages(rows: Matrix) -> Matrix:
    """Return each row's share of the space that the `rows` span. The shares add up to 1, unless all rows are zero."""
    leverages = np.einsum("ir,ir->i", rows @ np.linalg.pinv(rows.T @ rows, hermitian=True), rows).clip(0)
    return np.asarray(leverages / (leverages.sum() or 1))
