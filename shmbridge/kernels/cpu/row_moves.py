"""Kernels that move listed rows. Rows that are not listed cost nothing.

Threads sum into private copies of an output, stacked in one array: copies x rows x columns. Whatever reads a row of
such sums adds up its copies, and clears them for the next use.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.rows import filled, prefetch, rows
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

COLUMNS: int = constant()
WIDTH: int = constant()

AHEAD = 16  # listed rows between a prefetch and its use

Indices = NDArray[np.int64]


@helper
def drain(view: Any, shape: tuple[int, ...], i: int) -> Any:
    """Row i of the sums that have this view and shape."""
    row, view[i] = view[i], filled(view, 0.0)
    for copy in range(1, shape[0]):
        row += view[copy * shape[1] + i]
        view[copy * shape[1] + i] = filled(view, 0.0)
    return row


@helper
def prefetch_copies(view: Any, shape: tuple[int, ...], i: int) -> None:
    for copy in range(shape[0]):
        prefetch(view, copy * shape[1] + i)


@helper
def upcoming(listed: Indices, position: int) -> Any:
    return listed[np.uint64(min(position + AHEAD, listed.size - 1))]


@Kernel
def put_rows(target: Rows, source: Rows, listed: Indices, add: bool) -> None:
    """``target[listed[j]] = source[j]``; with `add`, ``+=``."""
    for block in range(COLUMNS // WIDTH):
        to, of = rows(target, COLUMNS, WIDTH, block), rows(source, COLUMNS, WIDTH, block)
        for j, i in enumerate(listed):
            prefetch(to, upcoming(listed, j))
            to[i] = to[i] + of[j] if add else filled(to, of[j])


@Kernel
def take_rows(target: Rows, source: Rows, listed: Indices, are_sums: bool) -> None:
    """``target[j] = source[0, listed[j]]``, or that row of the sums."""
    for block in range(COLUMNS // WIDTH):
        to, of = rows(target, COLUMNS, WIDTH, block), rows(source, COLUMNS, WIDTH, block)
        for j, i in enumerate(listed):
            prefetch_copies(of, source.shape, upcoming(listed, j))
            to[j] = filled(to, drain(of, source.shape, i) if are_sums else of[i])
