"""Kernels about which cells are stored: the check of a part's indices, and a hash table for look-ups."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import zeros
from shmbridge.kernels.cpu.rows import holds, prefetch
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.runtime.compiler import Kernel, helper

OUTSIDE, DUPLICATE, OUT_OF_ORDER = 1, 2, 3
GOLDEN = np.uint64(0x9E3779B97F4A7C15)

SLOTS = 16
AHEAD = 16  # cells between the prefetch of a bucket and its use

Corner = tuple[int, ...]
Table = NDArray[np.uint32]


@helper
def mix(bits: Any) -> Any:
    """SplitMix64's finaliser (Steele, Lea and Flood 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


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


def new_table(stored: int) -> Table:
    """Buckets of one cache line, two thirds full. A slot has 32 bits of a cell's hash, or 0 if it is free."""
    return zeros((stored and stored * 3 // (2 * SLOTS) + 4, SLOTS), np.uint32)


@helper
def hash_of(cells: NDArray[Any], position: int, shifts: tuple[int, ...]) -> Any:
    """Of a cell whose indices plus `shifts` are rows of the factor stack."""
    bits = GOLDEN
    for k in range(len(shifts)):
        bits = (bits ^ (bits >> np.uint64(32)) ^ np.uint64(index(cells, k, position) + shifts[k])) * GOLDEN
    return mix(bits)


@helper
def _bucket(table: Table, bits: Any) -> Any:
    return np.int64((bits >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))


@helper
def prefetch_bucket(table: Table, bits: Any) -> None:
    prefetch(table, SLOTS * _bucket(table, bits))


@helper
def is_stored(table: Table, bits: Any) -> bool:
    """Never misses a stored cell, and mistakes about three in a billion of the others for one."""
    bucket, mark = _bucket(table, bits), np.uint32(bits) or np.uint32(1)
    while True:
        found = holds(table, SLOTS * bucket, mark)
        if not table[np.uint64(bucket), SLOTS - 1] or found:
            return found  # type: ignore[no-any-return]
        bucket = bucket + 1 if bucket + 1 < len(table) else 0


@helper
def _enter(table: Table, bits: Any) -> None:
    bucket = _bucket(table, bits)
    while table[np.uint64(bucket), SLOTS - 1]:
        bucket = bucket + 1 if bucket + 1 < len(table) else 0
    taken = 0
    for slot in range(SLOTS):
        taken += table[np.uint64(bucket), slot] != 0
    table[np.uint64(bucket), np.uint64(taken)] = np.uint32(bits) or np.uint32(1)


@Kernel
def count_inside(coords: NDArray[Any], starts: Corner, stops: Corner) -> int:
    count = 0
    for n in range(coords.shape[1]):
        count += _inside(coords, n, starts, stops)
    return count


@Kernel
def fill_table(table: Table, coords: NDArray[Any], shifts: tuple[int, ...], starts: Corner, stops: Corner) -> int:
    """Enter each entry inside the box. Returns the position of a duplicate, or -1."""
    count = coords.shape[1]
    for n in range(count):
        prefetch_bucket(table, hash_of(coords, min(n + AHEAD, count - 1), shifts))
        if _inside(coords, n, starts, stops):
            bits = hash_of(coords, n, shifts)
            if not is_stored(table, bits):
                _enter(table, bits)
                continue
            for earlier in range(n):  # about once in a billion entries, in vain
                same = True
                for k in range(len(shifts)):
                    same &= index(coords, k, earlier) == index(coords, k, n)
                if same:
                    return n
    return -1
