"""Multiply small matrices in registers, for the kernels that pass over a factor's rows.

A tile is four rows of one block of a product's columns.
"""

import math
from typing import Any

from shmbridge.kernels.cpu.basics.matrices import REGISTER_BYTES
from shmbridge.kernels.cpu.basics.rows import as_row, flat_at
from shmbridge.kernels.runtime.compiler import helper

CHUNK = 32  # rows that stay in the cache between their update and their Gram matrix
TILE_ROWS = 4  # as `product_tile` is written out; every padded rank is a multiple of it

# A tile of float64 fills at most half of the vector registers. Eight vectors of sums hide the latency of additions.
WIDEST_TILE = min(16, REGISTER_BYTES // 2 // (TILE_ROWS * 8))  # columns


def tile_width(columns: int) -> int:
    """Return the number of columns in a tile.

    The width is a power of two, since LLVM's code for other widths is up to ten times slower. So a kernel that works
    in tiles has at most three variants for all ranks.
    """
    return math.gcd(columns, WIDEST_TILE)


@helper
def product_tile(left: Any, first: int, row_stride: int, column_stride: int, right: Any, depth: int) -> Any:
    """Return four rows of the product L R, where L is 4 x `depth` and R is the first `depth` rows of the view `right`.

    `left` is contiguous, and L[j, k] has the flat index ``first + j * row_stride + k * column_stride`` in it.
    """
    a = b = c = d = as_row(right, 0.0)
    for k in range(depth):
        row = right[k]
        top = first + k * column_stride
        a += flat_at(left, top) * row
        b += flat_at(left, top + row_stride) * row
        c += flat_at(left, top + 2 * row_stride) * row
        d += flat_at(left, top + 3 * row_stride) * row
    return a, b, c, d


@helper
def add_to_gram(gram: Any, flat: Any, block: Any, columns: int, count: int, height: int) -> None:
    """Add one block of the columns of AᵀA to the view `gram`, in its first `height` rows, rounded up to whole tiles.

    A is `count` x `columns`. `flat` holds all of A, and `block` is the view of the same columns of A as `gram` has.
    If `flat` holds another such matrix B, the product is BᵀA.
    """
    for r in range(0, height, TILE_ROWS):
        a, b, c, d = product_tile(flat, r, 1, columns, block, count)
        gram[r] += a
        gram[r + 1] += b
        gram[r + 2] += c
        gram[r + 3] += d
