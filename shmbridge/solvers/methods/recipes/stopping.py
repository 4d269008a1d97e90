"""This module holds the stopping rules of recipes."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice

from shmbridge.solvers.core.task.options import CpOptions
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.recipes.recipe import Acceleration, Convergence, MethodStep, StoppingRule
from shmbridge.solvers.methods.recipes.settling import SHORTEST_WINDOW, Settling

INSIGNIFICANT = 2.5e4  # times the tolerance: the share of the cost's noise under which a change is no gain
STEADY = 0.5  # of the gain in the half window before: a fit that gains less is about to settle
NEXT_TO_NOTHING = 0.01  # of an insignificant change

# With so many factor rows, and so few entries for each, iterations are too costly to wait for the last components.
# A snapshot then costs about as much as an iteration, and so is taken less often.
LONG = 10_000
ENTRIES_PER_ROW = 20
COSTLY_WINDOW = 5


class UntilSettled(StoppingRule):
    """UntilSettled stops a fit whose components have settled at a minimum, or whose evidence stands still."""

    def __init__(self, task: Task[CpOptions], work: Workspace) -> None:
        self._tol = task.options.tol
        rows = sum(work.lengths())
        self._has_long_modes = rows > LONG and ENTRIES_PER_ROW * rows > task.tensor.nnz
        self._settling = Settling(work.factors, self._tol, COSTLY_WINDOW if self._has_long_modes else SHORTEST_WINDOW)
        self._plateau = Plateau(task.options.patience)

    def is_finished(self, step: MethodStep, acceleration: Acceleration) -> bool:
        convergence = step.convergence() if self._tol else None
        if not convergence:
            return False
        cost, noise = self._cost_and_noise(step.figures, convergence, acceleration)
        is_flat = bool(noise) and self._plateau.is_flat(cost, INSIGNIFICANT * self._tol * noise)
        has_settled = self._settling.is_finished(
            convergence.misfit, step.work.rows, convergence.weights, convergence.least_misfit, is_flat
        )
        if has_settled and convergence.is_optimal:
            return True
        has_waited = self._plateau.is_lasting() or (self._has_long_modes and self._plateau.is_still())
        if is_flat and self._settling.has_speeds and (self._settling.is_calm() or has_waited):
            self.undetermined = self._settling.drifting
            return True
        return False

    def _cost_and_noise(
        self, figures: Figures, convergence: Convergence, acceleration: Acceleration
    ) -> tuple[float, float]:
        """Return what the fit lowers, and by how much chance would change its least value. A noise of 0 is unknown.

        Fitting P parameters to noise raises the log likelihood by half a chi-squared of P degrees of freedom, which
        has the standard deviation √(P / 2).
        """
        if "evidence" not in figures:
            return 0.0, 0.0
        return -figures["evidence"], math.sqrt(max(figures["parameters"], 1) / 2)


class UntilAnswered(UntilSettled):
    """UntilAnswered also stops a fit without a prior once it gains nothing that the data could tell from noise."""

    def __init__(self, task: Task[CpOptions], work: Workspace) -> None:
        super().__init__(task, work)
        parameters = work.factors.rank * sum(work.lengths())
        self._noise_share = math.sqrt(2 * parameters) / task.tensor.nnz
        self._team = work.team

    def _cost_and_noise(
        self, figures: Figures, convergence: Convergence, acceleration: Acceleration
    ) -> tuple[float, float]:
        """A deviance D over n entries stands for a log likelihood of -(n / 2) log D. So its noise is D √(2 P) / n."""
        if "evidence" in figures:
            return super()._cost_and_noise(figures, convergence, acceleration)
        cost = convergence.misfit + figures.get("penalty", 0.0) + acceleration.penalty()
        return self._team.broadcast(cost), self._noise_share * convergence.misfit


class Plateau:
    """A Plateau follows the cost of a fit, and notices when it no longer changes by more than some limit."""

    def __init__(self, patience: int) -> None:
        """`patience` is the most iterations that are compared."""
        self._patience = patience
        self._costs = deque[float](maxlen=patience + 1)  # with the newest first
        self._iterations = 0
        self._limit = 0.0
        self._steady_iterations = 0  # since the cost became flat

    def is_flat(self, cost: float, limit: float) -> bool:
        """Take one more `cost`, and say whether those of the last quarter of the iterations lie within the `limit`."""
        self._costs.appendleft(cost)
        self._iterations += 1
        self._limit = limit
        if self._is_flat_over(self._patience, limit):
            self._steady_iterations += self._is_steady()
        else:
            self._steady_iterations = 0
        return self._is_flat_over(min(max(self._iterations // 4, SHORTEST_WINDOW), self._patience), limit)

    def is_lasting(self) -> bool:
        """Say whether the cost has been flat for all of the patience, and has changed at a steady pace for a while.

        The pace is steady for a moment at the top of any burst of gains.
        """
        return self._steady_iterations > self._patience // 3

    def is_still(self) -> bool:
        """Say whether the cost has changed by next to nothing for a while."""
        return self._is_flat_over(self._patience // 3, NEXT_TO_NOTHING * self._limit)

    def _is_steady(self) -> bool:
        """Gains that grow lead away from a saddle point, and gains that dwindle lead to a minimum soon."""
        halfway = self._costs[self._patience // 2]
        earlier = abs(self._costs[-1] - halfway)
        later = abs(halfway - self._costs[0])
        return STEADY * earlier <= later <= earlier

    def _is_flat_over(self, window: int, limit: float) -> bool:
        recent = list(islice(self._costs, window + 1))
        return len(recent) > window and max(recent) - min(recent) < limit


class _After(StoppingRule):
    """An _After stops a fit after so many iterations."""

    def __init__(self, count: int) -> None:
        self._left = count

    def is_finished(self, step: MethodStep, acceleration: Acceleration) -> bool:
        self._left -= 1
        return self._left <= 0


def after(count: int) -> Callable[[Task[CpOptions], Workspace], StoppingRule]:
    """Return what makes the rule that stops a fit after `count` iterations."""
    return lambda _task, _work: _After(count)
