"""MPI as two verbs: sum the rows that I touched at their owners, and fetch the rows that I need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST, Device
from shmbridge.parallel.team import Team


class Traffic(NamedTuple):
    """Rows grouped by the proc at the other end, and a buffer for them."""

    rows: Indices
    counts: list[int]
    buffer: Rows

    def some(self, places: Indices, counts: Sequence[int]) -> "Traffic":
        return Traffic(self.rows[places], list(counts), self.buffer[: places.size])

    @property
    def firsts(self) -> Indices:
        return np.cumsum([0, *self.counts])


class Route(NamedTuple):
    """The rows that this proc borrows from their owners, and those that it lends. No `team` if none ever travel."""

    team: Team | None
    borrowed: Traffic
    lent: Traffic
    device: Device = HOST  # that holds the matrices

    def sum_at_owners(self, sums: Rows) -> None:
        """`sums` is copies x rows x columns. Afterwards owned rows hold the totals, and the others are zero."""
        if self.team:
            self._move(self.team, sums, self.borrowed, self.lent, True)

    def fetch(self, factor: Rows) -> None:
        if self.team:
            self._move(self.team, factor[None], self.lent, self.borrowed, False)

    def _move(self, team: Team, matrix: Rows, sent: Traffic, received: Traffic, are_sums: bool) -> None:
        self.device.take_rows(sent.buffer, matrix, sent.rows, are_sums)
        team.swap_rows(sent.buffer, sent.counts, received.buffer, received.counts)
        self.device.put_rows(matrix[0], received.buffer, received.rows, are_sums)


class RowExchange:
    """Each row that any proc uses is owned by one of its users. Only rows with several users ever travel."""

    def __init__(
        self,
        team: Team,
        names: Indices,
        rows: Indices,
        count: int,
        columns: int,
        dtype: DTypeLike,
        device: Device = HOST,
    ) -> None:
        """This proc keeps the row that all procs call ``names[j]`` (ascending, under `count`) at ``rows[j]``."""
        owners = _elect_owners(team, names, count)
        self.owned: Indices = rows[owners == team.proc]

        borrowed = np.flatnonzero(owners != team.proc)
        borrowed = borrowed[np.argsort(owners[borrowed], kind="stable")]
        counts: list[int] = np.bincount(owners[borrowed], minlength=team.size).tolist()
        asked = team.swap(np.split(names[borrowed], np.cumsum(counts)[:-1]))
        lent = np.searchsorted(names, np.concatenate(asked))
        self.whole = Route(
            team if any(team.gather_all(borrowed.size)) else None,
            Traffic(rows[borrowed], counts, np.empty((borrowed.size, columns), dtype)),
            Traffic(rows[lent], [some.size for some in asked], np.empty((lent.size, columns), dtype)),
            device,
        )
        self._row_count, self._places = int(rows.max(initial=0)) + 1, np.empty(0, np.int64)

    def route_for(self, touched: Indices) -> tuple[Route, Indices]:
        """The route of only the distinct rows that each proc has `touched`, and those of them that it owns."""
        team, borrowed, lent, _ = self.whole
        if not team:
            return self.whole, touched
        if not self._places.size:
            self._places = np.full(self._row_count, -1)
            self._places[borrowed.rows] = np.arange(borrowed.rows.size)
        places = self._places.take(touched)
        wanted, firsts = np.sort(places.compress(places >= 0)), borrowed.firsts
        counts, each = np.diff(np.searchsorted(wanted, firsts)), [1] * team.size
        asked_counts = np.empty_like(counts)
        team.swap_rows(counts[:, None], each, asked_counts[:, None], each)
        asked = np.empty(asked_counts.sum(), np.int64)  # as places within what each proc borrows from this one
        within = wanted - np.repeat(firsts[:-1], counts)
        team.swap_rows(within[:, None], counts.tolist(), asked[:, None], asked_counts.tolist())
        asked += np.repeat(lent.firsts[:-1], asked_counts)
        route = Route(team, borrowed.some(wanted, counts.tolist()), lent.some(asked, asked_counts.tolist()))
        return route, touched.compress(places < 0)


def _elect_owners(team: Team, names: Indices, name_count: int) -> Indices:
    """Each proc holds the election for an equal range of names, so none needs a table of all rows."""
    if team.size == 1:
        return np.zeros_like(names)
    edges = [name_count * proc // team.size for proc in range(1, team.size)]
    asked = team.swap(np.split(names, np.searchsorted(names, edges)))
    sizes = [ballots.size for ballots in asked]
    ballots = np.concatenate(asked)
    by_name = np.argsort(ballots, kind="stable")
    users = np.repeat(np.arange(team.size), sizes)[by_name]
    firsts = np.flatnonzero(np.diff(ballots[by_name], prepend=-1))
    user_counts = np.diff(firsts, append=ballots.size)
    turns = ballots[by_name[firsts]] % user_counts  # spreads shared rows evenly
    owners = np.empty_like(ballots)
    owners[by_name] = np.repeat(users[firsts + turns], user_counts)
    return np.concatenate(team.swap(np.split(owners, np.cumsum(sizes)[:-1])))
