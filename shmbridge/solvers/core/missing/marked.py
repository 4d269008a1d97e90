"""A distributed tensor's unknown cells: those that are marked, and those where it holds NaN."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Missing
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.missing import Marked
from shmbridge.tensor.part import runs_of
from shmbridge.tensor.sparse import index_dtype


def marked_in(tensor: DistributedTensor, missing: Missing) -> Marked:
    if missing.nan and not tensor.is_dense:
        raise InputError("missing nan applies to dense tensors; in a sparse one, leave those entries out and mark them")
    with tensor.team.together():
        marked = _MarkedAndNan(missing, tensor) if missing.nan else Marked(missing, tensor.shape)
    if isinstance(marked, _MarkedAndNan):
        marked.list_own_cells()
    return marked


class _MarkedAndNan(Marked):
    """A proc knows only the NaN in its own blocks, and looks them up in place. `count` is of the whole tensor."""

    def __init__(self, missing: Missing, tensor: DistributedTensor) -> None:
        super().__init__(missing, tensor.shape)
        self._tensor = tensor

    def list_own_cells(self) -> None:
        tensor, count = self._tensor, 0
        most = sum(int(np.count_nonzero(np.isnan(run.values))) for run in tensor.runs())
        dtype = np.dtype(np.uint16 if max(tensor.shape) < 2**16 else index_dtype(tensor.shape))
        require_memory(tensor.team, most * len(tensor.shape) * dtype.itemsize, "a list of the cells that hold NaN")
        listed = np.empty((len(tensor.shape), most), dtype)
        for block in tensor.blocks:
            for run in runs_of(block):
                cells = block.coords_at(run.start + np.flatnonzero(np.isnan(run.values)))
                cells = cells.compress(~super().contains(cells), axis=1)
                listed[:, count : count + cells.shape[1]] = cells
                count += cells.shape[1]
        self.own_cells = np.ascontiguousarray(listed[:, :count])
        self.count += sum(tensor.team.gather_all(count))

    def contains(self, coords: NDArray[Any]) -> NDArray[np.bool_]:
        inside, blocks = super().contains(coords), self._tensor.blocks
        for number, positions in holders(coords, self._tensor.own_boxes, self._tensor.shape):
            if number is not None:
                inside[positions] |= np.isnan(blocks[number].values_at(coords.take(positions, axis=1)))
        return inside
