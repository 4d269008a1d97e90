"""Kernels about which cells are stored: the check of a part's indices, and a hash table for look-ups."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.compiler import Kernel, helper
from shmbridge.kernels.cpu.sparse import index

OUTSIDE, DUPLICATE, OUT_OF_ORDER = 1, 2, 3
GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Corner = tuple[int, ...]


@helper
def mix(bits: Any) -> Any:
    """SplitMix64's finaliser (Steele, Lea and Flood 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def fraction(bits: Any) -> Any:
    """Random bits to a number in [0, 1)."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@helper
def below(bits: Any, limit: int) -> Any:
    """Random bits to an integer under `limit`, without a division."""
    return min(np.int64(fraction(bits) * limit), limit - 1)


@helper
def _inside(coords: NDArray[Any], position: int, starts: Corner, stops: Corner) -> bool:
    inside = True
    for k in range(len(starts)):
        inside &= starts[k] <= index(coords, k, position) < stops[k]
    return inside


@Kernel
def scan(
    used: NDArray[np.bool_],
    coords: NDArray[Any],
    shifts: tuple[int, ...],
    starts: Corner,
    stops: Corner,
    sorted_by: tuple[int, ...],
    is_sorted: bool,
    entries: tuple[int, int],
) -> tuple[int, int]:
    """Mark the stacked rows that `entries` use. Returns the first fault and its position, or (0, 0)."""
    for n in range(entries[0], entries[1]):
        if not _inside(coords, n, starts, stops):
            return OUTSIDE, n
        for k in range(len(shifts)):
            row = np.uint64(shifts[k] + index(coords, k, n))
            if not used[row]:  # threads share these flags, so write them only once
                used[row] = True
        if is_sorted and n:
            rise = 0
            for k in range(len(sorted_by)):
                rise = rise or index(coords, sorted_by[k], n) - index(coords, sorted_by[k], n - 1)
            if rise <= 0:
                return (OUT_OF_ORDER if rise else DUPLICATE), n
    return 0, 0


@helper
def find_slot(table: NDArray[Any], coords: NDArray[Any], cells: NDArray[Any], position: int, order: int) -> Any:
    """The slot that holds the cell ``cells[:, position]``, or the free one (0) where it belongs."""
    bits = GOLDEN
    for k in range(order):
        bits = (bits ^ (bits >> np.uint64(32)) ^ np.uint64(index(cells, k, position))) * GOLDEN
    slot = below(mix(bits), table.size)
    while table[slot]:
        same = True
        for k in range(order):
            same &= index(coords, k, np.int64(table[slot]) - 1) == index(cells, k, position)
        if same:
            break
        slot = slot + 1 if slot + 1 < table.size else 0
    return slot


@Kernel
def count_inside(coords: NDArray[Any], starts: Corner, stops: Corner) -> int:
    count = 0
    for n in range(coords.shape[1]):
        count += _inside(coords, n, starts, stops)
    return count


@Kernel
def fill_table(table: NDArray[Any], coords: NDArray[Any], starts: Corner, stops: Corner) -> int:
    """Enter 1 + the position of each entry inside the box. Returns the position of a duplicate, or -1."""
    for n in range(coords.shape[1]):
        if _inside(coords, n, starts, stops):
            slot = find_slot(table, coords, coords, n, len(starts))
            if table[slot]:
                return n
            table[slot] = n + 1
    return -1
