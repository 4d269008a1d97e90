"""One step's samples, drawn on a GPU from the same strata as `Sampler`'s."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.cells import new_table
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Launch
from shmbridge.kernels.gpu.entries import Chunk
from shmbridge.kernels.gpu.stochastic import draw_entries, draw_zeros
from shmbridge.solvers.core.cells.sampler import TRIES, allot, zero_strata
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace


class GpuSampler:
    """`draw` fills in `rows` of the stack, `data` and `weights`. The first `corrected` also take back a zero."""

    def __init__(self, engine: GpuEngine, work: GcpWorkspace, chunks: Sequence[Chunk]) -> None:
        gpu = engine.device
        factors, kind, order = work.factors, work.options.sampler, len(work.factors.shape)
        counts = allot([chunk.values.size for chunk in chunks], work.own_samples)
        strata = zero_strata(factors, work.regions, work.own_samples, kind)
        firsts = list(accumulate([*counts, *(stratum.uniform + stratum.by_mass for stratum in strata)], initial=0))
        self.corrected = sum(counts) * (kind == "semi-stratified")
        factors.reserve(4 * order * firsts[-1])
        engine.require_room((4 * order + 3 * 8) * firsts[-1], "the samples")  # rows; data, weights and slopes
        # Until it is first drawn, a sample has no weight but must still name a row of each mode.
        self.rows = gpu.upload(np.repeat(np.array(factors.offsets, np.int32)[:, None], firsts[-1], axis=1))
        self.data, self.weights = gpu.xp.zeros(firsts[-1]), gpu.xp.zeros(firsts[-1])
        self._xp, self._running, self._draws = gpu.xp, gpu.xp.zeros((len(factors.stack) + 1, factors.rank)), 0
        self._masses: list[tuple[Array, Array]] = []  # each weighted region's box, and its components' running sums
        self._launches: list[Launch] = []
        random = np.random.default_rng([work.options.seed, 0, factors.team.proc])
        keys = iter(random.integers(2**62, size=len(firsts)).tolist())

        def bind(kernel: Any, count: int, *arguments: Any) -> None:
            self._launches.append(
                gpu.bind(kernel, gpu.blocks_for(count), self.rows, *arguments, next(keys), ORDER=order)
            )

        for chunk, count, first in zip(chunks, counts, firsts, strict=False):
            self.weights[first : first + count] = chunk.values.size / count
            bind(draw_entries, count, self.data, first, count, *chunk)
        for stratum, first in zip(strata, firsts[len(counts) :], strict=False):
            box, components = gpu.upload(np.array(stratum.rows)), gpu.xp.zeros(factors.rank)
            self._masses += [(box, components)] * bool(stratum.by_mass)
            sizes = stratum.uniform, stratum.by_mass
            region = box, gpu.upload(stratum.table if stratum.table.size else new_table(1)), stratum.weight
            bind(draw_zeros, sum(sizes), self.weights, first, sizes, *region, TRIES, self._running, components)

    def refresh(self, stack: Array) -> None:
        """Take a snapshot of the magnitudes to draw by."""
        running = self._running
        if self._masses:
            running[1:] = self._xp.abs(stack[:, : running.shape[1]]).cumsum(axis=0, dtype=np.float64)
        for box, components in self._masses:
            components[:] = (running[box[:, 1]] - running[box[:, 0]]).prod(axis=0).cumsum()

    def draw(self) -> None:
        self._draws += 1
        for launch in self._launches:
            launch(self._draws)
