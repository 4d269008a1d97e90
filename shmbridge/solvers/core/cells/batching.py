"""Cut a proc's cells into batches that fit the processor's cache. Each batch is made only when it is needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.tile import Tile
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import Box, Coords, DensePart, Mask
from shmbridge.tensor.boxes.tiling import holders, tiles
from shmbridge.tensor.part import Run

TILE_CELLS = 1 << 15  # A few arrays of this size stay in the cache together.

BatchMaker = Callable[[], Batch]


def stored_batches(tensor: DistributedTensor, scale: float, list_size: int) -> list[BatchMaker]:
    """Return this proc's stored entries times `scale`: a sparse tensor's as lists, and a dense one's as tiles."""
    makers: list[BatchMaker] = []
    for share in tensor.shares:
        start, stop = share.entries
        for first in range(start, stop, list_size):
            run = Run(share.part, first, min(first + list_size, stop))
            makers.append(partial(CellList.of_run, run, tensor.mask, scale))
    for block in tensor.blocks:
        makers += [_TileMaker(box, tensor.mask, block, scale) for box in tiles(block.box, TILE_CELLS)]
    return makers


def zero_batches(tensor: DistributedTensor, regions: Sequence[Region]) -> list[BatchMaker]:
    """Return every zero of the `regions`, as tiles in which the stored cells have no weight."""
    return [
        _TileMaker(box, tensor.mask, left_out=stored.coords)
        for region in regions
        for box, stored in _stored_by_tile(tensor, region, TILE_CELLS)
    ]


def all_tiles(tensor: DistributedTensor, regions: Sequence[Region], most_cells: int) -> list[Callable[[], Tile]]:
    """Return every cell of this proc's dense blocks and of the `regions`, whether it is stored or not, as tiles."""
    makers: list[Callable[[], Tile]] = []
    for block in tensor.blocks:
        makers += [_TileMaker(box, tensor.mask, block) for box in tiles(block.box, most_cells)]
    for region in regions:
        for box, stored in _stored_by_tile(tensor, region, most_cells):
            makers.append(_FilledTileMaker(box, tensor.mask, stored))
    return makers


class _Stored(NamedTuple):
    """_Stored are the entries that lie in one tile."""

    coords: Coords  # as modes x cells, counted from the tile's corner
    values: NDArray[Any]
    weights: NDArray[Any] | None = None


def _stored_by_tile(tensor: DistributedTensor, region: Region, most_cells: int) -> Iterator[tuple[Box, _Stored]]:
    """Cut the `region` into boxes, and yield each with the entries that lie in it."""
    boxes = list(tiles(region.box, most_cells))
    if not (boxes and region.share and region.share.part.nnz):
        yield from ((box, _Stored(np.empty((len(box), 0), int), np.empty(0))) for box in boxes)
        return
    part = region.share.part
    coords = part.coords - part.base if part.base else part.coords
    groups: list[list[NDArray[np.intp]]] = [[np.empty(0, int)] for _ in boxes]
    for number, positions in holders(coords, boxes, tensor.shape):
        if number is not None:
            groups[number].append(positions)
    for box, positions in zip(boxes, map(np.concatenate, groups), strict=True):
        in_tile = coords[:, positions].astype(np.int64) - np.array(box.starts)[:, None]
        weights = None if part.cell_weights is None else part.cell_weights[positions]
        yield box, _Stored(in_tile, part.values[positions], weights)


class _TileMaker:
    """A _TileMaker makes the tile of one box, with the values of a dense `block` or else with zeros."""

    def __init__(
        self,
        box: Box,
        mask: Mask | None,
        block: DensePart | None = None,
        scale: float = 1.0,
        left_out: Coords | None = None,
    ) -> None:
        """The cells that are `left_out` get no weight although the mask leaves them. They count from the corner."""
        self.box = box
        self._left_out = left_out
        self._mask = mask
        self._block = block
        self._scale = scale

    def __call__(self) -> Tile:
        box = self.box
        if self._block is None:
            values = np.zeros(box.lengths)
        else:
            cells = self._block.within(box)
            values = np.multiply(cells.values, self._scale, dtype=float, order="C")
            if cells.cell_weights is not None:  # which are 0 in hidden cells
                return Tile(box, values, np.array(cells.cell_weights, float, order="C"))
        if self._weight_bits is None:
            return Tile(box, values)
        return Tile(box, values, np.unpackbits(self._weight_bits, count=box.cells).astype(float).reshape(box.lengths))

    @cached_property
    def _weight_bits(self) -> NDArray[np.uint8] | None:
        """Return one bit for each cell that says whether it counts, or None if all do. Asking a mask is slow."""
        if not self._mask and self._left_out is None:
            return None
        starts = np.array(self.box.starts)[:, None]
        counts = np.ones(self.box.lengths, bool)
        if self._mask:
            coords = np.indices(self.box.lengths).reshape(len(self.box), -1) + starts
            counts &= ~self._mask.hides(coords).reshape(counts.shape)
        if self._left_out is not None:
            counts[tuple(self._left_out)] = False
        return None if counts.all() else np.packbits(counts)


class _FilledTileMaker(_TileMaker):
    """A _FilledTileMaker makes a tile of a sparse tensor, with its `stored` entries among the zeros."""

    def __init__(self, box: Box, mask: Mask | None, stored: _Stored) -> None:
        super().__init__(box, mask)
        self._positions = np.ravel_multi_index(tuple(stored.coords), box.lengths).astype(
            np.min_scalar_type(box.cells - 1)
        )
        self._values = stored.values
        self._weights = stored.weights

    def __call__(self) -> Tile:
        tile = super().__call__()
        tile.values.reshape(-1)[self._positions] = self._values
        if self._weights is None:
            return tile
        weights = np.array(tile.weights, order="C")
        weights.reshape(-1)[self._positions] = self._weights
        return Tile(tile.box, tile.values, weights)
