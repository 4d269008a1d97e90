"""This module is Nesterov's momentum over whole sweeps, with restarts (O'Donoghue and Candès 2015).

After a sweep has led to the factors A, and the one before it to A₀, the next begins at A + β (A - A₀). Momentum within
each mode's update is less stable: every mode would repeat the same change in a component's size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.basics.tiles import CHUNK, tile_width
from shmbridge.kernels.cpu.updates.momentum import extrapolate
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix


def momentum_after(gains: float) -> float:
    """Return β after so many iterations in a row that gained."""
    return gains / (gains + 3)


class _Move(NamedTuple):
    """A _Move is the kernel with its arguments for some rows of one mode, but for the momentum and the bound."""

    call: Callable[[float, float], None]
    lowest: float


class Momentum:
    """A Momentum extrapolates the factors. Each node moves all rows that it uses. Every call is collective."""

    def __init__(self, work: Workspace, threads: Threads, in_roots: bool = False, bounds: Sequence[bool] = ()) -> None:
        """`in_roots` extrapolates the entries' square roots, in which the Poisson loss is about evenly curved.

        `bounds` say of each mode whether its entries stay at zero or above. With `in_roots` they are not used, since
        every root then keeps a share of itself.
        """
        factors = work.factors
        columns = factors.columns
        self._work = work
        self._threads = threads
        self._in_roots = in_roots
        self._lowest = [0.0 if is_bounded else -np.inf for is_bounded in bounds or [False] * len(work.modes)]
        self._gains = -1.0  # in a row. The first push has nothing to go on from, and so makes this 0
        self._previous = factors.zeros()
        # Each thread sums the new rows' moments by itself. One more takes those of other nodes' rows, and is not used.
        self._moments = factors.allocate((len(work.modes), threads.count + 1, 1 if in_roots else columns, columns))
        self._chunks = factors.allocate((threads.count, CHUNK, columns))
        self._scales = np.zeros((len(work.modes), columns))
        self._is_lower = np.tri(factors.rank, dtype=bool)
        self._moves = self._moves_by_thread(partial(extrapolate, WIDTH=tile_width(columns), ROOTS=in_roots))

    @property
    def strength(self) -> float:
        """Return the β of the last push."""
        return momentum_after(self._gains)

    def push(self, scales: Matrix, has_gained: bool) -> Matrix:
        """Extrapolate after a sweep. Return each mode's new Gram matrix, or with `in_roots` its column sums.

        Each mode's columns are first multiplied by their `scales`, which must make two sweeps' columns comparable.
        """
        work = self._work
        rank = work.factors.rank
        self._gains = self._gains + 1 if has_gained else 0
        self._scales[:, :rank] = scales
        self._moments.fill(0)
        work.factors.node.barrier()
        self._threads.map(self._make, self._moves)
        work.factors.node.barrier()
        work.refresh()
        moments = work.team.sum(self._moments[:, :-1, :rank, :rank].sum(axis=1))
        if self._in_roots:
            return moments[:, 0]
        return np.where(self._is_lower, moments.transpose(0, 2, 1), moments)  # from the upper triangles

    def _moves_by_thread(self, kernel: Callable[..., None]) -> list[list[_Move]]:
        """Lay the owned rows of all modes end to end, and give each thread an equal run of them, for one batch."""
        work = self._work
        factors = work.factors

        def move(mode: int, rows: Indices, thread: int, sums: int) -> _Move:
            matrices = factors.of(mode), self._previous[factors.span(mode)], self._scales[mode]
            call = partial(kernel, *matrices, self._moments[mode, sums], self._chunks[thread], rows)
            return _Move(call, self._lowest[mode])

        firsts = list(accumulate((owned.size for owned in work.owned), initial=0))
        moves = []
        for thread, (start, stop) in enumerate(self._threads.spans(0, firsts[-1], factors.columns**2 // 2)):
            runs = (
                owned[max(start - first, 0) : max(stop - first, 0)]
                for owned, first in zip(work.owned, firsts, strict=False)
            )
            moves.append([move(mode, rows, thread, thread) for mode, rows in enumerate(runs) if rows.size])
        moves[0] += [move(mode, rows, 0, -1) for mode, rows in enumerate(work.remote_rows) if rows.size]
        return moves

    def _make(self, moves: list[_Move]) -> None:
        for call, lowest in moves:
            call(self.strength, lowest)
