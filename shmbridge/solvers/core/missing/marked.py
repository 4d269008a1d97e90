"""This module finds a distributed tensor's missing cells: those that are marked as such, and those that hold NaN."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Missing
from shmbridge.tensor.boxes.ranges import Ranges, are_inside, as_ranges
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.missing import Marked
from shmbridge.tensor.part import runs_of
from shmbridge.tensor.sparse import index_dtype


def marked_in(tensor: DistributedTensor, missing: Missing) -> Marked:
    """Return the cells that `missing` marks, together with those that hold NaN if it asks for that. Collective."""
    if missing.nan and not tensor.is_dense:
        raise InputError("missing nan applies to dense tensors; in a sparse one, leave those entries out and mark them")
    with tensor.team.together():
        marked = _MarkedAndNan(missing, tensor) if missing.nan else Marked(missing, tensor.shape)
    if isinstance(marked, _MarkedAndNan):
        marked.find_nan_cells()  # this communicates, so it must wait until no proc has failed above
    return marked


class WithMoreBoxes(Marked):
    """A WithMoreBoxes is the cells that are `marked` in a tensor, and some boxes besides. Making it is collective."""

    def __init__(self, marked: Marked, boxes: Ranges, tensor: DistributedTensor) -> None:
        all_boxes = np.concatenate([as_ranges(marked.boxes, len(tensor.shape)), boxes])
        super().__init__(Missing(marked.cells, all_boxes), tensor.shape)
        self._marked = marked
        self._more_boxes = boxes
        self.own_cells = marked.own_cells.compress(~super().contains(marked.own_cells), axis=1)
        self.count += sum(tensor.team.gather_all(self.own_cells.shape[1]))

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        return are_inside(self._more_boxes, coords) | self._marked.contains(coords)


class _MarkedAndNan(Marked):
    """A _MarkedAndNan is the marked cells of a dense tensor, together with those that hold NaN.

    A proc knows only the NaN in its own blocks, and looks them up in place. `count` is that of the whole tensor.
    """

    def __init__(self, missing: Missing, tensor: DistributedTensor) -> None:
        super().__init__(missing, tensor.shape)
        self._tensor = tensor

    def find_nan_cells(self) -> None:
        """List this proc's cells that hold NaN and are not marked in `own_cells`, and count all procs'. Collective."""
        tensor = self._tensor
        order = len(tensor.shape)
        nan_count = sum(int(np.count_nonzero(np.isnan(run.values))) for run in tensor.runs())
        dtype = np.dtype(np.uint16 if max(tensor.shape) < 2**16 else index_dtype(tensor.shape))
        require_memory(tensor.team, nan_count * order * dtype.itemsize, "a list of the cells that hold NaN")
        listed = np.empty((order, nan_count), dtype)
        count = 0
        for block in tensor.blocks:
            for run in runs_of(block):
                cells = block.coords_at(run.start + np.flatnonzero(np.isnan(run.values)))
                cells = cells.compress(~super().contains(cells), axis=1)
                listed[:, count : count + cells.shape[1]] = cells
                count += cells.shape[1]
        self.own_cells = np.ascontiguousarray(listed[:, :count])
        self.count += sum(tensor.team.gather_all(count))

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        tensor = self._tensor
        is_missing = super().contains(coords)
        for block_number, positions in holders(coords, tensor.own_boxes, tensor.shape):
            if block_number is not None:
                values = tensor.blocks[block_number].values_at(coords.take(positions, axis=1))
                is_missing[positions] |= np.isnan(values)
        return is_missing
