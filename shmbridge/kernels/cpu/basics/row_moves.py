"""Copy listed rows between a matrix and a packed buffer.

Threads sum into private copies of an output, which are stacked in one array of *sums*: copies x rows x columns.
Whatever reads a row of such sums *drains* it: it adds up the row's copies, and clears them for the next use.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.rows import as_row, prefetch, rows
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

WIDTH: int = constant()

ROWS_AHEAD = 16  # listed rows between a prefetch and its use

Indices = NDArray[np.int64]


@helper
def drain(view: Any, shape: tuple[int, ...], i: int) -> Any:
    """Return the total of row i over its copies, and clear them. `view` and `shape` are those of an array of sums."""
    copies = shape[0]
    length = shape[1]
    row = view[i]
    view[i] = as_row(view, 0.0)
    for copy in range(1, copies):
        row += view[copy * length + i]
        view[copy * length + i] = as_row(view, 0.0)
    return row


@helper
def prefetch_copies(view: Any, shape: tuple[int, ...], i: int) -> None:
    """Prefetch all that `drain` will read for row i."""
    for copy in range(shape[0]):
        prefetch(view, copy * shape[1] + i)


@helper
def upcoming(listed: Indices, position: int) -> Any:
    """Return the row to prefetch while working on ``listed[position]``."""
    return listed[np.uint64(min(position + ROWS_AHEAD, listed.size - 1))]


@Kernel
def put_rows(matrix: Rows, buffer: Rows, listed: Indices, add: bool) -> None:
    """Set ``matrix[listed[j]]`` to ``buffer[j]`` for each j. With `add`, add to the matrix instead."""
    columns = matrix.shape[-1]
    for j in range(listed.size):
        i = listed[np.uint64(j)]
        for block in range(columns // WIDTH):
            target = rows(matrix, columns, WIDTH, block)
            source = rows(buffer, columns, WIDTH, block)
            prefetch(target, upcoming(listed, j))
            target[i] = target[i] + source[j] if add else as_row(target, source[j])


@Kernel
def take_rows(buffer: Rows, copies: Rows, listed: Indices, are_sums: bool) -> None:
    """Set ``buffer[j]`` to ``copies[0, listed[j]]`` for each j. If the copies `are_sums`, drain that row instead."""
    columns = copies.shape[-1]
    for j in range(listed.size):
        i = listed[np.uint64(j)]
        for block in range(columns // WIDTH):
            target = rows(buffer, columns, WIDTH, block)
            source = rows(copies, columns, WIDTH, block)
            prefetch_copies(source, copies.shape, upcoming(listed, j))
            row = drain(source, copies.shape, i) if are_sums else source[i]
            target[j] = as_row(target, row)
