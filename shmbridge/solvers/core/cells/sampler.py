"""GCP's strata: stored entries, and the regions whose zeros this proc answers for (Kolda and Hong 2020)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu import sampling
from shmbridge.kernels.cpu.cells import Table, new_table
from shmbridge.kernels.cpu.matrices import in_blocks
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.parallel.stripes import stripe_of
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import Box, DensePart, Mask

TRIES = 16  # draws per zero sample: bounds the time in a nearly full box, and the weights make up for the misses
WORKING_COPIES = 2  # of the drawn cells, to look them up in a mask or a dense block


class Magnitudes:
    """A snapshot of the factors' magnitudes to draw by. A stale one costs variance, but no bias."""

    def __init__(self, factors: Factors) -> None:
        self.factors = factors
        self.running = factors.shared(len(factors.stack) + 1, np.float64)  # row i sums the rows before it

    def refresh(self) -> None:
        """Collective."""
        stack, node = self.factors.stack, self.factors.node
        start, stop = stripe_of(len(stack), node)
        node.barrier()
        own = self.running[start + 1 : stop + 1]
        sampling.sum_magnitudes(own, stack[start:stop], **in_blocks(own))
        totals = node.gather_all(own[-1:].sum(axis=0))
        if node.proc:
            own += np.cumsum(totals, axis=0)[node.proc - 1]
        node.barrier()


class Zeros(NamedTuple):
    """How one region's zeros are drawn."""

    rows: Box  # of the stack
    table: Table  # of the cells to reject
    uniform: int
    by_mass: int
    weight: float  # of a uniform draw, if there were no others


def zero_strata(factors: Factors, regions: Sequence[Region], samples: int, kind: str) -> list[Zeros]:
    stratified, by_mass = kind != "semi-stratified", samples // 2 if kind == "weighted" else 0
    sizes = [region.box.cells - (region.stored if stratified else 0) for region in regions]
    masses = [size and by_mass and region.stored + 1 for region, size in zip(regions, sizes, strict=True)]
    strata = []
    for region, size, evenly, unevenly in zip(
        regions, sizes, allot(sizes, samples - by_mass), allot(masses, by_mass), strict=True
    ):
        if evenly:
            checked = region.share if stratified else None
            table = region.table(factors.shifts(checked.part.base)) if checked else new_table(0)
            # The chance of finding a zero.
            found = -math.expm1(TRIES * math.log(region.stored / region.box.cells)) if table.size else 1
            rows = Box(
                (start + shift, stop + shift) for (start, stop), shift in zip(region.box, factors.shifts(), strict=True)
            )
            strata.append(Zeros(rows, table, evenly, unevenly, size / found / evenly))
    return strata


class Sampler:
    """Draws weighted samples, whose weighted sum estimates a sum over this proc's entries and regions without bias.

    A dense block's cells are drawn uniformly.
    `stratified` draws a region's zeros uniformly. `semi-stratified` counts every cell as a zero, and the first
    `corrected` samples, the stored entries, take that back. `weighted` draws half of the zeros in proportion to the
    model's magnitude, since in a very sparse tensor uniform draws never find the cells that the model gets wrong.
    """

    def __init__(
        self,
        magnitudes: Magnitudes,
        shares: Sequence[Share],
        blocks: Sequence[DensePart],
        regions: Sequence[Region],
        samples: int,
        kind: str,
        steps: int,
        seed: Sequence[int],
        mask: Mask | None,
    ) -> None:
        """`samples` is per stratum and step on this proc, and `steps` how many steps' samples it holds."""
        self._factors = factors = magnitudes.factors
        self._magnitudes, self._mask, self.size = magnitudes, mask, 0
        random, stratified = np.random.default_rng([*seed, factors.team.proc]), kind != "semi-stratified"
        self._entries = [
            (share, self._columns(count), int(random.integers(2**62)))
            for share, count in zip(shares, allot([share.nnz for share in shares], samples), strict=True)
            if count
        ]
        self.corrected = 0 if stratified else self.size
        self._first_unchecked = self.size  # the columns from here on may have hidden cells
        self._blocks = [
            (block, self._columns(count), int(random.integers(2**62)))
            for block, count in zip(blocks, allot([block.nnz for block in blocks], samples), strict=True)
        ]

        self._zeros = [
            (stratum, int(random.integers(2**62)), self._columns(stratum.uniform), self._columns(stratum.by_mass))
            for stratum in zero_strata(factors, regions, samples, kind)
        ]
        self.is_weighted = any(stratum.by_mass for stratum, *_ in self._zeros)

        self.cells = factors.allocate((steps, len(factors.shape), self.size), np.int64)
        self.data, self.weights = factors.allocate((2, steps, self.size))
        factors.reserve(WORKING_COPIES * self.cells.nbytes * bool(mask or blocks))
        for share, (start, stop), _ in self._entries:
            self.weights[:, start:stop] = share.nnz / (stop - start)

    def draw(self, first_step: int, slots: slice) -> None:
        """Fill these rows of `cells`, `data` and `weights`. If `is_weighted`, by the `magnitudes`."""
        for share, columns, key in self._entries:
            part = share.part
            source = self._factors.shifts(part.base), part.coords, part.values, share.entries
            sampling.draw_entries(self.cells[slots], self.data[slots], columns, key, first_step, *source)
        for block, columns, key in self._blocks:
            self._draw_block(block, columns, key, slots, first_step)
        for stratum in self._zeros:
            self._draw_zeros(*stratum, slots, first_step)
        if self._mask and (first := self._first_unchecked) < self.size:
            rows = self.cells[slots, :, first:].transpose(1, 0, 2)
            hidden = self._mask.hides(rows.reshape(len(rows), -1) - np.array(self._factors.shifts())[:, None])
            self.weights[slots, first:][hidden.reshape(rows.shape[1:])] = 0

    def rehearse(self) -> None:
        """Collective."""
        if self._factors.node.any(self.is_weighted):
            self._magnitudes.refresh()
        with rehearsal():
            self.draw(0, slice(0))

    def _columns(self, count: int) -> tuple[int, int]:
        self.size += count
        return self.size - count, self.size

    def _draw_block(self, block: DensePart, columns: tuple[int, int], key: int, steps: slice, first: int) -> None:
        starts, stops = (
            tuple(np.add(self._factors.shifts(), corner).tolist()) for corner in (block.box.starts, block.box.stops)
        )
        sampling.draw_cells(self.cells[steps], columns, key, first, starts, stops)
        strides = np.array(block.values.strides) // block.values.itemsize
        places = np.einsum("k,skj->sj", strides, self.cells[steps, :, slice(*columns)]) - strides @ starts
        self.data[steps, slice(*columns)] = block.flat.take(places)
        self.weights[steps, slice(*columns)] = block.nnz / (columns[1] - columns[0])

    def _draw_zeros(
        self, stratum: Zeros, key: int, uniform: tuple[int, int], by_mass: tuple[int, int], steps: slice, first: int
    ) -> None:
        cells, weights, shifts = self.cells[steps], self.weights[steps], self._factors.shifts()
        starts, stops, table, weight = stratum.rows.starts, stratum.rows.stops, stratum.table, stratum.weight

        def keep_zeros(columns: tuple[int, int], weight: float, tries: int) -> None:
            if table.size:
                box = starts, stops, (0,) * len(shifts)
                sampling.keep_zeros(cells, weights, columns, key + 2, first, *box, table, weight, tries)
            else:
                weights[:, slice(*columns)] = weight

        sampling.draw_cells(cells, uniform, key, first, starts, stops)
        keep_zeros(uniform, weight, TRIES)
        if not self.is_weighted:
            return
        running, blocks = self._magnitudes.running, in_blocks(self._magnitudes.running)
        with np.errstate(all="ignore"):
            components = np.cumsum((running[list(stops)] - running[list(starts)]).prod(axis=0))
        if not 1e-290 < components[-1] < math.inf:  # the model is zero here, or has diverged
            weights[:, slice(*by_mass)] = 0
            cells[:, :, slice(*by_mass)] = np.array(starts)[:, None]  # even without weight, each must be a cell
            return
        sampling.draw_by_mass(
            cells, by_mass, key + 1, first, starts, stops, running, components, COLUMNS=blocks["COLUMNS"]
        )
        keep_zeros(by_mass, 1.0, 1)
        rates = 1 / weight, (by_mass[1] - by_mass[0]) / float(components[-1])
        constants = self._factors.constants | blocks
        sampling.balance(cells, weights, (uniform[0], by_mass[1]), running, shifts, *rates, **constants)


class ZeroSample:
    """A ZeroSample stands for the zeros of this proc's regions.

    Each draw follows the model's present magnitudes but has the same random numbers, so that two models compare well.
    """

    def __init__(
        self, tensor: DistributedTensor, magnitudes: Magnitudes, regions: Sequence[Region], samples: int, seed: int
    ) -> None:
        """Collective. `samples` counts those of all procs."""
        own_samples = samples // tensor.team.size
        self._magnitudes = magnitudes
        self._sampler = Sampler(magnitudes, [], [], regions, own_samples, "weighted", 1, [seed, 1], tensor.mask)
        self._has_any = tensor.team.any(self._sampler.size)  # on any proc

    def draw(self) -> list[CellList]:
        """Return the sample as one list, or as none if this proc has no zeros. Collective."""
        sampler = self._sampler
        if self._has_any:
            self._magnitudes.refresh()
        if not sampler.size:
            return []
        sampler.draw(0, slice(1))
        coords = sampler.cells[0]
        coords -= np.array(self._magnitudes.factors.shifts())[:, None]  # in place, since each draw writes all of them
        return [CellList(coords.T, sampler.data[0], sampler.weights[0])]


def allot(sizes: Sequence[int], samples: int) -> list[int]:
    """Samples for each stratum, in proportion to its size, and at least one unless it is empty."""
    total = sum(sizes)
    return [size and max(samples * size // total, 1) for size in sizes]
