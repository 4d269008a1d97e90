"""Describe which cells a fit must not see: those that are unknown, and those that are held out to score it.

A user says which cells are unknown with a `Missing`, and a tensor says so itself with an `OwnMissing`. A fit works with
a `Mask`, which combines the `Marked` cells with a `Fold` for cross-validation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, format_shape
from shmbridge.tensor.boxes.union import BoxUnion
from shmbridge.tensor.chunks import chunks
from shmbridge.tensor.sorting import sorting_order, steps_between

FOLDS = 8  # the equal classes into which cross-validation divides the cells; a power of two, as `Fold.groups` needs

# These are values for `Fold.totals`.
HELD_OUT = range(1)  # the eighth of the cells on which a model is scored
TRAINING = range(1, FOLDS)  # the others, to which it is fitted
HALVES = range(FOLDS // 2), range(FOLDS // 2, FOLDS)  # two disjoint halves, whose models can be compared

_FILTER_BITS = 24  # the top bits of a hash that index the filter of `Marked`, which therefore takes 16 MiB
_SALTS_PER_SEED = 32  # one for each mode that a tensor can have; another number would change every seeded fold
_HASH_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9  # two of SplitMix64's odd constants

Coords = NDArray[np.int64]  # the first axis runs over the modes


class Missing:
    """A Missing says which cells of a tensor are unknown.

    `cells` (modes x count) lists single cells, and `boxes` lists boxes of them. Both count from 0, and may overlap.
    With `unlisted`, all cells that a sparse tensor does not list are unknown too. With `nan`, so are all in which a
    dense tensor holds NaN.
    """

    def __init__(
        self, cells: ArrayLike | None = None, boxes: Iterable[Any] = (), *, unlisted: bool = False, nan: bool = False
    ) -> None:
        self.unlisted = unlisted
        self.nan = nan
        given = np.empty((0, 0), np.int64) if cells is None else np.asarray(cells)
        if given.ndim != 2 or (given.size and given.dtype.kind not in "iu"):
            raise InputError(f"missing cells are modes x count integers, found {given.dtype} of shape {given.shape}")
        self.cells: Coords = given.astype(np.int64, copy=False)
        ranges = boxes if isinstance(boxes, np.ndarray) else [Box(box) for box in boxes]
        if len({len(box) for box in ranges}) > 1:
            raise InputError("the missing boxes differ in their numbers of modes")
        # The boxes are kept as one array: boxes x modes x (start, stop).
        self.boxes: NDArray[np.int64] = np.array(ranges, np.int64) if len(ranges) else np.empty((0, 0, 2), np.int64)

    @property
    def name(self) -> str:
        """Return the word by which requests and reports call this kind of missing cells."""
        if self.cells.size or self.boxes.size or (self.unlisted and self.nan):
            return "marked"
        if self.unlisted:
            return "unlisted"
        if self.nan:
            return "nan"
        return "none"

    @property
    def hides_any(self) -> bool:
        return self.name != "none"

    def check(self, shape: Shape) -> None:
        """Refuse any cell or box that is not inside a tensor of this shape."""
        cells_as_boxes = np.stack([self.cells.T, self.cells.T + 1], axis=-1)
        _check_inside(cells_as_boxes, shape, "cell")
        _check_inside(self.boxes, shape, "box")

    def __repr__(self) -> str:
        contents = [f"{self.cells.shape[1]:,} cells", f"{len(self.boxes):,} boxes"]
        if self.unlisted:
            contents.append("unlisted")
        if self.nan:
            contents.append("nan")
        return f"<Missing: {', '.join(contents)}>"


def _check_inside(ranges: NDArray[np.int64], shape: Shape, noun: str) -> None:
    """Refuse `ranges` (boxes x modes x 2) that leave a tensor of this shape. The message calls each a `noun`."""
    if not ranges.size:
        return
    if ranges.shape[1:] != (len(shape), 2):
        raise InputError(f"a missing {noun} has {ranges.shape[1]} modes, but the tensor has {len(shape)}")
    stops = ranges[..., 1]
    is_outside = (ranges < 0).any(axis=(1, 2)) | (stops > np.array(shape)).any(axis=1)
    if is_outside.any():
        found = Box(ranges[is_outside.argmax()].tolist())
        raise InputError(f"the missing {noun} {found} is not inside a {format_shape(shape)} tensor")


class Unlisted(StrEnum):
    """An Unlisted says what the cells are that a sparse tensor does not list, unless `missing` says otherwise."""

    ZEROS = "zeros"
    UNKNOWN = "unknown"  # as in a table of means
    IN_DOUBT = "in doubt"  # since zero lies far outside a table's values

    @classmethod
    def named(cls, name: object) -> "Unlisted":
        """Return the member whose value is `name`, or refuse the name."""
        if name not in list(cls):
            choices = ", ".join(repr(member.value) for member in cls)
            raise InputError(f"unlisted cells are one of {choices}; found {name!r:.40}")
        return cls(str(name))


class OwnMissing(NamedTuple):
    """An OwnMissing is what a tensor itself says of its missing cells, apart from the settings of any fit."""

    cells: Coords = Missing().cells
    unlisted: Unlisted = Unlisted.ZEROS

    @property
    def says_anything(self) -> bool:
        """Return whether the tensor names any missing cell, or takes its unlisted cells for other than zeros."""
        return bool(self.cells.size) or self.unlisted != Unlisted.ZEROS

    def combined_with(self, asked: Any) -> Missing:
        """Return the tensor's own missing cells together with those that a fit `asked` for in its setting `missing`.

        If that setting is the word "none", no cell is missing at all.
        """
        missing = asked if isinstance(asked, Missing) else Missing()
        if asked == "none" or not self.says_anything:
            return missing
        cells = missing.cells
        if self.cells.size:
            cells = np.hstack([self.cells, cells.reshape(len(self.cells), -1)])
        unlisted = missing.unlisted or self.unlisted == Unlisted.UNKNOWN
        return Missing(cells, missing.boxes, unlisted=unlisted, nan=missing.nan)


class WholeTensor(Protocol):
    """A WholeTensor is any object that describes all of a tensor, even if other procs hold the entries."""

    @property
    def shape(self) -> Shape: ...

    @property
    def nnz(self) -> int: ...

    @property
    def own_missing(self) -> OwnMissing: ...


def all_missing(asked: Any, tensor: WholeTensor) -> Missing:
    """Return the missing cells that a fit `asked` for, together with the tensor's own.

    A tensor that lists every cell has no unlisted ones, whatever it says of them.
    """
    own = tensor.own_missing
    if own.unlisted == Unlisted.UNKNOWN and tensor.nnz == Box.whole(tensor.shape).cells:
        own = OwnMissing(own.cells)
    return own.combined_with(asked)


class _HashIndex(NamedTuple):
    """A _HashIndex finds cells by their hashes."""

    sorted_keys: NDArray[np.uint64]
    has_prefix: NDArray[np.bool_]  # a filter: whether any key has these top bits. It spares most cells the search


class Marked:
    """A Marked holds the cells and the boxes of a `Missing` in a form that has each cell exactly once.

    Its `boxes` are disjoint. Its `cells` (modes x count) are sorted, distinct, and outside the boxes. `count` is the
    number of cells in both.
    """

    def __init__(self, missing: Missing, shape: Shape) -> None:
        missing.check(shape)
        self._union = BoxUnion(missing.boxes.reshape(-1, len(shape), 2), shape)
        self.boxes = self._union.boxes
        cells = np.hstack([missing.cells.reshape(len(shape), -1), self._union.left_over])
        cells = cells[:, ~self._union.contains(cells)]
        cells = cells[:, sorting_order(cells, shape)]
        is_new = np.ones(cells.shape[1], bool)
        is_new[1:] = steps_between(cells) != 0
        self.cells: Coords = cells[:, is_new]
        # A subclass may list further cells here, of which no other proc knows.
        self.own_cells: NDArray[Any] = self.cells[:, :0]
        self.count = self.cells.shape[1] + sum(box.cells for box in self.boxes)

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each of the 0-based `coords` (modes x count) is marked."""
        inside = self._union.contains(coords)
        if self.cells.size:
            sorted_keys, has_prefix = self._hash_index
            keys = keys_of(coords)
            candidates = np.flatnonzero(has_prefix[_prefixes(keys)])
            keys = keys[candidates]
            positions = np.minimum(np.searchsorted(sorted_keys, keys), sorted_keys.size - 1)
            inside[candidates] |= sorted_keys[positions] == keys
        return inside

    @cached_property
    def _hash_index(self) -> _HashIndex:
        sorted_keys = np.sort(keys_of(self.cells))
        has_prefix = np.zeros(1 << _FILTER_BITS, bool)
        has_prefix[_prefixes(sorted_keys)] = True
        return _HashIndex(sorted_keys, has_prefix)


@dataclass(frozen=True)
class Fold:
    """A Fold is a pseudo-random set of cells for cross-validation, which a rule defines and no list.

    Every index i of mode k is in one of `FOLDS` groups, g_k(i). The cell (i_1, ..., i_N) is in the fold if

        (g_1(i_1) + ... + g_N(i_N)) mod FOLDS

    is one of the `totals`. This takes an equal share of each slice, zeros included. And a sum of a CP model over the
    fold still factorises into sums over the groups of each mode.
    """

    seed: int
    totals: range

    def groups(self, mode: int, indices: NDArray[Any]) -> Coords:
        """Return the group of each index i of mode k, which is ((2k + 1) i + h(seed, k, i // FOLDS)) mod FOLDS.

        The hash h is constant over a run of `FOLDS` indices, and the step 2k + 1 is odd, so each such run has every
        group once. The steps differ between the modes, so that short modes mix well too.
        """
        length = int(indices.max(initial=0)) + 1
        if indices.size > 2 * length:  # then a table is quicker
            return self.groups(mode, np.arange(length)).take(indices)
        indices = indices.astype(np.uint64)
        salt = _hashed(np.array([self.seed * _SALTS_PER_SEED % 2**64 + mode], np.uint64))
        shifts = _hashed(indices // np.uint64(FOLDS) + salt)
        step = np.uint64(2 * mode + 1)
        return np.asarray((indices * step + shifts) % np.uint64(FOLDS), np.int64)

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each cell is in the fold. The first axis of the 0-based `coords` runs over the modes."""
        cells = coords.reshape(len(coords), -1)
        is_chosen_total = np.isin(np.arange(FOLDS), self.totals)
        inside = np.empty(cells.shape[1], bool)
        for chunk in chunks(inside.size):
            total = sum(self.groups(mode, indices) for mode, indices in enumerate(cells[:, chunk]))
            inside[chunk] = is_chosen_total[total % FOLDS]
        return inside.reshape(coords.shape[1:])


@dataclass(frozen=True)
class Mask:
    """A Mask says which cells a fit sees: those that are not `marked`, and that are in the `fold` if there is one.

    With `only_listed`, it sees only those among them that the tensor stores.
    """

    marked: Marked
    only_listed: bool
    fold: Fold | None = None

    @property
    def has_missing(self) -> bool:
        """Return whether any cell is unknown, as opposed to held out."""
        return self.only_listed or self.marked.count > 0

    def hides(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each of the 0-based `coords` is marked or outside the fold. `only_listed` plays no part."""
        is_marked = self.marked.contains(coords)
        if self.fold is None:
            return is_marked
        return is_marked | ~self.fold.contains(coords)


def keys_of(coords: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each cell. A linear index would not do, since the cells can number more than 2^64."""
    keys = np.zeros(coords.shape[1], np.uint64)
    for indices in coords:
        keys = _hashed(keys + indices.astype(np.uint64))
    return keys


def _prefixes(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return keys >> np.uint64(64 - _FILTER_BITS)


def _hashed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble each number by two rounds of multiplication and xor-shift. Distinct numbers stay distinct."""
    for multiplier in _HASH_MULTIPLIERS:
        bits = (bits + np.uint64(1)) * np.uint64(multiplier)
        bits ^= bits >> np.uint64(31)
    return bits
