"""This module solves the small systems of factor rows, on plain arrays.

A row a minimises a E aᵀ - 2 a·b, where E is a symmetric R x R matrix and b is its right side. The components can differ
in size by many orders of magnitude, so each E is scaled to a unit diagonal before it is factorised.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.factors.balance import column_lengths
from shmbridge.tensor import Matrix

# Given a component's number r, a target t, weights w and the present column, this returns the column a that is allowed
# and minimises Σ w (a - t)², with any penalty.
BestColumn = Callable[[int, Matrix, Matrix, Matrix], Matrix]


def equilibrated(matrices: Matrix, lengths: Matrix, damping: Matrix | float) -> tuple[Matrix, Matrix]:
    """Return each matrix over the outer product of its `lengths`, with 1 + `damping` on its diagonal, and that product.

    The `lengths` are usually the roots of the diagonal. An infinite one takes its component out of the system.
    """
    outer = lengths[..., None, :] * lengths[..., None]
    scaled = matrices / outer
    np.einsum("...rr->...r", scaled)[...] = 1 + damping
    return scaled, outer


def damped_inverse(matrices: Matrix, lengths: Matrix, damping: Matrix | float) -> Matrix:
    """Return the inverse of each matrix, with its diagonal set to (1 + `damping`) `lengths`²."""
    scaled, outer = equilibrated(matrices, lengths, damping)
    return np.asarray(np.linalg.inv(scaled) / outer)


def damped_solve(matrices: Matrix, sides: Matrix, lengths: Matrix, damping: Matrix | float) -> Matrix:
    """Return each row of `sides` times the `damped_inverse` of its own matrix, without forming the inverses."""
    scaled, _ = equilibrated(matrices, lengths, damping)
    return np.asarray(np.linalg.solve(scaled, (sides / lengths)[..., None])[..., 0] / lengths)


def pseudo_inverse(gram: Matrix, cutoff: float) -> Matrix:
    """Return the pseudo-inverse of a Gram matrix, without the eigenvalues under `cutoff` times the largest.

    The eigenvalues are those at a unit diagonal, so that a small component is not mistaken for a dependent one.
    """
    lengths = column_lengths(gram)
    outer = lengths * lengths[:, None]
    cosines = gram / outer
    with suppress(np.linalg.LinAlgError):  # an inverse is several times faster, where no eigenvalue would be dropped
        inverse = np.linalg.inv(cosines)
        if np.abs(inverse).max() * len(gram) ** 2 * cutoff < 1:
            return np.asarray(inverse / outer)
    values, vectors = np.linalg.eigh(cosines)
    kept = values > max(cutoff * values[-1], LEAST_SQUARE)
    vectors[gram.diagonal() <= LEAST_SQUARE] = 0  # or rounding would bring a dead component back
    return np.asarray(vectors[:, kept] / values[kept] @ vectors[:, kept].T / outer)


def descend_by_columns(
    matrices: Matrix, sides: Matrix, rows: Matrix, passes: int, is_alive: NDArray[np.bool_], best: BestColumn
) -> Matrix:
    """Return the `rows` after so many `passes` of coordinate descent, which sets one column at a time to its `best`.

    `matrices` is one E for all rows, or a stack with one for each. With the other columns fixed, a row's objective is
    w (a_r - t)² plus a constant, where w = E_rr and t = a_r + (b_r - (a E)_r) / w (Bro and Sidiropoulos 1998).
    The column of a component that is not alive has no effect on the model, so it is its own target.
    """
    rows = np.array(rows, order="F")
    is_shared = matrices.ndim == 2
    diagonals = np.einsum("...rr->r...", matrices)
    for r, is_in_model in list(enumerate(is_alive.tolist())) * passes:
        column = rows[:, r]
        if not is_in_model:
            rows[:, r] = best(r, column, np.ones(len(rows)), column)
            continue
        product = rows @ matrices[r] if is_shared else np.einsum("is,is->i", rows, matrices[:, r])
        target = column + (sides[:, r] - product) / diagonals[r]
        rows[:, r] = best(r, target, diagonals[r], column)
    return rows


def nonnegative(_component: int, target: Matrix, _weights: Matrix, _column: Matrix) -> Matrix:
    """Return the `BestColumn` without negative entries."""
    return np.maximum(target, 0)


def times_each(rows: Matrix, systems: Matrix) -> Matrix:
    """Return each of the `rows` times its own symmetric matrix. A single one of those `systems` serves all rows."""
    return rows @ systems[0] if len(systems) == 1 else (systems @ rows[..., None])[..., 0]


def diagonal_matrices(diagonals: Matrix) -> Matrix:
    """Return a diagonal matrix for each row of `diagonals`."""
    return np.asarray(diagonals[..., None] * np.eye(diagonals.shape[1]))
