"""Noticing that a producer has written to its parts during a round. Both ends look, since neither sees all of it."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import xxhash
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.tensor import Box, DensePart, Part
from shmbridge.tensor.boxes.tiling import tiles

TILE_CELLS = 1 << 16  # so that a copy stays in the cache


class Watch:
    """A checksum of each part, which is taken at the speed of memory."""

    def __init__(self, parts: Sequence[Part | DensePart], threads: int) -> None:
        self._parts, self._threads = parts, threads
        self._before = self._checksums()

    def change(self) -> InputError | None:
        for part, before, now in zip(self._parts, self._before, self._checksums(), strict=True):
            if before != now:
                return InputError(
                    f"the producer wrote to its part {part.box} during the round, so no model of it can be trusted; "
                    "parts may change only from the end of wait to the next ask, or once ask or push has moved to them"
                )
        return None

    def _checksums(self) -> list[tuple[int, ...]]:
        with Threads(self._threads) as threads:
            count = threads.worth(sum(part.values.nbytes for part in self._parts))
            by_thread = threads.map(lambda n: [_checksum(part, n, count) for part in self._parts], range(count))
        return list(zip(*by_thread, strict=True))


def _checksum(part: Part | DensePart, share: int, count: int) -> int:
    digest = xxhash.xxh3_64()
    if isinstance(part, DensePart) and part.with_ghosts is not None:  # which the producer may write to
        cells = part.values if part.order == "C" else part.values.T
        for tile in islice(tiles(Box.whole(cells.shape), TILE_CELLS), share, None, count):
            digest.update(cells[tile.slices()].ravel().data)
    else:
        for vector in _vectors(part):
            digest.update(vector[slice(*even_spans(0, vector.size, count)[share])].data)
    return digest.intdigest()


def _vectors(part: Part | DensePart) -> list[NDArray[Any]]:
    """Contiguous, and not copied."""
    if isinstance(part, DensePart):
        return [part.flat]
    return [part.values, *([part.coords.T.reshape(-1)] if part.coords.T.flags.c_contiguous else part.coords)]
