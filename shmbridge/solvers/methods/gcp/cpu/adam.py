"""Adam over the procs' rows. Each row's moments are with its owner."""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.adam import FLOOR_CEILING_EPSILON, schedule, settle_rows
from shmbridge.kernels.cpu.matrices import Rows, in_blocks, zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.methods.gcp.cpu.routes import EveryRow
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace


class Adam:
    def __init__(self, work: GcpWorkspace, routes: EveryRow, gradient: Rows, threads: Threads) -> None:
        """`gradient` is where the caller sums each step's, by slot."""
        factors = work.factors
        self._columns, self._routes, self._threads = factors.columns, routes, threads
        self.moments = factors.allocate((2 * routes.kept, factors.columns), factors.dtype)
        self._owed_since = zeros((routes.kept,), np.int64)
        limits = FLOOR_CEILING_EPSILON[factors.dtype.name]
        arguments = factors.stack, gradient, self.moments, self._owed_since, work.bounds, schedule(), limits
        self._settle_rows = partial(settle_rows, *arguments, **in_blocks(factors.stack), RELATIVE=work.is_relative)
        self._rate, self._now = 0.0, 0

    def rehearse(self) -> None:
        with rehearsal():
            self._settle_rows(self._rate, self._now, self._routes.owned_slots, self._routes.owned_slots)

    def begin(self, rate: float, steps_before: int) -> None:
        self._rate, self._now = rate, steps_before
        self._owed_since[:] = steps_before + 1

    def bring_up_to_date(self, cells: Indices | None = None) -> None:
        """Go on to the next step, for the rows in `cells` or for all. Collective."""
        self._now += 1
        self._routes.update(self._settle, cells)

    def _settle(self, rows: Indices, slots: Indices, are_distinct: bool) -> None:
        spans = self._threads.spans(0, rows.size, 16 * self._columns) if are_distinct else [(0, rows.size)]
        settle = partial(self._settle_rows, self._rate, self._now)
        self._threads.run([partial(settle, rows[slice(*span)], slots[slice(*span)]) for span in spans])
