"""Which cells a fit must not see: those that are unknown, and those held out to score it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, format_shape
from shmbridge.tensor.boxes.union import Union
from shmbridge.tensor.sorting import sorting_order, steps_between

FOLDS = 8
HELD_OUT, TRAINING = range(1), range(1, FOLDS)
HALVES = range(FOLDS // 2), range(FOLDS // 2, FOLDS)
_FILTER_BITS, _CHUNK = 24, 1 << 16

Coords = NDArray[np.int64]


class Missing:
    """Unknown cells: `cells` (modes x count, 0-based) and `boxes`, which may overlap.

    So are all that a sparse tensor leaves `unlisted`, or all where a dense one holds `nan`.
    """

    def __init__(
        self, cells: ArrayLike | None = None, boxes: Iterable[Any] = (), *, unlisted: bool = False, nan: bool = False
    ) -> None:
        self.unlisted, self.nan = unlisted, nan
        given = np.empty((0, 0), np.int64) if cells is None else np.asarray(cells)
        if given.ndim != 2 or (given.size and given.dtype.kind not in "iu"):
            raise InputError(f"missing cells are modes x count integers, found {given.dtype} of shape {given.shape}")
        self.cells: Coords = given.astype(np.int64, copy=False)
        ranges = boxes if isinstance(boxes, np.ndarray) else [Box(box) for box in boxes]
        if len({len(box) for box in ranges}) > 1:
            raise InputError("the missing boxes differ in their numbers of modes")
        self.boxes: Coords = np.array(ranges, np.int64) if len(ranges) else np.empty((0, 0, 2), np.int64)

    @property
    def name(self) -> str:
        """As requests and reports have it."""
        if self.cells.size or self.boxes.size or (self.unlisted and self.nan):
            return "marked"
        return "unlisted" if self.unlisted else "nan" if self.nan else "none"

    def check(self, shape: Shape) -> None:
        for what, ranges in ("cell", np.stack([self.cells.T, self.cells.T + 1], axis=-1)), ("box", self.boxes):
            if ranges.size and ranges.shape[1:] != (len(shape), 2):
                raise InputError(f"a missing {what} has {ranges.shape[1]} modes, but the tensor has {len(shape)}")
            if ranges.size and (bad := ((ranges < 0) | (ranges[..., 1:] > np.array(shape)[:, None])).any((1, 2))).any():
                found = Box(ranges[bad.argmax()].tolist())
                raise InputError(f"the missing {what} {found} is not inside a {format_shape(shape)} tensor")

    def __repr__(self) -> str:
        flags = ", unlisted" * self.unlisted + ", nan" * self.nan
        return f"<Missing: {self.cells.shape[1]:,} cells, {len(self.boxes):,} boxes{flags}>"


class Unlisted(StrEnum):
    """What the cells are that a sparse tensor does not list, unless `missing` says otherwise."""

    ZEROS = "zeros"
    UNKNOWN = "unknown"  # as in a table of means
    IN_DOUBT = "in doubt"  # since zero lies far outside a table's values

    @classmethod
    def named(cls, name: object) -> "Unlisted":
        if name not in list(cls):
            raise InputError(f"unlisted cells are one of {', '.join(map(repr, map(str, cls)))}; found {name!r:.40}")
        return cls(str(name))


class OwnMissing(NamedTuple):
    """What a tensor itself says of its missing cells."""

    cells: Coords = Missing().cells
    unlisted: Unlisted = Unlisted.ZEROS

    @property
    def says_anything(self) -> bool:
        return bool(self.cells.size) or self.unlisted != Unlisted.ZEROS

    def beside(self, asked: Any) -> Missing:
        """Return these and the cells that were `asked` for. The word "none" overrules both."""
        missing = asked if isinstance(asked, Missing) else Missing()
        if asked == "none" or not self.says_anything:
            return missing
        cells = missing.cells
        if self.cells.size:
            cells = np.hstack([self.cells, cells.reshape(len(self.cells), -1)])
        unlisted = missing.unlisted or self.unlisted == Unlisted.UNKNOWN
        return Missing(cells, missing.boxes, unlisted=unlisted, nan=missing.nan)


class WholeTensor(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def nnz(self) -> int: ...

    @property
    def own_missing(self) -> OwnMissing: ...


def all_missing(asked: Any, tensor: WholeTensor) -> Missing:
    """Return the cells that were `asked` for, and the tensor's own. One that lists every cell has no unlisted ones."""
    own = tensor.own_missing
    if own.unlisted == Unlisted.UNKNOWN and tensor.nnz == Box.whole(tensor.shape).cells:
        own = OwnMissing(own.cells)
    return own.beside(asked)


class Marked:
    """The marked cells of a `Missing` ready to compute with: disjoint `boxes`, and distinct `cells` outside them."""

    def __init__(self, missing: Missing, shape: Shape) -> None:
        missing.check(shape)
        self._union = Union(missing.boxes.reshape(-1, len(shape), 2), shape)
        self.boxes = self._union.boxes
        cells = np.hstack([missing.cells.reshape(len(shape), -1), self._union.left_over])
        cells = cells[:, ~self._union.contains(cells)]
        cells = cells[:, sorting_order(cells, shape)]
        self.cells: Coords = cells[:, np.append(True, steps_between(cells) != 0)[: cells.shape[1]]]
        self.own_cells: NDArray[Any] = self.cells[:, :0]  # any more, which no other proc knows of
        self.count = self.cells.shape[1] + sum(box.cells for box in self.boxes)

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        inside = self._union.contains(coords)
        if self.cells.size:
            known, may_be_known = self._index
            keys = keys_of(coords)
            likely = np.flatnonzero(may_be_known[keys >> np.uint64(64 - _FILTER_BITS)])
            inside[likely] |= known[np.minimum(np.searchsorted(known, keys[likely]), known.size - 1)] == keys[likely]
        return inside

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
        """The cells' sorted keys, and a filter that spares most other cells the search."""
        known, may_be_known = np.sort(keys_of(self.cells)), np.zeros(1 << _FILTER_BITS, bool)
        may_be_known[known >> np.uint64(64 - _FILTER_BITS)] = True
        return known, may_be_known


@dataclass(frozen=True)
class Fold:
    """Every index is in one of `FOLDS` groups. A cell is in the fold if its groups add up to one of the `totals`.

    This takes an equal share of each slice, zeros included, and sums over such cells still factorise.
    """

    seed: int
    totals: range  # modulo `FOLDS`

    def groups(self, mode: int, indices: NDArray[Any]) -> Coords:
        """Each run of `FOLDS` indices has every group once. Each mode has its own step, so short ones mix well."""
        if indices.size > 2 * (length := int(indices.max(initial=0)) + 1):  # then a table is quicker
            return self.groups(mode, np.arange(length)).take(indices)
        indices = indices.astype(np.uint64)
        turns = _mixed(indices // np.uint64(FOLDS) + _mixed(np.array([self.seed * 32 % 2**64 + mode], np.uint64)))
        return np.asarray((indices * np.uint64(2 * mode + 1) + turns) % np.uint64(FOLDS), np.int64)

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        flat, inside = coords.reshape(len(coords), -1), np.empty(coords[0].size, bool)
        for start in range(0, inside.size, _CHUNK):
            total = sum(self.groups(mode, indices) for mode, indices in enumerate(flat[:, start : start + _CHUNK]))
            inside[start : start + _CHUNK] = np.isin(np.arange(FOLDS), self.totals)[total % FOLDS]
        return inside.reshape(coords.shape[1:])


@dataclass(frozen=True)
class Mask:
    """A fit sees the cells of the `fold` that are not `marked`; if `only_listed`, just the stored ones among those."""

    marked: Marked
    only_listed: bool
    fold: Fold | None = None

    @property
    def has_missing(self) -> bool:
        return self.only_listed or self.marked.count > 0

    def hides(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        """Of 0-based cells, whether they are stored or not."""
        hidden = self.marked.contains(coords)
        return hidden | ~self.fold.contains(coords) if self.fold else hidden


def keys_of(coords: NDArray[Any]) -> NDArray[np.uint64]:
    """64 bits of hash for each cell, since the cells can number more than 2^64."""
    keys = np.zeros(coords.shape[1], np.uint64)
    for indices in coords:
        keys = _mixed(keys + indices.astype(np.uint64))
    return keys


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
        bits = (bits + np.uint64(1)) * np.uint64(multiplier)
        bits ^= bits >> np.uint64(31)
    return bits
