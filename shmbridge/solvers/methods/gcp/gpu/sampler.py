"""Draw one step's samples on a GPU, from the same strata as `Sampler` does on the CPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.nonzeros.cells import new_table
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Launch
from shmbridge.kernels.gpu.entries import Chunk
from shmbridge.kernels.gpu.stochastic import draw_entries, draw_zeros
from shmbridge.solvers.core.cells.sampler import TRIES, ZeroStratum, allot, zero_strata
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace


class GpuSampler:
    """A GpuSampler fills in the samples' `rows` of the stack, their `data` and their `weights` at each `draw`.

    The stored entries come first. With semi-stratified sampling they are `corrected`: each also takes back a zero.
    """

    def __init__(self, engine: GpuEngine, work: GcpWorkspace, chunks: Sequence[Chunk]) -> None:
        self._gpu = gpu = engine.device
        factors = work.factors
        kind = work.options.sampler
        order = len(factors.shape)
        entry_counts = allot([chunk.values.size for chunk in chunks], work.own_samples)
        strata = zero_strata(factors, work.regions, work.own_samples, kind)
        zero_counts = [stratum.uniform + stratum.by_mass for stratum in strata]
        firsts = list(accumulate(entry_counts + zero_counts, initial=0))  # each stratum's first sample
        size = firsts[-1]
        self.corrected = sum(entry_counts) if kind == "semi-stratified" else 0

        factors.reserve(4 * order * size)
        engine.require_room((4 * order + 3 * 8) * size, "the samples")  # rows, and then data, weights and slopes
        # Until it is first drawn, a sample has no weight but must still name a row of each mode.
        self.rows = gpu.upload(np.repeat(np.array(factors.offsets, np.int32)[:, None], size, axis=1))
        self.data = gpu.xp.zeros(size)
        self.weights = gpu.xp.zeros(size)
        self._running = gpu.xp.zeros((len(factors.stack) + 1, factors.rank))  # as in `Magnitudes`
        self._masses: list[tuple[Array, Array]] = []  # each weighted region's box, and its components' running sums
        self._launches: list[Launch] = []
        self._draws = 0

        random = np.random.default_rng([work.options.seed, 0, factors.team.proc])
        self._keys = iter(random.integers(2**62, size=len(firsts)).tolist())  # for each stratum's random stream
        for chunk, count, first in zip(chunks, entry_counts, firsts, strict=False):
            self.weights[first : first + count] = chunk.values.size / count
            self._bind(draw_entries, count, self.data, first, count, *chunk)
        for stratum, first in zip(strata, firsts[len(entry_counts) :], strict=False):
            self._bind_zeros(stratum, first)

    def refresh(self, stack: Array) -> None:
        """Take a snapshot of the magnitudes to draw by."""
        running = self._running
        if self._masses:
            running[1:] = self._gpu.xp.abs(stack[:, : running.shape[1]]).cumsum(axis=0, dtype=np.float64)
        for box, component_masses in self._masses:
            component_masses[:] = (running[box[:, 1]] - running[box[:, 0]]).prod(axis=0).cumsum()

    def draw(self) -> None:
        self._draws += 1
        for launch in self._launches:
            launch(self._draws)

    def _bind_zeros(self, stratum: ZeroStratum, first: int) -> None:
        gpu = self._gpu
        box = gpu.upload(np.array(stratum.rows))
        component_masses = gpu.xp.zeros(self._running.shape[1])
        if stratum.by_mass:
            self._masses.append((box, component_masses))
        table = gpu.upload(stratum.table if stratum.table.size else new_table(1))
        counts = stratum.uniform, stratum.by_mass
        region = box, table, stratum.weight, TRIES
        self._bind(draw_zeros, sum(counts), self.weights, first, counts, *region, self._running, component_masses)

    def _bind(self, kernel: Any, count: int, *arguments: Any) -> None:
        """Add the launch that draws so many samples of one stratum."""
        gpu = self._gpu
        launch = gpu.bind(kernel, gpu.blocks_for(count), self.rows, *arguments, next(self._keys), ORDER=len(self.rows))
        self._launches.append(launch)
