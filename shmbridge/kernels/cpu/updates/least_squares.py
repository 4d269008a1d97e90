"""Do the dense half of an ALS update in one pass: solve for each row, and add it to the Gram matrix."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows, zeros
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain, prefetch_copies
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows
from shmbridge.kernels.cpu.basics.tiles import CHUNK, TILE_ROWS, add_to_gram, product_tile, tile_width
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()


def new_panels(columns: int) -> Matrix:
    """Return a square matrix of zeros that is stored in panels: each block of its columns is contiguous.

    The shape is blocks x rows x width, so ``panels.transpose(1, 0, 2)`` has the matrix's rows.
    """
    width = tile_width(columns)
    return zeros((columns // width, columns, width))


@Kernel
def solve_rows(
    factor: Rows, sums: Rows, inverse: Matrix, gram: Matrix, work: Matrix, listed: Indices, rank: int
) -> Any:
    """Set ``factor[i] = b @ inverse`` for each listed row, where b is the row i that is drained from `sums`.

    Return the sum of the inner products ``factor[i] · b``. The upper triangle of `gram` becomes the Gram matrix of the
    new rows. Both are of the rows as they are stored, though the arithmetic is in float64.

    `inverse` is in the panels of `new_panels`, and `work` is scratch space of 2 x CHUNK x COLUMNS.
    """
    right_sides = work[0].reshape(-1)
    solutions = work[1].reshape(-1)
    inner = as_row(rows(gram, COLUMNS, WIDTH, 0), 0.0)
    gram[:] = 0
    for first in range(0, listed.size, CHUNK):
        count = min(CHUNK, listed.size - first)
        for j in range(count):
            for block in range(COLUMNS // WIDTH):
                sides = rows(right_sides, COLUMNS, WIDTH, block)
                sides[j] = as_row(sides, drain(rows(sums, COLUMNS, WIDTH, block), sums.shape, listed[first + j]))

        for block in range(COLUMNS // WIDTH):
            stored = rows(factor, COLUMNS, WIDTH, block)
            solved = rows(solutions, COLUMNS, WIDTH, block)
            panel = rows(inverse, WIDTH, WIDTH, block * COLUMNS)
            for j in range(0, count, TILE_ROWS):
                # The next chunk's rows are prefetched a few at a time, so that their loads overlap the arithmetic.
                ahead = first + CHUNK + j
                for later in range(ahead, min(ahead + TILE_ROWS, listed.size)):
                    prefetch_copies(rows(sums, COLUMNS, WIDTH, block), sums.shape, listed[np.uint64(later)])
                    prefetch(stored, listed[np.uint64(later)])
                tile = product_tile(right_sides, j * COLUMNS, COLUMNS, 1, panel, rank)
                solved[j], solved[j + 1], solved[j + 2], solved[j + 3] = tile
            for j in range(count):
                rounded = as_row(stored, solved[j])
                stored[listed[first + j]] = rounded
                solved[j] = as_row(solved, rounded)
                inner += solved[j] * rows(right_sides, COLUMNS, WIDTH, block)[j]

        for block in range(COLUMNS // WIDTH):
            gram_block = rows(gram, COLUMNS, WIDTH, block)
            solved = rows(solutions, COLUMNS, WIDTH, block)
            height = min((block + 1) * WIDTH, rank)  # down to the diagonal
            add_to_gram(gram_block, solutions, solved, COLUMNS, count, height)
    return lane_sum(inner)


@Kernel
def add_proximal_terms(
    sums: Rows, factor: Rows, matrix: Matrix, nonzero_rows: Indices, kept: Rows, listed: Indices
) -> None:
    """Add ``factor[i] @ matrix`` to ``sums[i]`` for each listed row, as a proximal term does to the right-hand side.

    Only the `nonzero_rows` of `matrix` are read. Unless `kept` is empty, ``kept[j]`` gets the term of ``listed[j]``.
    """
    for block in range(COLUMNS // WIDTH):
        sum_rows = rows(sums, COLUMNS, WIDTH, block)
        matrix_rows = rows(matrix, COLUMNS, WIDTH, block)
        kept_rows = rows(kept, COLUMNS, WIDTH, block)
        for j, i in enumerate(listed):
            term = as_row(matrix_rows, 0.0)
            for r in nonzero_rows:
                term += factor[np.uint64(i), np.uint64(r)] * matrix_rows[r]
            sum_rows[i] += as_row(sum_rows, term)
            if kept.size:
                kept_rows[j] = as_row(kept_rows, term)
