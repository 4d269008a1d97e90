"""This module holds the stopping rules of recipes."""

import itertools
import math
from collections import deque
from collections.abc import Callable

import numpy as np

from shmbridge.solvers.core.task.options import CpOptions
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.recipes.recipe import MethodStep, StoppingRule
from shmbridge.solvers.methods.recipes.settling import LONGEST_WINDOW, Settling

FEWEST_PARAMETERS = 1000  # a model with fewer is judged as if it had so many


class UntilSettled:
    """UntilSettled stops a fit whose components have settled at a minimum, or whose evidence stands still."""

    def __init__(self, task: Task[CpOptions], work: Workspace) -> None:
        self._tol = task.options.tol
        self._settling = Settling(work.factors, self._tol)
        self._plateau = EvidencePlateau(self._tol)

    def __call__(self, step: MethodStep) -> bool:
        convergence = step.convergence() if self._tol else None
        if not convergence:
            return False
        has_settled = self._settling.is_finished(
            convergence.misfit, step.work.rows, convergence.weights, convergence.least_misfit
        )
        return (has_settled and convergence.is_optimal) or self._plateau.is_reached(step.figures)


def after(count: int) -> Callable[[Task[CpOptions], Workspace], StoppingRule]:
    """Return what makes the rule that stops a fit after `count` iterations."""

    def rule_for(_task: Task[CpOptions], _work: Workspace) -> StoppingRule:
        iterations = itertools.count(1)
        return lambda _step: next(iterations) >= count

    return rule_for


class EvidencePlateau:
    """An EvidencePlateau notices when the evidence of a fit with a prior stands still.

    The data then cannot tell the successive models apart, even if their components still move.
    """

    def __init__(self, tol: float) -> None:
        self._tol = tol
        self._recent = deque[float](maxlen=2 * LONGEST_WINDOW)
        self._still_iterations = 0

    def is_reached(self, figures: Figures) -> bool:
        """Take an iteration's `figures`, which are the same on every proc, and compare the last two windows' means."""
        self._recent.append(figures.get("evidence", math.nan))
        if "evidence" not in figures or len(self._recent) < 2 * LONGEST_WINDOW:
            return False
        earlier, later = np.reshape(self._recent, (2, -1))
        is_still = abs(later.mean() - earlier.mean()) < 2 * self._tol * max(figures["parameters"], FEWEST_PARAMETERS)
        self._still_iterations = self._still_iterations + 1 if is_still else 0
        return self._still_iterations > LONGEST_WINDOW // 2  # where the evidence turns, the two agree for a moment
