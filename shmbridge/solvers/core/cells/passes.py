"""Pass over the cells that count, for any loss and its derivatives by the factor rows."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.newton.derivatives import in_panels, over_list, over_tile, widen
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.batching import all_tiles
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.tile import Tile
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import SECANT_SHARE, vectorised
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import Loss

TILE_CELLS = 1 << 16  # whose values stay in a core's own cache while they are read in any order
MOST_KEPT_CELLS = 1 << 20  # A proc with more makes its tiles anew for each pass, so as to hold no dense copy.
SORTING_BYTES = 32  # for each entry of a sparse part, at the peak. Ten of them are kept
LOSS_WORK = 64  # for each cell, in the units in which `Threads` judges whether a thread is worth waking
LISTED_WORK = 8  # A listed cell takes so many times as long as one of a tile.

NO_WEIGHTS = np.empty(0)


class Packing(NamedTuple):
    """A Packing says where a widened row has the entries of a factor row, and where their products."""

    rank: int
    first_product: int
    width: int
    places: Indices  # of the product of the entries r and s, at [r, s]

    @classmethod
    def of(cls, rank: int) -> "Packing":
        first_product = in_panels(rank)
        larger = np.maximum.outer(range(rank), range(rank))
        smaller = np.minimum.outer(range(rank), range(rank))
        places = first_product + larger * (larger + 1) // 2 + smaller
        return cls(rank, first_product, first_product + in_panels(rank * (rank + 1) // 2), places)


class Visited:
    """Visited are this proc's cells: its entries as lists if no zero needs a visit, and otherwise all cells as tiles.

    The Poisson loss of a zero is m, whose sum over all cells has a closed form. The entries then add only how their
    losses differ from that. Other losses can be about c m at a zero, and a sample of the zeros adds the difference.
    """

    def __init__(self, tensor: DistributedTensor, regions: Sequence[Region], linear: float, threads: Threads) -> None:
        """`linear` is the c for a caller that sums c m in closed form, and otherwise 0."""
        self.linear = linear
        visits_zeros = tensor.unstored_count > 0 and not linear
        self.shares = [] if visits_zeros else [share for share in tensor.shares if share.nnz]
        regions = regions if visits_zeros else []
        self.tile_cells = sum(block.nnz for block in tensor.blocks) + sum(region.box.cells for region in regions)
        listed = sum(region.share.part.nnz for region in regions if region.share)
        require_memory(tensor.team, SORTING_BYTES * listed, "sorting the nonzeros into tiles")
        for_each_thread = max(self.tile_cells // threads.count, TILE_CELLS // 4)
        self.tiles = all_tiles(tensor, regions, min(TILE_CELLS, for_each_thread))
        if self.tile_cells <= MOST_KEPT_CELLS:
            self.tiles = [cache(make) for make in self.tiles]

    @property
    def words(self) -> str:
        """Describe the passes for a report's plan."""
        if self.tiles:
            return "every cell, in dense tiles"
        return "the listed cells" + (", and the zeros in closed form" if self.linear else "")

    @property
    def work(self) -> int:
        """Return as how many cells of tiles they count."""
        return self.tile_cells + LISTED_WORK * sum(share.nnz for share in self.shares)


class Passes:
    """Passes sum over this proc's cells. Call `note` for each mode first, and again whenever its factor has changed."""

    def __init__(self, cells: Visited, factors: Factors, loss: Loss, typical: float, threads: Threads) -> None:
        """`typical` is a typical magnitude of the model's values."""
        self.packing = packing = Packing.of(factors.rank)
        self._cells = cells
        self._factors = factors
        self._threads = threads
        self._typical = typical
        self._functions = {
            "VALUE": vectorised(loss, "value"),
            "SLOPE": vectorised(loss, "derivative"),
            "SECANT_SHARE": SECANT_SHARE if loss.may_be_robust else 0.0,
        }
        self.sample: Sequence[CellList] = ()  # of the zeros, which each pass takes beside the cells
        self._tasks = threads.worth(cells.work * (LOSS_WORK + packing.width))
        lengths = factors.window.lengths
        factors.reserve(
            8 * packing.width * (sum(lengths) + self._tasks * (max(lengths) + min(max(lengths), TILE_CELLS)))
        )
        self._widened = factors.device.zeros((len(factors.stack) + 1, packing.width), np.dtype(float))
        self._widened[-1] = 1  # the one row of a second mode, for a tensor that has none

    def note(self, mode: int) -> None:
        factors = self._factors
        widen(self._widened[factors.span(mode)], factors.of(mode), factors.rank, self.packing.first_product)

    def __call__(self, mode: int | None) -> tuple[Matrix, Matrix]:
        """Return the loss of each slice by row of the stack, and the mode's gradients and Hessians as widened rows.

        Without a `mode`, there are no derivatives.
        """
        tile_spans = even_spans(0, len(self._cells.tiles), self._tasks)
        tasks = [partial(self._sum_part, mode, number, span) for number, span in enumerate(tile_spans)]
        (losses, sums), *others = self._threads.run(tasks)
        for other_losses, other_sums in others:
            losses += other_losses
            sums += other_sums
        return losses, sums

    def _sum_part(self, mode: int | None, number: int, tile_span: tuple[int, int]) -> tuple[Matrix, Matrix]:
        """Sum over a span of the tiles, and over the part of each list that has this `number`."""
        factors = self._factors
        first = mode or 0
        sums = np.zeros((factors.window.lengths[first], 0 if mode is None else self.packing.width))
        losses = np.zeros(len(self._widened))
        common = sums, factors.offsets[first], losses, self._widened, factors.rank, self._typical, self._cells.linear
        for make in self._cells.tiles[slice(*tile_span)]:
            tile = make()
            weights = tile.weights.reshape(-1) if tile.is_weighted else NO_WEIGHTS
            over_tile(*common, tile.values.reshape(-1), weights, self._axes_of(tile, first), **self._functions)
        modes = np.array([first, *(other for other in range(len(factors.shape)) if other != first)])
        for share in self._cells.shares:
            part = share.part
            span = even_spans(*share.entries, self._tasks)[number]
            entry_weights = NO_WEIGHTS if part.cell_weights is None else part.cell_weights
            entries = part.values, entry_weights, part.coords, np.array(factors.shifts(part.base))
            over_list(*common, *entries, modes, span, **self._functions)
        for zeros in self.sample:
            span = even_spans(0, zeros.values.size, self._tasks)[number]
            entries = zeros.values, zeros.weights, zeros.coords.T, np.array(factors.shifts())
            over_list(*common, *entries, modes, span, **self._functions)
        return losses, sums

    def _axes_of(self, tile: Tile, first: int) -> Indices:
        """Return the tile's `axes` for `over_tile`, with the longest of the other modes last."""
        lengths = tile.box.lengths
        modes = [first, *sorted((mode for mode in range(len(lengths)) if mode != first), key=lengths.__getitem__)]
        first_rows = np.add(tile.box.starts, self._factors.shifts())
        strides = np.floor_divide(tile.values.strides, tile.values.itemsize)
        axes = np.array([first_rows, lengths, strides]).take(modes, axis=1)
        return axes if len(modes) > 1 else np.column_stack([axes, [len(self._widened) - 1, 1, 0]])
