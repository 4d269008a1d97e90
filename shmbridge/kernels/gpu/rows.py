"""The dense halves of ALS and APR on the GPU, with the meanings of the CPU's kernels of the same names."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.thresholds import FLOOR, TINY
from shmbridge.tensor import Matrix

WORKING_COPIES = 8  # of a factor, that the arithmetic below holds at once


def solve_rows(gpu: Gpu, factor: Array, sums: Array, inverse: Matrix, listed: Indices) -> Matrix:
    """Returns the rows' Gram matrix, flat, and after it their inner product with their sums."""
    rank, places = len(inverse), gpu.indices(listed)
    sides = _drained(sums, places)[:, :rank]
    solved = (sides @ gpu.upload(inverse)).astype(factor.dtype)
    factor[places, :rank] = solved
    solved = solved.astype(np.float64, copy=False)
    return gpu.download(gpu.xp.concatenate([(solved.T @ solved).ravel(), (solved * sides).sum().reshape(1)]))


def update_rows(
    gpu: Gpu, factor: Array, sums: Array, previous: Array, scales: Matrix, listed: Indices, momentum: float
) -> Matrix:
    """Returns the column sums, and after them the violation."""
    xp, places = gpu.xp, gpu.indices(listed)
    to_ratio, to_entry, is_real, smoothing, lift = gpu.upload(scales)
    ratio, before = to_ratio * _drained(sums, places), is_real / (to_ratio + TINY) * factor[places]
    after, last = before * ratio, previous[places]
    mass = after.sum(axis=1, keepdims=True)
    violation = xp.abs(xp.minimum(before, mass * (is_real - ratio))).sum()
    previous[places] = after.astype(previous.dtype)
    both, change = after + last + TINY, momentum * (after - last)
    further = after * ((both + change) / (both - change))
    further *= mass / (further.sum(axis=1, keepdims=True) + TINY)
    further += mass * smoothing
    entries = (to_entry * xp.maximum(further, mass * xp.where(is_real < ratio, lift, FLOOR))).astype(factor.dtype)
    factor[places] = entries
    return gpu.download(xp.concatenate([entries.sum(axis=0, dtype=np.float64), violation.reshape(1)]))


def _drained(sums: Array, places: Array) -> Any:
    rows = sums[0][places].astype(np.float64, copy=False)
    sums[0][places] = 0
    return rows
