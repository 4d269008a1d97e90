"""From a dense tensor, in memory or in a file, to the parts that each proc writes."""

from collections.abc import Sequence

import numpy as np

from shmbridge.errors import InputError
from shmbridge.jobs.producer.distribute import Boxes, callers_boxes
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, DenseTensor, Stored
from shmbridge.tensor.boxes.box import checked_part_count


def own_boxes(x: DenseTensor, team: Team, parts: int | None, boxes: Boxes | None) -> list[Box]:
    """By default, equal slabs along the longest mode."""
    with team.together():
        if team.size > 1 and not x.stored:
            raise InputError(
                "several procs publish a dense tensor from a .npy, NetCDF, HDF5 or Zarr file, "
                "or fill their own boxes with allocate"
            )
    whole, count = Box.whole(x.shape), checked_part_count(team.size if parts is None else parts)
    if boxes is None:
        chosen = [whole.slab(number, number + 1, count) for number in range(count)]
    else:
        chosen = team.on_first(lambda: callers_boxes(boxes, x.shape, parts))
    if sum(box.cells for box in chosen) < whole.cells:
        raise InputError(
            "the boxes of a dense tensor must cover it; allocate takes boxes that leave zeros between them"
        )
    return [chosen[number] for number in np.array_split(np.arange(len(chosen)), team.size)[team.proc]]


def fill(parts: Sequence[DensePart], x: DenseTensor, team: Team) -> None:
    if x.stored:
        read_into(parts, x.stored, team)
    else:
        for part in parts:
            part.values[...] = x.array[part.box.slices()]


def read_into(parts: Sequence[DensePart], stored: Stored, team: Team) -> None:
    """Collective, so a proc with fewer parts than another goes on with empty ones."""
    nothing = DensePart(np.empty([0] * len(stored.shape)), Box([(0, 0)] * len(stored.shape)))
    for number in range(max(team.gather_all(len(parts)))):
        team.read_part(stored, parts[number] if number < len(parts) else nothing)
