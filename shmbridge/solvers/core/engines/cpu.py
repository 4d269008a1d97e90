"""This module says what a solver may ask of the device that it runs on, and implements that for the CPU."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.basics.tiles import CHUNK
from shmbridge.kernels.cpu.updates.least_squares import new_panels, solve_rows
from shmbridge.kernels.cpu.updates.multiplicative import update_rows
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

RowSolver = Callable[[int, Matrix], Matrix]  # takes a mode and an inverse; see `Engine.row_solver`


class Engine:
    """An Engine does a solver's heavy work on one kind of device. This class is the CPU's, and the base of the others.

    One engine serves every fit of a search. The calls that check or allocate memory are collective.
    """

    device: Device = HOST  # where the large arrays live
    largest_batched_order = 0  # eigenproblems up to this order are faster in one batch than one by one

    def __init__(self, team: Team, threads: Threads) -> None:
        self.team = team
        self.threads = threads
        self.tile_threads = threads  # the threads that share out a dense tensor's tiles

    def require_room(self, size: float, purpose: str) -> None:
        """Refuse to go on unless the device has `size` more bytes for each proc. The error names the `purpose`."""
        require_memory(self.team, size, purpose)

    def admit(self, factors: Factors) -> None:
        """Refuse factors that the device cannot hold. Factors check the host's memory themselves."""

    def blocks(self, tensor: DistributedTensor) -> Sequence[DensePart]:
        """Return this proc's blocks of a dense tensor, on the device."""
        return tensor.blocks

    def mttkrp(self, tensor: DistributedTensor, factors: Factors, data: Survey, ratios: bool) -> Mttkrp:
        """Prepare the MTTKRP of this tensor with these factors. With `ratios`, it is of the data over the model."""
        if tensor.is_dense:
            return DenseMttkrp(tensor.blocks, factors, data, ratios, self.threads)
        return SparseMttkrp(tensor.mttkrp_shares, factors, data, ratios, self.threads)

    def row_solver(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices]) -> RowSolver:
        """Return a function of a mode and a matrix H⁻¹ that does the least-squares update A = M H⁻¹.

        A is the mode's factor and M is its MTTKRP, the total of the copies in `sums[mode]`. Only the rows in
        `owned[mode]` are updated, and their sums are cleared. The function returns this proc's terms of the Gram
        matrix AᵀA, flattened, followed by its term of the inner product <A, M>.
        """
        return _RowSolver(factors, sums, owned, self.threads)

    def update_rows(
        self, factor: Rows, sums: Rows, previous: Rows, scales: Matrix, listed: Indices, momentum: float, rank: int
    ) -> Matrix:
        """Apply APR's multiplicative update to the `listed` rows of a factor.

        The kernel of this name explains the arguments. If `previous` is empty, there is no momentum. Return this
        proc's terms of the new column sums, followed by its term of the violation of the KKT conditions.
        """
        columns = factor.shape[1]
        spans = self.threads.spans(0, listed.size, 16 * rank)
        column_sums = np.empty((len(spans), 1, columns))  # each task has its own
        update = partial(update_rows, factor, sums, previous, scales, COLUMNS=columns, EXTRAPOLATES=previous.size > 0)
        tasks = [
            partial(update, out, listed[start:stop], momentum)
            for out, (start, stop) in zip(column_sums, spans, strict=True)
        ]
        violations = self.threads.run(tasks)
        return np.append(column_sums[:, 0].sum(axis=0), sum(violations))


class _RowSolver:
    """A _RowSolver is the CPU's `RowSolver`.

    Its kernels are bound once, since on a small tensor looking them up would take longer than running them.
    """

    def __init__(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices], threads: Threads) -> None:
        columns = factors.columns
        self._threads = threads
        self._grams = factors.allocate((threads.count, columns, columns))  # each task has its own
        scratch = factors.allocate((threads.count, 2, CHUNK, columns))
        self._panels = new_panels(columns)  # the bound kernels read the inverse from here, in blocks of columns
        constants = {"WIDTH": self._panels.shape[2]}
        self._tasks: list[list[Callable[[], float]]] = []  # for each mode
        for mode, rows in enumerate(owned):
            bind = partial(solve_rows.bind, factors.of(mode), sums[mode], self._panels, **constants)
            tasks = []
            for task, (start, stop) in enumerate(threads.spans(0, rows.size, columns**2 // 2)):
                tasks.append(bind(self._grams[task], scratch[task], rows[start:stop], factors.rank))
            self._tasks.append(tasks)

    def __call__(self, mode: int, inverse: Matrix) -> Matrix:
        rank = len(inverse)
        width = self._panels.shape[2]
        for panel, first in zip(self._panels, range(0, rank, width), strict=False):
            panel[:rank, : rank - first] = inverse[:, first : first + width]
        inner_products = self._threads.run(self._tasks[mode])
        gram = self._grams[: len(inner_products), :rank, :rank].sum(axis=0)
        return np.append(gram, sum(inner_products))
