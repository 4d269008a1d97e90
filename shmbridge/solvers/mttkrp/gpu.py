"""Every mode's MTTKRP over this proc's nonzeros, on its GPU."""

from typing import Any, cast

import numpy as np

from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu import sparse
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.gpu.entries import Chunk, Entries
from shmbridge.kernels.losses import EPS
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.survey import Survey


def entries_on(gpu: Gpu, tensor: DistributedTensor, factors: Factors, scale: float, dtype: np.dtype[Any]) -> Entries:
    if "entries" not in tensor.uploaded:
        parts = [share.part.entries(*share.entries) for share in tensor.shares]
        tensor.uploaded["entries"] = Entries(gpu, parts, factors.shifts(), scale, dtype, factors.budget)
    return cast(Entries, tensor.uploaded["entries"])


class GpuMttkrp:
    """Used as `Mttkrp` is."""

    def __init__(self, gpu: Gpu, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool) -> None:
        self._gpu, self._factors, self._data, self._ratios = gpu, factors, data, ratios
        dtype, modes = np.dtype(np.float64) if ratios else factors.dtype, range(len(tensor.shape))
        self.weights, self.logs = np.zeros((1, factors.columns)), np.zeros(2)
        self.sums = [gpu.zeros((1, length, factors.columns), dtype) for length in factors.window.lengths]
        self._entries = entries_on(gpu, tensor, factors, data.scale, dtype)
        leaders = {share.part.sorted_by and share.part.sorted_by[0] for share in tensor.shares}
        self.words = [f"{len(self._entries.streamed)} chunk(s) of nonzeros stream from the host"] * bool(
            self._entries.streamed
        )
        for mode in modes:
            if sparse.fits_on_chip(gpu, self.sums[mode][0]):
                self.words.append(f"mode {mode} is summed on chip")
            elif leaders != {mode} and self._entries.add_sorted_copy(mode):
                self.words.append(f"mode {mode} walks a copy sorted by this mode")
            else:
                self.words.append(f"mode {mode} walks the nonzeros")

    def __call__(self, mode: int) -> Array:
        gpu, factors, out = self._gpu, self._factors, self.sums[mode][0]
        weights = gpu.upload(self.weights[0]) if self._ratios else None
        logs = gpu.xp.zeros(2) if self._ratios and mode == 0 else None
        for chunk in self._entries.chunks(mode):
            values = chunk.values if weights is None else self._divided(chunk, weights, logs)
            sparse.bind_mttkrp(gpu, out, factors.stack, chunk.rows, values, mode, factors.offsets[mode])()
        if weights is not None:
            out *= weights
        if logs is not None:
            self.logs = gpu.download(logs)
        return self.sums[mode]

    def refresh(self) -> None:
        """Nothing is kept between iterations."""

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
