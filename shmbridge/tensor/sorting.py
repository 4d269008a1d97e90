"""Put coordinates in lexicographic order, with the first mode slowest, and use little memory beside them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.boxes.box import MAX_INDEX, Shape
from shmbridge.tensor.chunks import chunks


def steps_between(coords: NDArray[Any]) -> NDArray[np.int8]:
    """Compare each coordinate but the first with the one before. Return 1 if it is above, 0 if equal, -1 if below."""
    steps = np.zeros(max(coords.shape[1] - 1, 0), np.int8)
    for chunk in chunks(steps.size):
        chunk_steps = steps[chunk]
        for indices in coords[:, chunk.start : chunk.stop + 1]:
            rises = indices[1:] > indices[:-1]
            falls = indices[1:] < indices[:-1]
            is_tied = chunk_steps == 0  # in all slower modes, so that this mode decides
            chunk_steps += is_tied * (rises.view(np.int8) - falls)
    return steps


def sorting_order(coords: Iterable[NDArray[Any]], shape: Shape) -> NDArray[np.intp]:
    """Return the permutation that sorts the coordinates, which are given as one array of indices per mode.

    Neighbouring modes are packed into as few 64-bit keys as hold them. One may not do, since a tensor can have more
    than 2^64 cells.
    """
    keys: list[NDArray[np.int64]] = []
    key_limit = math.inf  # above every value of the last key; at first infinite, so that the first mode begins a key
    for indices, length in zip(coords, shape, strict=True):
        if key_limit * length > MAX_INDEX:
            keys.append(indices.astype(np.int64))
            key_limit = length
        else:
            keys[-1] *= length
            keys[-1] += indices
            key_limit *= length
    if len(keys) > 1:
        return np.lexsort(keys[::-1])
    key = keys[0]
    position_bits = key.size.bit_length()
    if key_limit * 2**position_bits > MAX_INDEX:
        return np.argsort(key)
    # numpy sorts several times faster than it argsorts, so each position goes into the low bits of its key.
    key <<= position_bits
    key |= np.arange(key.size)
    key.sort()
    key &= (1 << position_bits) - 1
    return key


def smallest(keys: NDArray[Any], count: int | None) -> NDArray[np.intp]:
    """Return the positions of the `count` smallest keys, as a stable sort has them. Only those few are sorted."""
    if count is None or count >= keys.size:
        return np.argsort(keys, kind="stable")
    candidates = np.flatnonzero(~(keys > np.partition(keys, count)[count]))  # which keeps NaN, as the sort would
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]]


def sort_in_place(coords: NDArray[Any], values: NDArray[Any], shape: Shape) -> None:
    """Sort the entries by their coordinates, unless they are sorted already. Only one array is copied at a time."""
    if steps_between(coords).min(initial=1) < 0:
        order = sorting_order(coords, shape)
        for array in *coords, values:
            array[:] = array[order]


def compact_positions(positions: NDArray[np.intp], count: int) -> NDArray[Any]:
    """Return `positions` among `count` nonzeros as 32-bit integers, if they fit.

    Their size matters, because they are held beside two copies of a tensor.
    """
    return positions.astype(np.uint32) if count <= 2**32 else positions
