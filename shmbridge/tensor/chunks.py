"""Walk long arrays a chunk at a time, so that numpy's temporaries stay small."""

from collections.abc import Iterator

CHUNK_LENGTH = 1 << 16  # entries: few enough for the cache, and enough that Python's overhead does not count


def chunks(count: int, length: int = CHUNK_LENGTH) -> Iterator[slice]:
    """Yield slices of `length` positions that together cover the first `count`. The last may reach beyond them."""
    for start in range(0, count, length):
        yield slice(start, start + length)
