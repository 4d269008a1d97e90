"""GCP's strata: stored entries, and the regions whose zeros this proc answers for (Kolda and Hong 2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.sampling import balance, draw_by_mass, draw_cells, draw_entries
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.parallel.shares import Share
from shmbridge.solvers.factors import Factors
from shmbridge.solvers.survey import cell_table, stored_in
from shmbridge.tensor.box import Box
from shmbridge.tensor.model import Matrix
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


class _Zeros(NamedTuple):
    """One region's columns: uniform draws first, then any draws by mass."""

    region: Region
    table: NDArray[Any]
    uniform: tuple[int, int]
    by_mass: tuple[int, int]
    key: int


class Sampler:
    """Draws weighted samples, whose weighted sum estimates a sum over this proc's entries and regions without bias.

    `stratified` draws a region's zeros uniformly. `semi-stratified` counts every cell as a zero, and the first
    `corrected` samples, the stored entries, take that back. `weighted` draws half of the zeros in proportion to the
    model's magnitude, since in a very sparse tensor uniform draws never find the cells that the model gets wrong.
    """

    def __init__(
        self,
        factors: Factors,
        shares: Sequence[Share],
        regions: Sequence[Region],
        samples: int,
        kind: str,
        steps: int,
        seed: Sequence[int],
    ) -> None:
        """`samples` is per stratum and step on this proc, and `steps` the most that one `draw` makes."""
        self._factors, self.size = factors, 0
        random, stratified = np.random.default_rng([*seed, factors.team.proc]), kind != "semi-stratified"
        self._entries = [
            (share, self._columns(count), int(random.integers(2**62)))
            for share, count in zip(shares, _allot([share.nnz for share in shares], samples), strict=True)
            if count
        ]
        self.corrected = 0 if stratified else self.size

        sizes = [region.box.cells - (region.stored if stratified else 0) for region in regions]
        by_mass = samples // 2 if kind == "weighted" else 0
        masses = [size and by_mass and region.stored + 1 for region, size in zip(regions, sizes, strict=True)]
        self._zeros = []
        for region, evenly, unevenly in zip(
            regions, _allot(sizes, samples - by_mass), _allot(masses, by_mass), strict=True
        ):
            if evenly:
                table, key = region.table if stratified else _NO_TABLE, int(random.integers(2**62))
                self._zeros.append(_Zeros(region, table, self._columns(evenly), self._columns(unevenly), key))
        self._is_weighted = any(masses)

        self.cells = np.zeros((steps, len(factors.shape), self.size), np.int64)
        self.data, self.weights = np.zeros((2, steps, self.size))
        for share, (start, stop), _ in self._entries:
            self.weights[:, start:stop] = share.nnz / (stop - start)

    def draw(self, first_step: int, steps: int, threads: Threads) -> None:
        """Fill the first `steps` rows of `cells`, `data` and `weights`."""
        running = self._factors.running_magnitudes() if self._is_weighted else None

        def draw_span(span: tuple[int, int]) -> None:
            some, first = slice(*span), first_step + span[0]
            for share, columns, key in self._entries:
                part = share.part
                source = self._factors.shifts(part.base), part.coords, part.values, share.entries
                draw_entries(self.cells[some], self.data[some], columns, key, first, *source)
            for zeros in self._zeros:
                self._draw_zeros(zeros, running, some, first)

        threads.map(draw_span, threads.spans(0, steps, self.size * 64))

    def _columns(self, count: int) -> tuple[int, int]:
        self.size += count
        return self.size - count, self.size

    def _draw_zeros(self, zeros: _Zeros, running: Matrix | None, steps: slice, first: int) -> None:
        region, table, uniform, by_mass, key = zeros
        base, coords, cells = 0, _NO_COORDS, float(region.box.cells)
        if table.size and region.share:
            base, coords = region.share.part.base, region.share.part.coords
            found = -math.expm1(TRIES * math.log(region.stored / region.box.cells))  # the chance of finding a zero
            cells = (region.box.cells - region.stored) / found
        box, shifts, out = (
            region.box.shifted(base),
            self._factors.shifts(base),
            (self.cells[steps], self.weights[steps]),
        )
        where, weight = (shifts, box.starts, box.stops), cells / (uniform[1] - uniform[0])
        draw_cells(*out, uniform, key, first, *where, weight, coords, table, TRIES)
        if running is None:
            return
        with np.errstate(all="ignore"):
            components = np.cumsum((running[np.add(shifts, box.stops)] - running[np.add(shifts, box.starts)]).prod(0))
        if not 1e-290 < components[-1] < math.inf:  # the model is zero here, or has diverged
            self.weights[steps, slice(*by_mass)] = 0
            return
        draw_by_mass(*out, by_mass, key + 1, first, *where, running, components, coords, table)
        per_mass = (by_mass[1] - by_mass[0]) / float(components[-1])
        balance(*out, (uniform[0], by_mass[1]), running, 1 / weight, per_mass, COLUMNS=self._factors.columns)


def _allot(sizes: Sequence[int], samples: int) -> list[int]:
    """Samples for each stratum, in proportion to its size, and at least one unless it is empty."""
    total = sum(sizes)
    return [size and max(samples * size // total, 1) for size in sizes]
