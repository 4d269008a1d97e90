"""The closest column that rises to one peak and then falls, and is nowhere negative (Stout 2008)."""

from typing import Any

import numpy as np

from shmbridge.kernels.runtime.compiler import Kernel, helper
from shmbridge.tensor import Matrix


@Kernel
def one_peak(out: Matrix, target: Matrix, weights: Matrix) -> None:
    """By weighted least squares. The best rising fits of all prefixes, and of all suffixes backwards, show the peak."""
    length, best = target.size, 0
    work, starts = np.zeros((2, 3, length + 1)), np.zeros((2, length + 1), np.int64)
    for side in range(2):
        _rise(work[side, 0], work[side, 1], work[side, 2], starts[side], target, weights, side)
    for split in range(length + 1):
        if work[0, 2, split] + work[1, 2, length - split] > work[0, 2, best] + work[1, 2, length - best]:
            best = split
    for side in range(2):
        end = length - best if side else best
        while end:
            for i in range(starts[side, end], end):
                out[length - 1 - i if side else i] = max(work[side, 0, end], 0.0)
            end = starts[side, end]


@helper
def _rise(
    levels: Matrix, masses: Matrix, gains: Matrix, starts: Any, target: Matrix, weights: Matrix, backwards: int
) -> None:
    """For each length of prefix: its last flat block's level, weight and start, and the sum of squares that it fits."""
    for end in range(1, target.size + 1):
        place = target.size - end if backwards else end - 1
        level, mass, start = target[place], weights[place], end - 1
        while start and levels[start] >= level:
            level += (levels[start] - level) * (masses[start] / (mass + masses[start]))
            mass, start = mass + masses[start], starts[start]
        levels[end], masses[end], starts[end] = level, mass, start
        gains[end] = gains[start] + mass * max(level, 0.0) ** 2
