"""Check one proc's parts of a step, add them up, and express them in the stream's factor rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.block import Block
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.regions import duplicate_error
from shmbridge.solvers.core.survey import tally
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.tensor import DensePart, Part
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.sorting import sorting_order, steps_between

ByMode = list[Indices]  # one array of indices, or of factor rows, for each mode of a step


class IndexedPart(NamedTuple):
    """An IndexedPart is a part of a step, together with the indices that it uses."""

    part: Part | DensePart
    indices: ByMode  # sorted, without repeats, and from 0
    positions: ByMode  # of each entry's index among the `indices`. A dense part has none

    @classmethod
    def of(cls, part: Part | DensePart) -> "IndexedPart":
        if isinstance(part, DensePart):
            return cls(part, [np.arange(*span) for span in part.box], [])
        indices, positions = zip(*(np.unique(each, return_inverse=True) for each in part.coords), strict=True)
        return cls(part, [each.astype(np.int64) - part.base for each in indices], list(positions))


class LocalStep:
    """A LocalStep is the parts of one step that this proc holds. Making one checks the step, and is collective."""

    def __init__(self, tensor: DistributedTensor, loss: Loss, threads: Threads) -> None:
        self.tensor = tensor
        self._loss = loss
        self._threads = threads
        team = tensor.team
        with team.together():
            for share in tensor.shares:
                first_entry, _ = share.entries
                if share.nnz and first_entry == 0:  # procs may split a part, and one of them checks all of it
                    _check_indices(share.part)
            self._tally = tally(tensor, loss, 1.0, threads, hints=False)
        self.largest = max(team.gather_all(self._tally.largest))  # magnitude, on any proc
        self.unscaled_totals = Totals(0.0, *team.sum(self._tally.sums).tolist())
        self.parts = [IndexedPart.of(share.part.entries(*share.entries)) for share in tensor.shares]
        self.parts += map(IndexedPart.of, tensor.blocks)

    def totals(self, scale: float) -> Totals:
        """Return the totals of the whole step's values times `scale`, with no count of cells. This is collective."""
        own = self._tally if scale == 1 else tally(self.tensor, self._loss, scale, self._threads, hints=False)
        x_log_x = 0.0
        form = self._loss.closed_form
        if form and self._loss.is_one_of("poisson"):  # whose least value is x - x log x
            for run in self.tensor.runs():
                values = run.values.astype(float, copy=False)
                x_log_x += (values - form.least(values, ZERO_GUARD)).sum()
        return Totals(0.0, *self.tensor.team.sum(np.append(own.sums, x_log_x)).tolist())

    def cells(self, rows: Sequence[ByMode], scale: float, as_lists: bool) -> list[CellList | Block]:
        """Return each part's cells, with their values times `scale`, as step 0 of the stream's model.

        `rows` has the factor rows of each part's `indices`. A dense part is used in place if each of its rows equals
        its index, unless `as_lists` is set. Otherwise its nonzeros are listed.
        """
        cells: list[CellList | Block] = []
        for (part, indices, positions), own_rows in zip(self.parts, rows, strict=True):
            values = part.values
            if isinstance(part, DensePart):
                if not as_lists and len(indices) > 1 and all(map(np.array_equal, own_rows, indices)):
                    cells.append(Block(part, scale, self._threads))
                    continue
                positions = list(np.nonzero(values))
                values = values[*positions]
            coords = np.stack([np.zeros(values.size, np.int64), *map(np.take, own_rows, positions)], axis=1)
            cells.append(CellList(coords, np.multiply(values, scale, dtype=float)))
        return cells


def _check_indices(part: Part) -> None:
    """Refuse a part that has a cell outside its box, or lists a cell twice."""
    for indices, (start, stop) in zip(part.coords, part.box, strict=True):
        for position in int(indices.argmin()), int(indices.argmax()):
            if not start <= int(indices[position]) < stop:
                raise InputError(f"expected coordinates inside the box {part.box}, found {part.coordinate(position)}")
    if steps_between(part.coords).min(initial=1) > 0:  # then the cells ascend strictly, so none is repeated
        return
    order = sorting_order(part.coords.astype(np.int64) - np.array(part.box.starts)[:, None], part.box.lengths)
    gaps = steps_between(part.coords[:, order])
    if not gaps.all():
        raise duplicate_error(part, int(order[np.abs(gaps).argmin()]))
