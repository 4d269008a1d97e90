"""Who holds which nonzeros, and who answers for which cells."""

import logging
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, DenseTensor, Mask, Part, Shape, Tensor
from shmbridge.tensor.boxes.box import hull
from shmbridge.tensor.boxes.tiling import gaps
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.models.fitted import Scale
from shmbridge.tensor.part import Run, runs_of

log = logging.getLogger(__name__)

UNEVEN = 0.7  # a balance that is worth a warning
SLACK = 0.15  # of a fair load: the imbalance accepted to keep a part whole


class Portion(NamedTuple):
    """A range of one part's entries. The procs that share a part take one `slab` of its box each."""

    part: int
    entries: tuple[int, int]
    slab: int
    slabs: int


@dataclass(frozen=True)
class Share:
    """This proc computes with `entries` of the part, and answers for the zeros and duplicates in `cells` (0-based)."""

    part: Part
    entries: tuple[int, int]
    cells: Box

    @property
    def nnz(self) -> int:
        return self.entries[1] - self.entries[0]

    @property
    def nbytes(self) -> int:
        return self.nnz * (len(self.cells) * self.part.coords.itemsize + self.part.values.itemsize)

    @property
    def box(self) -> Box:
        return self.part.box.shifted(-self.part.base)

    @classmethod
    def of(cls, part: Part, portion: Portion) -> "Share":
        cells = part.box.shifted(-part.base).slab(portion.slab, portion.slab + 1, portion.slabs)
        return cls(part, portion.entries, cells)


class RankGroups(NamedTuple):
    """Into how many runs the factors' columns are cut, and which run each proc multiplies by."""

    pieces: int = 1
    of_procs: Sequence[int] = ()

    def of(self, proc: int) -> int:
        return self.of_procs[proc] if self.of_procs else 0


@dataclass(frozen=True)
class DistributedTensor:
    team: Team
    shape: Shape
    nnz: int
    boxes: Sequence[Box]  # of every part, 0-based
    shares: Sequence[Share]  # this proc's
    blocks: Sequence[DensePart] = ()  # this proc's, 0-based and not empty, if the tensor `is_dense`
    is_dense: bool = False
    own_missing: OwnMissing = field(default_factory=OwnMissing)  # the whole tensor's
    mask: Mask | None = None  # if set, the shares and `nnz` leave out what it hides
    observed: int | None = None  # how many cells it leaves
    groups: RankGroups = field(default_factory=RankGroups)
    copies: Sequence[Share] = ()  # of the other rank groups' shares, which only a product walks
    keeps_empty_rows: bool = False  # since a constraint can give an empty slice a row that is not zero
    scale: Scale | None = None  # by which the slices of a mode have been divided

    @classmethod
    def alone(cls, tensor: Tensor, dtype: str = "float64") -> "DistributedTensor":
        if isinstance(tensor, DenseTensor):
            block = tensor.as_part(dtype)
            return cls(Team(), tensor.shape, block.nnz, [block.box], [], [block], True)
        part = tensor.as_part()
        shares = [Share(part, (0, part.nnz), part.box)]
        return cls(Team(), tensor.shape, tensor.nnz, [part.box], shares, own_missing=tensor.own_missing)

    @property
    def own_boxes(self) -> list[Box]:
        return [*(share.box for share in self.shares), *(block.box for block in self.blocks)]

    @property
    def walked(self) -> list[Share]:
        return [share for share in (*self.shares, *self.copies) if share.nnz]

    @property
    def occupied(self) -> Box:
        """Around the boxes in which this proc has nonzeros."""
        return hull([each.box for some in (self.walked, self.blocks) for each in some], len(self.shape))

    @property
    def cells(self) -> int:
        """Those that count in a fit."""
        return Box.whole(self.shape).cells if self.observed is None else self.observed

    @property
    def zeros(self) -> int:
        """The cells that count, and are not stored."""
        return self.cells - self.nnz

    @property
    def has_missing(self) -> bool:
        return bool(self.mask and self.mask.has_missing)

    @property
    def needs_every_row(self) -> bool:
        """Otherwise an empty slice's row is zero."""
        return self.has_missing or self.keeps_empty_rows

    def runs(self) -> list[Run]:
        """This proc's entries."""
        sparse = [run for share in self.shares for run in runs_of(share.part, share.entries)]
        return sparse + [run for block in self.blocks for run in runs_of(block)]

    def count_nonzeros(self) -> int:
        """Collective. `nnz` also counts the zeros that are stored."""
        return sum(self.team.gather_all(sum(int(np.count_nonzero(run.values)) for run in self.runs())))

    def reach(self) -> Box:
        """The rows that a `Workspace` needs."""
        if not self.needs_every_row:
            return self.occupied
        return hull([*self.own_boxes, *self.own_gaps()], len(self.shape))

    def own_gaps(self) -> list[Box]:
        """This proc's share of the cells outside every box. Each gap goes where it adds the fewest factor rows."""
        hulls = np.array(self.team.gather_all(hull(self.own_boxes, len(self.shape))))
        own = []
        for gap in gaps(self.boxes, self.shape):
            empty = hulls[:, :1, :1] == hulls[:, :1, 1:]
            grown = np.stack([np.minimum(hulls[..., 0], gap.starts), np.maximum(hulls[..., 1], gap.stops)], axis=-1)
            grown = np.where(empty, np.array(gap), grown)
            proc = np.argmin((np.diff(grown) - np.diff(hulls)).sum(axis=(1, 2), dtype=float))
            hulls[proc] = grown[proc]
            if proc == self.team.proc:
                own.append(gap)
        return own


def share_out(counts: Sequence[int], procs: int) -> list[list[Portion]]:
    """Give each proc an equal run of the parts' nonzeros: several parts to a proc, or one part between procs."""
    edges = [0, *accumulate(counts)]
    cuts = [_snapped(edges[-1] * proc // procs, edges, SLACK * edges[-1] / procs) for proc in range(procs + 1)]
    portions: list[list[Portion]] = [[] for _ in range(procs)]
    for part, count in enumerate(counts):
        start, stop = edges[part], edges[part + 1]
        first = min(bisect_right(cuts, start), procs) - 1
        holders = [proc for proc in range(first, bisect_left(cuts, stop)) if cuts[proc] < cuts[proc + 1]] or [first]
        for slab, proc in enumerate(holders):
            entries = max(cuts[proc] - start, 0), min(cuts[proc + 1] - start, count)
            portions[proc].append(Portion(part, entries, slab, len(holders)))
    return portions


def _snapped(cut: int, edges: list[int], slack: float) -> int:
    after = bisect_left(edges, cut)
    nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - cut))
    return nearest if abs(nearest - cut) <= slack else cut


def balance_of(tensor: DistributedTensor) -> float:
    """The mean proc's entries over the busiest one's. It warns if some hosts have far fewer than others. Collective."""
    own = sum(share.nnz for share in tensor.shares) + sum(block.nnz for block in tensor.blocks)
    hosts, counts = zip(*tensor.team.gather_all((os.uname().nodename, own)), strict=True)
    balance = sum(counts) / len(counts) / max(counts) if any(counts) else 1.0
    if balance < UNEVEN and len(set(hosts)) > 1 and tensor.team.proc == 0:
        idle = set(hosts) - {host for host, count in zip(hosts, counts, strict=True) if count}
        log.warning(
            "the procs are only %.0f%% busy, since each takes only its own node's parts%s; "
            "publish from every node, in proportion to its consumer procs",
            100 * balance,
            f", and {len(idle)} of {len(set(hosts))} nodes have none" * bool(idle),
        )
    return float(balance)
