"""Adam over the procs' rows. A step updates and exchanges only those that its samples touch."""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.adam import FLOOR_CEILING_EPSILON, list_distinct, schedule, settle_rows
from shmbridge.kernels.cpu.matrices import Rows, in_blocks, zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import Route, RowExchange
from shmbridge.solvers.cp.factors import Factors

SAMPLES_PER_ROW = 1  # with more, nearly every row is touched, and listing them costs more than it saves


class Adam:
    def __init__(
        self, factors: Factors, exchange: RowExchange, gradient: Rows, bounds: Rows, samples: int, threads: Threads
    ) -> None:
        """`gradient` is where the caller sums each step's; `samples` is how many this proc draws for it."""
        self._factors, self._exchange, self._threads = factors, exchange, threads
        rows, moments = len(factors.stack), factors.allocate((2 * len(factors.stack), factors.columns), factors.dtype)
        self.state: tuple[Rows, ...] = factors.stack, moments
        self._owed_since = zeros((rows,), np.int64)
        limits = FLOOR_CEILING_EPSILON[factors.dtype.name]
        arguments = factors.stack, gradient, moments, self._owed_since, bounds, schedule(), limits
        self._settle_rows = partial(settle_rows, *arguments, **in_blocks(factors.stack))
        self.is_lazy = any(factors.team.gather_all(samples < SAMPLES_PER_ROW * rows))
        self.words = f"a step updates {'the rows that it touches' if self.is_lazy else 'every row'}"
        self._seen, self._touched = np.zeros(rows, np.uint8), np.empty(samples * len(factors.shape) + 1, np.int64)
        self._rate, self._now = 0.0, 0

    def rehearse(self) -> None:
        with rehearsal():
            self._settle_rows(self._rate, self._now, self._exchange.owned)
            self._exchange.whole.fetch(self._factors.stack)

    def begin(self, rate: float, steps_before: int) -> None:
        self._rate, self._now = rate, steps_before
        self._owed_since[:] = steps_before + 1

    def bring_up_to_date(self, cells: Indices | None = None) -> Route:
        """Go on to the next step, for the rows in `cells` or for all. Returns the route by which they were fetched."""
        self._now += 1
        if cells is None or not self.is_lazy:
            route, owned = self._exchange.whole, self._exchange.owned
        else:
            touched = self._touched[: list_distinct(self._touched, cells, self._seen)]
            route, owned = self._exchange.route_for(touched)
            if route.lent.rows.size:
                self._settle_rows(self._rate, self._now, route.lent.rows)  # on one thread, since rows repeat in it
        spans = self._threads.spans(0, owned.size, 16 * self._factors.columns)
        self._threads.run([partial(self._settle_rows, self._rate, self._now, owned[slice(*span)]) for span in spans])
        route.fetch(self._factors.stack)
        return route
