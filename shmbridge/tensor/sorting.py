"""Putting coordinates in order, with little memory beside them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.boxes.box import MAX_INDEX, Shape

_CHUNK = 1 << 16


def steps_between(coords: NDArray[Any]) -> NDArray[np.int8]:
    """For each coordinate but the first: 1 if it is above the one before, 0 if equal, and -1 if below."""
    steps = np.zeros(max(coords.shape[1] - 1, 0), np.int8)
    for start in range(0, steps.size, _CHUNK):  # so that the temporaries stay in the cache
        some = steps[start : start + _CHUNK]
        for indices in coords[:, start : start + _CHUNK + 1]:
            some += (some == 0) * ((indices[1:] > indices[:-1]).view(np.int8) - (indices[1:] < indices[:-1]))
    return steps


def sorting_order(coords: Iterable[NDArray[Any]], shape: Shape) -> NDArray[np.intp]:
    """Neighbouring modes are packed into as few 64-bit keys as hold them; the cell count can pass 2^64."""
    keys: list[NDArray[np.int64]] = []
    span = math.inf
    for indices, length in zip(coords, shape, strict=True):
        if span * length > MAX_INDEX:
            keys.append(indices.astype(np.int64))
            span = length
        else:
            keys[-1] *= length
            keys[-1] += indices
            span *= length
    if len(keys) > 1:
        return np.lexsort(keys[::-1])
    key, bits = keys[0], keys[0].size.bit_length()
    if span * 2**bits > MAX_INDEX:
        return np.argsort(key)
    key <<= bits  # numpy sorts several times faster than it argsorts, so the positions ride in the keys
    key |= np.arange(key.size)
    key.sort()
    key &= (1 << bits) - 1
    return key


def sort_in_place(coords: NDArray[Any], values: NDArray[Any], shape: Shape) -> None:
    if steps_between(coords).min(initial=1) < 0:
        order = sorting_order(coords, shape)
        for column in *coords, values:
            column[:] = column[order]


def narrowed(positions: NDArray[np.intp], count: int) -> NDArray[Any]:
    """Positions among `count` nonzeros, in half the bytes if they fit: they are held beside two copies of a tensor."""
    return positions.astype(np.uint32) if count <= 2**32 else positions
