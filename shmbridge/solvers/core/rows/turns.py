"""The order in which a proc solves its rows, so that few of their R x R matrices are under way at once.

A row's cells may lie on several procs. Each sends the owner its sum over them, and rows take turns by their index.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import Traffic
from shmbridge.solvers.core.cells.listed import ByRow
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

TURN_BYTES = 1 << 23  # of the matrices that a proc sends or receives at once, about


class _Turn(NamedTuple):
    sent: Indices  # rows
    sent_counts: list[int]
    received_counts: list[int]
    by_row: Indices  # the order of the received
    plan: Indices  # as `solve_each` takes it


class Turns:
    """For one mode. Every call is collective."""

    def __init__(self, factors: Factors, observed: Observed, mode: int, threads: Threads) -> None:
        self._team, self._threads, self._item = factors.team, threads, (factors.columns + 1) * factors.columns
        route, kinds, first = observed.exchanges[mode].direct(), observed.kinds[mode], factors.window[mode][0]
        self._travel = bool(factors.team.size > 1 and observed.listed.exist)
        most = max(factors.team.gather_all(max(route.borrowed.rows.size, route.lent.rows.size))) * self._travel
        count, owned = 1 + most * 8 * self._item // TURN_BYTES, observed.owned[mode][kinds.order]

        def some(traffic: Traffic, turn: int) -> tuple[Indices, list[int]]:
            places = np.flatnonzero(((traffic.rows + first) % count == turn) & self._travel)
            return traffic.rows[places], np.diff(np.searchsorted(places, traffic.firsts)).tolist()

        self._turns = []
        for turn in range(count):
            (lent, counts), own = some(route.lent, turn), np.flatnonzero((owned + first) % count == turn)
            by_row = np.argsort(lent, kind="stable")
            ends = np.searchsorted(lent[by_row], owned[own]), np.searchsorted(lent[by_row], owned[own], "right")
            plan = np.column_stack([owned[own], kinds.of_rows[kinds.order[own]], *ends])
            self._turns.append(_Turn(*some(route.borrowed, turn), counts, by_row, plan))

    def __call__(
        self, stack: Any, variances: Matrix, cells: ByRow, constants: dict[str, Any]
    ) -> Iterator[tuple[Indices, Matrix]]:
        """Each turn's plan, and the moments that were received for it."""
        for turn in self._turns:
            sent, received = np.empty((turn.sent.size, self._item)), np.empty((turn.by_row.size, self._item))
            if self._travel:
                pieces = (slice(*span) for span in cells.pieces(turn.sent, self._threads, self._item // 4))
                tasks = [(sent[piece], stack, variances, *cells, turn.sent[piece]) for piece in pieces]
                self._threads.run([partial(sum_moments, *task, **constants) for task in tasks])
                self._team.swap_rows(sent, turn.sent_counts, received, turn.received_counts)
            yield turn.plan, received[turn.by_row]
