"""When a CP fit is finished: its components have stopped moving.

The loss cannot tell. In a swamp it falls by next to nothing for hundreds of iterations, while the components turn into
others.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.parallel.team import Team
from shmbridge.tensor import Matrix

if TYPE_CHECKING:
    from shmbridge.solvers.core.factors.factors import Factors

SHORTEST_WINDOW, LONGEST_WINDOW = 2, 50  # iterations between two looks; within these, an eighth of those so far
SMALLEST = 1e-3  # of the model's size: a smaller component is judged as if it were this large
STILL = 1e-2  # of the tolerance: a speed that is too low to ask whether it grows
ROUNDINGS = 10  # a move of so many, in the factors' type, is none
FEWEST_PARAMETERS = 1000  # a model with fewer is judged as if it had so many
_CHUNK = 1 << 15  # entries that stay in the cache


class Settling:
    """Every call is collective, and gives all procs the same answer."""

    def __init__(self, factors: "Factors", tol: float, exact: float) -> None:
        """At a misfit of `exact`, nothing is left to fit."""
        self._team, self._tol = factors.team, tol
        self.exact = exact
        self._rounding = ROUNDINGS * float(np.finfo(factors.dtype).eps)
        factors.reserve(2 * factors.float64_bytes * bool(tol))
        self._iterations = self._seen_at = 0
        self._misfit, self._speed = math.inf, 0.0
        self._seen: Components | None = None

    def is_finished(self, misfit: float, rows: Callable[[], Sequence[Matrix]], weights: ArrayLike = 1.0) -> bool:
        """After each iteration. `misfit` is the share of the data left unexplained, and `rows` copies this proc's."""
        self._iterations += 1
        gain, self._misfit = self._misfit - misfit, misfit
        if not self._tol or misfit <= self.exact:
            return bool(self._tol)
        window = self._iterations - self._seen_at
        wanted = min(max(self._iterations // 8, SHORTEST_WINDOW), LONGEST_WINDOW)
        if window < wanted if self._seen else gain > self._tol * misfit:  # looking costs, and cannot help yet
            return False
        before, self._seen, self._seen_at = self._seen, Components(self._team, rows(), weights), self._iterations
        if not before:
            return False
        sizes = self._seen.sizes
        whole = float(np.linalg.norm(sizes))
        yardsticks = np.maximum(sizes, SMALLEST * whole).clip(max=math.sqrt(misfit) * whole)
        speeds = self._seen.moves_since(before) / window - self._rounding * whole
        last, self._speed = self._speed, self._team.broadcast(float((speeds / (yardsticks + 1e-300)).max()))
        # A fit that leaves a saddle, or was just resumed, is slow but speeding up.
        return self._speed <= self._tol and self._speed <= max(last, STILL * self._tol)


class Plateau:
    """With a prior, a fit is also finished when its evidence stands still: the data cannot tell those models apart."""

    def __init__(self, tol: float) -> None:
        self._tol, self._recent, self._still = tol, deque[float](maxlen=2 * LONGEST_WINDOW), 0

    def is_reached(self, figures: Mapping[str, Any]) -> bool:
        """After each iteration, with figures that are the same on every proc."""
        self._recent.append(figures.get("evidence", math.nan))
        if "evidence" not in figures or len(self._recent) < 2 * LONGEST_WINDOW:
            return False
        before, after = np.reshape(self._recent, (2, -1))
        is_still = abs(after.mean() - before.mean()) < 2 * self._tol * max(figures["parameters"], FEWEST_PARAMETERS)
        self._still = self._still + 1 if is_still else 0
        return self._still > LONGEST_WINDOW // 2  # where the evidence turns, the two agree for a moment


class Components:
    """This proc's rows of them, in columns of unit length."""

    def __init__(self, team: Team, rows: Sequence[Matrix], weights: ArrayLike = 1.0) -> None:
        """It takes over the `rows`."""
        lengths = np.sqrt(team.sum(np.array([np.einsum("ir,ir->r", own, own) for own in rows])))
        for own, length in zip(rows, lengths, strict=True):
            own *= 1 / np.where(length > 0, length, 1)
        self._team, self.rows, self.sizes = team, rows, lengths.prod(axis=0) * weights

    def moves_since(self, before: "Components") -> Matrix:
        """The norm of each one's change as a tensor, to first order. Cosines would lose half of the digits."""
        turns, step = np.zeros(self.sizes.size), max(_CHUNK // self.sizes.size, 1)
        for new, old in zip(self.rows, before.rows, strict=True):
            for first in range(0, len(new), step):
                change = new[first : first + step] - old[first : first + step]
                turns += np.einsum("ir,ir->r", change, change)
        return np.asarray(np.sqrt((self.sizes - before.sizes) ** 2 + self.sizes * before.sizes * self._team.sum(turns)))
