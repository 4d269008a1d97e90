"""This module places each index's row in the stack: the one matrix of factor rows that a node's procs share."""

from collections.abc import Iterable
from typing import NamedTuple

from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box


class Stretch(NamedTuple):
    """A Stretch is a run of one mode's indices, with their rows of the stack."""

    mode: int
    indices: tuple[int, int]  # the first, and the one after the last
    rows: slice


class Layout:
    """A Layout gives the stack a row for every index that is in the window of any of a node's procs.

    A proc's window is the box of the indices that it uses. The modes follow each other, each with its indices in order.
    """

    def __init__(self, window: Box, node: Team | None = None) -> None:
        """Lay out the stack for this proc's `window` and those of the others on its `node`. Collective."""
        node = node or Team()
        self.window = window
        self.count = 0  # of the stack's rows
        self.longest = 0  # the most rows that one mode has
        self.offsets: list[int] = []  # the row of each mode's first index in the window
        self.own_stretches: list[Stretch] = []  # this proc's share of the stack, for work that every row needs once
        for mode, spans in enumerate(zip(*node.gather_all(window), strict=True)):
            self._add_mode(mode, _merged(spans), node)
        self._spans = [slice(first, first + length) for first, length in zip(self.offsets, window.lengths, strict=True)]

    def span(self, mode: int) -> slice:
        """Return the rows of the stack that hold the window's indices in the mode."""
        return self._spans[mode]

    def shifts(self, base: int = 0) -> tuple[int, ...]:
        """Return what to add to each mode's indices, counted from `base`, to get their rows."""
        return tuple(offset - start - base for offset, start in zip(self.offsets, self.window.starts, strict=True))

    def _add_mode(self, mode: int, spans: list[tuple[int, int]], node: Team) -> None:
        """Append rows for the mode's disjoint `spans` of indices."""
        length = sum(stop - start for start, stop in spans)
        own_start, own_stop = (self.count + edge for edge in stripe_of(length, node))
        window_start = self.window[mode][0]
        offset = self.count
        for start, stop in spans:
            shift = self.count - start  # from an index to its row
            self.count += stop - start
            if start <= window_start < stop:
                offset = window_start + shift
            first_row = max(own_start, start + shift)
            end_row = min(own_stop, self.count)
            if first_row < end_row:
                indices = first_row - shift, end_row - shift
                self.own_stretches.append(Stretch(mode, indices, slice(first_row, end_row)))
        self.offsets.append(offset)
        self.longest = max(self.longest, length)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the union of the `spans`, as ascending spans that neither touch nor are empty."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        elif start < stop:
            merged.append((start, stop))
    return merged
