"""This module tells when a CP fit is finished: its components have stopped moving.

The loss cannot tell. In a swamp it falls by next to nothing for hundreds of iterations, while the components turn into
others.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix

# The iterations between two snapshots are an eighth of those so far, within these limits.
SHORTEST_WINDOW = 2
LONGEST_WINDOW = 50
SMALLEST = 1e-3  # of the model's size: a smaller component is judged as if it were this large
STILL = 1e-2  # of the tolerance: a speed that is too low to ask whether it grows
ROUNDINGS = 10  # A move under so many machine epsilons of the model's size counts as zero.
CACHED_ENTRIES = 1 << 15  # that are compared at a time


class Settling:
    """Settling compares snapshots of the components. Every call is collective, and gives all procs the same answer.

    A component's speed is the norm of its change in one iteration, over its own norm or that of the residual, whichever
    is smaller. The residual's norm is taken as √misfit ‖w‖, for the components' norms w. A fit is finished when the
    highest speed is under the tolerance, and no longer grows.
    """

    def __init__(self, factors: Factors, tol: float) -> None:
        self._team = factors.team
        self._tol = tol
        self._rounding = ROUNDINGS * float(np.finfo(factors.dtype).eps)
        if tol:
            factors.reserve(2 * factors.float64_bytes)
        self._iterations = 0
        self._misfit = math.inf
        self._speed = 0.0
        self._snapshot: Components | None = None
        self._snapshot_at = 0

    def is_finished(
        self, misfit: float, rows: Callable[[], Sequence[Matrix]], weights: ArrayLike = 1.0, least_misfit: float = 0.0
    ) -> bool:
        """Count one iteration, and return whether the fit is finished.

        `misfit` is ‖X - M‖² / ‖X‖² for least squares, the deviance over Σ x for APR, and 1 for other losses.
        At the `least_misfit` nothing is left to fit. `rows` returns a copy of this proc's rows.
        """
        self._iterations += 1
        gain = self._misfit - misfit
        self._misfit = misfit
        if not self._tol:
            return False
        if misfit <= least_misfit:
            return True
        window = self._iterations - self._snapshot_at
        if not self._is_time_to_look(window, gain):
            return False
        before = self._snapshot
        self._snapshot = Components(self._team, rows(), weights)
        self._snapshot_at = self._iterations
        if not before:
            return False
        last_speed = self._speed
        self._speed = self._highest_speed(self._snapshot, before, window)
        # A fit that leaves a saddle, or was just resumed, is slow but speeding up.
        return self._speed <= self._tol and self._speed <= max(last_speed, STILL * self._tol)

    def _is_time_to_look(self, window: int, gain: float) -> bool:
        """A snapshot costs a pass over the factors, so the first one waits until the loss has all but stopped."""
        if not self._snapshot:
            return not gain > self._tol * self._misfit
        return window >= min(max(self._iterations // 8, SHORTEST_WINDOW), LONGEST_WINDOW)

    def _highest_speed(self, now: "Components", before: "Components", iterations: int) -> float:
        whole = float(np.linalg.norm(now.norms))
        units = np.maximum(now.norms, SMALLEST * whole).clip(max=math.sqrt(self._misfit) * whole)
        moves = now.moves_since(before) / iterations - self._rounding * whole
        return self._team.broadcast(float((moves / (units + ZERO_GUARD)).max()))


class Components:
    """Components are a snapshot of a model: this proc's rows in columns of unit length, and the components' norms."""

    def __init__(self, team: Team, rows: Sequence[Matrix], weights: ArrayLike = 1.0) -> None:
        """The `rows` are scaled in place, and kept."""
        lengths = np.sqrt(team.sum(np.array([np.einsum("ir,ir->r", own, own) for own in rows])))
        for own, length in zip(rows, lengths, strict=True):
            own *= 1 / np.where(length > 0, length, 1)
        self._team = team
        self.rows = rows
        self.norms = lengths.prod(axis=0) * weights

    def moves_since(self, before: "Components") -> Matrix:
        """Return the norm of each component's change as a tensor, to first order.

        That is √((w - w₀)² + w w₀ Σ ‖a - a₀‖²), for its norm w and unit columns a. Cosines would lose half the digits.
        """
        column_moves = np.zeros(self.norms.size)
        step = max(CACHED_ENTRIES // self.norms.size, 1)
        for new, old in zip(self.rows, before.rows, strict=True):
            for first in range(0, len(new), step):
                change = new[first : first + step] - old[first : first + step]
                column_moves += np.einsum("ir,ir->r", change, change)
        squares = (self.norms - before.norms) ** 2 + self.norms * before.norms * self._team.sum(column_moves)
        return np.asarray(np.sqrt(squares))
