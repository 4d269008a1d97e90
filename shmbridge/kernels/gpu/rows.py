"""Do the dense halves of ALS and APR on the GPU. The CPU's kernels of the same names explain the mathematics.

Each function returns its results in one flat array, so that they take one transfer to the host.
"""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.thresholds import FLOOR, MASS_GUARD
from shmbridge.tensor import Matrix

WORKING_COPIES = 8  # how many arrays of a factor's size the arithmetic below holds at once


def solve_rows(gpu: Gpu, factor: Array, sums: Array, inverse: Matrix, listed: Indices) -> Matrix:
    """Set ``factor[i] = b @ inverse`` for each listed row, where b is the row i that is drained from `sums`.

    Return the new rows' Gram matrix, flat, and after it the sum of the inner products ``factor[i] · b``.
    """
    rank = len(inverse)
    places = gpu.indices(listed)
    right_sides = _drain(sums, places)[:, :rank]
    solved = (right_sides @ gpu.upload(inverse)).astype(factor.dtype)
    factor[places, :rank] = solved
    solved = solved.astype(np.float64, copy=False)  # the totals are of the rows as they were rounded
    gram = solved.T @ solved
    inner = (solved * right_sides).sum()
    return gpu.download(gpu.xp.concatenate([gram.ravel(), inner.reshape(1)]))


def update_rows(
    gpu: Gpu, factor: Array, sums: Array, previous: Array, scales: Matrix, listed: Indices, momentum: float
) -> Matrix:
    """Give the listed rows the multiplicative update of CP-APR, and extrapolate them by `momentum`.

    Return the new rows' column sums, and after them the violation of the KKT conditions.
    """
    xp = gpu.xp
    places = gpu.indices(listed)
    to_ratio, to_entry, is_real, smoothing, least_if_growing = gpu.upload(scales)
    ratio = to_ratio * _drain(sums, places)
    before = is_real / (to_ratio + MASS_GUARD) * factor[places]
    after = before * ratio
    row_mass = after.sum(axis=1, keepdims=True)
    violation = xp.abs(xp.minimum(before, row_mass * (is_real - ratio))).sum()

    last = previous[places]
    previous[places] = after.astype(previous.dtype)
    both = after + last + MASS_GUARD
    change = momentum * (after - last)
    masses = after * ((both + change) / (both - change))
    masses *= row_mass / (masses.sum(axis=1, keepdims=True) + MASS_GUARD)

    masses += row_mass * smoothing
    masses = xp.maximum(masses, row_mass * xp.where(is_real < ratio, least_if_growing, FLOOR))
    entries = (to_entry * masses).astype(factor.dtype)
    factor[places] = entries
    column_sums = entries.sum(axis=0, dtype=np.float64)
    return gpu.download(xp.concatenate([column_sums, violation.reshape(1)]))


def _drain(sums: Array, places: Array) -> Any:
    """Return these rows of `sums` in float64, and clear them. On a GPU, sums have only one copy."""
    rows = sums[0][places].astype(np.float64, copy=False)
    sums[0][places] = 0
    return rows
