"""What a solver may ask of the device that it runs on, and how the CPU does it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.least_squares import new_panels, solve_rows
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.multiplicative import update_rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.tiles import CHUNK
from shmbridge.kernels.device import HOST, Device
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp.dense import DenseMttkrp
from shmbridge.solvers.core.mttkrp.product import Mttkrp
from shmbridge.solvers.core.mttkrp.sparse import SparseMttkrp
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import DensePart, Matrix

RowSolver = Callable[[int, Matrix], Matrix]


class Engine:
    """One serves every fit of a search. Calls that make something are collective."""

    device: Device = HOST  # holds the arrays
    longest_batched = 0  # the order up to which eigenproblems are faster in a batch

    def __init__(self, team: Team, threads: Threads) -> None:
        self.team, self.threads = team, threads
        self.tile_threads = threads  # that share out a dense tensor's tiles

    def require_room(self, size: float, purpose: str) -> None:
        require_memory(self.team, size, purpose)

    def admit(self, factors: Factors) -> None:
        """Refuse factors that the device cannot hold. They have reserved the host's memory themselves."""

    def blocks(self, tensor: DistributedTensor) -> Sequence[DensePart]:
        """This proc's, on the device."""
        return tensor.blocks

    def mttkrp(self, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool) -> Mttkrp:
        if tensor.is_dense:
            return DenseMttkrp(tensor.blocks, factors, data, ratios, self.threads)
        return SparseMttkrp(tensor.walked, factors, data, ratios, self.threads)

    def row_solver(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices]) -> RowSolver:
        """It sets a mode's owned rows to their sums times an inverse, and drains the sums.

        It returns this proc's share of the new Gram matrix, flat, and after it of the rows' product with their sums.
        """
        return _RowSolver(factors, sums, owned, self.threads)

    def update_rows(
        self, factor: Rows, sums: Rows, previous: Rows, scales: Matrix, listed: Indices, momentum: float, rank: int
    ) -> Matrix:
        """As the kernel of this name. Without `previous` rows, there is no momentum.

        Returns this proc's share of the column sums, and after them of the violation.
        """
        columns = factor.shape[1]
        spans = self.threads.spans(0, listed.size, 16 * rank)
        column_sums, task = np.empty((len(spans), 1, columns)), partial(update_rows, factor, sums, previous, scales)
        violations = self.threads.run(
            [
                partial(task, out, listed[slice(*span)], momentum, COLUMNS=columns, EXTRAPOLATES=bool(previous.size))
                for out, span in zip(column_sums, spans, strict=True)
            ]
        )
        return np.append(column_sums[:, 0].sum(axis=0), sum(violations))


class _RowSolver:
    """Its kernels are bound once, since on a small tensor the look-up would outlast them."""

    def __init__(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices], threads: Threads) -> None:
        self._threads, columns = threads, factors.columns
        self._grams = factors.allocate((threads.count, columns, columns))
        work = factors.allocate((threads.count, 2, CHUNK, columns))
        self._inverse = new_panels(columns)
        constants = {"COLUMNS": columns, "WIDTH": self._inverse.shape[2]}
        self._solves: list[list[Callable[[], float]]] = []
        for mode, rows in enumerate(owned):
            bind = partial(solve_rows.bind, factors.of(mode), sums[mode], self._inverse, **constants)
            spans = enumerate(threads.spans(0, rows.size, columns**2 // 2))
            self._solves.append([bind(self._grams[i], work[i], rows[slice(*span)], factors.rank) for i, span in spans])

    def __call__(self, mode: int, inverse: Matrix) -> Matrix:
        rank, width = len(inverse), self._inverse.shape[2]
        for panel, first in zip(self._inverse, range(0, rank, width), strict=False):
            panel[:rank, : rank - first] = inverse[:, first : first + width]
        inners = self._threads.run(self._solves[mode])
        return np.append(self._grams[: len(inners), :rank, :rank].sum(axis=0), sum(inners))
