"""Where each index's row lies in the stack: the one matrix of factor rows that a node's procs share."""

from collections.abc import Iterable
from typing import NamedTuple

from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box


class Stretch(NamedTuple):
    mode: int
    indices: tuple[int, int]
    rows: slice  # of the stack


class Layout:
    """The stack has a row for every index in the `window` of any of the node's procs. Making it is collective."""

    def __init__(self, window: Box, node: Team | None = None) -> None:
        node, self.window, self.count = node or Team(), window, 0
        self.offsets: list[int] = []  # the row of each mode's first index in the window
        self.tended: list[Stretch] = []  # this proc's share, for work that every row needs once
        self.longest = 0  # of the modes' rows
        for mode, spans in enumerate(zip(*node.gather_all(window), strict=True)):
            merged, first = _merged(spans), self.count
            length, offset = sum(stop - start for start, stop in merged), first
            low, high = (first + edge for edge in stripe_of(length, node))
            for start, stop in merged:
                shift, self.count = self.count - start, self.count + stop - start
                if start <= window[mode][0] < stop:
                    offset = window[mode][0] + shift
                if (a := max(low, start + shift)) < (b := min(high, self.count)):
                    self.tended.append(Stretch(mode, (a - shift, b - shift), slice(a, b)))
            self.offsets.append(offset)
            self.longest = max(self.longest, length)

    def span(self, mode: int) -> slice:
        """The rows of the window."""
        return slice(self.offsets[mode], self.offsets[mode] + self.window.lengths[mode])

    def shifts(self, base: int = 0) -> tuple[int, ...]:
        """What to add to each mode's indices, counted from `base`, to get their rows."""
        return tuple(offset - start - base for offset, start in zip(self.offsets, self.window.starts, strict=True))


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        elif start < stop:
            merged.append((start, stop))
    return merged
