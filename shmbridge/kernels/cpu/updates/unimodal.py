"""Find the closest column that rises to one peak and then falls, and is nowhere negative (Stout 2008)."""

from typing import Any

import numpy as np

from shmbridge.kernels.runtime.compiler import Kernel, helper
from shmbridge.tensor import Matrix

# The two sides of the peak. The falling side is fitted as a rising one, from the column's end backwards.
RISING = 0
FALLING = 1


@Kernel
def one_peak(out: Matrix, target: Matrix, weights: Matrix) -> None:
    """Set `out` to the unimodal, non-negative column that minimises the sum of ``weights * (out - target)²``.

    Every prefix gets its best rising fit, and every suffix its best falling fit. The peak is at the split where those
    two together explain the largest sum of squares. The weights must be positive.
    """
    length = target.size
    levels = np.zeros((2, length + 1))
    block_weights = np.zeros((2, length + 1))
    explained = np.zeros((2, length + 1))
    starts = np.zeros((2, length + 1), np.int64)
    for side in range(2):
        _fit_prefixes(levels[side], block_weights[side], explained[side], starts[side], target, weights, side)

    best = 0
    for split in range(length + 1):
        at_split = explained[RISING, split] + explained[FALLING, length - split]
        at_best = explained[RISING, best] + explained[FALLING, length - best]
        if at_split > at_best:
            best = split

    # Write out each side's blocks, from the peak outwards.
    for side in range(2):
        end = length - best if side == FALLING else best
        while end:
            for i in range(starts[side, end], end):
                place = length - 1 - i if side == FALLING else i
                out[place] = max(levels[side, end], 0.0)
            end = starts[side, end]


@helper
def _fit_prefixes(
    levels: Matrix, block_weights: Matrix, explained: Matrix, starts: Any, target: Matrix, weights: Matrix, side: int
) -> None:
    """Find the best rising fit of every prefix of `target`, by pooling adjacent violators.

    Such a fit consists of flat blocks. For the prefix of length `end`, the last block begins at ``starts[end]``, and
    has the value ``levels[end]`` and the weight ``block_weights[end]``. The blocks before it are those of the prefix
    that ends there. ``explained[end]`` is the weighted sum of squares of the whole fit, with negative levels set to 0.
    """
    for end in range(1, target.size + 1):
        place = target.size - end if side == FALLING else end - 1
        level = target[place]
        weight = weights[place]
        start = end - 1
        while start and levels[start] >= level:  # the block before is not lower, so merge it into this one
            level += (levels[start] - level) * (block_weights[start] / (weight + block_weights[start]))
            weight += block_weights[start]
            start = starts[start]
        levels[end] = level
        block_weights[end] = weight
        starts[end] = start
        explained[end] = explained[start] + weight * max(level, 0.0) ** 2
