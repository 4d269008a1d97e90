"""This module holds the prior of losses with free factors: a mode's rows are draws from one normal distribution.

It is learned by variational Bayes, with a variance for each entry (Zhao, Zhang and Cichocki 2015). A row that few cells
speak for is drawn to the others, and a component that the data do not support fades. docs/missing.md has the formulas.
"""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.data_sums import sums_over_data
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.missing.weights import without_weights
from shmbridge.solvers.core.penalties.penalty import Quadratic
from shmbridge.solvers.core.rows.algebra import equilibrated
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Box, Matrix

ROUNDING = 1e-14  # of a mean square: a smaller variance is lost in the subtraction of the mean


class Normal(NamedTuple):
    """A Normal is the distribution of a mode's rows."""

    centre: Matrix
    precision: Matrix
    # What the rows take from the log evidence, before half the sum of their log variances is taken off.
    cost: float = 0.0

    def quadratic(self, noise: float) -> Quadratic:
        """Return `noise` (a - centre) precision (a - centre)ᵀ, which the distribution adds to a row's squared error."""
        return Quadratic(noise * self.precision, noise * (self.centre @ self.precision))


def normal_for(length: int, gram: Matrix, sums: Matrix, variance_sums: Matrix) -> Normal:
    """Return the distribution that best explains so many rows, from their Gram matrix and their columns' sums."""
    normals = Normals(np.array([length]), gram[None], sums[None], variance_sums[None])
    return Normal(normals.centres[0], normals.precisions()[0], float(normals.costs()[0]))


class Normals:
    """Normals are what `normal_for` finds, for several modes at once. Each argument has an item for each mode.

    Few rows cannot show how components go together, so the columns' variances count on their own for R more rows.
    With C the covariance and S the inverse of C + diag(C) R / length, the precision is S + diag(S) R / length.
    """

    def __init__(self, lengths: Matrix, grams: Matrix, sums: Matrix, variance_sums: Matrix) -> None:
        self._lengths = lengths
        lengths = lengths[:, None]
        self.centres = sums / lengths
        variances = ((1 + ROUNDING) * grams.diagonal(0, 1, 2) + variance_sums) / lengths - self.centres**2
        covariances = grams / lengths[..., None] - self.centres[:, None] * self.centres[..., None]
        self._deviations = np.sqrt(np.where(variances > LEAST_SQUARE, variances, 1))
        self._shrinkages = sums.shape[1] / lengths
        self._correlations, self._outer = equilibrated(covariances, self._deviations, self._shrinkages)

    def precisions(self) -> Matrix:
        inverses = np.linalg.inv(self._correlations)
        np.einsum("krr->kr", inverses)[:] *= 1 + self._shrinkages
        return np.asarray(inverses / self._outer)

    def costs(self) -> Matrix:
        """Return the `cost` of each mode's `Normal`."""
        log_volumes = np.linalg.slogdet(self._correlations)[1] / 2 + np.log(self._deviations).sum(axis=1)
        return np.asarray(self._lengths * log_volumes)


class VarianceLimit:
    """A VarianceLimit charges a model that varies more over all cells than the data do over those that are seen.

    The prior knows no absolute size. Where a few values stand among zeros, a component could fit them ever better by
    growing without bound in a hidden cell. An excess of the share h takes h² / 2 for each cell from the log evidence.
    """

    def __init__(self, tensor: DistributedTensor, data: Survey, scale: float = 1.0) -> None:
        """The model is of the data's values, as the survey has them, over `scale`."""
        self._cells = float(tensor.cells)
        self._all_cells = float(Box.whole(tensor.shape).cells)
        sums = data.sum / scale, data.sum_of_squares / scale**2
        self.variation = _variation(*sums, tensor.total_weight)  # with any weights, as the fit's error has them
        if tensor.has_weights:  # The model's variation has none, so neither has the one that it is set against.
            unit = data.scale / scale
            sums = sums_over_data(without_weights(tensor), lambda x: [unit * x, (unit * x) ** 2]).tolist()
        self._mean = sums[0] / self._cells
        self._rounding = ROUNDING * sums[1]
        self._limit = _variation(*sums, self._cells)

    def excess(self, grams: Matrix, sums: Matrix) -> float:
        """Return h, or 0 if the model varies less than the data, from each mode's Gram matrix and column sums."""
        total = sums.prod(axis=0).sum()
        variation = grams.prod(axis=0).sum() - self._mean * (2 * total - self._mean * self._all_cells)
        over_as_many_cells = variation * self._cells / self._all_cells - self._rounding
        return max(float(over_as_many_cells / self._limit - 1), 0)

    def quadratic(self, mode: int, grams: Matrix, sums: Matrix, excess: float, noise: float) -> Quadratic:
        """Return the term of a row's squared error that has the charge's gradient: a multiple of Σ (m - mean)²."""
        weight = 2 * excess * self._cells / self._limit * self._cells / self._all_cells
        return Quadratic(noise * (weight * all_but(mode, grams)), noise * (weight * (self._mean * all_but(mode, sums))))


def _variation(total: float, squares: float, count: float) -> float:
    """Return Σ (x - mean)² for so many values, from their `total` and the sum of their `squares`."""
    return max(squares - count * (total / count) ** 2, ROUNDING * squares)
