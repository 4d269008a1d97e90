"""This module finds the components of a Poisson model that lie mostly in hidden cells, for pseudo-counts to hold.

A component that peaks in a hidden cell can fit that cell's row and its column at once, and does so the better the more
it grows. Its sum of squares then lies in hidden cells long before its sum does, so the squares tell when to hold it.
"""

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.missing.weights import without_weights
from shmbridge.solvers.core.workspace import Workspace

WELL_SEEN = 0.5  # of the tensor's observed share: a component that is seen so far needs no pseudo-counts
FOLLOWING = 0.1  # of the way to its present value, that a component's `unseen` goes in a sweep. More would swing


class HiddenPeaks:
    """HiddenPeaks track how much of each component's sum of squares is hidden. Every call is collective."""

    def __init__(self, work: Workspace, tensor: DistributedTensor, threads: Threads) -> None:
        self._work = work
        tensor = without_weights(tensor)  # A component is not hidden for lying in cells of little weight.
        self._observed_share = tensor.observed_share
        self._squares = Factors(tensor, work.factors.window, work.factors.rank)
        self._observed = Observed(tensor, self._squares, work.data.solved, False, threads)
        self.unseen = np.zeros(work.factors.rank)  # how far each component is hidden beyond that share, from 0 to 1

    def follow(self) -> None:
        """Look at the components after a sweep."""
        work = self._work
        rank = work.factors.rank
        observed = self._observed
        with self._squares.editing() as stretches:
            for _, _, rows in stretches:
                self._squares.stack[rows, :rank] = np.square(work.factors.stack[rows, :rank], dtype=float)
        observed.note_all()
        shortest = int(np.argmin(work.factors.shape))
        own_seen = np.einsum("ir,ir->r", observed.rows(shortest), observed(shortest))
        own_sums = [observed.rows(mode).sum(axis=0) for mode in work.modes]
        seen, *sums = work.team.broadcast(work.team.sum(np.array([own_seen, *own_sums])))
        shares = seen / (np.prod(sums, axis=0) + MASS_GUARD)
        unseen = (1 - shares / (WELL_SEEN * self._observed_share)).clip(0, 1)
        self.unseen += FOLLOWING * (unseen - self.unseen)
