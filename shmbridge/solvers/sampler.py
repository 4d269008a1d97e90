"""GCP's strata: stored entries, and the regions whose zeros this proc answers for (Kolda and Hong 2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.sampling import draw_cells, draw_entries
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.parallel.shares import Share
from shmbridge.solvers.factors import Factors
from shmbridge.solvers.survey import cell_table, stored_in
from shmbridge.tensor.box import Box
from shmbridge.tensor.part import read_only

TRIES = 16  # draws per zero sample: bounds the time in a nearly full box, and the weights make up for the misses

_NO_COORDS = read_only(np.empty((0, 0), np.int32))
_NO_TABLE = np.empty(0, np.uint32)


@dataclass(frozen=True)
class Region:
    """Cells, 0-based, and the share that stores some of them. The procs' regions tile the index space."""

    box: Box
    share: Share | None = None

    @cached_property
    def stored(self) -> int:
        return stored_in(self.share) if self.share else 0

    @cached_property
    def table(self) -> NDArray[Any]:
        return cell_table(self.share, self.stored) if self.share else _NO_TABLE


class Sampler:
    """Draws weighted samples, whose weighted sum estimates a sum over this proc's entries and regions without bias.

    Stratified, a region's samples avoid stored cells. Otherwise they count every cell as a zero, and the first
    `corrected` samples, the stored entries, have to take that back.
    """

    def __init__(
        self,
        factors: Factors,
        shares: Sequence[Share],
        regions: Sequence[Region],
        samples: int,
        stratified: bool,
        steps: int,
        seed: Sequence[int],
    ) -> None:
        """`samples` is per stratum and step on this proc, and `steps` the most that one `draw` makes."""
        self._factors = factors
        entry_spans = _allot([share.nnz for share in shares], samples, 0)
        entry_count = max((stop for _, stop in entry_spans), default=0)
        cell_spans = _allot([r.box.cells - (r.stored if stratified else 0) for r in regions], samples, entry_count)
        self.size = max((stop for _, stop in cell_spans), default=entry_count)
        self.corrected = 0 if stratified else entry_count
        self.cells = np.zeros((steps, len(factors.shape), self.size), np.int64)
        self.data, self.weights = np.zeros((2, steps, self.size))
        keys = map(
            int, np.random.default_rng([*seed, factors.team.proc]).integers(2**63, size=len(shares) + len(regions))
        )
        self._entries = [
            (share, span, next(keys)) for share, span in zip(shares, entry_spans, strict=True) if span[0] < span[1]
        ]
        self._regions = [
            (region, region.table if stratified else _NO_TABLE, span, next(keys))
            for region, span in zip(regions, cell_spans, strict=True)
            if span[0] < span[1]
        ]
        for share, span, _ in self._entries:
            self.weights[:, slice(*span)] = share.nnz / (span[1] - span[0])

    def draw(self, first_step: int, steps: int, threads: Threads) -> None:
        """Fill the first `steps` rows of `cells`, `data` and `weights`."""

        def draw_span(span: tuple[int, int]) -> None:
            for entries in self._entries:
                self._draw_entries(*entries, slice(*span), first_step + span[0])
            for region in self._regions:
                self._draw_cells(*region, slice(*span), first_step + span[0])

        threads.map(draw_span, threads.spans(0, steps, self.size * 64))

    def _draw_entries(self, share: Share, span: tuple[int, int], key: int, steps: slice, first: int) -> None:
        part = share.part
        source = self._factors.shifts(part.base), part.coords, part.values, share.entries
        draw_entries(self.cells[steps], self.data[steps], span, key, first, *source)

    def _draw_cells(
        self, region: Region, table: NDArray[Any], span: tuple[int, int], key: int, steps: slice, first: int
    ) -> None:
        base, coords, count = 0, _NO_COORDS, float(region.box.cells)
        if table.size and region.share:
            base, coords = region.share.part.base, region.share.part.coords
            hit = -math.expm1(TRIES * math.log(region.stored / region.box.cells))  # the chance of finding a zero
            count = (region.box.cells - region.stored) / hit
        box, weight = region.box.shifted(base), count / (span[1] - span[0])
        source = self._factors.shifts(base), box.starts, box.stops, weight, coords, table, TRIES
        draw_cells(self.cells[steps], self.weights[steps], span, key, first, *source)


def _allot(sizes: Sequence[int], samples: int, first: int) -> list[tuple[int, int]]:
    """Consecutive columns for each stratum, in proportion to its size, and at least one unless it is empty."""
    total, spans = sum(sizes), []
    for size in sizes:
        spans.append((first, first := first + (size and max(samples * size // total, 1))))
    return spans
