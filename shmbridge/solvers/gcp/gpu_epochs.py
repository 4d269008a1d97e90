"""GCP's epochs on a GPU. With one proc, the host only queues work until an epoch's end."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.adam import FLOOR_CEILING_EPSILON
from shmbridge.kernels.cpu.cells import new_table
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse, stochastic
from shmbridge.kernels.gpu.device import Gpu, Launch
from shmbridge.kernels.losses import Loss
from shmbridge.solvers.engines.gpu import GpuEngine
from shmbridge.solvers.gcp.ground import Ground
from shmbridge.solvers.gcp.objective import inlined
from shmbridge.solvers.gcp.sampler import TRIES, allot, zero_strata
from shmbridge.solvers.regions import Region

BATCH = 50  # steps between pauses, and between snapshots of the magnitudes


class GpuEpochs:
    """The host's factors get a copy of the stack after each epoch."""

    def __init__(self, engine: GpuEngine, ground: Ground) -> None:
        gpu, tensor, factors, options = engine.device, ground.tensor, ground.factors, ground.options
        self._gpu, self._factors, self._options = gpu, factors, options
        self._route = ground.exchange.whole._replace(device=gpu)
        self._stack, self._gradient = gpu.upload(factors.stack), gpu.zeros((1, *factors.stack.shape), factors.dtype)
        self.state: tuple[Array, ...] = self._stack, gpu.zeros((2, *factors.stack.shape), factors.dtype)
        self._entries = engine.entries(tensor, factors, 1.0, np.dtype(np.float64))
        with tensor.team.together():
            if self._entries.streamed:
                raise InputError(
                    "gcp draws from all nonzeros, and they do not fit on the GPU; use more GPUs, or apr or als"
                )
            if not options.loss.built_in:
                _check_compiles(gpu, options.loss)
        self._ones, self._draws = gpu.xp.ones(factors.rank), 0
        self._running = gpu.xp.zeros((len(factors.stack) + 1, factors.rank))
        self._masses: list[tuple[Array, Array]] = []  # each weighted region's box, and its components' running sums
        self._drawing = self._bind_draws(ground.regions, ground.own_samples)
        self._summing = self._bind_gradient()
        arguments = self._stack, self._gradient[0], self.state[1], gpu.upload(ground.bounds)
        self._adam = gpu.bind(
            stochastic.adam, gpu.blocks_for(self._stack.size), *arguments, FLOOR_CEILING_EPSILON[options.dtype]
        )
        self.words = ["samples, gradient and update are on the GPU"]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        for step in range(self._options.epoch_iters):
            if step % BATCH == 0:
                self._refresh_magnitudes()
                yield None
            self._add_gradient()
            self._route.sum_at_owners(self._gradient)
            self._adam(stochastic.step_size(rate, steps_before + step + 1))
            self._route.fetch(self._stack)
        self._factors.stack[:] = self._gpu.download(self._stack)

    def over_entries(self, corrected: bool) -> float:
        gpu, total = self._gpu, self._gpu.xp.zeros(1)
        for rows, values in self._entries.resident:
            terms = gpu.xp.empty(values.size)
            for launch in self._bind_terms(
                terms, rows, values, gpu.xp.ones(values.size), corrected * values.size, "value"
            ):
                launch()
            total += terms.sum()
        return float(gpu.download(total)[0])

    def _add_gradient(self) -> None:
        self._draws += 1
        for draw in self._drawing:
            draw(self._draws)
        for launch in self._summing:
            launch()

    def _bind_draws(self, regions: Sequence[Region], samples: int) -> list[Launch]:
        gpu, factors, kind, chunks = self._gpu, self._factors, self._options.sampler, self._entries.resident
        counts = allot([chunk.values.size for chunk in chunks], samples)
        strata = zero_strata(factors, regions, samples, kind)
        firsts = list(accumulate([*counts, *(stratum.uniform + stratum.by_mass for stratum in strata)], initial=0))
        self._corrected, order = sum(counts) * (kind == "semi-stratified"), len(factors.shape)
        # Until it is first drawn, a sample has no weight but must still name a row of each mode.
        self._rows = gpu.upload(np.repeat(np.array(factors.offsets[:-1], np.int32)[:, None], firsts[-1], axis=1))
        self._data, self._weights = gpu.xp.zeros(firsts[-1]), gpu.xp.zeros(firsts[-1])
        keys = iter(
            np.random.default_rng([self._options.seed, 0, factors.team.proc]).integers(2**62, size=len(firsts)).tolist()
        )
        draws: list[Launch] = []
        arguments: tuple[Any, ...]
        for chunk, count, first in zip(chunks, counts, firsts, strict=False):
            self._weights[first : first + count] = chunk.values.size / count
            arguments = self._rows, self._data, first, count, *chunk, next(keys)
            draws.append(gpu.bind(stochastic.draw_entries, gpu.blocks_for(count), *arguments, ORDER=order))
        for stratum, first in zip(strata, firsts[len(counts) :], strict=False):
            box, components = gpu.upload(np.array(stratum.rows)), gpu.xp.zeros(factors.rank)
            self._masses += [(box, components)] * bool(stratum.by_mass)
            sizes = stratum.uniform, stratum.by_mass
            table = gpu.upload(stratum.table if stratum.table.size else new_table(1))
            arguments = self._rows, self._weights, first, sizes, box, table, stratum.weight, TRIES
            arguments += self._running, components
            draws.append(
                gpu.bind(stochastic.draw_zeros, gpu.blocks_for(sum(sizes)), *arguments, next(keys), ORDER=order)
            )
        return draws

    def _bind_gradient(self) -> list[Launch]:
        gpu, factors, slopes = self._gpu, self._factors, self._gpu.xp.zeros(self._data.size)
        if not slopes.size:
            return []
        launches = self._bind_terms(slopes, self._rows, self._data, self._weights, self._corrected, "derivative")
        for mode, first_row in enumerate(factors.offsets[:-1]):
            out = self._gradient[0][factors.span(mode)]
            launches.append(sparse.bind_mttkrp(gpu, out, self._stack, self._rows, slopes, mode, first_row))
        return launches

    def _bind_terms(
        self, out: Array, rows: Array, data: Array, weights: Array, corrected: int, which: str
    ) -> list[Launch]:
        gpu, blocks = self._gpu, self._gpu.blocks_for(out.size)
        return [
            gpu.bind(sparse.predict, blocks, out, self._stack, rows, self._ones, ORDER=len(rows)),
            gpu.bind(sparse.weigh, blocks, out, data, weights, corrected, FUNCTION=inlined(self._options.loss, which)),
        ]

    def _refresh_magnitudes(self) -> None:
        xp, running = self._gpu.xp, self._running
        if self._masses:
            running[1:] = xp.abs(self._stack[:, : self._factors.rank]).cumsum(axis=0, dtype=np.float64)
        for box, components in self._masses:
            components[:] = (running[box[:, 1]] - running[box[:, 0]]).prod(axis=0).cumsum()


def _check_compiles(gpu: Gpu, loss: Loss) -> None:
    for which in "value", "derivative":
        try:
            gpu.bind(sparse.weigh, 1, *(gpu.xp.ones(1) for _ in range(3)), 0, FUNCTION=inlined(loss, which))()
        except Exception as error:  # numba-cuda raises several kinds, KeyError among them
            raise InputError(
                f"the loss's {which} does not compile for a GPU, where it can use arithmetic and the math module"
            ) from error
