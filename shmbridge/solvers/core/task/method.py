"""This module says what a method's solver is given, and what it must do."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Fitted

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)
Figures = dict[str, Any]


def objective_in(figures: Figures) -> float:
    """Return the loss, or else the squared error with its penalties as a share of ‖X‖²."""
    if "loss" in figures:
        return float(figures["loss"])
    return float((1 - figures["fit"]) ** 2 + figures.get("penalty", 0.0))


@dataclass(frozen=True)
class Task(Generic[OptionsT]):
    """One fit: one rank, from one start."""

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
        return bool(self.tensor.mask) and self.options.prior == "learned"


class Solver:
    """It is made from a `Task`. That, and every call, is collective."""

    figures: Figures  # of `model()`, for the report: its fit or its loss, and any others
    resolved: Mapping[str, Any] = {}  # the defaults that depended on the data
    plan: Sequence[str] = ()  # the kernels that this proc chose, in words
    ran: Mapping[str, Any] = {}  # for the report, where it is not the plain method from the plain guess

    def iterations(self) -> Iterator[Figures | None]:
        """A history entry after each iteration, or None at a pause inside one. Ends on convergence.

        An empty entry is a step in the search for a start.
        """
        raise NotImplementedError

    def objective(self) -> float | None:
        """Return what the iterations lower, as of the last one. It is None with a prior, which changes as they go."""
        return None if "evidence" in self.figures else objective_in(self.figures)

    def model(self) -> Fitted:
        """In stripes, or with its arrays on proc 0."""
        raise NotImplementedError


def solver_for(task: Task[Any]) -> Solver:
    """Load and make the solver for `task`. On the CPU, a method that was not asked for by name uses its best one."""
    options = task.options
    method = options.method
    may_use_best = not options.is_named and options.device == "cpu"
    name = method.best if may_use_best and method.best else method.solver
    solver: Solver = pkgutil.resolve_name(name)(task)
    return solver
