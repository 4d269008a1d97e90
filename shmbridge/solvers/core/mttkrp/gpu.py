"""This module computes the MTTKRP on this proc's GPU. Importing it loads CUDA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.dense.dimension_tree import KhatriRao, Prepare, multiply_whole
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.gpu.entries import Chunk, GpuEntries
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.dense import DenseMttkrp
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, Mttkrp, ratio_guard
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS


class GpuDenseMttkrp(DenseMttkrp):
    """A GpuDenseMttkrp is the same dimension tree with tiles that suit a GPU. It serves least squares only."""

    def _contract(self, matrix: Array, right: KhatriRao, dtype: np.dtype[Any], prepare: Prepare | None) -> Array:
        return multiply_whole(matrix, right, self._factors.device.tile_cells)


class GpuSparseMttkrp(Mttkrp):
    """A GpuSparseMttkrp is the MTTKRP of this proc's nonzeros, with one launch of the kernel for each chunk of them.

    Atomic additions to the output are what costs most. So a short mode is summed in on-chip memory. A long mode reads
    nonzeros that are sorted by it, if there is room for a copy, so that neighbours add to the same row.
    """

    def __init__(
        self,
        gpu: Gpu,
        upload: Callable[[np.dtype[Any]], GpuEntries],
        tensor: DistributedTensor,
        factors: Factors,
        data: Survey,
        ratios: bool,
    ) -> None:
        """Allocate the outputs, and then `upload` the nonzeros, with values of the type that the kernel needs."""
        super().__init__(factors, data, ratios)
        self._gpu = gpu
        self.sums = [factors.allocate((1, length, factors.columns), self.dtype) for length in factors.window.lengths]
        self.entries = upload(self.dtype)
        self.plan_lines = []
        if self.entries.streamed:
            self.plan_lines.append(f"{len(self.entries.streamed)} chunk(s) of nonzeros stream from the host")
        sorted_modes = {share.part.sorted_by[0] if share.part.sorted_by else None for share in tensor.shares}
        for mode in range(len(tensor.shape)):
            if sparse.fits_on_chip(gpu, self.sums[mode][0]):
                self.plan_lines.append(f"mode {mode} is summed on chip")
            elif sorted_modes != {mode} and self.entries.add_sorted_copy(mode):
                self.plan_lines.append(f"mode {mode} walks a copy sorted by this mode")
            else:
                self.plan_lines.append(f"mode {mode} walks the nonzeros")

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        gpu = self._gpu
        factors = self._factors
        out = self.sums[mode][0]
        gpu_weights = None if weights is None else gpu.upload(np.pad(weights, (0, factors.columns - factors.rank)))
        logs = gpu.xp.zeros(2) if self._ratios and mode == 0 else None
        for chunk in self.entries.chunks(mode):
            values = chunk.values if gpu_weights is None else self._ratios_in_chunk(chunk, gpu_weights, logs)
            launch = sparse.bind_mttkrp(gpu, out, factors.stack, chunk.rows, values, mode, factors.offsets[mode])
            launch()
        if gpu_weights is not None:
            out *= gpu_weights
        return NO_LOGS if logs is None else gpu.download(logs)

    def _ratios_in_chunk(self, chunk: Chunk, weights: Array, logs: Array | None) -> Array:
        """Return x / m for the chunk's values x and the model's values m. Add Σ x log m, Σ x log(m + ε) to `logs`."""
        gpu = self._gpu
        model = gpu.xp.empty(chunk.values.size)
        arguments = model, self._factors.stack, chunk.rows, weights
        predict = gpu.bind(sparse.predict, gpu.blocks_for(model.size), *arguments, ORDER=len(chunk.rows))
        predict()
        model += ratio_guard(self._data)
        if logs is not None:
            offsets = 0, EPS * self._data.scale
            logs += gpu.xp.stack([(chunk.values * gpu.xp.log(model + offset)).sum() for offset in offsets])
        return chunk.values / model
