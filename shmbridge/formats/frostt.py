"""FROSTT text: one ``i1 ... iN value`` line per nonzero, read in blocks on several threads."""

import mmap
import os
import stat
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.dialect import Block, find_dialect
from shmbridge.formats.entries import Entries, parse_entries

BLOCK_BYTES = 4 << 20  # also the longest line
MAX_THREADS = 8  # one thread decompresses, and cannot feed more


def read_entries(path: PathLike, index_base: int | None, share: int = 0, shares: int = 1) -> Entries:
    """The entries as they are written. Of every `shares` blocks of the file, only one is parsed."""
    if index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {index_base!r}")
    try:
        if shares > 1 and not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError("several procs can share only a regular file; from a pipe, each would miss lines")
        pieces = [(_paged(c), _paged(v)) for c, v in _parse(_blocks(path), index_base or 0, share, shares)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {os.strerror(error.errno) if error.errno else error}") from None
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


def _blocks(path: PathLike) -> Iterator[Block]:
    """Whole lines, about `BLOCK_BYTES` at a time."""
    suffix = os.path.splitext(path)[1].lower()
    with open(path, "rb") as file, pa.input_stream(file, {".gz": "gzip", ".bz2": "bz2"}.get(suffix)) as stream:
        line, rest = 1, b""
        while data := stream.read(BLOCK_BYTES):
            data = rest + data
            # A final CR may be half of a CRLF, so it waits for the next block.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - end > BLOCK_BYTES:
                raise InputError(f"a line is longer than {BLOCK_BYTES >> 20} MiB, so this is not FROSTT text")
            text, rest = data[:end], data[end:]
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield Block(text, line)
            line += text.count(b"\n")
        yield Block(rest.rstrip(b"\r"), line)


def _parse(blocks: Iterator[Block], lowest_index: int, share: int, shares: int) -> Iterator[Entries]:
    dialect, first = find_dialect(blocks)
    yield np.empty((dialect.order, 0), np.int32), np.empty(0)  # a share may hold nothing else
    threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Entries]] = deque()
        for block in islice(chain([first], blocks), share, None, shares):
            pending.append(pool.submit(parse_entries, block, dialect, lowest_index))
            if len(pending) > threads:  # bounds the text in memory, and stops soon after a bad line
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
