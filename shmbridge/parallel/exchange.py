"""Exchange factor rows between procs by two operations: sum rows at their owners, and fetch rows from them.

A proc *uses* the rows that its nonzeros touch. Each row has one *owner* among its users, which alone updates it.

The procs of a node share one copy of the rows. So a row's sums first meet at one user on each node, its *agent* there,
and only agents talk to other nodes. The owner is one of the agents.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.device import HOST, Device
from shmbridge.parallel.shares import RankGroups
from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team

BUFFER_BYTES = 1 << 20  # about so many bytes of rows leave a proc at a time, so that the buffers stay small

_LEAST_ROWS_PER_MESSAGE = 64  # a message may always have so many, or with many peers its overhead would dominate
_UNLIMITED_ROWS = 1 << 62  # more than any message has

# The users of a range of rows take turns to own them, a run of neighbouring rows at a time.
_LONGEST_RUN = 64  # rows, enough that procs seldom write to the same cache line
_RUNS_PER_PROC = 256  # a short mode gets shorter runs, so that each proc has about so many and the loads are even


class Traffic(NamedTuple):
    """A Traffic lists `rows` that travel, grouped by the proc at the other end: ``counts[p]`` of them for proc p."""

    rows: Indices
    counts: list[int]

    @property
    def firsts(self) -> Indices:
        """Return the position in `rows` at which each proc's group begins, and then the number of rows."""
        return np.cumsum([0, *self.counts])

    def in_batches(self, rows_per_proc: int, batches: int) -> list["Traffic"]:
        """Split the rows into so many `batches`, each of which has at most `rows_per_proc` for any one proc."""
        if batches == 1:
            return [self]
        groups = np.split(self.rows, self.firsts[1:-1])
        result = []
        for start in range(0, batches * rows_per_proc, rows_per_proc):
            pieces = [group[start : start + rows_per_proc] for group in groups]
            result.append(Traffic(np.concatenate(pieces), list(map(len, pieces))))
        return result

    def only(self, procs: Sequence[bool]) -> "Traffic":
        """Return the traffic with just those procs p for which ``procs[p]`` is true."""
        counts = [count if is_kept else 0 for count, is_kept in zip(self.counts, procs, strict=True)]
        return Traffic(self.rows[np.repeat(procs, self.counts)], counts)


class _Layout(NamedTuple):
    """A _Layout says how the rows of a `Traffic` are divided among the procs."""

    firsts: Indices
    is_peer: Indices  # 1 for each proc that has any of the rows, and 0 for the others


class Hop:
    """A Hop is one stage of an exchange: the rows that this proc has `borrowed` from others, and has `lent` to them.

    Sums travel from the borrower of a row to its lender, and the row's new values travel back. All procs that have
    rows in common must call the same methods.
    """

    def __init__(
        self,
        team: Team,
        borrowed: Traffic,
        lent: Traffic,
        rows_per_message: int = _UNLIMITED_ROWS,
        groups: RankGroups | None = None,
    ) -> None:
        """Plan the messages. All procs must give the same `rows_per_message`.

        With rank `groups`, only the borrower's own run of columns travels.
        """
        self.team = team
        self.borrowed = borrowed
        self.lent = lent
        self._column_runs = groups.column_runs if groups else 1
        if groups and groups.column_runs > 1:
            # `_move` then views each run of a row's columns as a row of its own.
            borrowed = Traffic(borrowed.rows * groups.column_runs + groups.of(team.proc), borrowed.counts)
            lent = Traffic(lent.rows * groups.column_runs + np.repeat(groups.of_procs, lent.counts), lent.counts)
        most_rows = max(*borrowed.counts, *lent.counts)
        batches = -(-most_rows // rows_per_message)
        borrowed_batches = borrowed.in_batches(rows_per_message, batches)
        lent_batches = lent.in_batches(rows_per_message, batches)
        self._batches = list(zip(borrowed_batches, lent_batches, strict=True))

    def sum(self, sums: Rows, device: Device = HOST) -> None:
        """Add the borrowed rows of `sums` (copies x rows x columns) to their lenders' rows, and set them to zero."""
        for borrowed, lent in self._batches:
            self._move(sums, sent=borrowed, received=lent, are_sums=True, device=device)

    def fetch(self, factor: Rows, device: Device = HOST) -> None:
        """Overwrite the borrowed rows of `factor` with their lenders' rows."""
        for borrowed, lent in self._batches:
            self._move(factor[None], sent=lent, received=borrowed, are_sums=False, device=device)

    def _move(self, matrix: Rows, sent: Traffic, received: Traffic, are_sums: bool, device: Device) -> None:
        """Send and receive rows of `matrix` (copies x rows x columns).

        If they `are_sums`, a row that is sent is the total of its copies, which become zero, and a row that is received
        is added to the first copy. Otherwise rows are just read and overwritten.
        """
        copies, rows, columns = matrix.shape
        width = columns // self._column_runs
        matrix = matrix.reshape(copies, rows * self._column_runs, width)
        outgoing = np.empty((sent.rows.size, width), matrix.dtype)
        incoming = np.empty((received.rows.size, width), matrix.dtype)
        device.take_rows(outgoing, matrix, sent.rows, are_sums)
        self.team.swap_rows(outgoing, sent.counts, incoming, received.counts)
        device.put_rows(matrix[0], incoming, received.rows, are_sums)

    def restricted_to(self, wanted: Indices) -> tuple[Traffic, Traffic]:
        """Return the rows that this proc borrows and those that it lends, if each proc wants only some of its own.

        `wanted` has ascending positions in ``borrowed.rows``.
        """
        borrowed, lent = self._layouts

        # Each borrower tells its lenders how many rows it wants of each.
        wanted_counts = np.diff(np.searchsorted(wanted, borrowed.firsts))
        told = wanted_counts[borrowed.is_peer > 0]
        heard = np.empty(lent.is_peer.sum(), np.int64)
        self.team.swap_rows(told, borrowed.is_peer.tolist(), heard, lent.is_peer.tolist())
        asked_counts = np.zeros(self.team.size, np.int64)
        asked_counts[lent.is_peer > 0] = heard

        # Then it tells them which, by their positions among the rows that the two procs have in common.
        told = wanted - np.repeat(borrowed.firsts[:-1], wanted_counts)
        asked = np.empty(asked_counts.sum(), np.int64)
        self.team.swap_rows(told, wanted_counts.tolist(), asked, asked_counts.tolist())
        asked += np.repeat(lent.firsts[:-1], asked_counts)

        still_borrowed = Traffic(self.borrowed.rows[wanted], wanted_counts.tolist())
        still_lent = Traffic(self.lent.rows[asked], asked_counts.tolist())
        return still_borrowed, still_lent

    @cached_property
    def _layouts(self) -> tuple[_Layout, _Layout]:
        """Return the layouts of the borrowed rows and of the lent ones."""
        borrowed = _Layout(self.borrowed.firsts, np.sign(self.borrowed.counts))
        lent = _Layout(self.lent.firsts, np.sign(self.lent.counts))
        return borrowed, lent


class RowExchange:
    """A RowExchange chooses the owners of a matrix's rows, and moves the rows that have several users.

    `owned` lists the rows that this proc owns. `remote_rows` lists those that another node owns, and for which this
    proc is the agent. Making an exchange is collective, and so are all of its methods.
    """

    def __init__(
        self,
        team: Team,
        node: Team,
        numbers: Indices,
        rows: Indices,
        count: int,
        row_bytes: int,
        device: Device = HOST,
        groups: RankGroups | None = None,
    ) -> None:
        """Plan the exchange for the rows that this proc uses.

        `numbers` are their global numbers, on which all procs agree. They ascend, and are less than `count`. This proc
        keeps the row ``numbers[j]`` at ``rows[j]`` in its own matrices.
        """
        self._team = team
        self._node = node
        self._row_bytes = row_bytes
        self.device = device
        run_length = int(np.clip(count // (_RUNS_PER_PROC * team.size), 1, _LONGEST_RUN))

        agents = _elect(node, numbers, count, run_length, shuffle=False)
        node_groups = None
        if groups:  # all procs of a node are in one rank group
            node_groups = groups._replace(of_procs=[groups.of(team.proc)] * node.size)
        self._within_node = self._hop(node, numbers, rows, agents, node_groups)

        is_agent = agents == node.proc
        agent_numbers = numbers[is_agent]
        agent_rows = rows[is_agent]
        if node.size < team.size:  # this is true on every proc, or on none
            owners = _elect(team, agent_numbers, count, run_length, shuffle=True)
        else:
            owners = np.full(agent_rows.size, team.proc)
        self._between_nodes = self._hop(team, agent_numbers, agent_rows, owners, groups)

        self.owned: Indices = agent_rows[owners == team.proc]
        self.remote_rows: Indices = self._between_nodes.borrowed.rows
        self._numbers = numbers if team.size > 1 else np.empty(0, numbers.dtype)  # one proc never needs them again

    def sum_at_owners(self, sums: Rows) -> None:
        """Total each proc's own `sums` (copies x rows x columns): its owned rows get the totals, and its others zero.

        Afterwards, no proc of the node is still reading what it made its sums from.
        """
        self._within_node.sum(sums, self.device)
        self._between_nodes.sum(sums, self.device)
        self._node.barrier()

    def fetch(self, factor: Rows) -> None:
        """Bring every used row of `factor`, which the node shares, up to date once the owners have written theirs."""
        self._between_nodes.fetch(factor, self.device)
        self._node.barrier()

    def direct(self) -> Hop:
        """Return one hop that goes straight between each user of a row and its owner, without agents."""
        team = self._team
        if not team.any(self._node.size > 1):  # then every user is its own agent
            return self._between_nodes
        remote_owners = np.repeat(np.arange(team.size), self._between_nodes.borrowed.counts)
        rows = np.concatenate([self.owned, self.remote_rows, self._within_node.borrowed.rows])
        owners = np.concatenate([np.full(self.owned.size, team.proc), remote_owners, self._ask_agents(remote_owners)])
        order = rows.argsort()  # which is the order of their numbers
        return self._hop(team, self._numbers, rows[order], owners[order])

    def _ask_agents(self, remote_owners: Indices) -> Indices:
        """Return the owners of the rows that this proc borrows within its node, as their agents know them.

        This proc answers in turn for the rows that it lends. It owns those, unless they are among its `remote_rows`.
        """
        borrowed, lent = self._within_node.borrowed, self._within_node.lent
        is_remote = np.isin(lent.rows, self.remote_rows)
        by_row = np.argsort(self.remote_rows)
        among_remote = by_row[np.searchsorted(self.remote_rows, lent.rows[is_remote], sorter=by_row)]
        lent_owners = np.full(lent.rows.size, self._team.proc)
        lent_owners[is_remote] = remote_owners[among_remote]
        borrowed_owners = np.empty_like(borrowed.rows)
        self._node.swap_rows(lent_owners, lent.counts, borrowed_owners, borrowed.counts)
        return borrowed_owners

    def _hop(
        self, team: Team, numbers: Indices, rows: Indices, lenders: Indices, groups: RankGroups | None = None
    ) -> Hop:
        """Return the hop in which this proc borrows ``rows[j]`` from proc ``lenders[j]``, unless that is itself."""
        if team.size == 1:  # Planning no traffic would take longer than an iteration of a small fit.
            nothing = Traffic(rows[:0], [0])
            return Hop(team, nothing, nothing, _LEAST_ROWS_PER_MESSAGE, groups)
        borrowed = np.flatnonzero(lenders != team.proc)
        borrowed = borrowed[np.argsort(lenders[borrowed], kind="stable")]
        borrowed_counts = np.bincount(lenders[borrowed], minlength=team.size)

        # Each proc learns what it lends when the borrowers ask for their rows by number.
        numbers_by_lender = np.split(numbers[borrowed], borrowed_counts.cumsum()[:-1])
        asked = team.swap(_without_empty(numbers_by_lender))
        lent = np.searchsorted(numbers, _joined(asked, numbers.dtype))
        lent_counts = [len(asked.get(proc, ())) for proc in range(team.size)]

        own_peers = max(len(asked), int(np.count_nonzero(borrowed_counts)))
        most_peers = max(1, *team.gather_all(own_peers))
        rows_per_message = max(BUFFER_BYTES // (most_peers * self._row_bytes), _LEAST_ROWS_PER_MESSAGE)
        borrowed_traffic = Traffic(rows[borrowed], borrowed_counts.tolist())
        lent_traffic = Traffic(rows[lent], lent_counts)
        return Hop(team, borrowed_traffic, lent_traffic, rows_per_message, groups)


def _elect(team: Team, numbers: Indices, count: int, run_length: int, shuffle: bool) -> Indices:
    """Return, for each of this proc's `numbers`, one of the procs that use that row. All get the same answer.

    Each proc decides for one range of the `count` rows, so that none needs a table of all. Among the u users of a row
    with the number n, the winner is the one at (n // run_length) mod u. With `shuffle`, that quotient is hashed first.
    A second election among the winners of a first needs this, or some of them would win every row.
    """
    if team.size == 1:
        return np.zeros_like(numbers)
    edges = [stripe_of(count, team, proc)[0] for proc in range(1, team.size)]
    numbers_by_decider = np.split(numbers, np.searchsorted(numbers, edges))
    asked = team.swap(_without_empty(numbers_by_decider))

    # A claim is one proc's use of one row. Sorting brings the claims to each row together.
    claims_per_proc = list(map(len, asked.values()))
    claims = _joined(asked, numbers.dtype)
    by_number = np.argsort(claims, kind="stable")
    sorted_claims = claims[by_number]
    users = np.repeat(np.array(list(asked), np.int64), claims_per_proc)[by_number]
    first_claims = np.flatnonzero(np.diff(sorted_claims, prepend=-1))
    user_counts = np.diff(first_claims, append=claims.size)

    runs = sorted_claims[first_claims] // run_length
    if shuffle:
        runs = (runs % 2**31 * 0x9E3779B1) >> 16  # Knuth's multiplicative hash, kept within 63 bits
    winners = np.empty_like(claims)
    winners[by_number] = np.repeat(users[first_claims + runs % user_counts], user_counts)

    winners_by_user = np.split(winners, np.cumsum(claims_per_proc)[:-1])  # one empty piece if nobody asked
    answers = team.swap(dict(zip(asked, winners_by_user, strict=False)))
    return _joined(answers, numbers.dtype)


def _without_empty(by_proc: Sequence[Indices]) -> dict[int, Indices]:
    """Return the arrays that are not empty under the numbers of their procs, as `Team.swap` takes them."""
    return {proc: array for proc, array in enumerate(by_proc) if array.size}


def _joined(by_proc: dict[int, Indices], dtype: np.dtype[np.int64]) -> Indices:
    """Concatenate the arrays that `Team.swap` returned, of which there may be none."""
    return np.concatenate([np.empty(0, dtype), *by_proc.values()])
