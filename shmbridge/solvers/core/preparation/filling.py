"""This module makes a dense copy of a small sparse tensor, for what only dense tensors can do."""

from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.marked import check_nan_applies
from shmbridge.tensor import Box, DensePart, Missing, Shape
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.missing import all_missing
from shmbridge.tensor.part import read_only

MOST_CELLS_TO_FILL = 1 << 24  # of a sparse tensor that is made dense, which every proc then holds whole for a moment
BYTES_TO_FILL = 16  # for a cell's value, its flag and any weight, each before and after it is summed over the procs


def check_fillable(shape: Shape, purpose: str) -> None:
    """Refuse a sparse tensor that is too large to fill in. The message begins with the `purpose`."""
    if Box.whole(shape).cells > MOST_CELLS_TO_FILL:
        raise InputError(
            f"{purpose} fills in a sparse tensor's zeros, so it takes up to {MOST_CELLS_TO_FILL:,} cells; "
            f"this one is {format_shape(shape)}"
        )


def as_dense(tensor: DistributedTensor, asked: Any, purpose: str) -> tuple[DistributedTensor, Any]:
    """Return the tensor as a dense one, and the setting `missing` that means for it what `asked` did. Collective.

    Each proc gets one slab of a sparse tensor. Its unlisted cells become zeros, or NaN if they are missing.
    `purpose` is as for `check_fillable`. The tensor's indices must have been checked.
    """
    if tensor.is_dense:
        return tensor, asked
    whole = Box.whole(tensor.shape)
    check_fillable(tensor.shape, purpose)
    team = tensor.team
    missing = all_missing(asked, tensor)
    check_nan_applies(missing, tensor)
    require_memory(team, BYTES_TO_FILL * (2 + tensor.has_weights) * whole.cells, "a dense copy of the tensor")
    own = np.zeros((2 + tensor.has_weights, *tensor.shape))  # one array, so that one sum serves all
    for run in tensor.runs():
        cells = tuple(run.coords.astype(np.int64) - run.base)
        own[0][cells] = run.values
        own[1][cells] = 1
        if run.weights is not None:
            own[2][cells] = run.weights
    values, listed, *weights = team.sum(own)
    if missing.unlisted:
        values = np.where(listed > 0, values, np.nan)
    box = whole.slab(team.proc, team.proc + 1, team.size)
    own_weights = np.where(listed > 0, weights[0], 1)[box.slices()].copy() if weights else None
    blocks = [DensePart(read_only(values[box.slices()].copy()), box, cell_weights=own_weights)] if box.cells else []
    dense = DistributedTensor(
        team,
        tensor.shape,
        whole.cells,
        [whole],
        shares=[],
        blocks=blocks,
        is_dense=True,
        has_weights=tensor.has_weights,
    )
    return dense, Missing(missing.cells, missing.boxes, nan=missing.unlisted)
