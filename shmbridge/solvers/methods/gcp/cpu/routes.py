"""Choose which rows a step of GCP updates, and how they travel between procs.

A *slot* is a row of the arrays in which a proc keeps gradients and Adam's moments.
"""

from collections.abc import Callable

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.stochastic.adam import list_distinct
from shmbridge.parallel.exchange import Hop, RowExchange, Traffic
from shmbridge.solvers.core.factors.factors import Factors

SAMPLES_PER_ROW = 1  # With more, nearly every row is touched, and listing the rows costs more than it saves.

# A function that brings some owned rows up to date. It takes the rows, their slots, and whether they are distinct.
Settle = Callable[[Indices, Indices, bool], None]


class EveryRow:
    """EveryRow updates and exchanges the whole stack at each step, which suits a stack with fewer rows than samples.

    A row's slot is its place in the stack. `update` and `sum_at_owners` are collective.
    """

    words = "a step updates every row"

    def __init__(self, factors: Factors, exchange: RowExchange) -> None:
        self._factors = factors
        self._exchange = exchange
        self.owned_slots = exchange.owned
        self.slots = len(factors.stack)
        self.slots_with_moments = self.slots  # which come first

    def slots_for(self, cells: Indices) -> Indices:
        """Return the array in which `update` will leave the slots of a step's `cells`."""
        return cells

    def update(self, settle: Settle, cells: Indices | None) -> None:
        """Bring at least the rows of these `cells` up to date, or for None, all rows."""
        settle(self._exchange.owned, self.owned_slots, True)
        self._exchange.fetch(self._factors.stack)

    def sum_at_owners(self, gradient: Rows) -> None:
        """Send the gradient of the cells of the last `update` to the owners of their rows."""
        self._exchange.sum_at_owners(gradient)


class TouchedRows(EveryRow):
    """TouchedRows updates only the rows that a step's samples have. It is for one proc alone."""

    words = "a step updates the rows that it touches"

    def __init__(self, factors: Factors, exchange: RowExchange, samples: int) -> None:
        super().__init__(factors, exchange)
        self._seen = np.zeros(len(factors.stack), np.uint8)
        self._touched = np.empty(samples * len(factors.shape) + 1, np.int64)

    def update(self, settle: Settle, cells: Indices | None) -> None:
        if cells is None:
            super().update(settle, cells)
        else:
            count = list_distinct(self._touched, cells, self._seen)
            self._update_touched(settle, cells, self._touched[:count])

    def _update_touched(self, settle: Settle, cells: Indices, touched: Indices) -> None:
        settle(touched, touched, True)


class TradedRows(TouchedRows):
    """TradedRows does the same on several procs. Each step, a proc borrows the touched rows straight from their owners.

    The owned rows have the first slots. The borrowed ones get the rest, anew at each step.
    """

    def __init__(self, factors: Factors, exchange: RowExchange, samples: int) -> None:
        super().__init__(factors, exchange, samples)
        self._direct = exchange.direct()
        borrowable = self._direct.borrowed.rows
        self.owned_slots = np.arange(exchange.owned.size)
        self.slots_with_moments = exchange.owned.size
        self.slots = exchange.owned.size + min(self._touched.size, borrowable.size)
        self._slot_of_row = np.empty(len(factors.stack), np.int64)
        self._slot_of_row[exchange.owned] = self.owned_slots
        self._place_of_row = np.empty(len(factors.stack), np.int64)  # among the borrowable rows, or -1 if it is owned
        self._place_of_row[exchange.owned] = -1
        self._place_of_row[borrowable] = np.arange(borrowable.size)
        self._slots_of_cells = np.zeros((len(factors.shape), samples), np.int64)
        on_this_node = factors.node.gather_all(factors.team.proc)
        self._is_remote = [proc not in on_this_node for proc in range(factors.team.size)]

    def slots_for(self, cells: Indices) -> Indices:
        return self._slots_of_cells

    def _update_touched(self, settle: Settle, cells: Indices, touched: Indices) -> None:
        team = self._factors.team
        places = self._place_of_row.take(touched)
        borrowed, lent = self._direct.restricted_to(np.sort(places.compress(places >= 0)))
        borrowed_slots = np.arange(self.slots_with_moments, self.slots_with_moments + borrowed.rows.size)
        self._slot_of_row[borrowed.rows] = borrowed_slots
        lent_slots = self._slot_of_row.take(lent.rows)
        settle(lent.rows, lent_slots, False)  # several procs may have asked for the same row
        own = touched.compress(places < 0)
        settle(own, self._slot_of_row.take(own), True)
        if any(self._is_remote):  # procs on this node share the stack
            Hop(team, borrowed.only(self._is_remote), lent.only(self._is_remote)).fetch(self._factors.stack)
        self._slot_of_row.take(cells, out=self._slots_of_cells, mode="clip")
        self._way_back = Hop(team, Traffic(borrowed_slots, borrowed.counts), Traffic(lent_slots, lent.counts))
        self._factors.node.barrier()

    def sum_at_owners(self, gradient: Rows) -> None:
        self._way_back.sum(gradient)
        self._factors.node.barrier()


def routes_for(factors: Factors, exchange: RowExchange, samples: int) -> EveryRow:
    """Return the routes that suit so many `samples` for each step on this proc. Collective."""
    if not factors.team.any(samples < SAMPLES_PER_ROW * len(factors.stack)):
        return EveryRow(factors, exchange)
    if factors.team.size == 1:
        return TouchedRows(factors, exchange, samples)
    return TradedRows(factors, exchange, samples)
