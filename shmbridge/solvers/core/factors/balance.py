"""Keeping ALS's columns within the range of floats.

A component that a ridge or a bound drives out shrinks ever faster, and one that comes back from nearly nothing in
one mode is huge in another.
"""

import math
from collections.abc import Sequence

import numpy as np

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

MOST_DRIFT = 80  # bits, in the product of a component's squared lengths over any of its modes
NEGLIGIBLE = 100  # bits under the data's sum of squares: a component below the rounding of their values


def balancing_scales(grams: Matrix, sum_of_squares: float, has_ridge: bool) -> Matrix | None:
    """What to multiply each mode's columns by, or None if all are in range. The model stays as it is.

    A component that has drifted gets columns of about unit length, with its size in mode 0.
    """
    squares, data_bits = np.einsum("krr->kr", grams), math.log2(sum_of_squares)
    bits = np.log2(np.where(squares > 0, squares, 1))
    if not (has_drifted := np.abs(bits).sum(axis=0) > MOST_DRIFT + abs(data_bits)).any():
        return None
    is_zero = squares <= LEAST_SQUARE
    shifts = np.where(is_zero, 0, -np.round(bits / 2))
    is_negligible = bits.sum(axis=0) < data_bits - NEGLIGIBLE
    has_size = ~(is_zero.any(axis=0) | is_negligible)
    shifts[0] -= shifts.sum(axis=0) * has_size
    scales = np.where(is_zero, 0, 2**shifts)
    scales[slice(None) if has_ridge else 0] *= ~is_negligible  # without a ridge, it may yet come back
    return np.where(has_drifted, scales, 1)


def grams_of(factors: Sequence[Matrix]) -> Matrix:
    """Return the Gram matrix of each factor, as one array."""
    return np.array([factor.T @ factor for factor in factors])


def column_lengths(gram: Matrix) -> Matrix:
    """With 1 for a zero column, so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > LEAST_SQUARE, squares, 1))


def all_but(mode: int, moments: Matrix) -> Matrix:
    """The product, entry by entry, of the other modes' Gram matrices or column sums."""
    return np.asarray(moments[:mode].prod(axis=0) * moments[mode + 1 :].prod(axis=0))


def in_first_mode(scales: Matrix, order: int) -> Matrix:
    """Scales for every mode, which leave the others as they are."""
    return np.vstack([scales, np.ones((order - 1, scales.size))])
