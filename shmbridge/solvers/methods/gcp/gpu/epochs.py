"""GCP's epochs on a GPU. With one proc, the host only queues work until an epoch's end."""

import copy
from collections.abc import Iterator

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.adam import FLOOR_CEILING_EPSILON
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse, stochastic
from shmbridge.kernels.gpu.device import Gpu, Launch
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.methods.gcp.gpu.sampler import GpuSampler
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor.losses import Loss

BATCH = 50  # steps between pauses, and between snapshots of the magnitudes


class GpuEpochs:
    """The host's factors get a copy of the stack after each epoch."""

    def __init__(self, engine: GpuEngine, work: GcpWorkspace) -> None:
        gpu, tensor, factors, options = engine.device, work.tensor, work.factors, work.options
        self._gpu, self._factors, self._options = gpu, factors, options
        self._route = copy.copy(work.exchange)
        self._route.device = gpu
        self._stack, self.gradient = gpu.upload(factors.stack), gpu.zeros((1, *factors.stack.shape), factors.dtype)
        self.state: tuple[Array, ...] = self._stack, gpu.zeros((2, *factors.stack.shape), factors.dtype)
        self._entries = engine.entries(tensor, factors, 1.0, np.dtype(np.float64))
        with tensor.team.together():
            if self._entries.streamed:
                raise InputError(
                    "gcp draws from all nonzeros, and they do not fit on the GPU; use more GPUs, or apr or als"
                )
            if not options.loss.built_in:
                _check_compiles(gpu, options.loss)
        self._ones, self.sampler = gpu.xp.ones(factors.rank), GpuSampler(engine, work, self._entries.resident)
        self._summing = self._bind_gradient()
        arguments = self._stack, self.gradient[0], self.state[1], gpu.upload(work.bounds)
        self._adam = gpu.bind(
            stochastic.adam, gpu.blocks_for(self._stack.size), *arguments, FLOOR_CEILING_EPSILON[options.dtype]
        )
        self.words = ["samples, gradient and update are on the GPU"]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        for step in range(self._options.epoch_iters):
            if step % BATCH == 0:
                self.sampler.refresh(self._stack)
                yield None
            self.add_gradient()
            self._route.sum_at_owners(self.gradient)
            self._adam(stochastic.step_size(rate, steps_before + step + 1))
            self._route.fetch(self._stack)
        self._factors.stack[:] = self._gpu.download(self._stack)

    def over_entries(self, corrected: bool) -> float:
        gpu, total = self._gpu, self._gpu.xp.zeros(1)
        for rows, values in self._entries.resident:
            terms, ones = gpu.xp.empty(values.size), gpu.xp.ones(values.size)
            for launch in self._bind_terms(terms, rows, values, ones, corrected * values.size, "value"):
                launch()
            total += terms.sum()
        return float(gpu.download(total)[0])

    def add_gradient(self) -> None:
        """Of new samples."""
        self.sampler.draw()
        for launch in self._summing:
            launch()

    def _bind_gradient(self) -> list[Launch]:
        gpu, factors, drawn = self._gpu, self._factors, self.sampler
        slopes = gpu.xp.zeros(drawn.data.size)
        if not slopes.size:
            return []
        launches = self._bind_terms(slopes, drawn.rows, drawn.data, drawn.weights, drawn.corrected, "derivative")
        for mode, first_row in enumerate(factors.offsets):
            out = self.gradient[0][factors.span(mode)]
            launches.append(sparse.bind_mttkrp(gpu, out, self._stack, drawn.rows, slopes, mode, first_row))
        return launches

    def _bind_terms(
        self, out: Array, rows: Array, data: Array, weights: Array, corrected: int, which: str
    ) -> list[Launch]:
        gpu, blocks = self._gpu, self._gpu.blocks_for(out.size)
        return [
            gpu.bind(sparse.predict, blocks, out, self._stack, rows, self._ones, ORDER=len(rows)),
            gpu.bind(sparse.weigh, blocks, out, data, weights, corrected, FUNCTION=inlined(self._options.loss, which)),
        ]


def _check_compiles(gpu: Gpu, loss: Loss) -> None:
    for which in "value", "derivative":
        try:
            gpu.bind(sparse.weigh, 1, *(gpu.xp.ones(1) for _ in range(3)), 0, FUNCTION=inlined(loss, which))()
        except Exception as error:  # numba-cuda raises several kinds, KeyError among them
            raise InputError(
                f"the loss's {which} does not compile for a GPU, where it can use arithmetic and the math module"
            ) from error
