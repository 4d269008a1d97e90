"""Run GCP's epochs on a GPU. With one proc, the host only queues work until an epoch's end."""

import copy
from collections.abc import Iterator

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.stochastic.adam import FLOOR_CEILING_EPSILON
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse, stochastic
from shmbridge.kernels.gpu.device import Gpu, Launch
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.methods.gcp.gpu.sampler import GpuSampler
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor.losses import Loss

BATCH_STEPS = 50  # between pauses, and between refreshes of the magnitudes that the sampler draws by


class GpuEpochs:
    """GpuEpochs are the `Epochs` that step on a copy of the stack. It returns to the host after each epoch."""

    def __init__(self, engine: GpuEngine, work: GcpWorkspace) -> None:
        self._gpu = gpu = engine.device
        self._factors = factors = work.factors
        self._options = options = work.options
        self._exchange = copy.copy(work.exchange)
        self._exchange.device = gpu
        self._stack = gpu.upload(factors.stack)
        self.gradient = gpu.zeros((1, *factors.stack.shape), factors.dtype)
        moments = gpu.zeros((2, *factors.stack.shape), factors.dtype)
        self.state: tuple[Array, ...] = self._stack, moments
        self._entries = engine.entries(work.tensor, factors, 1.0, np.dtype(np.float64))
        with factors.team.together():
            if self._entries.streamed:
                raise InputError(
                    "gcp draws from all nonzeros, and they do not fit on the GPU; use more GPUs, or apr or als"
                )
            if not options.loss.built_in:
                _check_compiles(gpu, options.loss)
        self._unit_weights = gpu.xp.ones(factors.rank)  # of the components
        self.sampler = GpuSampler(engine, work, self._entries.resident)
        self._gradient_launches = self._bind_gradient()
        self._adam = gpu.bind(
            stochastic.adam,
            gpu.blocks_for(self._stack.size),
            self._stack,
            self.gradient[0],
            moments,
            gpu.upload(work.bounds),
            FLOOR_CEILING_EPSILON[options.dtype],
        )
        self.words = ["samples, gradient and update are on the GPU"]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        for step in range(self._options.epoch_iters):
            if step % BATCH_STEPS == 0:
                self.sampler.refresh(self._stack)
                yield None
            self.add_gradient()
            self._exchange.sum_at_owners(self.gradient)
            self._adam(stochastic.step_size(rate, steps_before + step + 1))
            self._exchange.fetch(self._stack)
        self._factors.stack[:] = self._gpu.download(self._stack)

    def over_entries(self, corrected: bool) -> float:
        gpu = self._gpu
        total = gpu.xp.zeros(1)
        for rows, values in self._entries.resident:
            terms = gpu.xp.empty(values.size)
            weights = gpu.xp.ones(values.size)
            for launch in self._bind_terms(terms, rows, values, weights, values.size if corrected else 0, "value"):
                launch()
            total += terms.sum()
        return float(gpu.download(total)[0])

    def add_gradient(self) -> None:
        """Draw new samples, and add their gradient to `gradient`."""
        self.sampler.draw()
        for launch in self._gradient_launches:
            launch()

    def _bind_gradient(self) -> list[Launch]:
        """Return the launches that compute the samples' weighted slopes, and then their MTTKRP in each mode."""
        gpu = self._gpu
        sampler = self.sampler
        slopes = gpu.xp.zeros(sampler.data.size)
        if not slopes.size:
            return []
        samples = sampler.rows, sampler.data, sampler.weights, sampler.corrected
        launches = self._bind_terms(slopes, *samples, "derivative")
        for mode, first_row in enumerate(self._factors.offsets):
            sums = self.gradient[0][self._factors.span(mode)]
            launches.append(sparse.bind_mttkrp(gpu, sums, self._stack, sampler.rows, slopes, mode, first_row))
        return launches

    def _bind_terms(
        self, out: Array, rows: Array, data: Array, weights: Array, corrected: int, which: str
    ) -> list[Launch]:
        """Return the launches that set `out` to each cell's weight times the loss's "value" or "derivative" there.

        For the first `corrected` cells, that of a zero is subtracted.
        """
        gpu = self._gpu
        blocks = gpu.blocks_for(out.size)
        return [
            gpu.bind(sparse.predict, blocks, out, self._stack, rows, self._unit_weights, ORDER=len(rows)),
            gpu.bind(sparse.weigh, blocks, out, data, weights, corrected, FUNCTION=inlined(self._options.loss, which)),
        ]


def _check_compiles(gpu: Gpu, loss: Loss) -> None:
    """Try a user's own loss on one cell, so that a failure gets a plain message."""
    for which in "value", "derivative":
        try:
            model, data, weights = (gpu.xp.ones(1) for _ in range(3))
            gpu.bind(sparse.weigh, 1, model, data, weights, 0, FUNCTION=inlined(loss, which))()
        except Exception as error:  # numba-cuda raises several kinds, KeyError among them
            raise InputError(
                f"the loss's {which} does not compile for a GPU, where it can use arithmetic and the math module"
            ) from error
