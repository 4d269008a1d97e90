"""Cut a proc's cells into batches that fit the processor's cache. Each batch is made only when it is needed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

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
    makers: list[BatchMaker] = []
    for region in regions:
        own = [_TileMaker(box, tensor.mask) for box in tiles(region.box, TILE_CELLS)]
        if own and region.share and region.share.part.nnz:
            coords = region.share.part.coords.astype(np.int64) - region.share.part.base
            for number, positions in holders(coords, [maker.box for maker in own], tensor.shape):
                if number is not None:
                    own[number].left_out.append(coords[:, positions])
        makers += own
    return makers


class _TileMaker:
    """A _TileMaker makes the tile of one box, with the values of a dense `block` or else with zeros."""

    def __init__(self, box: Box, mask: Mask | None, block: DensePart | None = None, scale: float = 1.0) -> None:
        self.box = box
        self.left_out: list[Coords] = []  # cells that get no weight although the mask leaves them, as modes x cells
        self._mask = mask
        self._block = block
        self._scale = scale

    def __call__(self) -> Tile:
        box = self.box
        if self._block is None:
            values = np.zeros(box.lengths)
        else:
            values = np.multiply(self._block.within(box).values, self._scale, dtype=float, order="C")
        if self._weight_bits is None:
            return Tile(box, values)
        return Tile(box, values, np.unpackbits(self._weight_bits, count=box.cells).astype(float).reshape(box.lengths))

    @cached_property
    def _weight_bits(self) -> NDArray[np.uint8] | None:
        """Return one bit for each cell that says whether it counts, or None if all do. Asking a mask is slow."""
        if not (self._mask or self.left_out):
            return None
        starts = np.array(self.box.starts)[:, None]
        counts = np.ones(self.box.lengths, bool)
        if self._mask:
            coords = np.indices(self.box.lengths).reshape(len(self.box), -1) + starts
            counts &= ~self._mask.hides(coords).reshape(counts.shape)
        for coords in self.left_out:
            counts[tuple(coords - starts)] = False
        return None if counts.all() else np.packbits(counts)
