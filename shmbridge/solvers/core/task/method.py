"""What a method is: its record, the task that its solver is given, and what that solver must do."""

import math
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast, get_type_hints

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.settings import Setting
from shmbridge.tensor import Fitted
from shmbridge.tensor.losses import GAUSSIAN, Loss, loss_named
from shmbridge.tensor.models.stand_in import CP

if TYPE_CHECKING:
    from shmbridge.solvers.core.engines.cpu import Engine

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
    engine: "Engine"
    guess: Striped | None = None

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


@dataclass(frozen=True)
class Method:
    """The help, the checks of settings, overrides, refusals and the wording of progress all follow from this."""

    name: str
    summary: str
    options: type[Options]
    # Solvers go by name, as "module:callable", so that a producer can read this record without loading Numba.
    solver: str | None  # None if it takes its data step by step
    best: str | None = None  # if it was not asked for by name: to its goal by any means
    chosen_by: str | None = None  # a setting that asks for it

    # What it reports.
    family: str = CP  # of its models, and so of its guesses
    squares_as: Literal["fit", "loss"] = "fit"  # the figure for least squares; with any other loss it is the loss
    unit: str | None = "iteration"  # None if it does not iterate, and so has no checkpoints

    # What it takes.
    losses: tuple[str, ...] | None = (GAUSSIAN.name,)  # the default first; None for any, a user's own included
    tensors: tuple[str, ...] = ("sparse", "dense")
    gpu_tensors: tuple[str, ...] = ()
    cpu_settings: tuple[str, ...] = ()  # that it lacks on a GPU
    takes_missing: bool = False
    takes_guess: bool = False
    least_iters: int = 1
    most_cells: float = math.inf
    implied: tuple[str, ...] = ()  # settings that always hold for it, and are passed over
    rivals: tuple[str, ...] = ()  # settings of which only one can hold, so that a later one replaces the others
    walks_nonzeros: bool = False  # through a `Workspace`, so that a producer can sort them to suit

    @property
    def settings(self) -> dict[str, Setting]:
        return _declared(cast(Hashable, self.options))

    @property
    def default_loss(self) -> Loss:
        return loss_named(self.losses[0]) if self.losses else GAUSSIAN

    def solver_for(self, task: Task[Any]) -> Solver:
        is_plain = task.options.is_named or task.options.device != "cpu"
        assert self.solver
        make_solver: Callable[[Task[Any]], Solver] = pkgutil.resolve_name(
            self.solver if is_plain or not self.best else self.best
        )
        return make_solver(task)

    def understands(self, name: str, value: Any) -> bool:
        """Of a checked setting. Missing cells belong to the data, so they are refused later, and never passed over."""
        if name == "loss":
            return self.losses is None or (value.built_in and value.name in self.losses)
        if name == "max_iters" and value < self.least_iters:
            return False
        return name in (*self.settings, *self.implied, "missing")


@cache
def _declared(options: Any) -> dict[str, Setting]:
    hints = get_type_hints(options, localns={"Method": Method}, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
