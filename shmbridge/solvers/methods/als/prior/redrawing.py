"""This module gives a second chance to components that a prior has made idle.

A weak component fades while the strong ones still leave much unexplained. So idle ones are drawn anew when the fit has
slowed down, and again as long as that helps.
"""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.workspace import Workspace

SLOW = 1e-3  # of the error: the gain of a sweep, once the fit has slowed down
SPARED_SWEEPS = 10  # in which a component that was drawn anew can find a pattern before it is judged
HELPED = 0.99  # of the error before a draw: under that, the draw has found a pattern


class Redrawing:
    """A Redrawing decides when to draw components anew, and spares them the prior for a while. Calls are collective."""

    def __init__(self, work: Workspace, seed: int) -> None:
        self._work = work
        self._seed = seed
        self._draws = 0
        self._error_at_draw = math.inf
        self._spared_until = 0
        self.is_spared = np.zeros(work.factors.rank, bool)

    def note_sweeps(self, sweeps: int) -> None:
        """Stop sparing the components whose time is up after so many `sweeps` of the fit."""
        self.is_spared &= sweeps < self._spared_until

    def is_due(self, sweeps: int, error: float, gain: float) -> bool:
        """Return whether a draw could help a fit whose last sweep took this `gain` from the `error`."""
        has_waited = sweeps > self._spared_until + SPARED_SWEEPS * self._draws
        return has_waited and abs(gain) < SLOW * error and error < HELPED * self._error_at_draw

    def draw(self, is_idle: NDArray[np.bool_], sweeps: int, error: float, cells: float) -> None:
        """Replace the idle components by random ones, which together are about as large as the `error`."""
        work = self._work
        factors = work.factors
        self.is_spared = is_idle
        self._spared_until = sweeps + SPARED_SWEEPS
        self._error_at_draw = error
        self._draws += 1
        largest_entry = (error / cells / is_idle.sum()) ** (0.5 / len(work.modes))
        with factors.editing() as stretches:
            for column, (mode, indices, rows) in product(np.flatnonzero(is_idle).tolist(), stretches):
                draws = guess.random_column((self._seed + sweeps) * factors.rank + column, mode, indices)
                factors.stack[rows, column] = largest_entry * (2 * draws - 1)
                work.variances[rows, column] = 0

    def clear_variances(self, mode: int) -> None:
        """Set the spared components' variances to zero, or they would shrink those in the other modes' solves."""
        if not self.is_spared.any():
            return
        with self._work.factors.editing() as stretches:
            for stretch in stretches:
                if stretch.mode == mode:
                    self._work.variances[stretch.rows, np.flatnonzero(self.is_spared)] = 0
