"""The scales of ALS's columns: what a ridge costs them, and keeping them within the range of floats.

A component that a ridge or a bound drives out shrinks ever faster, and one that comes back from nearly nothing in
one mode is huge in another.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.tensor import Matrix

if TYPE_CHECKING:
    from shmbridge.solvers.survey import Survey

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


def ridge_of(mode: int, grams: Matrix, strength: float, data: "Survey") -> Matrix | None:
    """As if each component's size were spread evenly over the modes, which is where its penalty is least."""
    if not strength:
        return None
    order, squares = len(grams), np.einsum("krr->kr", grams)
    others, unit = np.delete(squares, mode, axis=0), data.scale ** (1 - 1 / order)
    with np.errstate(all="ignore"):
        # A column that is zero pays to come back, at the rate of a component as large as the data.
        own = np.where(squares[mode] > 0, squares[mode], data.sum_of_squares / others.prod(axis=0))
        ridge = strength * unit * ((others ** (1 / order)).prod(axis=0) * unit) * own ** (1 / order - 1)
    return np.asarray(np.minimum(np.nan_to_num(ridge), 1e150))


def penalty(grams: Matrix, strength: float, data: "Survey") -> float:
    """As a share of the data's sum of squares."""
    return len(grams) * float(np.vdot(ridge_of(0, grams, strength, data), grams[0].diagonal())) / data.sum_of_squares


def column_lengths(gram: Matrix) -> Matrix:
    """With 1 for a zero column, so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > LEAST_SQUARE, squares, 1))
