"""This module builds the lists of entries that a sparse MTTKRP can walk. `plan` explains fibers and their sums."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows, zeros
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.nonzeros.ordering import find_fibers, sort_by_mode
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.shares import Share
from shmbridge.tensor import Box
from shmbridge.tensor.part import read_only

# A kernel takes every array whether it uses it or not. These stand in for those that a list lacks.
NO_STARTS = np.empty(0, np.int64)
NO_NUMBERS = np.empty(0, np.uint16)


class EntryList(NamedTuple):
    """An EntryList is a range of entries, as the kernel takes them. The entries are nonzeros, or sums of fibers."""

    coords: NDArray[Any]  # modes x entries
    values: NDArray[Any]  # a number for each nonzero, or a row for each fiber's sum
    base: int  # the lowest index, usually 0 or 1
    span: tuple[int, int]  # the range to walk: of fibers if there are `starts`, and otherwise of entries
    heads: NDArray[Any]  # modes x fibers: the coordinates of each fiber's first entry; without `starts`, `coords`
    starts: Indices = NO_STARTS  # if fibers are runs: the position at which each starts, and then the end
    numbers: NDArray[np.uint16] = NO_NUMBERS  # if fibers are numbered: the number of each entry's fiber

    @property
    def has_fiber_runs(self) -> bool:
        return self.starts.size > 0

    @property
    def is_numbered(self) -> bool:
        return self.numbers.size > 0

    @property
    def holds_sums(self) -> bool:
        return self.values.ndim == 2

    @property
    def entry_count(self) -> int:
        """Return how many entries lie within the span."""
        first, last = self.span
        return int(self.starts[last] - self.starts[first]) if self.has_fiber_runs else last - first

    def with_span(self, start: int, stop: int) -> "EntryList":
        return self._replace(span=(start, stop))

    def between(self, first: int, last: int) -> "EntryList":
        """Return the entries from `first` up to `last`, counted from the start of the span. Fibers stay whole."""
        if not self.has_fiber_runs:
            return self.with_span(self.span[0] + first, self.span[0] + last)
        positions = self.starts[self.span[0]] + np.array([first, last])
        start, stop = np.searchsorted(self.starts, positions).tolist()
        return self.with_span(start, stop)


class ListPiece(NamedTuple):
    """A ListPiece is the part of one list that falls within a stretch."""

    source: int  # the position of that list among those that were cut
    entries: EntryList


def nonzeros(share: Share) -> EntryList:
    """Return the share's nonzeros, in place."""
    part = share.part
    return EntryList(part.coords, part.values, part.base, share.entries, heads=part.coords)


def fibers(source: EntryList, head_modes: tuple[int, ...]) -> EntryList:
    """Return the same entries, with each run that agrees in the `head_modes` as a fiber. No entry is copied."""
    count = find_fibers(NO_STARTS, source.coords, head_modes, source.span)  # the first call only counts
    starts = np.full(count + 1, source.span[1])
    find_fibers(starts, source.coords, head_modes, source.span)
    heads = read_only(np.ascontiguousarray(source.coords[:, starts[:-1]]))
    return source._replace(span=(0, count), heads=heads, starts=starts)


def fiber_sums(source: EntryList, like: Rows) -> EntryList:
    """Return a list with one entry for each fiber of `source`. Its value is a row of zeros, like those of `like`."""
    sums = zeros((source.span[1], like.shape[1]), like.dtype)
    return EntryList(source.heads, sums, source.base, source.span, heads=source.heads)


def numbered(source: EntryList, head_modes: tuple[int, ...], window: Box) -> EntryList:
    """Return the same entries, each with the number of its fiber.

    The number is the flat index, in C order, of the entry's head within the window's ranges of the `head_modes`.
    """
    span = slice(*source.span)
    numbers = zeros(source.values.shape, np.uint16)
    own = numbers[span]
    for mode in head_modes:  # Horner's rule modulo 2^16: the result fits, and no wider temporaries are needed
        own *= np.uint16(window.lengths[mode] % 2**16)
        np.add(own, source.coords[mode, span], out=own, dtype=np.uint16, casting="unsafe")
        own -= np.uint16((window.starts[mode] + source.base) % 2**16)
    return source._replace(numbers=numbers)


def numbered_sums(head_modes: tuple[int, ...], window: Box, like: Rows) -> EntryList:
    """Return a list with one entry for each number of a fiber. Its value is a row of zeros, like those of `like`."""
    lengths = [length if mode in head_modes else 1 for mode, length in enumerate(window.lengths)]
    count = math.prod(lengths)
    heads = read_only(np.indices(lengths).reshape(len(lengths), -1) + np.array(window.starts)[:, None])
    return EntryList(heads, zeros((count, like.shape[1]), like.dtype), base=0, span=(0, count), heads=heads)


def sorted_copy(source: EntryList, mode: int, index_ranges: list[tuple[int, int]], threads: Threads) -> EntryList:
    """Return a copy of the nonzeros that is stably sorted by one mode.

    The `index_ranges` are 0-based, ascend, and cover that mode's indices. A thread sorts the entries of each.
    """
    span = slice(*source.span)
    coords = source.coords[:, span]
    values = source.values[span]
    new_coords = zeros(coords.shape, coords.dtype)
    new_values = zeros(values.shape, values.dtype)

    def sort_range(index_range: tuple[int, int]) -> None:
        start, stop = index_range
        counters = np.zeros(stop - start + 1, np.int64)  # for the counting sort
        sort_by_mode(new_coords, new_values, counters, coords, values, mode, start + source.base)

    threads.map(sort_range, index_ranges)
    sorted_coords = read_only(new_coords)
    return EntryList(sorted_coords, read_only(new_values), source.base, span=(0, values.size), heads=sorted_coords)


def stretches(sources: list[EntryList], count: int) -> list[list[ListPiece]]:
    """Lay the `sources` end to end, and cut them into `count` stretches of equal length. Return each one's pieces."""
    edges = np.cumsum([0, *(source.entry_count for source in sources)]).tolist()

    def pieces_between(start: int, stop: int) -> list[ListPiece]:
        pieces = []
        for position, source in enumerate(sources):
            offset = edges[position]
            first = max(start, offset)
            last = min(stop, edges[position + 1])
            if first < last:
                pieces.append(ListPiece(position, source.between(first - offset, last - offset)))
        return pieces

    return [pieces_between(start, stop) for start, stop in even_spans(0, edges[-1], count)]
