"""This module measures the factors' columns, and keeps them within the range of floats.

A component that a ridge or a bound drives out shrinks ever faster, and one that comes back from nearly nothing in
one mode is huge in another.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

MOST_DRIFT = 80  # bits, in the product of a component's squared lengths over any of its modes
NEGLIGIBLE = 100  # bits under the data's sum of squares: a component below the rounding of their values


def balancing_scales(grams: Matrix, sum_of_squares: float, has_ridge: bool) -> Matrix | None:
    """Return what to multiply each mode's columns by, or None if all are in range. The model stays as it is.

    A component that has drifted gets columns of about unit length, with its size in mode 0.
    """
    squares = grams.diagonal(0, 1, 2)
    bits = np.log2(np.where(squares > 0, squares, 1))
    data_bits = math.log2(sum_of_squares)
    has_drifted = np.abs(bits).sum(axis=0) > MOST_DRIFT + abs(data_bits)
    if not has_drifted.any():
        return None
    is_zero = squares <= LEAST_SQUARE
    is_negligible = bits.sum(axis=0) < data_bits - NEGLIGIBLE
    has_size = ~(is_zero.any(axis=0) | is_negligible)
    shifts = np.where(is_zero, 0, -np.round(bits / 2))  # powers of two round nothing
    shifts[0, has_size] -= shifts.sum(axis=0)[has_size]
    scales = np.where(is_zero, 0, 2**shifts)
    if has_ridge:
        scales[:, is_negligible] = 0
    else:  # the component keeps its other columns, so that it may yet come back
        scales[0, is_negligible] = 0
    return np.where(has_drifted, scales, 1)


def even_scales(grams: Matrix) -> Matrix:
    """Return scales that spread each component's size evenly over the modes. One that is zero stays as it is."""
    lengths = np.sqrt(grams.diagonal(0, 1, 2))
    lengths[:, ~lengths.all(axis=0)] = 1
    return np.asarray((lengths ** (1 / len(lengths))).prod(axis=0) / lengths)


def grams_of(factors: Sequence[Matrix]) -> Matrix:
    """Return the Gram matrix of each factor, as one array."""
    return np.array([factor.T @ factor for factor in factors])


def column_lengths(gram: Matrix) -> Matrix:
    """Return the lengths of a factor's columns, with 1 for a zero column so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > LEAST_SQUARE, squares, 1))


def all_but(mode: int, moments: Matrix) -> Matrix:
    """Return the product, entry by entry, of the other modes' Gram matrices or column sums."""
    return np.asarray(np.multiply.reduce(moments.take(_other_modes(mode, len(moments)), axis=0)))


@cache
def _other_modes(mode: int, order: int) -> NDArray[np.intp]:
    return np.delete(np.arange(order), mode)


def in_first_mode(scales: Matrix, order: int) -> Matrix:
    """Return scales for every mode, which multiply mode 0 by these `scales` and leave the others as they are."""
    return np.vstack([scales, np.ones((order - 1, scales.size))])
