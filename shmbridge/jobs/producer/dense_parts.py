"""Cut a dense tensor, which is in memory or in a file, into the parts that each proc writes."""

from collections.abc import Sequence

import numpy as np

from shmbridge.bridge.parts import PartLayout
from shmbridge.errors import InputError
from shmbridge.jobs.producer.distribute import Boxes, box_numbers_by_proc, callers_boxes
from shmbridge.jobs.producer.weights import type_to_hold
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, DenseTensor, Stored
from shmbridge.tensor.boxes.box import checked_part_count


def dense_layout(x: DenseTensor, dtype: str) -> PartLayout:
    """Return the layout for the parts of `x`, in a fit whose precision is `dtype`."""
    value_type = type_to_hold(x.cell_weights, x.value_type(dtype))
    return PartLayout(np.int64, value_type, dense=x.order, has_weights=x.cell_weights is not None)


def own_boxes(x: DenseTensor, team: Team, parts: int | None, boxes: Boxes | None) -> list[Box]:
    """Return the boxes of `x` that this proc is to write. This is collective.

    Unless the caller gives `boxes`, the tensor is cut across its longest mode into equal slabs. There are `parts` of
    those, or else one for each proc.
    """
    with team.together():
        if team.size > 1 and not x.stored:
            raise InputError(
                "several procs publish a dense tensor from a .npy, NetCDF, HDF5 or Zarr file, "
                "or fill their own boxes with allocate"
            )
    whole = Box.whole(x.shape)
    slab_count = checked_part_count(team.size if parts is None else parts)
    if boxes is None:
        all_boxes = [whole.slab(number, number + 1, slab_count) for number in range(slab_count)]
    else:
        all_boxes = team.on_first(lambda: callers_boxes(boxes, x.shape, parts))
    if sum(box.cells for box in all_boxes) < whole.cells:  # No two boxes overlap, so counting their cells is enough.
        raise InputError(
            "the boxes of a dense tensor must cover it; allocate takes boxes that leave zeros between them"
        )
    own_numbers = box_numbers_by_proc(len(all_boxes), team)[team.proc]
    return [all_boxes[number] for number in own_numbers]


def fill(parts: Sequence[DensePart], x: DenseTensor, team: Team) -> None:
    """Copy each part's box of `x` into that part. This is collective."""
    if x.stored:
        read_into(parts, x.stored, team)
    else:
        for part in parts:
            part.values[...] = x.array[part.box.slices()]
    fill_weights(parts, x)


def fill_weights(parts: Sequence[DensePart], x: DenseTensor) -> None:
    """Copy each part's box of any cell weights of `x` into that part."""
    if x.cell_weights is None:
        return
    for part in parts:
        assert part.cell_weights is not None
        part.cell_weights[...] = x.cell_weights[part.box.slices()]


def read_into(parts: Sequence[DensePart], stored: Stored, team: Team) -> None:
    """Read each part's box from the file `stored` into that part.

    Every read is collective, so a proc that has fewer parts than another goes on reading empty ones.
    """
    mode_count = len(stored.shape)
    empty_part = DensePart(np.empty([0] * mode_count), Box([(0, 0)] * mode_count))
    most_parts = max(team.gather_all(len(parts)))
    for number in range(most_parts):
        team.read_part(stored, parts[number] if number < len(parts) else empty_part)
