"""Extrapolate factor rows along their last change, in one pass with the sums that the next sweep needs."""

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, upcoming
from shmbridge.kernels.cpu.basics.rows import as_row, if_less, prefetch, rows, square_root
from shmbridge.kernels.cpu.basics.tiles import CHUNK, add_to_gram
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

WIDTH: int = constant()
ROOTS: bool = constant()  # the square roots of the entries are extrapolated, as suits multiplicative updates

LEAST_KEPT = 0.3  # of an entry's root, since a multiplicative update cannot bring an entry back from zero


@Kernel
def extrapolate(
    factor: Rows,
    previous: Rows,
    scales: Matrix,
    moments: Matrix,
    work: Matrix,
    listed: Indices,
    momentum: float,
    lowest: float,
) -> None:
    """Set each listed row to ``max(a + momentum (a - previous), lowest)``, and its row of `previous` to a.

    Here a is the row of `factor` times `scales`. The Gram matrix of the new rows is added to the upper triangle of
    `moments`. `work` is scratch space of CHUNK x columns.

    With ROOTS, a is the square root of that product, the bound is ``LEAST_KEPT a``, and the result is squared. Then
    the column sums of the new rows are added to the first row of `moments`, in place of the Gram matrix.
    """
    columns = factor.shape[1]
    for first in range(0, listed.size, CHUNK):
        count = min(CHUNK, listed.size - first)
        for block in range(columns // WIDTH):
            stored = rows(factor, columns, WIDTH, block)
            previous_rows = rows(previous, columns, WIDTH, block)
            new_rows = rows(work, columns, WIDTH, block)
            scale = rows(scales, columns, WIDTH, block)[0]
            column_sums = as_row(new_rows, 0.0)
            for j in range(count):
                i = listed[np.uint64(first + j)]
                prefetch(stored, upcoming(listed, first + j))
                prefetch(previous_rows, upcoming(listed, first + j))
                a = square_root(scale * stored[i]) if ROOTS else scale * stored[i]
                moved = a + momentum * (a - previous_rows[i])
                least = LEAST_KEPT * a if ROOTS else as_row(new_rows, lowest)
                moved = if_less(moved, least, least, moved)
                previous_rows[i] = as_row(previous_rows, a)

                rounded = as_row(stored, moved * moved if ROOTS else moved)  # the sums are of the rows as stored
                stored[i] = rounded
                new_rows[j] = as_row(new_rows, rounded)
                column_sums += rounded
            if ROOTS:
                rows(moments, columns, WIDTH, block)[0] += column_sums

        if not ROOTS:
            for block in range(columns // WIDTH):
                gram_block = rows(moments, columns, WIDTH, block)
                new_rows = rows(work, columns, WIDTH, block)
                add_to_gram(gram_block, work, new_rows, columns, count, (block + 1) * WIDTH)
