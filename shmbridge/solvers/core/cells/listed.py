"""The cells that a fit with a mask takes one by one, in the order of each mode's rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.by_row.products import CellRows, count_cells, place_cells
from shmbridge.kernels.cpu.matrices import zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.part import read_only

CELLS_PER_ROW = 8  # that cost as much as the row itself


class _Listing(NamedTuple):
    coords: NDArray[Any]
    base: int
    span: tuple[int, int]


class ByRow(NamedTuple):
    """As the kernels in products.py take them."""

    cells: CellRows
    starts: Indices

    def pieces(self, rows: Indices, threads: Threads, work_each: int) -> list[tuple[int, int]]:
        """Spans of these `rows` with about equal work, one for each thread that is worth waking."""
        loads = np.cumsum(self.starts[rows + 1] - self.starts[rows] + CELLS_PER_ROW)
        count = threads.worth(int(loads[-1:].sum()) * work_each)
        cuts = np.searchsorted(loads, loads[-1:].sum() * np.arange(1, count) / count).tolist()
        return list(zip([0, *cuts], [*cuts, rows.size], strict=True))


class Listed:
    """This proc's. They are the observed cells if only listed ones count, and otherwise the single missing ones."""

    def __init__(self, tensor: DistributedTensor, factors: Factors) -> None:
        """Collective. A mode's copy of the cells is made when it is first needed."""
        self._factors, self._by_row = factors, dict[int, ByRow]()
        self._listings = _listings_of(tensor)
        self.exist = any(tensor.team.gather_all(len(self._listings)))  # on any proc
        self.sign = 1.0 if not tensor.mask or tensor.mask.only_listed else -1.0
        self._count = sum(stop - start for _, _, (start, stop) in self._listings)
        self._dtype = np.min_scalar_type(max(len(factors.stack), 2**8))
        order = len(factors.shape)
        factors.reserve(order * (order - 1) * self._count * self._dtype.itemsize + 8 * sum(factors.window.lengths))

    def __call__(self, mode: int) -> ByRow:
        if mode not in self._by_row:
            factors, (first, last) = self._factors, self._factors.window[mode]
            cells, starts = zeros((self._count, len(factors.shape) - 1), self._dtype), np.zeros(last - first + 2, int)
            for coords, base, span in self._listings:
                count_cells(starts[2:], coords, mode, -first - base, span)
            np.cumsum(starts, out=starts)
            for coords, base, span in self._listings:
                place_cells(cells, starts[1:], coords, mode, -first - base, np.array(factors.shifts(base)), span)
            self._by_row[mode] = ByRow(read_only(cells), starts[:-1])
        return self._by_row[mode]


def hidden_cells(tensor: DistributedTensor) -> list[CellList]:
    """Return this proc's single missing cells, which lie outside the mask's boxes. Their values are zeros."""
    assert not (tensor.mask and tensor.mask.only_listed)
    return [CellList(coords.T, np.zeros(coords.shape[1])) for coords, _, _ in _listings_of(tensor)]


def _listings_of(tensor: DistributedTensor) -> Sequence[_Listing]:
    if not (mask := tensor.mask):
        return []
    if mask.only_listed:
        return [_Listing(share.part.coords, share.part.base, share.entries) for share in tensor.shares if share.nnz]
    regions = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    marked = mask.marked.cells
    own = [positions for region, positions in holders(marked, regions, tensor.shape) if region is not None]
    lists = [marked.take(np.concatenate([np.empty(0, int), *own]), axis=1), mask.marked.own_cells]
    if mask.fold:
        lists = [cells.compress(mask.fold.contains(cells), axis=1) for cells in lists]
    return [_Listing(read_only(cells), 0, (0, cells.shape[1])) for cells in lists if cells.size]
