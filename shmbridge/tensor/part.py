"""The nonzeros of one box, or all of its cells, in whatever layout their producer chose."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.tensor.boxes.box import Box

_RUN = 1 << 16


@dataclass(frozen=True, eq=False)
class Part:
    """`coords` (modes x nnz) and `box` count from `base`. `sorted_by` lists the sort's modes, slowest first."""

    coords: NDArray[Any]
    values: NDArray[Any]
    box: Box
    base: int = 0
    sorted_by: tuple[int, ...] | None = None

    @property
    def nnz(self) -> int:
        return self.values.size

    def entries(self, start: int, stop: int) -> "Part":
        """A view of some of the nonzeros."""
        return replace(self, coords=self.coords[:, start:stop], values=self.values[start:stop])

    def coordinate(self, position: int) -> tuple[int, ...]:
        return tuple(self.coords[:, position].tolist())


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class DensePart:
    """Every cell of `box`, which counts from `base`. `values` has the box's lengths, in C or Fortran order."""

    values: NDArray[Any]
    box: Box
    base: int = 0
    with_ghosts: NDArray[Any] | None = None  # then `values` is a view of this, and has gaps

    @property
    def padded(self) -> NDArray[Any]:
        """With any ghost cells around it."""
        return self.values if self.with_ghosts is None else self.with_ghosts

    def packed(self) -> "DensePart":
        """Contiguous, which takes a copy if it has ghosts."""
        return DensePart(np.asarray(self.values, order=self.order), self.box, self.base)

    @property
    def nnz(self) -> int:
        """Its entries, zeros included."""
        return self.values.size

    @property
    def order(self) -> Literal["C", "F"]:
        return "C" if self.padded.flags.c_contiguous else "F"

    @property
    def modes(self) -> range:
        """As memory has them, the slowest first."""
        return range(len(self.box))[:: 1 if self.order == "C" else -1]

    @property
    def flat(self) -> NDArray[Any]:
        return self.values.reshape(-1, order=self.order)

    def coords_at(self, positions: ArrayLike) -> NDArray[np.int64]:
        """Of places in `flat`."""
        coords = np.array(np.unravel_index(np.asarray(positions), self.box.lengths, self.order))
        return np.asarray(coords + np.array(self.box.starts)[:, None])

    def values_at(self, coords: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.values[tuple(coords - np.array(self.box.starts)[:, None])])

    def within(self, box: Box) -> "DensePart":
        """A view of some of its cells."""
        return replace(self, values=self.values[box.slices(self.box.starts)], box=box)

    def pieces(self, start: int, stop: int, procs: int) -> list["DensePart"]:
        """Contiguous views that cover about these places in `flat`, when that many procs share it out."""
        lengths = [self.box.lengths[mode] for mode in self.modes]
        depth = next((d for d in range(1, len(lengths)) if math.prod(lengths[:d]) >= 8 * procs), len(lengths))
        grain = math.prod(lengths[depth:]) or 1
        start, stop = (place // grain * grain for place in (start, stop))
        pieces = []
        while start < stop:
            # The slowest mode along which a whole step fits.
            level = next(
                d for d in range(depth) if start % (step := math.prod(lengths[d + 1 :])) == 0 and step <= stop - start
            )
            corner, box = self.coords_at([start])[:, 0].tolist(), self.box
            for mode in self.modes[:level]:
                box = box.narrowed(mode, corner[mode], corner[mode] + 1)
            mode = self.modes[level]
            box = box.narrowed(mode, corner[mode], min(corner[mode] + (stop - start) // step, box[mode][1]))
            pieces.append(self.within(box))
            start += box.cells
        return pieces


class Run(NamedTuple):
    """Neighbouring entries of either kind of part."""

    part: Part | DensePart
    start: int
    stop: int

    @property
    def base(self) -> int:
        return self.part.base

    @property
    def values(self) -> NDArray[Any]:
        return (self.part.flat if isinstance(self.part, DensePart) else self.part.values)[self.start : self.stop]

    @property
    def coords(self) -> NDArray[Any]:
        if isinstance(self.part, DensePart):
            return self.part.coords_at(np.arange(self.start, self.stop))
        return self.part.coords[:, self.start : self.stop]


def runs_of(part: Part | DensePart, span: tuple[int, int] | None = None) -> list[Run]:
    """Short enough for the cache."""
    first, last = span or (0, part.nnz)
    return [Run(part, start, min(start + _RUN, last)) for start in range(first, last, _RUN)]
