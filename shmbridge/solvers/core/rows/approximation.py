"""This module minimises the quadratic approximation of an objective about one mode's rows, as Newton's method does."""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.newton.steps import bounded_steps
from shmbridge.kernels.thresholds import LEAST_SQUARE, ZERO_GUARD
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.penalties.penalty import Quadratic, RowTerms
from shmbridge.solvers.core.rows.algebra import descend_by_columns, diagonal_matrices, times_each
from shmbridge.tensor import Matrix

LONGEST_STEP = 1e3  # times a row's size, where the loss is a straight line
SMALL_ROW = 1e-3  # of a typical entry: the size that a row of zeros is taken to have
# The descent by columns goes on in rounds of so many passes, until no row moves by more than a share of its size.
ROUND_PASSES = 10
STILL = 1e-9


class Approximation(NamedTuple):
    """An Approximation is (a - a₀)·g + (a - a₀) H (a - a₀)ᵀ / 2 for each row a₀. One Hessian H may serve all rows.

    Its methods add `damping` times its diagonal to H.
    """

    rows: Matrix
    gradients: Matrix
    hessians: Matrix
    typical_entry: float

    def plus(self, gradients: Matrix, hessians: Matrix) -> "Approximation":
        return self._replace(gradients=self.gradients + gradients, hessians=self.hessians + hessians)

    def stiffened(self, factors: Matrix) -> "Approximation":
        """Return the approximation with each row's Hessian times its own one of the `factors`."""
        return self._replace(hessians=self.hessians * factors[:, None, None])

    def rises_to(self, trial: Matrix) -> Matrix:
        """Return the approximation's value at each row of the `trial`."""
        steps = trial - self.rows
        return np.asarray(np.einsum("ir,ir->i", steps, self.gradients + times_each(steps, self.hessians) / 2))

    def least_within(self, low: Matrix | float, high: Matrix | float, damping: Matrix | float = 0.0) -> Matrix:
        """Return the rows at the minimum between these bounds for their entries, or near it."""
        rows = np.ascontiguousarray(self.rows)
        steps = np.empty_like(rows)
        gradients = np.ascontiguousarray(self.gradients)
        hessians = np.broadcast_to(self.hessians, (*rows.shape, rows.shape[1]))
        bounded_steps(steps, gradients, hessians, self._diagonals() * (1 + damping), low - rows, high - rows)
        return (rows + steps).clip(low, high)

    def least_under(self, rules: ColumnRules, bounds: tuple[float, float], passes: int, damping: float = 0.0) -> Matrix:
        """Return the rows after at most so many `passes` of a descent towards the minimum under the `rules`."""
        rows = self.rows
        systems = np.array(np.broadcast_to(self.hessians, (*rows.shape, rows.shape[1]))) / 2
        np.einsum("irr->ir", systems)[:] = self._diagonals() * (1 + damping) / 2 + LEAST_SQUARE
        sides = np.einsum("irs,is->ir", systems, rows) - self.gradients / 2

        def best(component: int, target: Matrix, weights: Matrix, old: Matrix) -> Matrix:
            return rules.best(component, target, weights, old).clip(*bounds)

        for done in range(0, passes, ROUND_PASSES):
            before = rows
            rows = descend_by_columns(systems, sides, before, min(ROUND_PASSES, passes - done), rules.is_alive, best)
            if (np.abs(rows - before) <= STILL * self._sizes(rows)).all():
                break
        return rows

    def _diagonals(self) -> Matrix:
        """Return the Hessians' diagonals, raised where the loss is so straight that a step would have no end."""
        least = np.abs(self.gradients) / (LONGEST_STEP * self._sizes(self.rows))
        return np.ascontiguousarray(np.maximum(np.einsum("irr->ir", self.hessians), least) + ZERO_GUARD)

    def _sizes(self, rows: Matrix) -> Matrix:
        return np.asarray(np.abs(rows).max(axis=1, keepdims=True) + SMALL_ROW * self.typical_entry + ZERO_GUARD)


class RowQuadratics(NamedTuple):
    """RowQuadratics add a E aᵀ - 2 a·b to the objective of each row a. One matrix E and side b may serve all rows."""

    matrices: Matrix
    sides: Matrix

    @classmethod
    def of(cls, terms: RowTerms, rank: int, indices: Indices | slice = slice(None)) -> "RowQuadratics":
        """Return the quadratic of the `terms`, with their ridge and their prior, for the rows with these `indices`."""
        matrix, side = terms.quadratic or Quadratic.ridge(np.zeros(rank))
        matrices = matrix + diagonal_matrices(terms.ridge.at(indices)) if terms.ridge else matrix[None]
        if not terms.prior:
            return cls(matrices, side[None])
        prior, strengths, _ = terms.prior
        if not np.ptp(strengths):
            strengths = strengths[:1]
        return cls(matrices + np.multiply.outer(strengths, prior.matrix), side + np.outer(strengths, prior.side))

    @property
    def hessians(self) -> Matrix:
        return 2 * self.matrices

    def gradients(self, rows: Matrix) -> Matrix:
        return 2 * (times_each(rows, self.matrices) - self.sides)

    def rises(self, rows: Matrix, trial: Matrix) -> Matrix:
        """Return how much each row's term rises on the way to the `trial`, without subtracting two values."""
        mean_slopes = times_each(trial + rows, self.matrices) - 2 * self.sides
        return np.asarray(np.einsum("ir,ir->i", trial - rows, mean_slopes))
