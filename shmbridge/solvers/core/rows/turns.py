"""This module splits a mode's row solves into turns, so that few of their R x R matrices are under way at once.

A row's listed cells may lie on several procs. Each of those sends the row's owner its moments, which are its sums of
p pᵀ over those cells. Row i takes its turn with all rows whose index leaves the same remainder by the number of turns.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import Traffic
from shmbridge.solvers.core.cells.listed import ByRow
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

TURN_BYTES = 1 << 23  # of the moments that a proc sends or receives at once, about


class _Turn(NamedTuple):
    """A _Turn says which moments this proc sends and receives, and which of its rows it then solves."""

    sent_rows: Indices  # of other owners
    sent_counts: list[int]  # by proc
    received_counts: list[int]
    by_row: Indices  # the order that sorts the received moments by row
    plan: Indices  # for each row to solve: its index, its kind, and the start and stop of its sorted moments


class Turns:
    """Turns exchange the moments of one mode's rows. Every call is collective."""

    def __init__(self, factors: Factors, observed: Observed, mode: int, threads: Threads) -> None:
        self._team = factors.team
        self._threads = threads
        self._entries = (factors.columns + 1) * factors.columns  # in one row's moments
        self._moments_travel = bool(factors.team.size > 1 and observed.listed.exist)
        self._first_index = factors.window[mode][0]
        route = observed.exchanges[mode].direct()
        most_rows = max(factors.team.gather_all(max(route.borrowed.rows.size, route.lent.rows.size)))
        self._count = 1 + most_rows * 8 * self._entries // TURN_BYTES if self._moments_travel else 1

        kinds = observed.kinds[mode]
        owned = observed.owned[mode][kinds.order]
        owned_kinds = kinds.of_rows[kinds.order]
        self._turns = []
        for turn in range(self._count):
            received_rows, received_counts = self._traffic_in(turn, route.lent)
            by_row = np.argsort(received_rows, kind="stable")
            is_due = self._turn_of(owned) == turn
            starts = np.searchsorted(received_rows[by_row], owned[is_due])
            stops = np.searchsorted(received_rows[by_row], owned[is_due], "right")
            plan = np.column_stack([owned[is_due], owned_kinds[is_due], starts, stops])
            self._turns.append(_Turn(*self._traffic_in(turn, route.borrowed), received_counts, by_row, plan))

    def __call__(
        self, stack: Any, variances: Matrix, cells: ByRow, constants: dict[str, Any]
    ) -> Iterator[tuple[Indices, Matrix]]:
        """Yield each turn's plan, with the moments that other procs have sent for its rows."""
        for turn in self._turns:
            received = np.empty((turn.by_row.size, self._entries))
            if self._moments_travel:
                sent = np.empty((turn.sent_rows.size, self._entries))
                pieces = (slice(*span) for span in cells.pieces(turn.sent_rows, self._threads, self._entries // 4))
                tasks = [(sent[piece], stack, variances, *cells, turn.sent_rows[piece]) for piece in pieces]
                self._threads.run([partial(sum_moments, *task, **constants) for task in tasks])
                self._team.swap_rows(sent, turn.sent_counts, received, turn.received_counts)
                received = received[turn.by_row]
            yield turn.plan, received

    def _turn_of(self, rows: Indices) -> Indices:
        return (rows + self._first_index) % self._count

    def _traffic_in(self, turn: int, traffic: Traffic) -> tuple[Indices, list[int]]:
        """Return the rows of the `traffic` whose moments travel in this `turn`, and their count for each proc."""
        places = np.flatnonzero((self._turn_of(traffic.rows) == turn) & self._moments_travel)
        return traffic.rows[places], np.diff(np.searchsorted(places, traffic.firsts)).tolist()
