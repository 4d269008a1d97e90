"""MPI as two verbs: sum the rows that I touched at their owners, and fetch the rows that I need."""

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.dense import add_rows, take_rows
from shmbridge.parallel.team import Team
from shmbridge.tensor.model import Matrix

Indices = NDArray[np.int64]


class RowExchange:
    """Each row that any proc uses is owned by one of its users. Only rows with several users ever travel."""

    def __init__(self, team: Team, names: Indices, rows: Indices, name_count: int, columns: int) -> None:
        """This proc keeps the row that all procs call ``names[j]`` (ascending, under `name_count`) at ``rows[j]``."""
        self._team, self._columns = team, columns
        owners = _elect_owners(team, names, name_count)
        self.owned: Indices = rows[owners == team.proc]

        borrowed = np.flatnonzero(owners != team.proc)
        borrowed = borrowed[np.argsort(owners[borrowed], kind="stable")]
        self._borrowed_counts: list[int] = np.bincount(owners[borrowed], minlength=team.size).tolist()
        lent = team.swap(np.split(names[borrowed], np.cumsum(self._borrowed_counts)[:-1]))
        self._lent_counts = [asked.size for asked in lent]
        self._borrowed, self._lent = rows[borrowed], rows[np.searchsorted(names, np.concatenate(lent))]
        self._borrowed_buffer, self._lent_buffer = (np.empty((r.size, columns)) for r in (self._borrowed, self._lent))
        self._is_needed = any(team.gather_all(borrowed.size))

    def sum_at_owners(self, sums: Matrix) -> None:
        """Afterwards owned rows hold the totals, and the others are zero."""
        if self._is_needed:
            take_rows(self._borrowed_buffer, sums, self._borrowed, True, COLUMNS=self._columns)
            self._team.swap_rows(self._borrowed_buffer, self._borrowed_counts, self._lent_buffer, self._lent_counts)
            add_rows(sums, self._lent_buffer, self._lent, False, COLUMNS=self._columns)

    def fetch(self, factor: Matrix) -> None:
        if self._is_needed:
            take_rows(self._lent_buffer, factor, self._lent, False, COLUMNS=self._columns)
            self._team.swap_rows(self._lent_buffer, self._lent_counts, self._borrowed_buffer, self._borrowed_counts)
            add_rows(factor, self._borrowed_buffer, self._borrowed, True, COLUMNS=self._columns)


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
