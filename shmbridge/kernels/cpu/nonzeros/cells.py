"""Check a part's indices, and keep a hash table that tells which cells are stored.

The table has buckets of one cache line. The high 32 bits of a cell's hash choose its bucket, and the low 32 bits are
its *tag*. A bucket's slots fill with tags from the first on, and a free slot is 0. A full bucket spills into the next.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import zeros
from shmbridge.kernels.cpu.basics.rows import line_contains, prefetch
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.runtime.compiler import Kernel, helper

# The faults that `scan` finds.
OUTSIDE = 1
DUPLICATE = 2
OUT_OF_ORDER = 3

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, whose multiples are spread most evenly
SLOTS = 16  # in a bucket, which makes it 64 bytes
CELLS_AHEAD = 16  # cells between the prefetch of a bucket and its use

Corner = tuple[int, ...]  # of a box, which has the indices from `starts` up to `stops` in each mode
Table = NDArray[np.uint32]  # buckets x SLOTS


@helper
def mix(bits: Any) -> Any:
    """Scramble 64 bits by SplitMix64's finaliser (Steele, Lea and Flood 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _is_inside(coords: NDArray[Any], position: int, starts: Corner, stops: Corner) -> bool:
    inside = True
    for k in range(len(starts)):
        inside &= starts[k] <= index_at(coords, k, position) < stops[k]
    return inside


@Kernel
def count_inside(coords: NDArray[Any], starts: Corner, stops: Corner) -> int:
    """Return how many entries lie inside the box."""
    count = 0
    for n in range(coords.shape[1]):
        count += _is_inside(coords, n, starts, stops)
    return count


@Kernel
def scan(
    used: NDArray[np.bool_],
    coords: NDArray[Any],
    shifts: tuple[int, ...],
    starts: Corner,
    stops: Corner,
    sorted_by: tuple[int, ...],
    is_sorted: bool,
    span: tuple[int, int],
) -> tuple[int, int]:
    """Check the entries in `span`, and mark in `used` the rows of the stack that they use.

    Each entry must lie inside the box. If `is_sorted`, each must also come after the entry before it, when their
    indices are compared in the order of the modes `sorted_by`. Return the first fault and its position, or (0, 0).
    """
    for n in range(span[0], span[1]):
        if not _is_inside(coords, n, starts, stops):
            return OUTSIDE, n
        for k in range(len(shifts)):
            row = np.uint64(shifts[k] + index_at(coords, k, n))
            if not used[row]:  # threads share these flags, so write them only once
                used[row] = True
        if is_sorted and n:
            difference = 0  # in the first mode in which the two entries differ
            for k in range(len(sorted_by)):
                if not difference:
                    difference = index_at(coords, sorted_by[k], n) - index_at(coords, sorted_by[k], n - 1)
            if difference <= 0:
                return (OUT_OF_ORDER if difference else DUPLICATE), n
    return 0, 0


def new_table(stored: int) -> Table:
    """Return an empty table that `stored` cells will fill to two thirds. For no cells, it has no bucket."""
    buckets = stored * 3 // (2 * SLOTS) + 4 if stored else 0
    return zeros((buckets, SLOTS), np.uint32)


@helper
def hash_of(coords: NDArray[Any], position: int, shifts: tuple[int, ...]) -> Any:
    """Return the 64-bit hash of a cell. It depends on the cell's rows of the stack: its indices plus `shifts`."""
    bits = GOLDEN
    for k in range(len(shifts)):
        row = np.uint64(index_at(coords, k, position) + shifts[k])
        bits = (bits ^ (bits >> np.uint64(32)) ^ row) * GOLDEN
    return mix(bits)


@helper
def _first_bucket(table: Table, cell_hash: Any) -> Any:
    """Scale the high 32 bits of the hash to the number of buckets, without a division."""
    return np.int64((cell_hash >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))


@helper
def _tag(cell_hash: Any) -> Any:
    """Return the low 32 bits of the hash, but never the 0 of a free slot."""
    return np.uint32(cell_hash) or np.uint32(1)


@helper
def prefetch_bucket(table: Table, cell_hash: Any) -> None:
    prefetch(table, SLOTS * _first_bucket(table, cell_hash))


@helper
def is_stored(table: Table, cell_hash: Any) -> bool:
    """Look a cell up. This never misses a stored cell, and mistakes about three in a billion of the others for one."""
    bucket = _first_bucket(table, cell_hash)
    tag = _tag(cell_hash)
    while True:
        found: bool = line_contains(table, SLOTS * bucket, tag)
        has_room = not table[np.uint64(bucket), SLOTS - 1]  # then nothing has spilled out of this bucket
        if has_room or found:
            return found
        bucket = bucket + 1 if bucket + 1 < len(table) else 0


@helper
def _insert(table: Table, cell_hash: Any) -> None:
    bucket = _first_bucket(table, cell_hash)
    while table[np.uint64(bucket), SLOTS - 1]:  # the bucket is full
        bucket = bucket + 1 if bucket + 1 < len(table) else 0
    taken = 0
    for slot in range(SLOTS):
        taken += table[np.uint64(bucket), slot] != 0
    table[np.uint64(bucket), np.uint64(taken)] = _tag(cell_hash)


@Kernel
def fill_table(table: Table, coords: NDArray[Any], shifts: tuple[int, ...], starts: Corner, stops: Corner) -> int:
    """Insert each entry that lies inside the box. Stop at a duplicate and return its position, or else return -1."""
    count = coords.shape[1]
    for n in range(count):
        prefetch_bucket(table, hash_of(coords, min(n + CELLS_AHEAD, count - 1), shifts))
        if _is_inside(coords, n, starts, stops):
            cell_hash = hash_of(coords, n, shifts)
            if not is_stored(table, cell_hash):
                _insert(table, cell_hash)
                continue
            # The table may be mistaken, so look for the twin. That search is in vain about once in a billion entries.
            for earlier in range(n):
                same = True
                for k in range(len(shifts)):
                    same &= index_at(coords, k, earlier) == index_at(coords, k, n)
                if same:
                    return n
    return -1
