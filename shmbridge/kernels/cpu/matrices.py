"""Matrices laid out for the row kernels: padded to whole vectors, aligned, and on huge pages when large."""

import mmap
from contextlib import suppress

import numpy as np

from shmbridge.tensor.model import Matrix

MAX_WIDTH = 64  # columns that a kernel holds in registers; a larger rank is done in blocks
_CACHED_BYTES = 1 << 20
_HUGE_PAGE = 2 << 20


def block_width(columns: int) -> int:
    """Columns per block. Rounding up keeps rows aligned, and lets neighbouring ranks share compiled kernels."""
    blocks = -(-columns // MAX_WIDTH)
    width = -(-columns // blocks)
    step = 4 if width <= 4 else 8
    return -(-width // step) * step


def padded(rank: int) -> int:
    return block_width(rank) * -(-rank // MAX_WIDTH)


def lookahead(matrix: Matrix) -> int:
    """How far ahead to prefetch rows: about 8 KiB of them, and not at all if they fit in a core's own cache."""
    return min(1024 // block_width(matrix.shape[1]), 64) if matrix.nbytes > _CACHED_BYTES else 0


def zero_rows(count: int, columns: int) -> Matrix:
    """Pages cost nothing until touched."""
    size = count * columns * 8
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE:  # rows are read at random, so small pages would miss the TLB
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % slack
    return raw[skip : skip + size].view(np.float64).reshape(count, columns)
