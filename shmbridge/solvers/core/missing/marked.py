"""This module finds a distributed tensor's missing cells: those that are marked, hold NaN or have no weight."""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Missing, Shape
from shmbridge.tensor.boxes.ranges import Ranges, are_inside, as_ranges
from shmbridge.tensor.boxes.tiling import holders
from shmbridge.tensor.missing import Marked
from shmbridge.tensor.part import Run, runs_of
from shmbridge.tensor.sparse import index_dtype


def marked_in(tensor: DistributedTensor, missing: Missing) -> Marked:
    """Return the cells that `missing` marks or asks for by their NaN, and those whose weight is 0. Collective."""
    check_nan_applies(missing, tensor)
    team = tensor.team
    has_weightless = tensor.has_weights and team.any(any(_are_weightless(run).any() for run in tensor.runs()))
    if tensor.is_dense and (missing.nan or has_weightless):
        with team.together():
            in_place = _MarkedInPlace(missing, tensor)
        in_place.find_own_cells()  # this communicates, so it must wait until no proc has failed above
        return in_place
    if has_weightless:
        missing = _with_weightless_entries(missing, tensor)
    with team.together():
        return Marked(missing, tensor.shape)


def check_nan_applies(missing: Missing, tensor: DistributedTensor) -> None:
    if missing.nan and not tensor.is_dense:
        raise InputError(
            "`missing='nan'` applies to dense tensors; `missing='unlisted'` takes the cells that a sparse tensor or a "
            "table does not list as unknown"
        )


def _are_weightless(run: Run) -> NDArray[np.bool_]:
    return np.zeros(run.stop - run.start, bool) if run.weights is None else np.asarray(run.weights == 0)


def _with_weightless_entries(missing: Missing, tensor: DistributedTensor) -> Missing:
    """Return `missing` with the cells of all procs' sparse entries whose weight is 0. Collective."""
    own = [run.coords[:, _are_weightless(run)].astype(np.int64) - run.base for run in tensor.runs()]
    of_all_procs = chain.from_iterable(tensor.team.gather_all(own))
    return Missing(np.hstack([missing.cells.reshape(len(tensor.shape), -1), *of_all_procs]), missing.boxes)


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


class _MarkedInPlace(Marked):
    """A _MarkedInPlace is the marked cells of a dense tensor, together with those that a NaN or a weight of 0 hides.

    A proc knows the latter only in its own blocks, and looks them up in place. `count` is that of the whole tensor.
    """

    def __init__(self, missing: Missing, tensor: DistributedTensor) -> None:
        super().__init__(missing, tensor.shape)
        self._tensor = tensor
        self._hides_nan = missing.nan

    def find_own_cells(self) -> None:
        """List this proc's cells that are hidden but not marked in `own_cells`, and count all procs'. Collective."""
        tensor = self._tensor
        order = len(tensor.shape)
        most = sum(int(np.count_nonzero(self._hides(run.values, run.weights))) for run in tensor.runs())
        dtype = compact_index_dtype(tensor.shape)
        require_memory(tensor.team, most * order * dtype.itemsize, "a list of the missing cells")
        listed = np.empty((order, most), dtype)
        count = 0
        for block in tensor.blocks:
            for run in runs_of(block):
                cells = block.coords_at(run.start + np.flatnonzero(self._hides(run.values, run.weights)))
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
                block = tensor.blocks[block_number]
                inside = tuple(coords.take(positions, axis=1) - np.array(block.box.starts)[:, None])
                weights = None if block.cell_weights is None else block.cell_weights[inside]
                is_missing[positions] |= self._hides(block.values[inside], weights)
        return is_missing

    def _hides(self, values: NDArray[Any], weights: NDArray[Any] | None) -> NDArray[np.bool_]:
        is_hidden = np.isnan(values) if self._hides_nan else np.zeros(values.shape, bool)
        return is_hidden if weights is None else is_hidden | (weights == 0)


def compact_index_dtype(shape: Shape) -> np.dtype[Any]:
    """Return the type in which a long list of a dense tensor's cells is kept."""
    return np.dtype(np.uint16 if max(shape) < 2**16 else index_dtype(shape))
