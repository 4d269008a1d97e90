"""Take sums over a model's factor rows in threads. Procs may hold the same row, and its owner alone counts it."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix
from shmbridge.tensor.chunks import chunks
from shmbridge.tensor.passes import CACHED_ENTRIES

Result = TypeVar("Result")


class OwnedRows:
    """OwnedRows are the rows of the stack that this proc answers for. Every call is collective."""

    def __init__(self, factors: Factors, threads: Threads) -> None:
        self._factors = factors
        self._threads = threads

    @cached_property
    def by_mode(self) -> list[Indices]:
        """Return each mode's owned rows of the stack."""
        factors = self._factors
        modes = range(len(factors.shape))
        if factors.team.size == 1:
            return [factors.offsets[mode] + np.arange(factors.window.lengths[mode]) for mode in modes]
        every_row = np.ones(len(factors.stack), bool)
        return [factors.offsets[mode] + factors.exchange(mode, every_row, float).owned for mode in modes]

    @property
    def grams(self) -> Matrix:
        """Return each whole factor's Gram matrix."""
        return self._moments[:, :-1]

    @property
    def column_sums(self) -> Matrix:
        """Return each whole factor's sum of rows."""
        return self._moments[:, -1]

    def map(self, task: Callable[[int, Indices, Matrix], Result]) -> list[Result]:
        """Return ``task(mode, rows, their entries)`` for each piece of the rows. A piece stays in the cache."""
        factors = self._factors
        stack = np.asarray(factors.stack, float)
        length = max(CACHED_ENTRIES // factors.columns, 1)
        pieces = [(mode, rows[some]) for mode, rows in enumerate(self.by_mode) for some in chunks(rows.size, length)]

        def of_piece(piece: tuple[int, Indices]) -> Result:
            mode, rows = piece
            return task(mode, rows, stack.take(rows, axis=0)[:, : factors.rank])

        work_each = sum(map(len, self.by_mode)) * factors.columns**2 // max(len(pieces), 1)
        return self._threads.map_in_runs(of_piece, pieces, work_each)

    @cached_property
    def _moments(self) -> Matrix:
        """Return each factor's Gram matrix, with the sum of its rows below."""

        def of_piece(mode: int, rows: Indices, entries: Matrix) -> tuple[int, Matrix]:
            return mode, np.vstack([entries.T @ entries, np.ones(rows.size) @ entries])

        factors = self._factors
        moments = np.zeros((len(factors.shape), factors.rank + 1, factors.rank))
        for mode, of_rows in self.map(of_piece):
            moments[mode] += of_rows
        return factors.team.sum(moments)
