"""The dense half of an ALS update in one pass: solve each row, and add it to the Gram matrix."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import REGISTER_BYTES, Rows, block_width, zeros
from shmbridge.kernels.cpu.row_moves import Indices, drain, prefetch_copies
from shmbridge.kernels.cpu.rows import filled, prefetch, rows, total
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()

CHUNK = 32  # rows that stay in the cache between their solve and their Gram matrix


def tile_width(columns: int) -> int:
    """Four rows of a tile fill three quarters of the vector registers at most."""
    return block_width(columns, REGISTER_BYTES * 3 // 4 // (4 * 8))


def new_panels(columns: int) -> Matrix:
    """A square matrix, kept as contiguous panels of columns: ``panels.transpose(1, 0, 2)`` has its rows."""
    return zeros((columns // tile_width(columns), columns, tile_width(columns)))


@helper
def _tile(left: Any, first: int, across: int, along: int, right: Any, depth: int) -> Any:
    """Four rows of a matrix product. Entry k of the left row j is ``left[first + j * across + k * along]``."""
    a = b = c = d = filled(right, 0.0)
    for k in range(depth):
        row, at = right[k], first + k * along
        a += left[np.uint64(at)] * row
        b += left[np.uint64(at + across)] * row
        c += left[np.uint64(at + 2 * across)] * row
        d += left[np.uint64(at + 3 * across)] * row
    return a, b, c, d


@Kernel
def solve_rows(
    factor: Rows, sums: Rows, inverse: Matrix, gram: Matrix, work: Matrix, listed: Indices, rank: int
) -> Any:
    """Set ``factor[i] = sums[i] @ inverse``, in float64. Returns the inner product of those rows with their sums.

    `inverse` is in panels. The upper triangle of `gram` becomes the rows' Gram matrix. `work` is 2 x CHUNK x COLUMNS.
    """
    sides, solutions = work[0].reshape(-1), work[1].reshape(-1)
    inner = filled(rows(gram, COLUMNS, WIDTH, 0), 0.0)
    gram[:] = 0
    for first in range(0, listed.size, CHUNK):
        count = min(CHUNK, listed.size - first)
        for j in range(count):
            for block in range(COLUMNS // WIDTH):
                side = rows(sides, COLUMNS, WIDTH, block)
                side[j] = filled(side, drain(rows(sums, COLUMNS, WIDTH, block), sums.shape, listed[first + j]))

        for block in range(COLUMNS // WIDTH):
            stored, solved = rows(factor, COLUMNS, WIDTH, block), rows(solutions, COLUMNS, WIDTH, block)
            panel = rows(inverse, WIDTH, WIDTH, block * COLUMNS)
            for j in range(0, count, 4):
                for later in range(first + CHUNK + j, min(first + CHUNK + j + 4, listed.size)):
                    prefetch_copies(rows(sums, COLUMNS, WIDTH, block), sums.shape, listed[np.uint64(later)])
                    prefetch(stored, listed[np.uint64(later)])
                solved[j], solved[j + 1], solved[j + 2], solved[j + 3] = _tile(
                    sides, j * COLUMNS, COLUMNS, 1, panel, rank
                )
            for j in range(count):
                rounded = stored[listed[first + j]] = filled(stored, solved[j])
                solved[j] = filled(solved, rounded)
                inner += solved[j] * rows(sides, COLUMNS, WIDTH, block)[j]

        for block in range(COLUMNS // WIDTH):
            products, solved = rows(gram, COLUMNS, WIDTH, block), rows(solutions, COLUMNS, WIDTH, block)
            for r in range(0, min((block + 1) * WIDTH, rank), 4):
                a, b, c, d = _tile(solutions, r, 1, COLUMNS, solved, count)
                products[r] += a
                products[r + 1] += b
                products[r + 2] += c
                products[r + 3] += d
    return total(inner)
