"""Moving a dense tensor's blocks between procs, so that each holds one slab."""

from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Shape


def in_slabs(team: Team, blocks: Sequence[DensePart], shape: Shape, mode: int) -> list[DensePart]:
    """This proc's equal slab along `mode`, as a private copy, unless it is empty. Cells in no block are zero."""
    slabs = [Box.whole(shape).slab(proc, proc + 1, team.size, mode) for proc in range(team.size)]
    own = slabs[team.proc]
    require_memory(team, 8 * own.cells * (1 if team.size == 1 else 3), "moving the tensor into slabs")
    sent = [[block.within(box) for block in blocks if (box := block.box.meet(slab)).cells] for slab in slabs]
    dtypes = team.gather_all(np.result_type(np.float32, *(block.values for block in blocks)))
    values = np.zeros(own.lengths, np.result_type(*dtypes))
    for pieces in team.swap({proc: some for proc, some in enumerate(sent) if some}).values():
        for piece in pieces:
            values[piece.box.slices(own.starts)] = piece.values
    return [DensePart(values, own)] if own.cells else []
