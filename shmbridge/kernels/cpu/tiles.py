"""Small matrix products in registers, for the kernels that pass over a factor's rows."""

import math
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import REGISTER_BYTES
from shmbridge.kernels.cpu.rows import filled
from shmbridge.kernels.runtime.compiler import helper

CHUNK = 32  # rows that stay in the cache between their update and their Gram matrix


def tile_width(columns: int) -> int:
    """Four rows of a tile fill half of the vector registers at most.

    It is a power of two, since LLVM makes code of other widths that is up to ten times slower.
    """
    return math.gcd(columns, REGISTER_BYTES // 2 // (4 * 8))


@helper
def tile(left: Any, first: int, across: int, along: int, right: Any, depth: int) -> Any:
    """Four rows of a matrix product. Entry k of the left row j is ``left[first + j * across + k * along]``."""
    a = b = c = d = filled(right, 0.0)
    for k in range(depth):
        row, at = right[k], first + k * along
        a += left[np.uint64(at)] * row
        b += left[np.uint64(at + across)] * row
        c += left[np.uint64(at + 2 * across)] * row
        d += left[np.uint64(at + 3 * across)] * row
    return a, b, c, d


@helper
def add_to_gram(products: Any, flat: Any, block: Any, columns: int, count: int, first_rows: int) -> None:
    """To the `first_rows` of a block of its columns. `flat` has `count` factor rows, and `block` that part of them."""
    for r in range(0, first_rows, 4):
        a, b, c, d = tile(flat, r, 1, columns, block, count)
        products[r] += a
        products[r + 1] += b
        products[r + 2] += c
        products[r + 3] += d
