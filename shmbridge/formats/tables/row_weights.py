"""Turn the weights of a table's rows into those of its cells.

While rows are merged, each entry carries a pair of numbers. For a mean they are Σ w x and Σ w, over its rows with the
weights w and the values x. For a sum they are the largest w and the largest -w, which show whether all w agree.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.totals import Flags
from shmbridge.tensor import Labels, Matrix
from shmbridge.tensor.cell_weights import WIDEST_WEIGHT
from shmbridge.tensor.labels.labels import printable

VALID_WEIGHT = f"a weight from 0 to {WIDEST_WEIGHT:g}"  # This follows "expected" in a message.


def are_valid(weights: Matrix) -> Flags:
    """Mark the weights that a row may have. NaN is an empty one."""
    return ~((weights < 0) | (weights > WIDEST_WEIGHT))


def pairs_of_rows(weights: Matrix, values: Matrix | None, query: Query) -> Matrix:
    """Return the pair of each row. An empty weight, which is NaN, counts once."""
    weights = np.where(np.isnan(weights), 1, weights)
    if query.aggregate != "mean":
        return np.column_stack([weights, -weights])
    assert values is not None
    with np.errstate(over="ignore"):  # the tensor refuses what is not finite
        return np.column_stack([weights * values, weights])


def merging(query: Query) -> np.ufunc:
    """Return the operation that makes one pair of two."""
    return np.add if query.aggregate == "mean" else np.maximum


def weighted_means(pairs: Matrix, plain_means: Matrix, rows_per_cell: Matrix) -> tuple[Matrix, Matrix]:
    """Return each cell's mean Σ w x / Σ w and its weight Σ w. A cell whose weight is 0 keeps its plain mean."""
    weighted_sums, weights = pairs.T
    is_weighted = (weights > 0) & (rows_per_cell > 1)  # w x / w could round a lone row's value
    return np.divide(weighted_sums, weights, out=plain_means.copy(), where=is_weighted), weights


def agreed_weights(pairs: Matrix, coords: NDArray[Any], labels: Labels) -> Matrix:
    """Return the weight that the rows of each cell share, or refuse a cell whose rows differ in it."""
    largest = pairs[:, 0]
    least = -pairs[:, 1]
    differs = largest != least
    if differs.any():
        bad = differs.argmax()
        cell = ", ".join(labels.text(mode, index) for mode, index in enumerate(coords[:, bad].tolist()))
        raise InputError(
            f"the rows of the cell ({printable(cell):.200}) have different weights, {least[bad]:.15g} and "
            f"{largest[bad]:.15g}, so their sum has none; give them one weight, or take the weighted mean of their "
            f"values with {as_keyword('aggregate', 'mean')}"
        )
    return largest
