"""Sort the cells that a fit with a mask takes one by one, by the rows of each mode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import zeros
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row.products import CellRows, count_cells, place_cells
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.part import read_only

CELLS_PER_ROW = 8  # So many cells cost about as much as the work on their row itself.


class _Listing(NamedTuple):
    """A _Listing is a `span` of the columns of `coords`, which are modes x cells and count from `base`."""

    coords: NDArray[Any]
    base: int
    span: tuple[int, int]


class ByRow(NamedTuple):
    """ByRow holds cells in the order of one mode's rows. Those of row i are ``cells[starts[i] : starts[i + 1]]``."""

    cells: CellRows  # each one's rows of the stack in the other modes
    starts: Indices

    def pieces(self, rows: Indices, threads: Threads, work_each: int) -> list[tuple[int, int]]:
        """Split these `rows` into spans of about equal work, one for each thread that is worth waking."""
        running_loads = np.cumsum(self.starts[rows + 1] - self.starts[rows] + CELLS_PER_ROW)
        total = int(running_loads[-1]) if rows.size else 0
        count = threads.worth(total * work_each)
        cuts = np.searchsorted(running_loads, total * np.arange(1, count) / count).tolist()
        return list(zip([0, *cuts], [*cuts, rows.size], strict=True))


class Listed:
    """Listed holds this proc's cells that no box of the mask accounts for. Call it with a mode to get them `ByRow`.

    If only listed cells count, these are the observed cells, and their `sign` in a sum is 1. Otherwise they are the
    single missing cells, which a sum over all cells must take back, and their `sign` is -1.
    """

    def __init__(self, tensor: DistributedTensor, factors: Factors) -> None:
        """Reserve room for a copy of the cells for each mode, which is made when it is first needed. Collective."""
        self._factors = factors
        self._by_mode: dict[int, ByRow] = {}
        self._listings = _listings_of(tensor)
        self.exist = any(tensor.team.gather_all(len(self._listings)))  # on any proc
        self.sign = 1.0 if not tensor.mask or tensor.mask.only_listed else -1.0
        self._count = sum(listing.span[1] - listing.span[0] for listing in self._listings)
        self._dtype = np.min_scalar_type(max(len(factors.stack), 2**8))  # at least 16 bits, to spare a compilation
        order = len(factors.shape)
        factors.reserve(order * (order - 1) * self._count * self._dtype.itemsize + 8 * sum(factors.window.lengths))

    def __call__(self, mode: int) -> ByRow:
        if mode not in self._by_mode:
            self._by_mode[mode] = self._sorted_by(mode)
        return self._by_mode[mode]

    def _sorted_by(self, mode: int) -> ByRow:
        """Sort by counting. Placing the cells moves each row's start on to the next row's, so the counts begin at 2."""
        factors = self._factors
        first, last = factors.window[mode]
        cells = zeros((self._count, len(factors.shape) - 1), self._dtype)
        starts = np.zeros(last - first + 2, int)
        for coords, base, span in self._listings:
            count_cells(starts[2:], coords, mode, -first - base, span)
        np.cumsum(starts, out=starts)
        for coords, base, span in self._listings:
            place_cells(cells, starts[1:], coords, mode, -first - base, np.array(factors.shifts(base)), span)
        return ByRow(read_only(cells), starts[:-1])


def hidden_cells(tensor: DistributedTensor) -> list[CellList]:
    """Return this proc's single missing cells, which lie outside the mask's boxes. Their values are zeros."""
    assert not (tensor.mask and tensor.mask.only_listed)
    return [CellList(coords.T, np.zeros(coords.shape[1])) for coords, _, _ in _listings_of(tensor)]


def _listings_of(tensor: DistributedTensor) -> Sequence[_Listing]:
    """Return the cells of a `Listed`. Each missing cell is with the one proc that answers for its place."""
    mask = tensor.mask
    if not mask:
        return []
    if mask.only_listed:
        return [_Listing(share.part.coords, share.part.base, share.entries) for share in tensor.shares if share.nnz]
    own_boxes = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    marked = mask.marked.cells
    own = [positions for box, positions in holders(marked, own_boxes, tensor.shape) if box is not None]
    lists = [marked.take(np.concatenate([np.empty(0, int), *own]), axis=1), mask.marked.own_cells]
    if mask.fold:
        lists = [cells.compress(mask.fold.contains(cells), axis=1) for cells in lists]
    return [_Listing(read_only(cells), 0, (0, cells.shape[1])) for cells in lists if cells.size]
