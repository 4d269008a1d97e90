"""This module says what a method's solver is given, and what it must do."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Fitted

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)
Figures = dict[str, Any]  # what a fit has measured, by the names in its report, such as "fit" or "loss"


def objective_in(figures: Figures) -> float:
    """Return the loss in `figures` plus any penalty. If they have a fit instead, both are shares of ‖X‖²."""
    loss = figures["loss"] if "loss" in figures else (1 - figures["fit"]) ** 2
    return float(loss + figures.get("penalty", 0.0))


@dataclass(frozen=True)
class Task(Generic[OptionsT]):
    """A Task is one fit within a job: of one rank, from one start."""

    tensor: DistributedTensor
    options: OptionsT
    engine: Engine
    guess: Fitted | None = None  # of the method's family. A CP model is in stripes, and any other is on proc 0

    @property
    def cp_guess(self) -> Striped | None:
        """Return the guess if it is a CP model."""
        return self.guess if isinstance(self.guess, Striped) else None

    @property
    def has_guess(self) -> bool:
        return self.guess is not None

    @property
    def learns_prior(self) -> bool:
        """Return whether the fit learns a prior for the factors' rows, as it can where some cells are hidden."""
        return bool(self.tensor.mask) and self.options.prior == "learned"


class Solver:
    """A Solver is a method's loop on one `Task`. Making it is collective, and so is every call."""

    figures: Figures  # for the report of `model()`: its fit or its loss, and any others
    resolved: Mapping[str, Any] = {}  # the values of settings whose defaults depend on the data
    plan: Sequence[str] = ()  # the kernels that this proc chose, in words
    report_entries: Mapping[str, Any] = {}  # how the fit differs from the published method and its usual start

    def iterations(self) -> Iterator[Figures | None]:
        """Yield an entry of the history after each iteration, and end on convergence.

        None is a pause inside an iteration. An empty entry is a step in the search for a start.
        """
        raise NotImplementedError

    def objective(self) -> float | None:
        """Return the current value of what the iterations lower, or None under a prior, which changes as they go."""
        return None if "evidence" in self.figures else objective_in(self.figures)

    def undetermined(self) -> NDArray[np.bool_] | None:
        """Mark the components that still drifted when the fit ended on a flat loss, in the solver's own order."""
        return None

    def model(self) -> Fitted:
        """Return the current model. A CP model is in stripes, and any other has its arrays on proc 0."""
        raise NotImplementedError


def solver_for(task: Task[Any]) -> Solver:
    """Load and make the solver for `task`. On the CPU, a method that was not asked for by name uses its best one."""
    options = task.options
    method = options.method
    may_use_best = not options.is_named and options.device == "cpu"
    name = method.best if may_use_best and method.best else method.solver
    solver: Solver = pkgutil.resolve_name(name)(task)
    return solver
