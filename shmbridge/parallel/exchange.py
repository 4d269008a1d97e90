"""MPI as two verbs: sum the rows that I touched at their owners, and fetch the rows that I need.

A node's procs share one copy of the rows. So sums first meet at the row's agent on each node, and only agents talk to
other nodes. The owner is one of the agents.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST, Device
from shmbridge.parallel.shares import RankGroups
from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team

BUFFER_BYTES = 1 << 20  # of the rows that a proc sends at once, about
LONGEST_TURN = 64  # neighbouring rows with one owner, so that procs seldom write to the same cache line


class Traffic(NamedTuple):
    """Rows, grouped by the proc at the other end."""

    rows: Indices
    counts: list[int]

    @property
    def firsts(self) -> Indices:
        return np.cumsum([0, *self.counts])

    def in_rounds(self, each: int, rounds: int) -> list["Traffic"]:
        """With up to `each` rows for a proc in every round."""
        if rounds == 1:
            return [self]
        groups = np.split(self.rows, self.firsts[1:-1])
        pieces = ([group[start : start + each] for group in groups] for start in range(0, rounds * each, each))
        return [Traffic(np.concatenate(some), list(map(len, some))) for some in pieces]

    def only(self, procs: Sequence[bool]) -> "Traffic":
        return Traffic(self.rows[np.repeat(procs, self.counts)], np.multiply(self.counts, procs).tolist())


class Hop:
    """The rows that this proc borrows from others of a team, and those that it lends them."""

    def __init__(
        self, team: Team, borrowed: Traffic, lent: Traffic, each: int = 1 << 62, groups: RankGroups | None = None
    ) -> None:
        """A message has up to `each` rows, on which the procs agree. Of a row, only the borrower's columns travel."""
        self.team, self.borrowed, self.lent, self._pieces = team, borrowed, lent, groups.pieces if groups else 1
        if groups and groups.pieces > 1:
            borrowed = Traffic(borrowed.rows * groups.pieces + groups.of(team.proc), borrowed.counts)
            lent = Traffic(lent.rows * groups.pieces + np.repeat(groups.of_procs, lent.counts), lent.counts)
        rounds = -(-max(*borrowed.counts, *lent.counts) // each)
        self._rounds = list(zip(borrowed.in_rounds(each, rounds), lent.in_rounds(each, rounds), strict=True))

    def sum(self, sums: Rows, device: Device = HOST) -> None:
        """`sums` is copies x rows x columns. The borrowed rows are added to the lenders', and become zero."""
        for borrowed, lent in self._rounds:
            self._move(sums, borrowed, lent, True, device)

    def fetch(self, factor: Rows, device: Device = HOST) -> None:
        for borrowed, lent in self._rounds:
            self._move(factor[None], lent, borrowed, False, device)

    def _move(self, matrix: Rows, sent: Traffic, received: Traffic, are_sums: bool, device: Device) -> None:
        matrix = matrix.reshape(len(matrix), matrix.shape[1] * self._pieces, matrix.shape[2] // self._pieces)
        out, into = (np.empty((some.rows.size, matrix.shape[-1]), matrix.dtype) for some in (sent, received))
        device.take_rows(out, matrix, sent.rows, are_sums)
        self.team.swap_rows(out, sent.counts, into, received.counts)
        device.put_rows(matrix[0], into, received.rows, are_sums)

    def narrowed(self, wanted: Indices) -> tuple[Traffic, Traffic]:
        """What is borrowed and lent, if each proc wants only these ascending places among its borrowed rows."""
        (firsts, lent_firsts, asks, answers), swap = self._groups, self.team.swap_rows
        counts, asked_counts = np.diff(np.searchsorted(wanted, firsts)), np.zeros(self.team.size, np.int64)
        swap(counts[asks > 0], asks.tolist(), heard := np.empty(answers.sum(), np.int64), answers.tolist())
        asked_counts[answers > 0] = heard
        asked = np.empty(asked_counts.sum(), np.int64)  # as places within what each proc borrows from this one
        swap(wanted - np.repeat(firsts[:-1], counts), counts.tolist(), asked, asked_counts.tolist())
        asked += np.repeat(lent_firsts[:-1], asked_counts)
        return Traffic(self.borrowed.rows[wanted], counts.tolist()), Traffic(
            self.lent.rows[asked], asked_counts.tolist()
        )

    @cached_property
    def _groups(self) -> tuple[Indices, Indices, Indices, Indices]:
        return self.borrowed.firsts, self.lent.firsts, np.sign(self.borrowed.counts), np.sign(self.lent.counts)


class RowExchange:
    """Each row that any proc uses is owned by one of its users. Only rows with several users ever travel."""

    def __init__(
        self,
        team: Team,
        node: Team,
        names: Indices,
        rows: Indices,
        count: int,
        row_bytes: int,
        device: Device = HOST,
        groups: RankGroups | None = None,
    ) -> None:
        """This proc keeps the row that all procs call ``names[j]`` (ascending, under `count`) at ``rows[j]``."""
        self._team, self._node, self._row_bytes, self.device = team, node, row_bytes, device
        turn = int(np.clip(count // (256 * team.size), 1, LONGEST_TURN))
        agents = _elect(node, names, count, turn, 0)
        alike = groups and groups._replace(of_procs=[groups.of(team.proc)] * node.size)
        self._local, is_agent = self._hop(node, names, rows, agents, alike), agents == node.proc
        owners = np.full(np.count_nonzero(is_agent), team.proc)
        if node.size < team.size:  # on every proc, or on none
            owners = _elect(team, names[is_agent], count, turn, 1)
        self._remote = self._hop(team, names[is_agent], rows[is_agent], owners, groups)
        self.owned: Indices = rows[is_agent][owners == team.proc]
        self.guests: Indices = self._remote.borrowed.rows  # of other nodes, for which this proc is the agent
        self._names = names if team.size > 1 else names[:0].copy()

    def sum_at_owners(self, sums: Rows) -> None:
        """`sums` is this proc's own, as copies x rows x columns. Owned rows get the totals, and the others zero.

        Afterwards, no proc of the node is still reading what it made its sums from.
        """
        self._local.sum(sums, self.device)
        self._remote.sum(sums, self.device)
        self._node.barrier()

    def fetch(self, factor: Rows) -> None:
        """Of a matrix that the node shares, once its owners have written their rows."""
        self._remote.fetch(factor, self.device)
        self._node.barrier()

    def direct(self) -> Hop:
        """Straight between each user and the owner."""
        borrowed, lent, guests = self._local.borrowed, self._local.lent, self._remote.borrowed
        if not self._team.any(self._node.size > 1):
            return self._remote
        by_row, owners = np.argsort(guests.rows), np.repeat(np.arange(self._team.size), guests.counts)
        of_lent, is_guest = np.full(lent.rows.size, self._team.proc), np.isin(lent.rows, guests.rows)
        of_lent[is_guest] = owners[by_row[np.searchsorted(guests.rows, lent.rows[is_guest], sorter=by_row)]]
        self._node.swap_rows(of_lent, lent.counts, of_borrowed := np.empty_like(borrowed.rows), borrowed.counts)
        rows = np.concatenate([self.owned, guests.rows, borrowed.rows])
        owners = np.concatenate([np.full(self.owned.size, self._team.proc), owners, of_borrowed])[
            order := rows.argsort()
        ]
        return self._hop(self._team, self._names, rows[order], owners)

    def _hop(
        self, team: Team, names: Indices, rows: Indices, holders: Indices, groups: RankGroups | None = None
    ) -> Hop:
        borrowed = np.flatnonzero(holders != team.proc)
        borrowed = borrowed[np.argsort(holders[borrowed], kind="stable")]
        counts = np.bincount(holders[borrowed], minlength=team.size)
        asked = team.swap(_filled(np.split(names[borrowed], counts.cumsum()[:-1])))
        lent = np.searchsorted(names, np.concatenate([names[:0], *asked.values()]))
        lent_counts = [len(asked.get(proc, ())) for proc in range(team.size)]
        peers = max(1, *team.gather_all(max(len(asked), int(np.count_nonzero(counts)))))
        each = max(BUFFER_BYTES // (peers * self._row_bytes), 64)
        return Hop(team, Traffic(rows[borrowed], counts.tolist()), Traffic(rows[lent], lent_counts), each, groups)


def _elect(team: Team, names: Indices, count: int, turn: int, level: int) -> Indices:
    """One of its users for each name. Each proc holds the election for a range, so none needs a table of all rows."""
    if team.size == 1:
        return np.zeros_like(names)
    edges = [stripe_of(count, team, proc)[0] for proc in range(1, team.size)]
    asked = team.swap(_filled(np.split(names, np.searchsorted(names, edges))))
    sizes, ballots = list(map(len, asked.values())), np.concatenate([names[:0], *asked.values()])
    by_name = np.argsort(ballots, kind="stable")
    users = np.repeat(np.array(list(asked), np.int64), sizes)[by_name]
    firsts = np.flatnonzero(np.diff(ballots[by_name], prepend=-1))
    user_counts, turns = np.diff(firsts, append=ballots.size), ballots[by_name[firsts]] // turn
    if level:  # unrelated to the first, or some agents would win all
        turns = (turns % 2**31 * 0x9E3779B1) >> 16
    winners = np.empty_like(ballots)
    winners[by_name] = np.repeat(users[firsts + turns % user_counts], user_counts)
    answers = team.swap(dict(zip(asked, np.split(winners, np.cumsum(sizes)[:-1]), strict=False)))
    return np.concatenate([names[:0], *answers.values()])


def _filled(by_proc: Sequence[Indices]) -> dict[int, Indices]:
    return {proc: some for proc, some in enumerate(by_proc) if some.size}
