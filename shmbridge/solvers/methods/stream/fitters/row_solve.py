"""Solve the least-squares problems of a stream's factors, in which all rows share one Gram matrix."""

import numpy as np

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.factors.balance import column_lengths
from shmbridge.solvers.core.rows.algebra import damped_inverse, descend_by_columns, nonnegative
from shmbridge.tensor import Matrix

PROXIMAL_WEIGHT = 1e-10  # of the diagonal. It holds an entry in place where nothing else decides it
CONVERGED_PASSES = 200  # of coordinate descent, for a solve whose result no later sweep will improve
DEGENERACY_RIDGE = 1e-3  # of the diagonal, times the unexplained share. It keeps components from cancelling each other
WORTHWHILE_GAIN = 0.1  # the share of an error that one more sweep, or one more dominant component, must take away
ROUNDING = 1e-15  # of a sum of squares. An error that is computed from the sum is known no better


def solve_rows(sides: Matrix, gram: Matrix, rows: Matrix) -> Matrix:
    """Return the A that solves A G = B, where G is `gram` and B is `sides`, with a proximal term around `rows`.

    With A₀ as those rows, A = A₀ + (B - A₀ G) (G + ε diag G)⁻¹. So a singular G leaves the undecided part of A₀ alone.
    """
    return np.asarray(rows + (sides - rows @ gram) @ damped_inverse(gram, column_lengths(gram), PROXIMAL_WEIGHT))


def solve_nonnegative_rows(sides: Matrix, gram: Matrix, rows: Matrix, passes: int) -> Matrix:
    """Approach the problem of `solve_rows` under A ≥ 0, by so many `passes` of coordinate descent from `rows`."""
    return descend_by_columns(gram, sides, rows.clip(0), passes, gram.diagonal() > LEAST_SQUARE, nonnegative)
