"""Share a tensor out among procs: say which nonzeros each computes with, and for which cells it is responsible."""

import logging
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, DenseTensor, Mask, Part, Shape, Tensor
from shmbridge.tensor.boxes.box import hull
from shmbridge.tensor.boxes.tiling import gaps
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.models.fitted import Scale
from shmbridge.tensor.part import Run, runs_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_POOR_BALANCE = 0.7  # below this ratio of the mean load to the largest, enough time is lost to be worth a warning
_SLACK = 0.15  # a cut between two procs may move by this fraction of a fair load, to keep a part whole


class Portion(NamedTuple):
    """A Portion says which of one part's entries a proc takes. The procs that share a part also divide its box."""

    part: int  # its number
    entries: tuple[int, int]  # a half-open range of positions in the part
    slab: int  # which slab of the box this proc takes
    slabs: int  # into how many the box is cut: one for each proc that shares the part


@dataclass(frozen=True)
class Share:
    """A Share is one proc's piece of a sparse `part`.

    The proc computes with the half-open range of `entries`. It is also responsible for the 0-based box of `cells`: it
    counts the zeros there, and checks for duplicates. The entries need not lie in that box.
    """

    part: Part
    entries: tuple[int, int]
    cells: Box

    @property
    def nnz(self) -> int:
        return self.entries[1] - self.entries[0]

    @property
    def nbytes(self) -> int:
        """Return the bytes that the coordinates, the values and any weights of the share's entries take."""
        part = self.part
        weight_bytes = 0 if part.cell_weights is None else part.cell_weights.itemsize
        return self.nnz * (len(self.cells) * part.coords.itemsize + part.values.itemsize + weight_bytes)

    @property
    def box(self) -> Box:
        """Return the box of the whole part, counted from 0."""
        return self.part.box.shifted(-self.part.base)

    @classmethod
    def of(cls, part: Part, portion: Portion) -> "Share":
        """Return the share of `part` that `portion` describes."""
        cells = part.box.shifted(-part.base).slab(portion.slab, portion.slab + 1, portion.slabs)
        return cls(part, portion.entries, cells)


class RankGroups(NamedTuple):
    """A RankGroups says how the factors' columns are divided among the procs, as `rank_groups.py` describes."""

    column_runs: int = 1  # into how many runs the columns are cut
    of_procs: Sequence[int] = ()  # which run each proc multiplies by; empty if there is only one

    def of(self, proc: int) -> int:
        """Return the number of the run of columns by which `proc` multiplies."""
        return self.of_procs[proc] if self.of_procs else 0


@dataclass(frozen=True)
class DistributedTensor:
    """A DistributedTensor is one proc's view of a tensor that a team holds: facts of the whole, and its own entries."""

    team: Team
    shape: Shape
    nnz: int  # the stored entries of all procs
    boxes: Sequence[Box]  # the 0-based boxes of all parts
    shares: Sequence[Share]  # this proc's entries, if the tensor is sparse
    blocks: Sequence[DensePart] = ()  # this proc's entries, 0-based and not empty, if the tensor is dense
    is_dense: bool = False
    own_missing: OwnMissing = field(default_factory=OwnMissing)  # what the whole tensor says of its missing cells
    mask: Mask | None = None  # if set, the shares and `nnz` leave out what it hides
    observed: int | None = None  # how many cells the mask leaves
    groups: RankGroups = field(default_factory=RankGroups)
    copies: Sequence[Share] = ()  # the shares of this proc's partners in other rank groups, which only an MTTKRP uses
    keeps_empty_rows: bool = False  # set if a constraint can give an empty slice a row that is not zero
    scale: Scale | None = None  # the sizes by which the slices of a mode have been divided
    has_weights: bool = False  # whether the parts of all procs have `cell_weights`
    sum_of_weights: float | None = None  # of all procs' entries, once those that are hidden have lost theirs
    _remembered: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def alone(cls, tensor: Tensor, dtype: str = "float64") -> "DistributedTensor":
        """Return a tensor that this process holds alone. A dense tensor of integers is converted to `dtype`."""
        of_one_proc = partial(cls, Team(), tensor.shape, has_weights=tensor.cell_weights is not None)
        if isinstance(tensor, DenseTensor):
            block = tensor.as_part(dtype)
            return of_one_proc(block.nnz, [block.box], shares=[], blocks=[block], is_dense=True)
        part = tensor.as_part()
        shares = [Share(part, (0, part.nnz), part.box)]
        return of_one_proc(tensor.nnz, [part.box], shares, own_missing=tensor.own_missing)

    @property
    def own_boxes(self) -> list[Box]:
        """Return the boxes of the parts in which this proc has shares, and those of its blocks."""
        return [share.box for share in self.shares] + [block.box for block in self.blocks]

    @property
    def mttkrp_shares(self) -> list[Share]:
        """Return the shares that this proc passes over in an MTTKRP: its own and its copies, unless they are empty."""
        return [share for share in (*self.shares, *self.copies) if share.nnz]

    @property
    def occupied(self) -> Box:
        """Return the smallest box around the parts in which this proc has entries."""
        boxes = [share.box for share in self.mttkrp_shares] + [block.box for block in self.blocks]
        return hull(boxes, len(self.shape))

    @cached_property
    def cells(self) -> int:
        """Return the number of cells that count in a fit, which is all that no mask hides."""
        return Box.whole(self.shape).cells if self.observed is None else self.observed

    @cached_property
    def observed_share(self) -> float:
        """Return the share of all cells that count in a fit. With weights, a cell counts so many times."""
        return self.total_weight / Box.whole(self.shape).cells

    @property
    def stored_weight(self) -> float:
        """Return how many times the stored entries count together, which is `nnz` if they have no weights."""
        return self.nnz if self.sum_of_weights is None else self.sum_of_weights

    @property
    def total_weight(self) -> float:
        """Return how many times all cells count together, which is `cells` if they have no weights."""
        return self.stored_weight + self.unstored_count

    @property
    def mean_weight(self) -> float:
        """Return the mean weight of the cells that count."""
        return self.total_weight / self.cells

    @property
    def is_uneven(self) -> bool:
        """Return whether some cells may count less than others, because of a mask or of weights."""
        return bool(self.mask) or self.has_weights

    @property
    def unstored_count(self) -> int:
        """Return the number of cells that count in a fit, and are not stored."""
        return self.cells - self.nnz

    @property
    def has_missing(self) -> bool:
        """Return whether any cell is unknown, as opposed to held out."""
        return bool(self.mask and self.mask.has_missing)

    @property
    def needs_every_row(self) -> bool:
        """Return whether a fit must compute the factor rows of empty slices too. Otherwise those rows are zero."""
        return self.has_missing or self.keeps_empty_rows

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` returned when this `key` was first asked for.

        The fits of one search thus share what depends on the data alone. A copy by `replace` remembers nothing.
        """
        if key not in self._remembered:
            self._remembered[key] = make()
        return cast(T, self._remembered[key])

    def runs(self) -> list[Run]:
        """Return this proc's own entries, in runs that are short enough for the cache."""
        sparse = [run for share in self.shares for run in runs_of(share.part, share.entries)]
        dense = [run for block in self.blocks for run in runs_of(block)]
        return sparse + dense

    def count_nonzeros(self) -> int:
        """Count the entries of all procs that are not zero, whereas `nnz` includes stored zeros. This is collective."""
        own = sum(int(np.count_nonzero(run.values)) for run in self.runs())
        return sum(self.team.gather_all(own))

    def reach(self) -> Box:
        """Return the box whose ranges are the factor rows that this proc needs. This is collective."""
        if not self.needs_every_row:
            return self.occupied
        return hull([*self.own_boxes, *self.own_gaps()], len(self.shape))

    def own_gaps(self) -> list[Box]:
        """Return this proc's share of the cells outside every part's box, as boxes. This is collective.

        Each gap goes to the proc to which it adds the fewest factor rows.
        """
        own_hull = hull(self.own_boxes, len(self.shape))
        hulls = np.array(self.team.gather_all(own_hull))  # procs x modes x (start, stop)
        own = []
        for gap in gaps(self.boxes, self.shape):
            starts, stops = hulls[..., 0], hulls[..., 1]
            grown = np.stack([np.minimum(starts, gap.starts), np.maximum(stops, gap.stops)], axis=-1)
            is_empty = starts[:, 0] == stops[:, 0]
            grown[is_empty] = gap
            added_rows = (np.diff(grown) - np.diff(hulls)).sum(axis=(1, 2), dtype=float)
            proc = np.argmin(added_rows)
            hulls[proc] = grown[proc]
            if proc == self.team.proc:
                own.append(gap)
        return own


def share_out(counts: Sequence[int], procs: int) -> list[list[Portion]]:
    """Return the portions of each proc, given the parts' `counts` of entries.

    The parts are laid end to end, and each proc gets about an equal run of the entries. So a proc may get several
    parts, and a part may be divided between procs. Every part goes to some proc, even if it is empty.
    """
    edges = [0, *accumulate(counts)]  # between the parts
    total = edges[-1]
    slack = _SLACK * total / procs
    cuts = [_snapped(total * proc // procs, edges, slack) for proc in range(procs + 1)]  # between the procs
    portions: list[list[Portion]] = [[] for _ in range(procs)]
    for part, count in enumerate(counts):
        start, stop = edges[part], edges[part + 1]
        first_proc = min(bisect_right(cuts, start), procs) - 1
        overlapping = range(first_proc, bisect_left(cuts, stop))
        holders = [proc for proc in overlapping if cuts[proc] < cuts[proc + 1]] or [first_proc]
        for slab, proc in enumerate(holders):
            entries = max(cuts[proc] - start, 0), min(cuts[proc + 1] - start, count)
            portions[proc].append(Portion(part, entries, slab, len(holders)))
    return portions


def _snapped(cut: int, edges: list[int], slack: float) -> int:
    """Return the edge that is nearest to `cut` if it is within `slack`, and otherwise `cut` itself."""
    after = bisect_left(edges, cut)
    neighbours = edges[max(after - 1, 0) : after + 1]
    nearest = min(neighbours, key=lambda edge: abs(edge - cut))
    return nearest if abs(nearest - cut) <= slack else cut


def balance_of(tensor: DistributedTensor) -> float:
    """Return the mean number of a proc's entries over the largest. This is collective.

    If the balance is poor and the procs are on several hosts, warn that the parts are spread unevenly over those.
    """
    own = sum(share.nnz for share in tensor.shares) + sum(block.nnz for block in tensor.blocks)
    hosts, counts = zip(*tensor.team.gather_all((os.uname().nodename, own)), strict=True)
    balance = sum(counts) / len(counts) / max(counts) if any(counts) else 1.0
    if balance < _POOR_BALANCE and len(set(hosts)) > 1 and tensor.team.proc == 0:
        idle = set(hosts) - {host for host, count in zip(hosts, counts, strict=True) if count}
        of_idle_nodes = f", and {len(idle)} of {len(set(hosts))} nodes have none" if idle else ""
        log.warning(
            "the procs are only %.0f%% busy, since each takes only its own node's parts%s; "
            "publish from every node, in proportion to its consumer procs",
            100 * balance,
            of_idle_nodes,
        )
    return float(balance)
