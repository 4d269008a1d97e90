"""This module puts a CP solver together from four values: a start, a step, an acceleration and a stopping rule."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbridge.solvers.core.task.options import CpOptions
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix, Model

OptionsT = TypeVar("OptionsT", bound=CpOptions)
StepT = TypeVar("StepT", bound="MethodStep")


class Beginning(NamedTuple):
    """A Beginning describes the factors that a start has put into a workspace."""

    moments: Matrix  # each mode's Gram matrix, or for counts its column sums
    weights: Matrix | None = None  # of the components, unless the factors hold their sizes


class Convergence(NamedTuple):
    """A Convergence is what a stopping rule asks of a step."""

    misfit: float  # the share of the data that is left unexplained
    least_misfit: float  # at which nothing is left to fit
    weights: ArrayLike = 1.0  # of the components
    is_optimal: bool = True  # as far as the step's own test for a minimum can tell


class MethodStep:
    """A MethodStep is a method's plain iteration, with the state that it carries. Every call is collective."""

    work: Workspace
    figures: Figures  # of the model, as of the last iteration
    report_entries: Mapping[str, Any] = {}  # for the report

    def begin(self, beginning: Beginning) -> None:
        """Take up the factors that a start has filled in."""
        raise NotImplementedError

    def convergence(self) -> Convergence | None:
        """Return how far the fit has come, or None if the last iteration says nothing about that."""
        raise NotImplementedError

    def rows(self) -> list[Matrix]:
        """Return a copy of each mode's owned rows, with the components' weights in them."""
        return self.work.rows()

    def model(self) -> Model:
        raise NotImplementedError


class Acceleration:
    """An Acceleration drives a step, and decides where each iteration begins. Every call is collective."""

    report_entries: Mapping[str, Any] = {}  # for the report

    def iterations(self) -> Iterator[Figures]:
        """Yield an entry of the history after each iteration, for as long as another could gain."""
        raise NotImplementedError

    def penalty(self) -> float:
        """Return what the acceleration adds to the objective, in the units of `Solver.objective`."""
        return 0.0


class StoppingRule:
    """A StoppingRule decides when a fit ends. Every call is collective."""

    undetermined: NDArray[np.bool_] | None = None  # marks the components that still drifted at the end

    def is_finished(self, step: MethodStep, acceleration: Acceleration) -> bool:
        """Count one more iteration, and return whether it was the last."""
        raise NotImplementedError


@dataclass(frozen=True)
class Recipe(Generic[OptionsT, StepT]):
    """A Recipe says how to make each part of a solver. `start` fills in the workspace's factors."""

    start: Callable[[Task[OptionsT], Workspace], Beginning]
    step: Callable[[Task[OptionsT], Workspace], StepT]
    acceleration: Callable[[Task[OptionsT], StepT], Acceleration]
    stopping: Callable[[Task[OptionsT], Workspace], StoppingRule]


class RecipeSolver(Solver):
    """A RecipeSolver follows a recipe."""

    def __init__(self, recipe: Recipe[OptionsT, StepT], task: Task[OptionsT]) -> None:
        self.work = Workspace(task)
        step = recipe.step(task, self.work)
        self.step: MethodStep = step
        self._acceleration = recipe.acceleration(task, step)
        self._stopping = recipe.stopping(task, self.work)
        # The start comes last, so that a fit which has no room is refused before it fills any memory.
        self._beginning = recipe.start(task, self.work)
        self.plan = self.work.mttkrp.plan_lines
        self.report_entries = {**step.report_entries, **self._acceleration.report_entries}

    def iterations(self) -> Iterator[Figures | None]:
        self.step.begin(self._beginning)
        for entry in self._acceleration.iterations():
            self.figures = self.step.figures
            yield entry
            if self._stopping.is_finished(self.step, self._acceleration):
                return

    def objective(self) -> float | None:
        stated = super().objective()
        return None if stated is None else stated + self._acceleration.penalty()

    def model(self) -> Model:
        return self.step.model()

    def undetermined(self) -> NDArray[np.bool_] | None:
        return self._stopping.undetermined


def as_filled(work: Workspace) -> Beginning:
    """Describe the workspace's factors as they stand, for a start that has put the components' sizes into them."""
    return Beginning(work.moments(work.rows()))
