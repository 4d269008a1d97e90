"""Take Adam's steps (Kingma and Ba 2015) on the factor rows, lazily.

A row is brought up to date only when a sample is about to read it. It then takes all the steps that it has missed.
"""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows, in_blocks, zeros
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.stochastic.adam import FLOOR_CEILING_EPSILON, schedule, settle_rows
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.methods.gcp.cpu.routes import EveryRow
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace


class Adam:
    """Adam keeps the two moments of each row's gradient with the proc that owns the row."""

    def __init__(self, work: GcpWorkspace, routes: EveryRow, gradient: Rows, threads: Threads) -> None:
        """`gradient` is where the caller sums each step's gradient, with a row for each slot of the `routes`."""
        factors = work.factors
        self._columns = factors.columns
        self._routes = routes
        self._threads = threads
        self.moments = factors.allocate((2 * routes.slots_with_moments, factors.columns), factors.dtype)
        self._first_missed_step = zeros((routes.slots_with_moments,), np.int64)
        self._settle_rows = partial(
            settle_rows,
            factors.stack,
            gradient,
            self.moments,
            self._first_missed_step,
            work.bounds,
            schedule(),
            FLOOR_CEILING_EPSILON[factors.dtype.name],
            **in_blocks(factors.stack),
            RELATIVE=work.is_relative,
        )
        self._rate = 0.0
        self._step = 0

    def rehearse(self) -> None:
        """Announce the kernel, so that a proc which is waiting can compile it."""
        with rehearsal():
            self._settle_rows(self._rate, self._step, self._routes.owned_slots, self._routes.owned_slots)

    def begin(self, rate: float, steps_before: int) -> None:
        """Begin an epoch, with every row up to date."""
        self._rate = rate
        self._step = steps_before
        self._first_missed_step[:] = steps_before + 1

    def bring_up_to_date(self, cells: Indices | None = None) -> None:
        """Go on to the next step, for the rows of these `cells` or else for all rows. Collective."""
        self._step += 1
        self._routes.update(self._settle, cells)

    def _settle(self, rows: Indices, slots: Indices, are_distinct: bool) -> None:
        """Take the rows' missed steps. Only distinct rows can be shared among threads."""
        spans = self._threads.spans(0, rows.size, 16 * self._columns) if are_distinct else [(0, rows.size)]
        settle = partial(self._settle_rows, self._rate, self._step)
        self._threads.run([partial(settle, rows[start:stop], slots[start:stop]) for start, stop in spans])
