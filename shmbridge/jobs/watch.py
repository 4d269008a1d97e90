"""Notice that a producer has written to its parts during a round.

Both the producer and the consumer keep a watch, since neither one's covers the whole round.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import xxhash
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.tensor import Box, DensePart, Part
from shmbridge.tensor.boxes.tiling import tiles

TILE_CELLS = 1 << 16  # A part with ghosts is copied in tiles of this size, so that each copy stays in the cache.


class Watch:
    """A Watch remembers checksums of some parts, to compare them later. They are taken at the speed of memory."""

    def __init__(self, parts: Sequence[Part | DensePart], threads: int) -> None:
        self._parts = parts
        self._thread_count = threads
        self._before = self._checksums()

    def change(self) -> InputError | None:
        """Return the error to raise if a part has changed since the watch began, and otherwise None."""
        for part, before, now in zip(self._parts, self._before, self._checksums(), strict=True):
            if before != now:
                return InputError(
                    f"the producer wrote to its part {part.box} during the round, so no model of it can be trusted; "
                    "parts may change only from the end of wait to the next ask, or once ask or push has moved to them"
                )
        return None

    def _checksums(self) -> list[tuple[int, ...]]:
        """Return a tuple for each part, with the checksum of each thread's share of that part."""
        with Threads(self._thread_count) as threads:
            share_count = threads.worth(sum(part.values.nbytes for part in self._parts))

            def checksums_of(share: int) -> list[int]:
                return [_checksum(part, share, share_count) for part in self._parts]

            by_share = threads.map(checksums_of, range(share_count))
        return list(zip(*by_share, strict=True))


def _checksum(part: Part | DensePart, share: int, share_count: int) -> int:
    """Divide `part` into `share_count` shares, and return the checksum of the one with the number `share`."""
    digest = xxhash.xxh3_64()
    if isinstance(part, DensePart) and part.with_ghosts is not None:
        # The producer may write to the ghosts, so the cells inside are copied out from between them.
        for array in _values_and_weights(part):
            cells = array if part.order == "C" else array.T
            all_tiles = tiles(Box.whole(cells.shape), TILE_CELLS)
            for tile in islice(all_tiles, share, None, share_count):
                digest.update(cells[tile.slices()].ravel().data)
    else:
        for vector in _contiguous_views(part):
            start, stop = even_spans(0, vector.size, share_count)[share]
            digest.update(vector[start:stop].data)
    return digest.intdigest()


def _values_and_weights(part: Part | DensePart) -> list[NDArray[Any]]:
    return [part.values] if part.cell_weights is None else [part.values, part.cell_weights]


def _contiguous_views(part: Part | DensePart) -> list[NDArray[Any]]:
    """Return contiguous vectors that together hold all arrays of `part`. Nothing is copied."""
    numbers = _values_and_weights(part)
    if isinstance(part, DensePart):
        return [array.reshape(-1, order=part.order) for array in numbers]
    is_interleaved = part.coords.T.flags.c_contiguous
    if is_interleaved:
        return [*numbers, part.coords.T.reshape(-1)]
    return [*numbers, *part.coords]
