"""Lay out matrices for the row kernels: padded to whole vectors, aligned, and on huge pages when large."""

import functools
import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import binding
from numpy.typing import DTypeLike, NDArray

BATCH = 2048  # entries that a sparse kernel takes at a time, and so the longest fiber
CACHED_BYTES = 1 << 19  # what stays in a core's own cache; rows of a larger matrix are prefetched
HUGE_PAGE = 2 << 20  # bytes

_HAS_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
REGISTER_BYTES = 2048 if _HAS_AVX512 else 512  # of all vector registers: 32 of 64 bytes, or 16 of 32 bytes

_BYTES_IN_FLIGHT = 1 << 14  # of rows that have been prefetched and not yet used
_LEAST_LOOKAHEAD = 4  # rows
_MOST_LOOKAHEAD = 96

Rows = NDArray[np.floating[Any]]  # factor rows of float32 or float64, with padded columns


def padded(rank: int) -> int:
    """Return the number of columns in which rows of this rank are stored.

    Rounding up keeps rows aligned and divisible into blocks, and lets neighbouring ranks share compiled kernels.
    """
    if rank <= 4:
        step = 4
    elif rank <= 48:
        step = 8
    elif rank <= 128:
        step = 16
    else:
        step = 32
    return -(-rank // step) * step


@functools.cache
def block_width(columns: int, limit: int) -> int:
    """Return the largest multiple of 8 up to `limit` that divides `columns`. Without one, return at most 8."""
    widths = (width for width in range(8, limit + 1, 8) if columns % width == 0)
    return max(widths, default=min(columns, 8))


def in_blocks(matrix: Rows, limit: int = REGISTER_BYTES // 4) -> dict[str, int]:
    """Return the constants COLUMNS and WIDTH with which a kernel takes at most `limit` bytes of a row at a time."""
    columns = matrix.shape[-1]
    return {"COLUMNS": columns, "WIDTH": block_width(columns, limit // matrix.itemsize)}


def lookahead(row_bytes: int) -> int:
    """Return how many rows ahead to prefetch."""
    return max(min(_BYTES_IN_FLIGHT // row_bytes, _MOST_LOOKAHEAD), _LEAST_LOOKAHEAD)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return an array of zeros that starts on a page boundary. Its pages cost nothing until they are touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_large = size >= HUGE_PAGE
    alignment = HUGE_PAGE if is_large else 1  # a mapping starts on a small page anyway
    memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if is_large:  # rows are read at random, so small pages would miss the TLB
        with suppress(OSError):  # Linux may have been built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % alignment
    return raw[skip : skip + size].view(dtype).reshape(shape)
