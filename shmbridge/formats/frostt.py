"""FROSTT text: one ``i1 ... iN value`` line per nonzero, read in blocks on several threads."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np
import pyarrow as pa

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.dialect import Block, find_dialect
from shmbridge.formats.entries import Entries, parse_entries
from shmbridge.tensor.sparse import SparseTensor

log = logging.getLogger(__name__)

BLOCK_BYTES = 4 << 20  # also the longest line
MAX_THREADS = 8  # one thread decompresses, and cannot feed more


def read_frostt(path: PathLike, index_base: int | None = None) -> SparseTensor:
    """Indices count from 1, or from 0 if any index is 0; `index_base` overrides that."""
    if index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {index_base!r}")
    try:
        pieces = list(_parse(_blocks(path), lowest_index=index_base or 0))
        coords = np.concatenate([coords for coords, _ in pieces], axis=1)
        values = np.concatenate([values for _, values in pieces])
        del pieces
        if index_base is None and (index_base := int(coords.min() > 0)) == 0:
            log.info("%s holds an index 0, so it is read as 0-based", path)
        coords -= index_base
        tensor = SparseTensor(coords, values)
        if not tensor.values.any():
            raise InputError("every value is zero")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {os.strerror(error.errno) if error.errno else error}") from None
    return tensor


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


def _parse(blocks: Iterator[Block], lowest_index: int) -> Iterator[Entries]:
    dialect, first = find_dialect(blocks)
    threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Entries]] = deque()
        for block in chain([first], blocks):
            pending.append(pool.submit(parse_entries, block, dialect, lowest_index))
            if len(pending) > threads:  # bounds the text in memory, and stops soon after a bad line
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
