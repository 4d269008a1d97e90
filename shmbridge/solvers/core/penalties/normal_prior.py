"""The prior of losses with free factors: a mode's rows are draws from one normal distribution, which is learned.

This is variational Bayes with a variance for each entry (Zhao, Zhang and Cichocki 2015). A row that few cells speak
for is drawn to the others, and a component that the data do not support fades. docs/missing.md has the formulas.
"""

from typing import NamedTuple

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Box, Matrix

ROUNDING = 1e-14  # of a column's mean square: a smaller spread is lost in the subtraction of its mean


class Normal(NamedTuple):
    centre: Matrix
    precision: Matrix
    cost: float  # less half of the sum of the variances' logarithms, what the rows take from the log evidence


def normal_for(length: int, gram: Matrix, sums: Matrix, variance_sums: Matrix) -> Normal:
    """The one that best explains a mode's rows, from their Gram matrix and the sums of its columns.

    Few rows cannot show how components go together, so the columns' spreads count on their own for R more rows.
    """
    centre = sums / length
    covariance = (gram + np.diag(variance_sums + ROUNDING * gram.diagonal())) / length - np.outer(centre, centre)
    spreads = np.sqrt(np.where(covariance.diagonal() > 1e-280, covariance.diagonal(), 1))
    areas = np.outer(spreads, spreads)
    correlations = covariance / areas
    blur = len(gram) / length
    np.fill_diagonal(correlations, 1 + blur)
    inverse = np.linalg.inv(correlations)
    cost = length * (np.linalg.slogdet(correlations)[1] / 2 + np.log(spreads).sum())
    return Normal(centre, (inverse + np.diag(inverse.diagonal() * blur)) / areas, float(cost))


class Restraint:
    """Against a model that varies more over all cells than the data do over those that are seen.

    The prior knows no absolute size. Where a few values stand among zeros, a component could fit them ever better by
    growing without bound in a hidden cell. An excess of the share h takes h² / 2 for each cell from the log evidence.
    """

    def __init__(self, tensor: DistributedTensor, data: Survey, scale: float = 1.0) -> None:
        """The model is of the data's values, as the survey has them, over `scale`."""
        self._cells, self._all_cells = float(tensor.cells), float(Box.whole(tensor.shape).cells)
        self._mean, squares = data.sum / scale / self._cells, data.sum_of_squares / scale**2
        self._rounding = ROUNDING * squares
        self.variation = max(squares - self._cells * self._mean**2, self._rounding)

    def excess(self, grams: Matrix, sums: Matrix) -> float:
        """From each mode's Gram matrix and column sums."""
        total = sums.prod(axis=0).sum()
        variation = grams.prod(axis=0).sum() - self._mean * (2 * total - self._mean * self._all_cells)
        like_the_data = variation * self._cells / self._all_cells - self._rounding
        return max(float(like_the_data / self.variation - 1), 0)

    def pull(self, mode: int, grams: Matrix, sums: Matrix, excess: float) -> Matrix:
        """A matrix with a vector below it. A row times the first, less the second, is the cost's gradient."""
        weight = 2 * excess * self._cells / self.variation * self._cells / self._all_cells
        return weight * np.vstack([all_but(mode, grams), self._mean * all_but(mode, sums)])
