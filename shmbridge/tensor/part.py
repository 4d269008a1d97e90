"""Define the parts of a tensor: the nonzeros of one box, or all of its cells, in the layout that the producer chose."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.tensor.boxes.box import Box
from shmbridge.tensor.chunks import CHUNK_LENGTH

# Procs share out a dense part in whole slices. With at least so many for each proc, their loads are nearly equal.
_SLICES_PER_PROC = 8


@dataclass(frozen=True, eq=False)
class Part:
    """A Part holds the nonzeros that a sparse tensor has in one `box`, as `coords` (modes x nnz) and `values`.

    The indices of the coordinates and of the box count from `base`. If the entries are sorted, `sorted_by` lists the
    modes of the sort, the slowest first. Any `cell_weights` are like the values, and say how often each entry counts.
    """

    coords: NDArray[Any]
    values: NDArray[Any]
    box: Box
    base: int = 0
    sorted_by: tuple[int, ...] | None = None
    cell_weights: NDArray[Any] | None = None

    @property
    def nnz(self) -> int:
        return self.values.size

    def entries(self, start: int, stop: int) -> "Part":
        """Return a view of the nonzeros at the positions from `start` up to `stop`."""
        weights = None if self.cell_weights is None else self.cell_weights[start:stop]
        return replace(self, coords=self.coords[:, start:stop], values=self.values[start:stop], cell_weights=weights)

    def copy_of(self, positions: NDArray[np.integer[Any]]) -> "Part":
        """Return a read-only copy of the nonzeros at these `positions`. They stay sorted only if those ascend."""
        weights = None if self.cell_weights is None else read_only(self.cell_weights[positions])
        coords = read_only(np.ascontiguousarray(self.coords.take(positions, axis=1)))
        return replace(self, coords=coords, values=read_only(self.values[positions]), cell_weights=weights)

    def coordinate(self, position: int) -> tuple[int, ...]:
        """Return the indices of the nonzero at `position`."""
        return tuple(self.coords[:, position].tolist())


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view through which `array` cannot be changed."""
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class DensePart:
    """A DensePart holds every cell that a dense tensor has in one `box`, whose indices count from `base`.

    `values` has the box's lengths, and is in C or Fortran order. A simulation may keep ghost cells around the box. The
    array that includes them is `with_ghosts`, and `values` is then a view of its interior, which is not contiguous.
    Any `cell_weights` have the lengths and the order of the values, and say how often each cell counts.
    """

    values: NDArray[Any]
    box: Box
    base: int = 0
    with_ghosts: NDArray[Any] | None = None
    cell_weights: NDArray[Any] | None = None

    @property
    def padded(self) -> NDArray[Any]:
        """Return the values together with any ghost cells around them."""
        return self.values if self.with_ghosts is None else self.with_ghosts

    def packed(self) -> "DensePart":
        """Return the part with contiguous arrays, which are copies if it has ghost cells."""
        weights = None if self.cell_weights is None else np.asarray(self.cell_weights, order=self.order)
        return DensePart(np.asarray(self.values, order=self.order), self.box, self.base, cell_weights=weights)

    @property
    def nnz(self) -> int:
        """Return the number of stored entries, which includes the zeros."""
        return self.values.size

    @property
    def order(self) -> Literal["C", "F"]:
        """Return the order of the values in memory."""
        return "C" if self.padded.flags.c_contiguous else "F"

    @property
    def modes(self) -> range:
        """Return the modes in the order of memory, the slowest first."""
        modes = range(len(self.box))
        return modes if self.order == "C" else modes[::-1]

    @property
    def flat(self) -> NDArray[Any]:
        """Return the values as a vector, in the order of memory."""
        return self.values.reshape(-1, order=self.order)

    def coords_at(self, positions: ArrayLike) -> NDArray[np.int64]:
        """Return the coordinates (modes x count) of the cells at these `positions` in `flat`."""
        within_box = np.array(np.unravel_index(np.asarray(positions), self.box.lengths, self.order))
        return np.asarray(within_box + np.array(self.box.starts)[:, None])

    def values_at(self, coords: NDArray[Any]) -> NDArray[Any]:
        """Return the values at `coords` (modes x count), which must lie in the box."""
        within_box = coords - np.array(self.box.starts)[:, None]
        return np.asarray(self.values[tuple(within_box)])

    def within(self, box: Box) -> "DensePart":
        """Return a view of the cells in `box`, which must lie in the part's own box."""
        inside = box.slices(self.box.starts)
        weights = None if self.cell_weights is None else self.cell_weights[inside]
        return replace(self, values=self.values[inside], box=box, cell_weights=weights)

    def pieces(self, start: int, stop: int, procs: int) -> list["DensePart"]:
        """Return contiguous views that cover about the positions from `start` up to `stop` in `flat`.

        Both ends are rounded down to whole slices. The `procs` that share the part all round alike, so their pieces
        cover it exactly once.
        """
        lengths = [self.box.lengths[mode] for mode in self.modes]
        # Only the `depth` slowest modes are cut: the fewest that give each proc enough slices.
        depth = 1
        while depth < len(lengths) and math.prod(lengths[:depth]) < _SLICES_PER_PROC * procs:
            depth += 1
        strides = [math.prod(lengths[level + 1 :]) for level in range(depth)]  # in cells
        slice_cells = strides[-1] or 1
        start -= start % slice_cells
        stop -= stop % slice_cells
        pieces = []
        while start < stop:
            box = self._longest_box_from(start, stop - start, strides)
            pieces.append(self.within(box))
            start += box.cells
        return pieces

    def _longest_box_from(self, position: int, most_cells: int, strides: list[int]) -> Box:
        """Return the largest contiguous box that begins at `position` in `flat`, and has at most `most_cells` cells.

        `strides` are those of the modes that may be cut, the slowest first.
        """
        # The box extends along the slowest mode in which a whole step fits. In slower modes it has a single index.
        level = next(level for level, stride in enumerate(strides) if position % stride == 0 and stride <= most_cells)
        corner = self.coords_at([position])[:, 0].tolist()
        box = self.box
        for mode in self.modes[:level]:
            box = box.with_range(mode, corner[mode], corner[mode] + 1)
        mode = self.modes[level]
        steps = most_cells // strides[level]
        return box.with_range(mode, corner[mode], min(corner[mode] + steps, box.stops[mode]))


class Run(NamedTuple):
    """A Run is the entries of a sparse or dense part at the positions from `start` up to `stop`."""

    part: Part | DensePart
    start: int
    stop: int

    @property
    def base(self) -> int:
        return self.part.base

    @property
    def values(self) -> NDArray[Any]:
        all_values = self.part.flat if isinstance(self.part, DensePart) else self.part.values
        return all_values[self.start : self.stop]

    @property
    def weights(self) -> NDArray[np.float64] | None:
        """Return the entries' cell weights in float64, or None if each counts once."""
        weights = self.part.cell_weights
        if weights is None:
            return None
        flat = weights.reshape(-1, order=self.part.order) if isinstance(self.part, DensePart) else weights
        return np.asarray(flat[self.start : self.stop], np.float64)

    def weighted(self, terms: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the `terms`, one for each entry, times any weights."""
        weights = self.weights
        return terms if weights is None else terms * weights

    @property
    def coords(self) -> NDArray[Any]:
        """Return the coordinates (modes x count), which count from `base`. Those of a dense part are computed anew."""
        if isinstance(self.part, DensePart):
            return self.part.coords_at(np.arange(self.start, self.stop))
        return self.part.coords[:, self.start : self.stop]


def runs_of(part: Part | DensePart, span: tuple[int, int] | None = None) -> list[Run]:
    """Cut a part's entries, or those in the half-open `span` of positions, into runs short enough for the cache."""
    first, last = span or (0, part.nnz)
    return [Run(part, start, min(start + CHUNK_LENGTH, last)) for start in range(first, last, CHUNK_LENGTH)]
