"""The lists of entries that an MTTKRP can walk: a share's nonzeros, its fibers, and a sorted copy."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows, zeros
from shmbridge.kernels.cpu.ordering import find_fibers, sort_by_mode
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import even_spans
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Box
from shmbridge.tensor.part import read_only

NO_STARTS = np.empty(0, np.int64)
NO_NUMBERS = np.empty(0, np.uint16)


class EntryList(NamedTuple):
    """`values` has a number or a row for each of `coords`. With `starts`, `span` counts fibers, and not entries."""

    coords: NDArray[Any]
    values: NDArray[Any]
    base: int
    span: tuple[int, int]
    heads: NDArray[Any]  # the coordinates at which each fiber starts
    starts: Indices = NO_STARTS
    numbers: NDArray[np.uint16] = NO_NUMBERS  # of each entry's fiber, where fibers are not runs

    @property
    def entries(self) -> int:
        first, last = self.starts[list(self.span)].tolist() if self.starts.size else self.span
        return last - first

    def between(self, first: int, last: int) -> "EntryList":
        """The stretch of these entries, counted from its own first. Fibers stay whole."""
        if not self.starts.size:
            return self._replace(span=(self.span[0] + first, self.span[0] + last))
        start, stop = np.searchsorted(self.starts, self.starts[self.span[0]] + np.array([first, last])).tolist()
        return self._replace(span=(start, stop))


def nonzeros(share: Share) -> EntryList:
    part = share.part
    return EntryList(part.coords, part.values, part.base, share.entries, part.coords)


def fibers(source: EntryList, head_modes: tuple[int, ...]) -> EntryList:
    """Compressed fibers over the same arrays: only their starts and heads are new."""
    count = find_fibers(NO_STARTS, source.coords, head_modes, source.span)
    starts = np.full(count + 1, source.span[1])
    find_fibers(starts, source.coords, head_modes, source.span)
    heads = read_only(np.ascontiguousarray(source.coords[:, starts[:-1]]))
    return source._replace(span=(0, count), heads=heads, starts=starts)


def fiber_sums(source: EntryList, like: Rows) -> EntryList:
    """One entry for each fiber of `source`, whose value is a row."""
    return EntryList(
        source.heads, zeros((source.span[1], like.shape[1]), like.dtype), source.base, source.span, source.heads
    )


def numbered(source: EntryList, head_modes: tuple[int, ...], window: Box) -> EntryList:
    """The same entries, with the place of each one's head among all those of the window, in C order."""
    numbers = zeros(source.values.shape, np.uint16)
    for mode in head_modes:  # modulo 2^16, which spares wider temporaries
        own = numbers[slice(*source.span)]
        own *= np.uint16(window.lengths[mode] % 2**16)
        np.add(own, source.coords[mode, slice(*source.span)], out=own, dtype=np.uint16, casting="unsafe")
        own -= np.uint16((window.starts[mode] + source.base) % 2**16)
    return source._replace(numbers=numbers)


def numbered_sums(head_modes: tuple[int, ...], window: Box, like: Rows) -> EntryList:
    """One entry for each of those places, whose value is a row."""
    lengths = [length if mode in head_modes else 1 for mode, length in enumerate(window.lengths)]
    heads = read_only(np.indices(lengths).reshape(len(lengths), -1) + np.array(window.starts)[:, None])
    return fiber_sums(EntryList(heads, heads, 0, (0, math.prod(lengths)), heads), like)


def sorted_copy(source: EntryList, mode: int, indices: tuple[int, int]) -> EntryList:
    """`indices` is the mode's range, 0-based."""
    coords, values = source.coords[:, slice(*source.span)], source.values[slice(*source.span)]
    new_coords, new_values = zeros(coords.shape, coords.dtype), zeros(values.shape, values.dtype)
    places = np.zeros(indices[1] - indices[0] + 1, np.int64)
    sort_by_mode(new_coords, new_values, places, coords, values, mode, indices[0] + source.base)
    return EntryList(read_only(new_coords), read_only(new_values), source.base, (0, values.size), read_only(new_coords))


def stretches(sources: list[EntryList], count: int) -> list[list[tuple[int, EntryList]]]:
    """Cut the sources, end to end, into `count` equal stretches. Each piece comes with its source's number."""
    edges = np.cumsum([0, *(source.entries for source in sources)]).tolist()
    return [
        [
            (number, source.between(max(start - first, 0), min(stop, last) - first))
            for number, (source, first, last) in enumerate(zip(sources, edges, edges[1:], strict=False))
            if max(start, first) < min(stop, last)
        ]
        for start, stop in even_spans(0, edges[-1], count)
    ]
