"""The dense half of an ALS update in one pass: solve each row, and add it to the Gram matrix."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows, zeros
from shmbridge.kernels.cpu.row_moves import Indices, drain, prefetch_copies
from shmbridge.kernels.cpu.rows import filled, prefetch, rows, total
from shmbridge.kernels.cpu.tiles import CHUNK, add_to_gram, tile, tile_width
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()


def new_panels(columns: int) -> Matrix:
    """A square matrix, kept as contiguous panels of columns: ``panels.transpose(1, 0, 2)`` has its rows."""
    return zeros((columns // tile_width(columns), columns, tile_width(columns)))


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
                solved[j], solved[j + 1], solved[j + 2], solved[j + 3] = tile(
                    sides, j * COLUMNS, COLUMNS, 1, panel, rank
                )
            for j in range(count):
                rounded = stored[listed[first + j]] = filled(stored, solved[j])
                solved[j] = filled(solved, rounded)
                inner += solved[j] * rows(sides, COLUMNS, WIDTH, block)[j]

        for block in range(COLUMNS // WIDTH):
            products, solved = rows(gram, COLUMNS, WIDTH, block), rows(solutions, COLUMNS, WIDTH, block)
            add_to_gram(products, solutions, solved, COLUMNS, count, min((block + 1) * WIDTH, rank))
    return total(inner)


@Kernel
def add_pulls(sums: Rows, factor: Rows, pull: Matrix, pulling: Indices, kept: Rows, listed: Indices) -> None:
    """Add ``factor[i] @ pull`` to the listed sums, and put it in `kept` too, row after row, if that has any.

    Only the rows `pulling` of `pull` are not zero.
    """
    for block in range(COLUMNS // WIDTH):
        out, right = rows(sums, COLUMNS, WIDTH, block), rows(pull, COLUMNS, WIDTH, block)
        copy = rows(kept, COLUMNS, WIDTH, block)
        for j, i in enumerate(listed):
            row = filled(right, 0.0)
            for r in pulling:
                row += factor[np.uint64(i), np.uint64(r)] * right[r]
            out[i] += filled(out, row)
            if kept.size:
                copy[j] = filled(copy, row)
