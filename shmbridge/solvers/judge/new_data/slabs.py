"""This module cuts a tensor into slabs of one mode's slices, so that few rows' systems are held at once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.tensor import Box, Coords
from shmbridge.tensor.sorting import sorting_order

SLAB_CELLS = 1 << 19  # that are visited in one slab, unless a single slice has more
SYSTEM_ENTRIES = 1 << 22  # in the R x R matrices of one slab's rows


def slab_spans(cells_by_slice: Coords, rank: int) -> Iterator[range]:
    """Yield the slices of each slab, given how many cells are visited in each slice."""
    most_slices = max(SYSTEM_ENTRIES // rank**2, 1)
    cells_before = np.append(0, cells_by_slice.cumsum())
    start = 0
    while start < cells_by_slice.size:
        stop = cells_before.searchsorted(cells_before[start] + SLAB_CELLS, "right") - 1
        stop = int(np.clip(stop, start + 1, start + most_slices))
        yield range(start, stop)
        start = stop


class Slabs:
    """Slabs are cut from a tensor that one proc holds whole. Each is that tensor as seen by a proc with one slab."""

    def __init__(self, tensor: DistributedTensor, mode: int) -> None:
        self._tensor = tensor
        self._mode = mode
        length = tensor.shape[mode]
        if tensor.is_dense:
            self.stored_by_slice = np.full(length, Box.whole(tensor.shape).cells // length)
            return
        (share,) = tensor.shares
        self._part = share.part
        indices = share.part.coords[mode]
        self.stored_by_slice = np.bincount(indices, minlength=length)
        is_in_order = share.part.sorted_by is not None and share.part.sorted_by[0] == mode
        self._by_slice = None if is_in_order else sorting_order([indices], (length,))
        self._stored_before = np.append(0, self.stored_by_slice.cumsum())

    def __getitem__(self, slices: range) -> DistributedTensor:
        tensor = self._tensor
        if len(slices) == tensor.shape[self._mode]:
            return tensor
        box = Box.whole(tensor.shape).with_range(self._mode, slices.start, slices.stop)
        if tensor.is_dense:
            return replace(tensor, blocks=[block.within(box) for block in tensor.blocks])
        start = int(self._stored_before[slices.start])
        stop = int(self._stored_before[slices.stop])
        if self._by_slice is None:
            part = replace(self._part.entries(start, stop), box=box)
        else:
            part = replace(self._part.copy_of(self._by_slice[start:stop]), box=box, sorted_by=None)
        return replace(tensor, shares=[Share(part, (0, part.nnz), box)])
