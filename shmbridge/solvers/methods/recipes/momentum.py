"""Nesterov's momentum over whole sweeps, with restarts (O'Donoghue and Candès 2015).

Momentum within each mode's update is less stable: every mode would repeat the same change in a component's size.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.momentum import extrapolate
from shmbridge.kernels.cpu.tiles import CHUNK, tile_width
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix


def momentum_after(gains: float) -> float:
    """Return Nesterov's momentum after so many iterations in a row that gained."""
    return gains / (gains + 3)


class Momentum:
    """Each node moves all the rows that it uses, so that none need travel. Every call is collective."""

    def __init__(self, work: Workspace, threads: Threads, in_roots: bool = False, bounds: Sequence[bool] = ()) -> None:
        """`in_roots` suits the Poisson loss, whose curvature is about even in the entries' square roots.

        `bounds` say of each mode whether its entries stay at zero or above.
        """
        self._work, self._threads, self._in_roots = work, threads, in_roots
        self._lowest = [0.0 if bound else -np.inf for bound in bounds or [False] * len(work.modes)]
        factors, columns, self._age = work.factors, work.factors.columns, -1.0
        self._previous = factors.zeros()
        self._moments = factors.allocate((len(work.modes), threads.count + 1, 1 if in_roots else columns, columns))
        self._chunks = factors.allocate((threads.count, CHUNK, columns))
        self._kernel = partial(extrapolate, COLUMNS=columns, WIDTH=tile_width(columns), ROOTS=in_roots)

    @property
    def strength(self) -> float:
        """Of the last push."""
        return momentum_after(self._age)

    def push(self, scales: Matrix, has_gained: bool) -> Matrix:
        """After a sweep. Returns each mode's new Gram matrix, or with `in_roots` its column sums.

        Each mode's columns are first multiplied by their `scales`, which must make two sweeps' columns comparable.
        The momentum grows with the sweeps since the last one that had not gained.
        """
        work, factors, rank = self._work, self._work.factors, self._work.factors.rank
        self._age = self._age + 1 if has_gained else 0
        padded = np.zeros((len(scales), factors.columns))
        padded[:, :rank] = scales
        self._moments.fill(0)
        factors.node.barrier()
        for mode, owned in enumerate(work.owned):
            move = partial(self._kernel, factors.of(mode), self._previous[factors.span(mode)], padded[mode])
            spans = self._threads.spans(0, owned.size, factors.columns**2 // 2)
            pieces = [(self._moments[mode, i], self._chunks[i], owned[slice(*span)]) for i, span in enumerate(spans)]
            self._threads.run([partial(move, *piece, self.strength, self._lowest[mode]) for piece in pieces])
            if work.guests[mode].size:  # into spare moments, since their owners count them
                move(self._moments[mode, -1], self._chunks[0], work.guests[mode], self.strength, self._lowest[mode])
        factors.node.barrier()
        work.refresh()
        moments = work.team.sum(self._moments[:, :-1, :rank, :rank].sum(axis=1))
        if self._in_roots:
            return moments[:, 0]
        return np.where(np.tri(rank, dtype=bool), moments.transpose(0, 2, 1), moments)
