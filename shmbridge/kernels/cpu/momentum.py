"""Carrying factor rows on in the direction that they came from, in one pass with the sums that the next sweep needs."""

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices, upcoming
from shmbridge.kernels.cpu.rows import filled, if_less, prefetch, rows, square_root
from shmbridge.kernels.cpu.tiles import CHUNK, add_to_gram
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
ROOTS: bool = constant()

LEAST_KEPT = 0.3  # of an entry's root, since a product cannot leave zero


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
    """With a the listed rows times `scales`, set them to ``a + momentum (a - previous)``, and `previous` to a.

    No entry goes under `lowest`, and their Gram matrix is added to the upper triangle of `moments`. With ROOTS, the
    entries' square roots move instead, and the first row of `moments` gets the column sums. `work` is CHUNK x COLUMNS.
    """
    flat = work.reshape(-1)
    for first in range(0, listed.size, CHUNK):
        count = min(CHUNK, listed.size - first)
        for block in range(COLUMNS // WIDTH):
            stored, earlier = rows(factor, COLUMNS, WIDTH, block), rows(previous, COLUMNS, WIDTH, block)
            moved, scale = rows(flat, COLUMNS, WIDTH, block), rows(scales, COLUMNS, WIDTH, block)[0]
            added = filled(moved, 0.0)
            for j in range(count):
                i = listed[np.uint64(first + j)]
                prefetch(stored, upcoming(listed, first + j))
                prefetch(earlier, upcoming(listed, first + j))
                now = square_root(scale * stored[i]) if ROOTS else scale * stored[i]
                further, least = (
                    now + momentum * (now - earlier[i]),
                    LEAST_KEPT * now if ROOTS else filled(moved, lowest),
                )
                further = if_less(further, least, least, further)
                earlier[i] = filled(earlier, now)
                rounded = stored[i] = filled(stored, further * further if ROOTS else further)
                moved[j] = filled(moved, rounded)
                added += rounded
            if ROOTS:
                rows(moments, COLUMNS, WIDTH, block)[0] += added

        for block in range(0 if ROOTS else COLUMNS // WIDTH):
            products, moved = rows(moments, COLUMNS, WIDTH, block), rows(flat, COLUMNS, WIDTH, block)
            add_to_gram(products, flat, moved, COLUMNS, count, (block + 1) * WIDTH)
