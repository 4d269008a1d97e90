"""This module has the engine of a proc that has a GPU. Importing it does not load CUDA."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from shmbridge import on_demand
from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.gpu import device, rows
from shmbridge.kernels.gpu.entries import GpuEntries
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import place_on_host
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.engines.cpu import Engine, RowSolver
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.product import Mttkrp
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import DensePart, Matrix

TILE_ALLOWANCE = 1.25  # a dense array needs this many times its own size, with the copies of tiles that are in use
NONZEROS_SHARE = 0.7  # of the memory that the factors leave; the rest is for temporaries, as in sorting a chunk
GIB = 2**30


class GpuEngine(Engine):
    """A GpuEngine runs fits on one GPU. The first fit uploads the tensor, and later ones find it there."""

    device: device.Gpu
    largest_batched_order = 32  # cuSOLVER's batched eigensolver is meant for orders up to this

    def __init__(self, team: Team, threads: Threads) -> None:
        super().__init__(team, threads)
        self.tile_threads = threads.some(1)  # each tile's work is parallel on the GPU already
        place = place_on_host(team)
        with team.together():
            self.device = device.open_gpu(place)
        self._blocks: Sequence[DensePart] | None = None
        self._entries: GpuEntries | None = None

    def close(self) -> None:
        """Give the GPU's memory back."""
        self._blocks = None
        self._entries = None
        device.release_gpu()

    def require_room(self, size: float, purpose: str) -> None:
        self._room_after(TILE_ALLOWANCE * size, purpose)

    def admit(self, factors: Factors) -> None:
        count = factors.layout.count
        with self.team.together():
            if count >= 2**31:  # the kernels number rows in 32 bits
                raise InputError(f"on a GPU, a proc holds under 2^31 factor rows; this one has {count:,}")
        self._room_after((1 + rows.WORKING_COPIES) * factors.float64_bytes, "the factors")

    def blocks(self, tensor: DistributedTensor) -> Sequence[DensePart]:
        self.require_room(sum(block.values.nbytes for block in tensor.blocks), "its dense parts")
        return [DensePart(self.device.upload(block.values), block.box) for block in tensor.blocks]

    def entries(
        self, tensor: DistributedTensor, factors: Factors, scale: float, dtype: np.dtype[np.floating]
    ) -> GpuEntries:
        """Return this proc's nonzeros times `scale`, with as many on the GPU as fit. Only the first call uploads."""
        if self._entries is None:
            budget = NONZEROS_SHARE * self._room_after(rows.WORKING_COPIES * factors.float64_bytes, "the factors")
            if factors.memory is not None:
                budget = min(budget, factors.memory)
            parts = [share.part.entries(*share.entries) for share in tensor.shares]
            self._entries = GpuEntries(self.device, parts, factors.shifts(), scale, dtype, budget)
        return self._entries

    def mttkrp(self, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool) -> Mttkrp:
        if not tensor.is_dense:
            upload = partial(self.entries, tensor, factors, data.scale)
            return on_demand.gpu_mttkrp.GpuSparseMttkrp(self.device, upload, tensor, factors, data, ratios)
        if self._blocks is None:
            self._blocks = self.blocks(tensor)
        return on_demand.gpu_mttkrp.GpuDenseMttkrp(self._blocks, factors, data, ratios, self.threads)

    def row_solver(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices]) -> RowSolver:
        def solve(mode: int, inverse: Matrix) -> Matrix:
            return rows.solve_rows(self.device, factors.of(mode), sums[mode], inverse, owned[mode])

        return solve

    def update_rows(
        self, factor: Rows, sums: Rows, previous: Rows, scales: Matrix, listed: Indices, momentum: float, rank: int
    ) -> Matrix:
        return rows.update_rows(self.device, factor, sums, previous, scales, listed, momentum)

    def _room_after(self, size: float, purpose: str) -> float:
        """Return the bytes that `size` more would leave of this proc's share of its GPU's free memory.

        If they do not fit on some proc, all procs fail.
        """
        free = self.device.free_bytes()
        gpu_identity = os.uname().nodename, self.device.bus
        procs_on_this_gpu = self.team.gather_all(gpu_identity).count(gpu_identity)
        share = free / procs_on_this_gpu
        with self.team.together():
            if size > share:
                raise InputError(
                    f"a proc needs {size / GIB:,.1f} GiB for {purpose}, "
                    f"and has {share / GIB:,.1f} on its {self.device.name}"
                )
        return share - size
