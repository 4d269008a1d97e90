"""Text with one ``i1 ... iN value`` line per nonzero, as in FROSTT, read in blocks on several threads."""

import mmap
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.text.blocks import Block
from shmbridge.formats.text.dialect import find_dialect
from shmbridge.formats.text.entries import Entries, Limits, parse_entries

MAX_THREADS = 8  # one thread decompresses, and cannot feed more


def read_entries(blocks: Iterator[Block], limits: Limits, share: int = 0, shares: int = 1) -> Entries:
    """The entries as they are written. Of every `shares` blocks, only one is parsed."""
    pieces = [(_paged(coords), _paged(values)) for coords, values in _parse(blocks, limits, share, shares)]
    pa.default_memory_pool().release_unused()
    return _joined(pieces)


def _paged(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in pages of its own, which go back to the system with it. The heap would keep them."""
    pages = mmap.mmap(-1, array.nbytes + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    copy = np.frombuffer(pages, array.dtype, array.size).reshape(array.shape)
    copy[:] = array
    return copy


def _joined(pieces: list[Entries]) -> Entries:
    """Empties `pieces` as it goes, so that the entries are never held twice."""
    stop, index_type = sum(values.size for _, values in pieces), np.result_type(*{c.dtype for c, _ in pieces})
    coords, values = np.empty((len(pieces[0][0]), stop), index_type), np.empty(stop)
    while pieces:
        start = stop - pieces[-1][1].size
        coords[:, start:stop], values[start:stop] = pieces.pop()
        stop = start
    return coords, values


def _parse(blocks: Iterator[Block], limits: Limits, share: int, shares: int) -> Iterator[Entries]:
    dialect, first = find_dialect(blocks)
    if limits.highest and len(limits.highest) != dialect.order:
        expected = f"{len(limits.highest)} indices, as declared, and a value"
        raise InputError(f"line {dialect.line}: expected {expected}, found {dialect.order + 1} fields")
    yield np.empty((dialect.order, 0), np.int32), np.empty(0)  # a share may hold nothing else
    threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Entries]] = deque()
        for block in islice(chain([first], blocks), share, None, shares):
            pending.append(pool.submit(parse_entries, block, dialect, limits))
            if len(pending) > threads:  # bounds the text in memory, and stops soon after a bad line
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
