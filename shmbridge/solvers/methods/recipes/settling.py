"""This module watches how fast the components of a CP fit move, and tells when they have stopped.

The loss alone cannot tell. In a swamp it falls by next to nothing for hundreds of iterations, while the components turn
into others.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.task.options import DEFAULT_TOL
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import summed_by_chunks

# The iterations between two snapshots are an eighth of those so far, within these limits.
SHORTEST_WINDOW = 2
LONGEST_WINDOW = 50
SMALLEST = 1e-3  # of the model's size: a smaller component is judged as if it were this large
STILL = 1e-2  # of the tolerance: a speed that is too low to ask whether it grows
ROUNDINGS = 10  # A move under so many machine epsilons of the model's size counts as zero.

# A component drifts if, at its present speed, it would lose its match while the fit went on for a few times as long.
LEAST_MATCH = 0.95
HORIZON = 3  # times the iterations so far, within these limits
SHORTEST_HORIZON = 100
LONGEST_HORIZON = 500
CALM = 0.2  # of its size, or of the residual's: the most that a component of a calm fit would move within the horizon


class Settling:
    """Settling compares snapshots of the components. Every call is collective, and gives all procs the same answer.

    A component's speed is the norm of its change in one iteration, over its own norm or that of the residual, whichever
    is smaller. The residual's norm is taken as √misfit ‖w‖, for the components' norms w. A fit is finished when the
    highest speed is under the tolerance, and no longer grows.
    """

    def __init__(self, factors: Factors, tol: float, shortest_window: int = SHORTEST_WINDOW) -> None:
        self._team = factors.team
        self._tol = tol
        self._shortest_window = shortest_window
        self._rounding = ROUNDINGS * float(np.finfo(factors.dtype).eps)
        if tol:
            factors.reserve(2 * factors.float64_bytes)
        self._iterations = 0
        self._misfit = math.inf
        self._speed = 0.0  # the highest
        self._is_slowing = False
        self.drifting = np.zeros(factors.rank, bool)  # marks those components, as of the last two snapshots
        self._snapshot: Components | None = None
        self._snapshot_at = 0
        self.has_speeds = False  # until there have been two snapshots

    def is_finished(
        self,
        misfit: float,
        rows: Callable[[], Sequence[Matrix]],
        weights: ArrayLike = 1.0,
        least_misfit: float = 0.0,
        is_flat: bool = False,
    ) -> bool:
        """Count one iteration, and return whether the fit is finished.

        `misfit` is ‖X - M‖² / ‖X‖² for least squares, the deviance over Σ x for APR, and 1 for other losses.
        At the `least_misfit` nothing is left to fit. `rows` returns a copy of this proc's rows. A snapshot costs a pass
        over the factors, so the first one waits until the misfit has all but stopped, or the caller says it `is_flat`.
        """
        self._iterations += 1
        has_stopped = is_flat or not self._misfit - misfit > self._tol * misfit
        self._misfit = misfit
        if not self._tol:
            return False
        if misfit <= least_misfit:
            return True
        before = self._snapshot
        window = self._iterations - self._snapshot_at
        is_due = window >= min(max(self._iterations // 8, self._shortest_window), LONGEST_WINDOW)
        if not (is_due if before else has_stopped):
            return False
        self._snapshot = Components(self._team, rows(), weights)
        self._snapshot_at = self._iterations
        if not before:
            return False
        last_speed = self._speed
        self._speed, self.drifting = self._motion_between(self._snapshot, before, window)
        self.has_speeds = True
        # A fit that leaves a saddle, or was just resumed, is slow but speeding up.
        self._is_slowing = self._speed <= max(last_speed, STILL * self._tol)
        return self._is_slowing and self._speed <= self._tol

    def is_calm(self) -> bool:
        """Say whether the components are slowing down, and none drifts or would move far beside the residual.

        A tolerance under the default asks for a speed that is lower in proportion.
        """
        limit = CALM * min(self._tol / DEFAULT_TOL, 1)
        return self._is_slowing and self._speed * self._horizon() <= limit and not self.drifting.any()

    def _horizon(self) -> int:
        return min(max(HORIZON * self._iterations, SHORTEST_HORIZON), LONGEST_HORIZON)

    def _motion_between(self, now: "Components", before: "Components", window: int) -> tuple[float, NDArray[np.bool_]]:
        """Return the highest speed, and mark the components that drift.

        A component loses about |Δw| / w + θ² / 2 of its match if its norm w changes and it turns by the angle θ.
        """
        whole = float(np.linalg.norm(now.norms))
        norms = np.maximum(now.norms, SMALLEST * whole) + ZERO_GUARD
        moves = now.moves_since(before) / window
        speeds = (moves - self._rounding * whole) / (norms.clip(max=math.sqrt(self._misfit) * whole) + ZERO_GUARD)
        growths = np.minimum(self._horizon() * np.abs(now.norms - before.norms) / window, norms) / norms
        squared_angles = (np.minimum(self._horizon() * moves, norms) / norms) ** 2 - growths**2
        return self._team.broadcast((float(speeds.max()), growths + squared_angles / 2 > 1 - LEAST_MATCH))


class Components:
    """Components are a snapshot of a model: this proc's rows, their columns' lengths, and the components' norms."""

    def __init__(self, team: Team, rows: Sequence[Matrix], weights: ArrayLike = 1.0) -> None:
        """The `rows` are kept."""
        self._team = team
        self.rows = rows
        lengths = np.sqrt(team.sum(np.array([summed_by_chunks(_column_squares, own) for own in rows])))
        self.to_unit_length = 1 / np.where(lengths > 0, lengths, 1)
        self.norms = lengths.prod(axis=0) * weights

    def moves_since(self, before: "Components") -> Matrix:
        """Return the norm of each component's change as a tensor, to first order.

        That is √((w - w₀)² + w w₀ Σ ‖a - a₀‖²), for its norm w and unit columns a. Cosines would lose half the digits.
        """
        column_moves = np.zeros(self.norms.size)
        for mode, (new, old) in enumerate(zip(self.rows, before.rows, strict=True)):
            old_scales = before.to_unit_length[mode]
            squared_change = partial(_squared_change, self.to_unit_length[mode] / old_scales)
            column_moves += summed_by_chunks(squared_change, new, old) * old_scales**2
        squares = (self.norms - before.norms) ** 2 + self.norms * before.norms * self._team.sum(column_moves)
        return np.asarray(np.sqrt(squares))


def _squared_change(scales: Matrix, new: Matrix, old: Matrix) -> Matrix:
    """Return the sums of squares down the columns of `new` times `scales`, less `old`."""
    change = new * scales
    change -= old
    return _column_squares(change)


def _column_squares(rows: Matrix) -> Matrix:
    return np.asarray(np.einsum("ir,ir->r", rows, rows))
