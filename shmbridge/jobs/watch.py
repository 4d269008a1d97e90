"""Noticing that a producer has written to its parts during a round. Both ends look, since neither sees all of it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import xxhash
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.tensor import DensePart, Part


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
                    "parts may change only from the end of wait to the next ask"
                )
        return None

    def _checksums(self) -> list[tuple[tuple[int, ...], ...]]:
        vectors = list(map(_vectors, self._parts))
        with Threads(self._threads) as threads:
            count = threads.worth(sum(vector.nbytes for some in vectors for vector in some))
            by_thread = threads.map(partial(_of_shares, vectors, count), range(count))
        return list(zip(*by_thread, strict=True))


def _vectors(part: Part | DensePart) -> list[NDArray[Any]]:
    """Contiguous, and not copied."""
    if isinstance(part, DensePart):
        return [part.flat]
    return [part.values, *([part.coords.T.reshape(-1)] if part.coords.T.flags.c_contiguous else part.coords)]


def _of_shares(vectors: list[list[NDArray[Any]]], count: int, share: int) -> list[tuple[int, ...]]:
    def checksum(vector: NDArray[Any]) -> int:
        return xxhash.xxh3_64_intdigest(vector[slice(*even_spans(0, vector.size, count)[share])].data)

    return [tuple(map(checksum, some)) for some in vectors]
