"""Define shapes and their limits, and boxes, which are rectangular regions of an index space."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Self

from shmbridge.errors import InputError

MAX_MODES = 32  # the most modes that a tensor may have, as the protocol states
MAX_INDEX = 2**62  # the longest mode, which leaves room to add a base or a row offset in 64 bits
MAX_PARTS = 65_536  # the most parts that a tensor may have, as the protocol states

Shape = tuple[int, ...]


class Box(tuple[tuple[int, int], ...]):
    """A Box is a rectangular set of cells, given by one half-open ``(start, stop)`` pair of indices per mode."""

    def __new__(cls, ranges: Iterable[Iterable[int]]) -> Self:
        """Make a box from a pair of integers, or a ``range`` with step 1, for each mode."""
        try:
            pairs = []
            for given in ranges:
                if isinstance(given, range) and given.step == 1:
                    pairs.append((given.start, given.stop))
                else:
                    start, stop = given
                    pairs.append((operator.index(start), operator.index(stop)))
        except (TypeError, ValueError):
            raise InputError(f"a box is one (start, stop) pair of integers per mode, found {ranges!r:.80}") from None
        return super().__new__(cls, pairs)

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        """Return the box of all the cells of a tensor, counted from 0."""
        return cls((0, length) for length in shape)

    @property
    def starts(self) -> tuple[int, ...]:
        return tuple(start for start, _ in self)

    @property
    def stops(self) -> tuple[int, ...]:
        return tuple(stop for _, stop in self)

    @property
    def lengths(self) -> Shape:
        return tuple(stop - start for start, stop in self)

    @property
    def cells(self) -> int:
        """Return the number of cells in the box."""
        return math.prod(self.lengths)

    def shifted(self, offset: int) -> "Box":
        """Return the box with `offset` added to the indices of every mode."""
        return Box((start + offset, stop + offset) for start, stop in self)

    def with_range(self, mode: int, start: int, stop: int) -> "Box":
        """Return the box with the range of one mode replaced by ``(start, stop)``."""
        return Box((*self[:mode], (start, stop), *self[mode + 1 :]))

    def slab(self, first: int, last: int, of: int, mode: int | None = None) -> "Box":
        """Cut the box into `of` equal slabs, and return those from `first` up to but not including `last` as one box.

        The cuts go across `mode`, which by default is the longest.
        """
        lengths = self.lengths
        if mode is None:
            mode = lengths.index(max(lengths))
        start, _ = self[mode]
        length = lengths[mode]
        return self.with_range(mode, start + length * first // of, start + length * last // of)

    def intersection(self, other: "Box") -> "Box":
        """Return the intersection of the two boxes, which has no cells if they are disjoint."""
        ranges = []
        for (own_start, own_stop), (other_start, other_stop) in zip(self, other, strict=True):
            start = max(own_start, other_start)
            stop = min(own_stop, other_stop)
            ranges.append((start, max(start, stop)))
        return Box(ranges)

    def slices(self, origin: Sequence[int] | None = None) -> tuple[slice, ...]:
        """Return the slices that select the box from an array whose first cell is at `origin`, by default at 0."""
        firsts = origin or [0] * len(self)
        return tuple(slice(start - first, stop - first) for (start, stop), first in zip(self, firsts, strict=True))

    def __str__(self) -> str:
        return " x ".join(f"[{start}, {stop})" for start, stop in self)


def hull(boxes: Iterable[Box], order: int) -> Box:
    """Return the smallest box around every cell of `boxes`, or an empty box with `order` modes if they have no cell."""
    with_cells = [box for box in boxes if box.cells]
    if not with_cells:
        return Box([(0, 0)] * order)
    ranges = []
    for ranges_in_mode in zip(*with_cells, strict=True):
        starts, stops = zip(*ranges_in_mode, strict=True)
        ranges.append((min(starts), max(stops)))
    return Box(ranges)


def checked_order(order: int) -> int:
    """Return `order`, the number of a tensor's modes, or refuse it if it is out of range."""
    if not 1 <= order <= MAX_MODES:
        raise InputError(f"a tensor has 1 to {MAX_MODES} modes, found {order:,}")
    return order


def checked_part_count(parts: int) -> int:
    """Return the number of a tensor's `parts`, or refuse it if it is out of range."""
    if not 1 <= parts <= MAX_PARTS:
        raise InputError(f"a tensor has 1 to {MAX_PARTS:,} parts, found {parts:,}")
    return parts


def checked_shape(lengths: Iterable[int]) -> Shape:
    """Return `lengths` as a tuple of Python integers, or refuse them if no tensor can have that shape."""
    try:
        shape = tuple(operator.index(length) for length in lengths)
    except TypeError:
        raise InputError(f"a shape is a list of integers, found {lengths!r:.80}") from None
    checked_order(len(shape))
    if not all(1 <= length <= MAX_INDEX for length in shape):
        raise InputError(f"mode lengths run from 1 to 2^62, found {shape}")
    return shape


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape as messages show it, such as ``365 x 16 x 105``."""
    return " x ".join(map(str, shape))
