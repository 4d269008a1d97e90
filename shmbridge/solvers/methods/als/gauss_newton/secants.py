"""This module uses what the last steps showed of the curvature that Gauss-Newton leaves out.

That part comes from the residual, so on noisy data it slows the end of a fit. This is L-BFGS (Nocedal 1980), with the
Gauss-Newton system as its first estimate.
"""

from collections import deque

from shmbridge.solvers.methods.als.gauss_newton.system import System
from shmbridge.tensor import Matrix

REMEMBERED = 5  # steps


class Secants:
    """Secants are the last few steps, each with the change in the gradient that it made."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._pairs: deque[tuple[Matrix, Matrix]] = deque(maxlen=REMEMBERED)

    def remember(self, step: Matrix, change: Matrix) -> None:
        """Keep a `step`, with the `change` in half of the gradient."""
        self._pairs.append((step, change))

    def forget(self) -> None:
        self._pairs.clear()

    def solve(self, descent: Matrix, damping: float) -> Matrix:
        """Return the step for this `descent`, by the two-loop recursion. Collective.

        The secants are damped as the system is, or a flat one would send the step far out of bounds.
        """
        system = self._system
        used = []
        for step, undamped in reversed(self._pairs):
            change = undamped + damping * system.diagonal * step
            curvature, along = system.dots((step, change), (step, descent))
            if curvature > 0:
                used.append((step, change, curvature, along))
                descent = descent - along / curvature * change
        result = system.solve(descent)
        for step, change, curvature, along in reversed(used):
            result += (along - system.dots((change, result))[0]) / curvature * step
        return result
