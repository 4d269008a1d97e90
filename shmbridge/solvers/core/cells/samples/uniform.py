"""Draw a uniform, weighted sample of a tensor's cells, for a loss whose sum over the zeros has no closed form."""

import math
from collections.abc import Sequence

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.block import Block
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.drawing import CellHash, every_cell, is_among
from shmbridge.tensor import Coords

# How many cells are drawn beside the listed ones. The second number keeps a nearly empty step from being all noise.
ZEROS_PER_ENTRY = 4
LEAST_ZEROS = 256


def uniform_sample(
    parts: Sequence[CellList | Block],
    shape: Sequence[int],
    limit: int,
    with_zeros: bool,
    team: Team,
    random: np.random.Generator,
) -> CellList:
    """Return weighted cells that stand for all cells of a tensor of this `shape`, of which this proc has `parts`.

    The sample has about `limit` of the listed cells at most. If `with_zeros` is set, it also has some of all the
    others, which are zeros or lie in dense blocks. This is collective, and only proc 0 gets the whole sample.
    Given `random` in the same state on every proc, the sample does not depend on how the cells are shared out.
    """
    hash_of = CellHash(len(shape), random)
    lists = [part for part in parts if isinstance(part, CellList)]
    blocks = [part for part in parts if isinstance(part, Block)]
    hashes = [hash_of(cells.coords) for cells in lists]
    is_dense = any(team.gather_all(bool(blocks)))
    entries = sum(team.gather_all(sum(cells.values.size for cells in lists)))

    count = limit if is_dense else min(max(ZEROS_PER_ENTRY * entries, LEAST_ZEROS), limit)
    drawn = _uniform_cells(shape, count if with_zeros else 0, random)
    drawn_hashes = hash_of(drawn)
    values, times_listed = found = np.zeros((2, len(drawn)))
    for block in blocks:
        values += block.values_at(drawn)
    for own_hashes in hashes:
        times_listed += is_among(drawn_hashes, np.sort(own_hashes))
    values, times_listed = team.sum(found)
    is_unlisted = times_listed == 0
    weight = (math.prod(shape) - entries) / max(int(is_unlisted.sum()), 1)
    unlisted = CellList(drawn[is_unlisted], values[is_unlisted], weight)

    # A listed cell is kept if the top 53 bits of its hash, as a fraction, are under the share to be kept.
    share = min(limit / max(entries, 1), 1)
    kept = []
    for cells, own_hashes in zip(lists, hashes, strict=True):
        is_kept = own_hashes >> 11 < share * 2**53
        kept.append(CellList(cells.coords[is_kept], cells.values[is_kept], 1 / share))
    return CellList.joined([unlisted, *(cells for of_proc in team.gather(kept) for cells in of_proc)])


def _uniform_cells(shape: Sequence[int], count: int, random: np.random.Generator) -> Coords:
    """Return `count` cells drawn with replacement, or every cell if there are at most twice as many."""
    if math.prod(shape) <= 2 * count:
        return every_cell(shape)
    return random.integers(shape, size=(count, len(shape)))
