"""Do the dense half of an ALS update in one pass: solve for each row, and add it to the Gram matrix."""

from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows, zeros
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain, prefetch_copies
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, prefetch, rows
from shmbridge.kernels.cpu.basics.subscripts import int_at
from shmbridge.kernels.cpu.basics.tiles import CHUNK, TILE_ROWS, add_to_gram, product_tile, tile_width
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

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

    `inverse` is in the panels of `new_panels`, and `work` is scratch space of 2 x CHUNK x columns.
    """
    columns = factor.shape[1]
    right_sides = work[0]
    solutions = work[1]
    gram_pieces = rows(gram, WIDTH, WIDTH, 0)
    inner = zero = as_row(gram_pieces, 0.0)
    for piece in range(gram.size // WIDTH):
        gram_pieces[piece] = zero

    for first in range(0, listed.size, CHUNK):
        count = min(CHUNK, listed.size - first)
        for block in range(columns // WIDTH):
            sides = rows(right_sides, columns, WIDTH, block)
            sum_rows = rows(sums, columns, WIDTH, block)
            for j in range(count):
                sides[j] = as_row(sides, drain(sum_rows, sums.shape, int_at(listed, first + j)))

        for block in range(columns // WIDTH):
            stored = rows(factor, columns, WIDTH, block)
            solved = rows(solutions, columns, WIDTH, block)
            panel = rows(inverse, WIDTH, WIDTH, block * columns)
            for j in range(0, count, TILE_ROWS):
                # The next chunk's rows are prefetched a few at a time, so that their loads overlap the arithmetic.
                ahead = first + CHUNK + j
                for later in range(ahead, min(ahead + TILE_ROWS, listed.size)):
                    prefetch_copies(rows(sums, columns, WIDTH, block), sums.shape, int_at(listed, later))
                    prefetch(stored, int_at(listed, later))
                tile = product_tile(right_sides, j * columns, columns, 1, panel, rank)
                solved[j], solved[j + 1], solved[j + 2], solved[j + 3] = tile
            for j in range(count):
                rounded = as_row(stored, solved[j])
                stored[int_at(listed, first + j)] = rounded
                solved[j] = as_row(solved, rounded)
                inner += solved[j] * rows(right_sides, columns, WIDTH, block)[j]

        for block in range(columns // WIDTH):
            gram_block = rows(gram, columns, WIDTH, block)
            solved = rows(solutions, columns, WIDTH, block)
            height = min((block + 1) * WIDTH, rank)  # down to the diagonal
            add_to_gram(gram_block, solutions, solved, columns, count, height)
    return lane_sum(inner)


@Kernel
def add_proximal_terms(
    sums: Rows, factor: Rows, matrix: Matrix, nonzero_rows: Indices, kept: Rows, listed: Indices
) -> None:
    """Add ``factor[i] @ matrix`` to ``sums[i]`` for each listed row, as a proximal term does to the right-hand side.

    Only the `nonzero_rows` of `matrix` are read. Unless `kept` is empty, ``kept[j]`` gets the term of ``listed[j]``.
    """
    columns = factor.shape[1]
    for block in range(columns // WIDTH):
        sum_rows = rows(sums, columns, WIDTH, block)
        matrix_rows = rows(matrix, columns, WIDTH, block)
        kept_rows = rows(kept, columns, WIDTH, block)
        for j, i in enumerate(listed):
            term = as_row(matrix_rows, 0.0)
            for r in nonzero_rows:
                term += factor[np.uint64(i), np.uint64(r)] * matrix_rows[r]
            sum_rows[i] += as_row(sum_rows, term)
            if kept.size:
                kept_rows[j] = as_row(kept_rows, term)
