"""Every mode's MTTKRP on this proc's GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.dimension_tree import KhatriRao, Prepare, multiply_whole
from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.gpu.entries import Chunk, Entries
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.dense import DenseMttkrp
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, Mttkrp
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS


class GpuDenseMttkrp(DenseMttkrp):
    def _contract(self, matrix: Array, right: KhatriRao, dtype: np.dtype[Any], prepare: Prepare | None) -> Array:
        return multiply_whole(matrix, right, self._factors.device.tile_cells)


class GpuMttkrp(Mttkrp):
    def __init__(
        self,
        gpu: Gpu,
        upload: Callable[[np.dtype[Any]], Entries],
        tensor: DistributedTensor,
        factors: Factors,
        data: Survey,
        ratios: bool,
    ) -> None:
        super().__init__(factors, data, ratios)
        self._gpu = gpu
        self.sums = [factors.allocate((1, length, factors.columns), self.dtype) for length in factors.window.lengths]
        self.entries = upload(self.dtype)
        leaders = {share.part.sorted_by and share.part.sorted_by[0] for share in tensor.shares}
        streamed = len(self.entries.streamed)
        self.words = [f"{streamed} chunk(s) of nonzeros stream from the host"] * bool(streamed)
        for mode in range(len(tensor.shape)):
            if sparse.fits_on_chip(gpu, self.sums[mode][0]):
                self.words.append(f"mode {mode} is summed on chip")
            elif leaders != {mode} and self.entries.add_sorted_copy(mode):
                self.words.append(f"mode {mode} walks a copy sorted by this mode")
            else:
                self.words.append(f"mode {mode} walks the nonzeros")

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        gpu, factors, out = self._gpu, self._factors, self.sums[mode][0]
        padded = None if weights is None else gpu.upload(np.pad(weights, (0, factors.columns - factors.rank)))
        logs = gpu.xp.zeros(2) if self._ratios and mode == 0 else None
        for chunk in self.entries.chunks(mode):
            values = chunk.values if padded is None else self._divided(chunk, padded, logs)
            sparse.bind_mttkrp(gpu, out, factors.stack, chunk.rows, values, mode, factors.offsets[mode])()
        if padded is not None:
            out *= padded
        return NO_LOGS if logs is None else gpu.download(logs)

    def _divided(self, chunk: Chunk, weights: Array, logs: Array | None) -> Array:
        gpu, data = self._gpu, self._data
        model = gpu.xp.empty(chunk.values.size)
        arguments = model, self._factors.stack, chunk.rows, weights
        gpu.bind(sparse.predict, gpu.blocks_for(model.size), *arguments, ORDER=len(chunk.rows))()
        model += max(data.largest * 1e-305, 1e-307)  # so that no ratio overflows
        if logs is not None:
            logs += gpu.xp.stack(
                [(chunk.values * gpu.xp.log(model + offset)).sum() for offset in (0, EPS * data.scale)]
            )
        return chunk.values / model
