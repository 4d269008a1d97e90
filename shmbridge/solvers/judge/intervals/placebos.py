"""This module places *placebos*: copies of a tensor's gaps at other indices, where the data are known.

If one state lacks its last twelve years, the placebos are the last twelve years of other states.
"""

import itertools

import numpy as np

from shmbridge.tensor import Matrix, Shape
from shmbridge.tensor.boxes.ranges import START, STOP, Ranges, cell_counts, lengths_of

SHARE_OF_SLICES = 1 / 4  # that get a placebo. Fewer give a noisy result, and more leave too little to fit
MOST_PLACEBOS = 64  # since every box adds to the cost of an iteration


def thinnest_mode(boxes: Ranges, shape: Shape) -> int:
    """Return the mode of which the `boxes` span the least share, on average over their cells."""
    return int(np.average(lengths_of(boxes) / np.array(shape), axis=0, weights=cell_counts(boxes)).argmin())


def placebos_for(gaps: Ranges, shape: Shape, random: np.random.Generator) -> Ranges:
    """Return copies of some of the `gaps`, which are all moved along their `thinnest_mode`.

    Gaps that begin at the same index of that mode move together. They go to the slices that have the least missing.
    """
    mode = thinnest_mode(gaps, shape)
    length = shape[mode]
    missing_by_slice = _cells_by_slice(gaps, mode, length)
    targets = np.lexsort([random.random(length), missing_by_slice])
    sources = itertools.cycle(random.permutation(np.unique(gaps[:, mode, START])))

    placebos = gaps[:0]
    has_placebo = np.zeros(length, bool)
    for target in targets:
        if len(placebos) >= MOST_PLACEBOS or has_placebo.mean() >= SHARE_OF_SLICES:
            break
        if has_placebo[target]:
            continue
        source = next(sources)
        moved = gaps[gaps[:, mode, START] == source]
        moved[:, mode] += min(target - source, length - moved[:, mode, STOP].max())
        has_placebo[moved[0, mode, START] : moved[:, mode, STOP].max()] = True
        placebos = np.concatenate([placebos, moved])
    return placebos[np.argsort(-cell_counts(placebos), kind="stable")[:MOST_PLACEBOS]]


def _cells_by_slice(boxes: Ranges, mode: int, length: int) -> Matrix:
    """Return how many cells of the `boxes` lie in each slice of the `mode`."""
    per_slice = cell_counts(boxes) / lengths_of(boxes)[:, mode]
    entering = np.bincount(boxes[:, mode, START], per_slice, length + 1)
    leaving = np.bincount(boxes[:, mode, STOP], per_slice, length + 1)
    return np.cumsum(entering - leaving)[:length]
