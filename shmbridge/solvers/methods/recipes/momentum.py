"""This module is Nesterov's momentum over whole sweeps, with restarts (O'Donoghue and Candès 2015).

After a sweep has led to the factors A, and the one before it to A₀, the next begins at A + β (A - A₀). Momentum within
each mode's update is less stable: every mode would repeat the same change in a component's size.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.tiles import CHUNK, tile_width
from shmbridge.kernels.cpu.updates.momentum import extrapolate
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix


def momentum_after(gains: float) -> float:
    """Return β after so many iterations in a row that gained."""
    return gains / (gains + 3)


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
        self._kernel = partial(extrapolate, COLUMNS=columns, WIDTH=tile_width(columns), ROOTS=in_roots)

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
        padded_scales = work.factors.padded(scales)
        self._moments.fill(0)
        work.factors.node.barrier()
        for mode in work.modes:
            self._push_mode(mode, padded_scales[mode])
        work.factors.node.barrier()
        work.refresh()
        moments = work.team.sum(self._moments[:, :-1, :rank, :rank].sum(axis=1))
        if self._in_roots:
            return moments[:, 0]
        return np.where(np.tri(rank, dtype=bool), moments.transpose(0, 2, 1), moments)  # from the upper triangles

    def _push_mode(self, mode: int, scales: Matrix) -> None:
        factors = self._work.factors
        owned = self._work.owned[mode]
        remote_rows = self._work.remote_rows[mode]
        move = partial(self._kernel, factors.of(mode), self._previous[factors.span(mode)], scales)
        spans = self._threads.spans(0, owned.size, factors.columns**2 // 2)
        pieces = [(self._moments[mode, i], self._chunks[i], owned[slice(*span)]) for i, span in enumerate(spans)]
        self._threads.run([partial(move, *piece, self.strength, self._lowest[mode]) for piece in pieces])
        if remote_rows.size:
            move(self._moments[mode, -1], self._chunks[0], remote_rows, self.strength, self._lowest[mode])
