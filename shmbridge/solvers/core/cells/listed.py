"""Sort the cells that a fit with a mask or with weights takes one by one, by the rows of each mode."""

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
from shmbridge.solvers.core.missing.marked import compact_index_dtype
from shmbridge.tensor import DensePart, Matrix, Shape
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.part import read_only

CELLS_PER_ROW = 8  # So many cells cost about as much as the work on their row itself.


class _Listing(NamedTuple):
    """A _Listing is a `span` of the columns of `coords`, which are modes x cells and count from `base`."""

    coords: NDArray[Any]
    base: int
    span: tuple[int, int]
    weights: NDArray[Any] | None = None  # of the cells in the span, if they are stored entries with weights


class ByRow(NamedTuple):
    """ByRow holds cells in the order of one mode's rows. Those of row i are ``cells[starts[i] : starts[i + 1]]``."""

    cells: CellRows  # each one's rows of the stack in the other modes
    weights: Matrix  # by which each one's terms are multiplied, or empty if the tensor has none
    starts: Indices

    def pieces(
        self, rows: Indices, threads: Threads, work_each: int, cells_per_row: int = CELLS_PER_ROW
    ) -> list[tuple[int, int]]:
        """Split these `rows` into spans of about equal work, one for each thread that is worth waking.

        A cell takes `work_each`, and a row itself as much as `cells_per_row`.
        """
        running_loads = np.cumsum(self.starts[rows + 1] - self.starts[rows] + cells_per_row)
        total = int(running_loads[-1]) if rows.size else 0
        count = threads.worth(total * work_each)
        cuts = np.searchsorted(running_loads, total * np.arange(1, count) / count).tolist()
        return list(zip([0, *cuts], [*cuts, rows.size], strict=True))


class Listed:
    """Listed holds this proc's cells that no box of the mask accounts for. Call it with a mode to get them `ByRow`.

    If they `are_all` the cells that count, their `sign` in a sum is 1. Otherwise a sum over all cells must take them
    back, and their `sign` is -1. They are then the single missing cells, and 1 - w of each entry with the weight w.
    """

    def __init__(self, tensor: DistributedTensor, factors: Factors) -> None:
        """Reserve room for a copy of the cells for each mode, which is made when it is first needed. Collective."""
        self._factors = factors
        self._by_mode: dict[int, ByRow] = {}
        self._listings = _listings_of(tensor)
        self.exist = any(tensor.team.gather_all(len(self._listings)))  # on any proc
        self.are_all = _lists_all(tensor)
        self.sign = -1.0 if tensor.is_uneven and not self.are_all else 1.0
        self.are_weighted = tensor.has_weights
        self._count = sum(listing.span[1] - listing.span[0] for listing in self._listings)
        self._dtype = np.min_scalar_type(max(len(factors.stack), 2**8))  # at least 16 bits, to spare a compilation
        order = len(factors.shape)
        cell_bytes = (order - 1) * self._dtype.itemsize + 8 * self.are_weighted
        factors.reserve(order * self._count * cell_bytes + 8 * sum(factors.window.lengths))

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
        cell_weights = np.ones(self._count if self.are_weighted else 0)
        for coords, base, span, _ in self._listings:
            count_cells(starts[2:], coords, mode, -first - base, span)
        np.cumsum(starts, out=starts)
        for coords, base, span, weights in self._listings:
            entries = coords, np.empty(0) if weights is None else _in_sums(weights, self.are_all)
            shifts = -first - base, np.array(factors.shifts(base))
            place_cells(cells, cell_weights, starts[1:], *entries, mode, *shifts, span)
        return ByRow(read_only(cells), cell_weights, starts[:-1])


def cells_taken_back(tensor: DistributedTensor) -> list[CellList]:
    """Return this proc's cells of a `Listed` whose sign is -1, with their weights in a sum. Their values are zeros."""
    assert not _lists_all(tensor)
    lists = []
    for coords, base, span, weights in _listings_of(tensor):
        cells = coords[:, slice(*span)].T
        cells = cells.astype(np.int64) - base if base else cells
        lists.append(CellList(cells, np.zeros(len(cells)), None if weights is None else _in_sums(weights, False)))
    return lists


def _lists_all(tensor: DistributedTensor) -> bool:
    """Say whether sums are over listed cells alone. That spares small weights the rounding of a difference."""
    return bool(tensor.mask and tensor.mask.only_listed) or (tensor.has_weights and not tensor.unstored_count)


def _in_sums(weights: NDArray[Any], are_all: bool) -> Matrix:
    """Return how many times stored entries with these `weights` are added, or else how many they are taken back."""
    return np.array(weights, float) if are_all else np.subtract(1, weights, dtype=float)


def _listings_of(tensor: DistributedTensor) -> list[_Listing]:
    """Return the cells of a `Listed`."""
    if _lists_all(tensor):
        return _stored_listings(tensor)
    return [*_missing_listings(tensor), *(_stored_listings(tensor) if tensor.has_weights else [])]


def _stored_listings(tensor: DistributedTensor) -> list[_Listing]:
    """Return this proc's entries. A dense block is listed only if it has weights, which tell its hidden cells."""
    listings = []
    for share in tensor.shares:
        if share.nnz:
            weights = share.part.entries(*share.entries).cell_weights
            listings.append(_Listing(share.part.coords, share.part.base, share.entries, weights))
    return listings + [_listing_of_block(block, tensor.shape) for block in tensor.blocks]


def _listing_of_block(block: DensePart, shape: Shape) -> _Listing:
    assert block.cell_weights is not None
    counts = block.cell_weights > 0
    coords = np.empty((len(shape), np.count_nonzero(counts)), compact_index_dtype(shape))
    for mode, indices in enumerate(np.ix_(*(np.arange(*span, dtype=coords.dtype) for span in block.box))):
        coords[mode] = np.broadcast_to(indices, counts.shape)[counts]
    weights = block.cell_weights.reshape(-1) if coords.shape[1] == block.nnz else block.cell_weights[counts]
    return _Listing(read_only(coords), 0, (0, coords.shape[1]), weights)


def _missing_listings(tensor: DistributedTensor) -> list[_Listing]:
    """Return the single missing cells. Each is with the one proc that answers for its place."""
    mask = tensor.mask
    if not mask:
        return []
    own_boxes = [*(share.cells for share in tensor.shares), *(block.box for block in tensor.blocks), *tensor.own_gaps()]
    marked = mask.marked.cells
    own = [positions for box, positions in holders(marked, own_boxes, tensor.shape) if box is not None]
    lists = [marked.take(np.concatenate([np.empty(0, int), *own]), axis=1), mask.marked.own_cells]
    if mask.fold:
        lists = [cells.compress(mask.fold.contains(cells), axis=1) for cells in lists]
    return [_Listing(read_only(cells), 0, (0, cells.shape[1])) for cells in lists if cells.size]
