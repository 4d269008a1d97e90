"""This module has the small, dense linear algebra of a Rayleigh-Ritz step, which needs only Gram matrices."""

import numpy as np

from shmbridge.tensor import Matrix

EIGENVALUE_FLOOR = 1e-15  # for the Gram matrix of unit columns: anything less is rounding, and may be negative
INDEPENDENT_EIGENVALUE = 1e-7  # of that matrix: the least whose direction can be made orthonormal to enough digits
NEGLIGIBLE_RESIDUAL = 1e-14  # a column of the residual that is this small beside the core's norm is rounding
MOST_OVERLAP = 0.1  # of a new unit direction with the old factor, before that overlap is taken out
TRUSTED_EIGENVALUE = 1e-6  # over the largest of a Gram matrix: the least whose eigenvector has enough digits


def whitening(gram: Matrix, norms: Matrix, least_eigenvalue: float = 0.0) -> Matrix:
    """Return a matrix W that makes the columns of B orthonormal, given their `gram` matrix Bᵀ B.

    With D = diag(`norms`) and D⁻¹ Bᵀ B D⁻¹ = V Λ Vᵀ, it is W = D⁻¹ V Λ^(-1/2), so that (B W)ᵀ (B W) = I. Directions
    whose eigenvalue is not above `least_eigenvalue` are left out, and W then has fewer columns than B.
    """
    values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
    values = np.maximum(values, EIGENVALUE_FLOOR)
    all_directions = vectors / np.sqrt(values) / norms[:, None]
    return np.asarray(all_directions[:, values > least_eigenvalue])


def best_combination(gram: Matrix, products: Matrix, rank: int) -> Matrix:
    """Return the matrix W with `rank` columns that maximises ‖(B W)ᵀ Y‖, among those for which B W is orthonormal.

    B = [U R] is a factor beside its residual, with `rank` columns each. `gram` is Bᵀ B, and `products` is Bᵀ Y.
    """
    basis = _orthonormal_basis(gram, products, rank)
    projected = basis.T @ products
    ascending_values, ascending_vectors = np.linalg.eigh(projected @ projected.T)
    values = ascending_values[::-1]
    vectors = ascending_vectors[:, ::-1]
    if values[rank - 1] < TRUSTED_EIGENVALUE * values[0]:  # the same vectors by a slower way, which keeps all digits
        triangle = np.linalg.qr(projected.T, mode="r")
        vectors = np.linalg.svd(np.transpose(triangle)).U
    return np.asarray(basis @ vectors[:, :rank])


def _orthonormal_basis(gram: Matrix, products: Matrix, rank: int) -> Matrix:
    """Return a matrix C for which B C is an orthonormal basis of U, and of those directions of R that are not noise.

    The arguments are those of `best_combination`. A vector is held here as its coefficients in the columns of B.
    """
    norms = np.sqrt(gram.diagonal())
    identity = np.eye(2 * rank)
    old = identity[:, :rank] @ whitening(gram[:rank, :rank], norms[:rank])

    core_norm = np.linalg.norm(products[:rank])
    residual_columns = rank + np.flatnonzero(norms[rank:] > NEGLIGIBLE_RESIDUAL * core_norm)
    overlap = old.T @ gram[:, residual_columns]
    new = identity[:, residual_columns] - old @ overlap  # Gram-Schmidt against U
    directions = whitening(new.T @ gram @ new, norms[residual_columns], INDEPENDENT_EIGENVALUE)
    # Only rounding leaves R an overlap with U. A direction that is mostly such overlap would magnify the rounding.
    is_clean = np.linalg.norm(overlap @ directions, axis=0) < MOST_OVERLAP
    return np.hstack([old, new @ directions[:, is_clean]])
