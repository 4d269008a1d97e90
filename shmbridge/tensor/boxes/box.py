"""Shapes, and rectangular regions of an index space."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Self

from shmbridge.errors import InputError

MAX_MODES = 32
MAX_INDEX = 2**62  # leaves room to add a base or a row offset in 64 bits
MAX_PARTS = 65_536

Shape = tuple[int, ...]


class Box(tuple[tuple[int, int], ...]):
    """One half-open ``(start, stop)`` pair per mode."""

    def __new__(cls, ranges: Iterable[Iterable[int]]) -> Self:
        try:
            pairs = ((r.start, r.stop) if isinstance(r, range) and r.step == 1 else r for r in ranges)
            return super().__new__(cls, ((operator.index(start), operator.index(stop)) for start, stop in pairs))
        except (TypeError, ValueError):
            raise InputError(f"a box is one (start, stop) pair of integers per mode, found {ranges!r:.80}") from None

    @classmethod
    def whole(cls, shape: Shape) -> Self:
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
        return math.prod(self.lengths)

    def shifted(self, offset: int) -> "Box":
        return Box((start + offset, stop + offset) for start, stop in self)

    def narrowed(self, mode: int, start: int, stop: int) -> "Box":
        return Box((*self[:mode], (start, stop), *self[mode + 1 :]))

    def slab(self, first: int, last: int, of: int, mode: int | None = None) -> "Box":
        """Pieces `first` to `last` (half-open) of `of` equal pieces along `mode`, by default the longest."""
        mode = self.lengths.index(max(self.lengths)) if mode is None else mode
        start, length = self[mode][0], self.lengths[mode]
        return self.narrowed(mode, start + length * first // of, start + length * last // of)

    def meet(self, other: "Box") -> "Box":
        """The cells that both hold."""
        return Box((max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in zip(self, other, strict=True))

    def slices(self, origin: Sequence[int] | None = None) -> tuple[slice, ...]:
        """Into an array whose first cell is at `origin`."""
        firsts = origin or [0] * len(self)
        return tuple(slice(start - first, stop - first) for (start, stop), first in zip(self, firsts, strict=True))

    def __str__(self) -> str:
        return " x ".join(f"[{start}, {stop})" for start, stop in self)


def hull(boxes: Iterable[Box], order: int) -> Box:
    """The smallest box around every cell of `boxes`."""
    solid = [box for box in boxes if box.cells]
    if not solid:
        return Box([(0, 0)] * order)
    return Box((min(lo for lo, _ in mode), max(hi for _, hi in mode)) for mode in zip(*solid, strict=True))


def checked_order(order: int) -> int:
    if not 1 <= order <= MAX_MODES:
        raise InputError(f"a tensor has 1 to {MAX_MODES} modes, found {order:,}")
    return order


def checked_part_count(parts: int) -> int:
    if not 1 <= parts <= MAX_PARTS:
        raise InputError(f"a tensor has 1 to {MAX_PARTS:,} parts, found {parts:,}")
    return parts


def checked_shape(lengths: Iterable[int]) -> Shape:
    try:
        shape = tuple(operator.index(length) for length in lengths)
    except TypeError:
        raise InputError(f"a shape is a list of integers, found {lengths!r:.80}") from None
    checked_order(len(shape))
    if not all(1 <= length <= MAX_INDEX for length in shape):
        raise InputError(f"mode lengths run from 1 to 2^62, found {shape}")
    return shape


def format_shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
