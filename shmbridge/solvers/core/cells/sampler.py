"""Draw weighted samples of a tensor's cells, by strata (Kolda and Hong 2020).

The strata are each share's stored entries, each dense block, and the zeros of each region that this proc answers for.
A cell's *mass* is the value that the model would have there if all factor entries were replaced by their magnitudes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import in_blocks
from shmbridge.kernels.cpu.nonzeros.cells import Table, new_table
from shmbridge.kernels.cpu.stochastic import sampling
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.parallel.stripes import stripe_of
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.regions import Region
from shmbridge.tensor import Box, DensePart, Mask

TRIES = 16  # draws for each zero. This bounds the time in a nearly full box, and the weights make up for the misses.
WORKING_COPIES = 2  # of the drawn cells, to look them up in a mask or a dense block
SHARES_BY_MASS = {"weighted": 1 / 2, "by mass": 15 / 16}  # of the zeros' samples, by the kind of sampler

Columns = tuple[int, int]  # the start and stop of some samples within a step


class Magnitudes:
    """Magnitudes are a snapshot of the factors' magnitudes, to draw by. A stale one costs variance, but no bias."""

    def __init__(self, factors: Factors) -> None:
        self.factors = factors
        self.running = factors.shared(len(factors.stack) + 1, np.float64)  # row i sums the stack's rows before i

    def refresh(self) -> None:
        """Take a new snapshot. Each of the node's procs sums a stripe, and then adds the stripes before. Collective."""
        stack = self.factors.stack
        node = self.factors.node
        start, stop = stripe_of(len(stack), node)
        node.barrier()
        own = self.running[start + 1 : stop + 1]
        sampling.sum_magnitudes(own, stack[start:stop], **in_blocks(own))
        totals = node.gather_all(own[-1:].sum(axis=0))
        if node.proc:
            own += np.cumsum(totals, axis=0)[node.proc - 1]
        node.barrier()


class ZeroStratum(NamedTuple):
    """A ZeroStratum says how one region's zeros are drawn."""

    rows: Box  # the region, in rows of the stack
    table: Table  # of the stored cells, which are rejected
    uniform: int  # how many are drawn uniformly at each step
    by_mass: int  # and how many in proportion to their mass
    weight: float  # of a uniform draw, if there were no others


def zero_strata(factors: Factors, regions: Sequence[Region], samples: int, kind: str) -> list[ZeroStratum]:
    """Share so many `samples` among the regions that have zeros. `kind` is as for a `Sampler`."""
    rejects_stored = kind != "semi-stratified"
    samples_by_mass = int(samples * SHARES_BY_MASS.get(kind, 0))
    sizes = [region.box.cells - (region.stored if rejects_stored else 0) for region in regions]
    # A model's mass lies where the stored entries do, so their number stands in for it.
    masses = [region.stored + 1 if size and samples_by_mass else 0 for region, size in zip(regions, sizes, strict=True)]
    uniform_counts = allot(sizes, samples - samples_by_mass)
    mass_counts = allot(masses, samples_by_mass)
    strata = []
    for region, size, uniform, by_mass in zip(regions, sizes, uniform_counts, mass_counts, strict=True):
        if not uniform:
            continue
        share = region.share if rejects_stored else None
        table = region.table(factors.shifts(share.part.base)) if share else new_table(0)
        chance_of_finding = -math.expm1(TRIES * math.log(region.stored / region.box.cells)) if table.size else 1
        rows = _in_stack(region.box, factors)
        strata.append(ZeroStratum(rows, table, uniform, by_mass, size / chance_of_finding / uniform))
    return strata


class Sampler:
    """A Sampler draws cells whose weighted sum estimates a sum over this proc's entries and regions, without bias.

    Stored entries and a dense block's cells are drawn uniformly. For the zeros there are four kinds of sampler:

    - "stratified" draws a region's zeros uniformly.
    - "semi-stratified" counts every cell as a zero. The first `corrected` samples, the stored entries, take that back.
    - "weighted" draws half of the zeros by their mass, since in a very sparse tensor uniform draws never find the cells
      that the model gets wrong.
    - "by mass" draws nearly all of them so, for a term that vanishes with the model.

    Each stratum has some columns of `cells`, `data` and `weights`, and a key for its own random stream.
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
        """Give the shares, the blocks and the regions `samples` each per step, in arrays for so many `steps`."""
        self._factors = factors = magnitudes.factors
        self._magnitudes = magnitudes
        self._mask = mask
        self.size = 0  # the samples of one step
        random = np.random.default_rng([*seed, factors.team.proc])

        def new_key() -> int:
            return int(random.integers(2**62))

        counts = allot([share.nnz for share in shares], samples)
        self._entries = [
            (share, self._take_columns(count), new_key()) for share, count in zip(shares, counts, strict=True) if count
        ]
        self.corrected = self.size if kind == "semi-stratified" else 0
        self._first_unchecked = self.size  # the columns from here on may have hidden cells
        counts = allot([block.nnz for block in blocks], samples)
        self._blocks = [
            (block, self._take_columns(count), new_key()) for block, count in zip(blocks, counts, strict=True)
        ]
        self._zeros = [
            (stratum, new_key(), self._take_columns(stratum.uniform), self._take_columns(stratum.by_mass))
            for stratum in zero_strata(factors, regions, samples, kind)
        ]
        self.is_weighted = any(stratum.by_mass for stratum, *_ in self._zeros)

        self.cells = factors.allocate((steps, len(factors.shape), self.size), np.int64)  # as rows of the stack
        self.data, self.weights = factors.allocate((2, steps, self.size))
        factors.reserve(WORKING_COPIES * self.cells.nbytes if mask or blocks else 0)
        for share, (start, stop), _ in self._entries:
            self.weights[:, start:stop] = share.nnz / (stop - start)

    def draw(self, first_step: int, steps: slice) -> None:
        """Fill these `steps` of `cells`, `data` and `weights`. `first_step` numbers the first one's random stream."""
        for share, columns, key in self._entries:
            self._draw_entries(share, columns, key, steps, first_step)
        for block, columns, key in self._blocks:
            self._draw_block(block, columns, key, steps, first_step)
        for stratum, key, uniform, by_mass in self._zeros:
            self._draw_zeros(stratum, key, uniform, by_mass, steps, first_step)
        if self._mask and self._first_unchecked < self.size:
            self._drop_hidden(self._mask, steps)

    def rehearse(self) -> None:
        """Announce the kernels, so that a proc which is waiting can compile them. Collective."""
        if self._factors.node.any(self.is_weighted):
            self._magnitudes.refresh()
        with rehearsal():
            self.draw(0, slice(0))

    def _take_columns(self, count: int) -> Columns:
        self.size += count
        return self.size - count, self.size

    def _drop_hidden(self, mask: Mask, steps: slice) -> None:
        """Take the weight from the samples that the mask hides."""
        rows = self.cells[steps, :, self._first_unchecked :].transpose(1, 0, 2)
        is_hidden = mask.hides(rows.reshape(len(rows), -1) - np.array(self._factors.shifts())[:, None])
        self.weights[steps, self._first_unchecked :][is_hidden.reshape(rows.shape[1:])] = 0

    def _draw_entries(self, share: Share, columns: Columns, key: int, steps: slice, first_step: int) -> None:
        part = share.part
        same_draws = columns, key, first_step, self._factors.shifts(part.base), part.coords
        sampling.draw_entries(self.cells[steps], self.data[steps], *same_draws, part.values, share.entries)
        if part.cell_weights is not None:
            start, stop = columns
            sampling.draw_entries(self.cells[steps], self.weights[steps], *same_draws, part.cell_weights, share.entries)
            self.weights[steps, start:stop] *= share.nnz / (stop - start)

    def _draw_block(self, block: DensePart, columns: Columns, key: int, steps: slice, first_step: int) -> None:
        rows = _in_stack(block.box, self._factors)
        start, stop = columns
        sampling.draw_cells(self.cells[steps], columns, key, first_step, rows.starts, rows.stops)
        strides = np.array(block.values.strides) // block.values.itemsize
        positions = np.einsum("k,skj->sj", strides, self.cells[steps, :, start:stop]) - strides @ rows.starts
        self.data[steps, start:stop] = block.flat.take(positions)
        self.weights[steps, start:stop] = block.nnz / (stop - start)
        if block.cell_weights is not None:
            self.weights[steps, start:stop] *= block.cell_weights.reshape(-1, order=block.order).take(positions)

    def _draw_zeros(
        self, stratum: ZeroStratum, key: int, uniform: Columns, by_mass: Columns, steps: slice, first_step: int
    ) -> None:
        cells = self.cells[steps]
        weights = self.weights[steps]
        starts, stops = stratum.rows.starts, stratum.rows.stops

        def keep_zeros(columns: Columns, weight: float, tries: int) -> None:
            """Give the zeros among these samples the `weight`. A stored cell is drawn again, or gets none."""
            if stratum.table.size:
                box = starts, stops, (0,) * len(starts)
                sampling.keep_zeros(cells, weights, columns, key + 2, first_step, *box, stratum.table, weight, tries)
            else:
                weights[:, slice(*columns)] = weight

        sampling.draw_cells(cells, uniform, key, first_step, starts, stops)
        keep_zeros(uniform, stratum.weight, TRIES)
        if not self.is_weighted:
            return

        running = self._magnitudes.running
        layout = in_blocks(running)
        with np.errstate(all="ignore"):
            running_masses = np.cumsum((running[list(stops)] - running[list(starts)]).prod(axis=0))  # by component
        total_mass = float(running_masses[-1])
        if not MASS_GUARD < total_mass < math.inf:  # the model is zero here, or has diverged
            weights[:, slice(*by_mass)] = 0
            cells[:, :, slice(*by_mass)] = np.array(starts)[:, None]  # even without weight, each must be a cell
            return
        sampling.draw_by_mass(
            cells, by_mass, key + 1, first_step, starts, stops, running, running_masses, COLUMNS=layout["COLUMNS"]
        )
        keep_zeros(by_mass, 1.0, 1)
        # Either kind of draw can find any zero, so its weight is one over how often both together are expected to.
        draws_per_cell = 1 / stratum.weight
        draws_per_mass = stratum.by_mass / total_mass
        both = uniform[0], by_mass[1]
        constants = self._factors.constants | layout
        shifts = self._factors.shifts()
        sampling.balance(cells, weights, both, running, shifts, draws_per_cell, draws_per_mass, **constants)


class ZeroSample:
    """A ZeroSample stands for the zeros of this proc's regions.

    Each draw follows the model's present magnitudes and by default has the same random numbers, so that two
    models compare well.
    """

    def __init__(
        self,
        tensor: DistributedTensor,
        magnitudes: Magnitudes,
        regions: Sequence[Region],
        samples: int,
        seed: int,
        kind: str = "weighted",
    ) -> None:
        """`samples` counts those of all procs, and `kind` is as for a `Sampler`. Collective."""
        own_samples = samples // tensor.team.size
        self._magnitudes = magnitudes
        self._sampler = Sampler(magnitudes, [], [], regions, own_samples, kind, 1, [seed, 1], tensor.mask)
        self._has_any = tensor.team.any(self._sampler.size)  # on any proc

    def draw(self, number: int = 0) -> list[CellList]:
        """Return the sample with this `number` as one list, or as none if this proc has no zeros. Collective."""
        sampler = self._sampler
        if self._has_any:
            self._magnitudes.refresh()
        if not sampler.size:
            return []
        sampler.draw(number, slice(1))
        coords = sampler.cells[0]
        coords -= np.array(self._magnitudes.factors.shifts())[:, None]  # in place, since each draw writes all of them
        return [CellList(coords.T, sampler.data[0], sampler.weights[0])]


def allot(sizes: Sequence[int], samples: int) -> list[int]:
    """Share the samples among strata in proportion to their sizes. Each gets at least one, unless it is empty."""
    total = sum(sizes)
    return [max(samples * size // total, 1) if size else 0 for size in sizes]


def _in_stack(box: Box, factors: Factors) -> Box:
    """Return a 0-based box as rows of the stack."""
    return Box((start + shift, stop + shift) for (start, stop), shift in zip(box, factors.shifts(), strict=True))
