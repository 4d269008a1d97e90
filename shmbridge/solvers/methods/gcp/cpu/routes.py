"""Which rows a step of GCP updates and exchanges, and the slots in which a proc keeps their gradients and moments."""

from collections.abc import Callable

import numpy as np

from shmbridge.kernels.cpu.adam import list_distinct
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.parallel.exchange import Hop, RowExchange, Traffic
from shmbridge.solvers.core.factors.factors import Factors

SAMPLES_PER_ROW = 1  # with more, nearly every row is touched, and listing them costs more than it saves

Settle = Callable[[Indices, Indices, bool], None]  # some owned rows, their slots, and whether they are distinct


class EveryRow:
    """A row's slot is its place in the stack, which is short beside the samples. Every call is collective."""

    words = "a step updates every row"

    def __init__(self, factors: Factors, exchange: RowExchange) -> None:
        self._factors, self._exchange = factors, exchange
        self.owned_slots = exchange.owned
        self.kept = self.count = len(factors.stack)  # the slots that have moments, and all

    def slots_for(self, cells: Indices) -> Indices:
        """Where `update` will leave the slots of a step's `cells`. Not collective."""
        return cells

    def update(self, settle: Settle, cells: Indices | None) -> None:
        """Bring the rows in `cells` up to date, or all rows."""
        settle(self._exchange.owned, self.owned_slots, True)
        self._exchange.fetch(self._factors.stack)

    def sum_at_owners(self, gradient: Rows) -> None:
        """After an `update` for some cells."""
        self._exchange.sum_at_owners(gradient)


class TouchedRows(EveryRow):
    """For one proc alone."""

    words = "a step updates the rows that it touches"

    def __init__(self, factors: Factors, exchange: RowExchange, samples: int) -> None:
        super().__init__(factors, exchange)
        self._seen = np.zeros(len(factors.stack), np.uint8)
        self._touched = np.empty(samples * len(factors.shape) + 1, np.int64)

    def update(self, settle: Settle, cells: Indices | None) -> None:
        if cells is None:
            super().update(settle, cells)
        else:
            self._update(settle, cells, self._touched[: list_distinct(self._touched, cells, self._seen)])

    def _update(self, settle: Settle, cells: Indices, touched: Indices) -> None:
        settle(touched, touched, True)


class TradedRows(TouchedRows):
    """The owned rows have the first slots, and the others that a step touches the rest. They go straight to owners."""

    def __init__(self, factors: Factors, exchange: RowExchange, samples: int) -> None:
        super().__init__(factors, exchange, samples)
        self._direct, team = exchange.direct(), factors.team
        borrowed, self.kept = self._direct.borrowed.rows, exchange.owned.size
        self.owned_slots, self.count = np.arange(self.kept), self.kept + min(self._touched.size, borrowed.size)
        self._slots, self._places = np.empty((2, len(factors.stack)), np.int64)
        self._slots[exchange.owned], self._places[exchange.owned] = self.owned_slots, -1
        self._places[borrowed] = np.arange(borrowed.size)
        self._of_cells = np.zeros((len(factors.shape), samples), np.int64)
        neighbours = factors.node.gather_all(team.proc)
        self._is_remote = [proc not in neighbours for proc in range(team.size)]

    def slots_for(self, cells: Indices) -> Indices:
        return self._of_cells

    def _update(self, settle: Settle, cells: Indices, touched: Indices) -> None:
        places, slots, team = self._places.take(touched), self._slots, self._factors.team
        borrowed, lent = self._direct.narrowed(np.sort(places.compress(places >= 0)))
        slots[borrowed.rows] = spare = np.arange(self.kept, self.kept + borrowed.rows.size)
        settle(lent.rows, lent_slots := slots.take(lent.rows), False)
        settle(own := touched.compress(places < 0), slots.take(own), True)
        if any(self._is_remote):
            Hop(team, borrowed.only(self._is_remote), lent.only(self._is_remote)).fetch(self._factors.stack)
        slots.take(cells, out=self._of_cells, mode="clip")
        self._summing = Hop(team, Traffic(spare, borrowed.counts), Traffic(lent_slots, lent.counts))
        self._factors.node.barrier()

    def sum_at_owners(self, gradient: Rows) -> None:
        self._summing.sum(gradient)
        self._factors.node.barrier()


def routes_for(factors: Factors, exchange: RowExchange, samples: int) -> EveryRow:
    """`samples` is how many this proc draws for a step."""
    if not factors.team.any(samples < SAMPLES_PER_ROW * len(factors.stack)):
        return EveryRow(factors, exchange)
    return (TouchedRows if factors.team.size == 1 else TradedRows)(factors, exchange, samples)
