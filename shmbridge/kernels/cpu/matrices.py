"""Matrices laid out for the row kernels: padded to whole vectors, aligned, and on huge pages when large."""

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
HUGE_PAGE = 2 << 20
_HAS_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
REGISTER_BYTES = 2048 if _HAS_AVX512 else 512  # of all vector registers

Rows = NDArray[np.floating[Any]]


def padded(rank: int) -> int:
    """Rounding up keeps rows aligned and divisible into blocks, and lets neighbouring ranks share compiled kernels."""
    step = 4 if rank <= 4 else 8 if rank <= 48 else 16 if rank <= 128 else 32
    return -(-rank // step) * step


@functools.cache
def block_width(columns: int, limit: int) -> int:
    """The widest equal blocks of whole vectors, within `limit`, that `columns` divide into."""
    return max((width for width in range(8, limit + 1, 8) if columns % width == 0), default=min(columns, 8))


def in_blocks(matrix: Rows, limit: int = REGISTER_BYTES // 4) -> dict[str, int]:
    """A kernel's constants, for blocks of at most `limit` bytes of each row."""
    columns = matrix.shape[-1]
    return {"COLUMNS": columns, "WIDTH": block_width(columns, limit // matrix.itemsize)}


def lookahead(row_bytes: int) -> int:
    """How many rows ahead to prefetch, so that about 16 KiB of them are on their way."""
    return max(min(2**14 // row_bytes, 96), 4)


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Pages cost nothing until touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    slack = HUGE_PAGE if size >= HUGE_PAGE else 1
    memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE:  # rows are read at random, so small pages would miss the TLB
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % slack
    return raw[skip : skip + size].view(dtype).reshape(shape)
