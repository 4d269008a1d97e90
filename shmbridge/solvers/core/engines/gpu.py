"""The engine of a proc that has a GPU."""

import math
import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from shmbridge import on_demand
from shmbridge.errors import InputError
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.gpu import device, rows
from shmbridge.kernels.gpu.entries import Entries
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import place_on_host
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.engines.cpu import Engine, RowSolver
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.product import Mttkrp
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import DensePart, Matrix

TILE_ROOM = 1.25  # what a dense array needs on the GPU with its tiles, over its own size
ENTRY_SHARE = 0.7  # of what the factors leave, for nonzeros


class GpuEngine(Engine):
    """The first start uploads the tensor, and the others find it there. Its kernels load CUDA when first needed."""

    device: device.Gpu
    longest_batched = 32  # cuSOLVER's batched eigensolver is meant for orders up to this

    def __init__(self, team: Team, threads: Threads) -> None:
        super().__init__(team, threads)
        self.tile_threads, place = threads.some(1), place_on_host(team)
        with team.together():
            self.device = device.open_gpu(place)
        self._blocks: Sequence[DensePart] | None = None
        self._entries: Entries | None = None

    def close(self) -> None:
        self._blocks = self._entries = None
        device.release_gpu()

    def require_room(self, size: float, purpose: str) -> None:
        self._room_after(TILE_ROOM * size, purpose)

    def admit(self, factors: Factors) -> None:
        with self.team.together():
            if (count := factors.layout.count) >= 2**31:
                raise InputError(f"on a GPU, a proc holds under 2^31 factor rows; this one has {count:,}")
        self._room_after((1 + rows.WORKING_COPIES) * factors.float64_bytes, "the factors")

    def blocks(self, tensor: DistributedTensor) -> Sequence[DensePart]:
        self.require_room(sum(block.values.nbytes for block in tensor.blocks), "its dense parts")
        return [DensePart(self.device.upload(block.values), block.box) for block in tensor.blocks]

    def entries(
        self, tensor: DistributedTensor, factors: Factors, scale: float, dtype: np.dtype[np.floating]
    ) -> Entries:
        if self._entries is None:
            room = ENTRY_SHARE * self._room_after(rows.WORKING_COPIES * factors.float64_bytes, "the factors")
            budget = min(room, math.inf if factors.memory is None else factors.memory)
            parts = [share.part.entries(*share.entries) for share in tensor.shares]
            self._entries = Entries(self.device, parts, factors.shifts(), scale, dtype, budget)
        return self._entries

    def mttkrp(self, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool) -> Mttkrp:
        if not tensor.is_dense:
            upload = partial(self.entries, tensor, factors, data.scale)
            return on_demand.gpu_mttkrp.GpuMttkrp(self.device, upload, tensor, factors, data, ratios)
        self._blocks = self.blocks(tensor) if self._blocks is None else self._blocks
        return on_demand.gpu_mttkrp.GpuDenseMttkrp(self._blocks, factors, data, ratios, self.threads)

    def row_solver(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices]) -> RowSolver:
        return lambda mode, inverse: rows.solve_rows(self.device, factors.of(mode), sums[mode], inverse, owned[mode])

    def update_rows(
        self, factor: Rows, sums: Rows, previous: Rows, scales: Matrix, listed: Indices, momentum: float, rank: int
    ) -> Matrix:
        return rows.update_rows(self.device, factor, sums, previous, scales, listed, momentum)

    def _room_after(self, size: float, purpose: str) -> float:
        """What `size` bytes leave of this proc's share of the GPU. If they do not fit on any, all procs fail."""
        free, place = self.device.free_bytes(), (os.uname().nodename, self.device.bus)
        share = free / self.team.gather_all(place).count(place)
        with self.team.together():
            if size > share:
                needs, has = (f"{count / 2**30:,.1f}" for count in (size, share))
                raise InputError(f"a proc needs {needs} GiB for {purpose}, and has {has} on its {self.device.name}")
        return share - size
