"""This module defines the record that describes a method. Reading a record loads no Numba."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, cast, get_type_hints

from shmbridge.solvers.core.task.settings import Setting
from shmbridge.tensor.losses import GAUSSIAN, Loss, loss_named
from shmbridge.tensor.models.cp import CP


@dataclass(frozen=True)
class Method:
    """The help, the checks of settings, overrides, refusals and the wording of progress all follow from this."""

    name: str
    summary: str
    options: type[Any]  # its subclass of `Options`
    # Solvers go by name, as "module:callable", so that a producer can read this record without loading Numba.
    # A solver is made from a `Task`. If the method `reads_steps`, it is made from the state that it is to go on from.
    solver: str
    best: str | None = None  # if it was not asked for by name: to its goal by any means
    chosen_by: str | None = None  # a setting that asks for it

    # What it reports.
    family: str = CP  # of its models, and so of its guesses
    squares_as: Literal["fit", "loss"] = "fit"  # the figure for least squares; with any other loss it is the loss
    unit: str | None = "iteration"  # None if it does not iterate, and so has no checkpoints
    grows: bool = False  # whether its model can outgrow the tensor's shape, as can a guess for it

    # What it takes.
    reads_steps: bool = False  # whether it takes its data one step at a time, and never holds them all
    losses: tuple[str, ...] | None = (GAUSSIAN.name,)  # the default first; None for any, a user's own included
    tensors: tuple[str, ...] = ("sparse", "dense")
    gpu_tensors: tuple[str, ...] = ()
    cpu_settings: tuple[str, ...] = ()  # that it lacks on a GPU
    takes_missing: bool = False
    takes_guess: bool = False
    kept_from_guess: tuple[str, ...] = ()  # settings that it takes from the guess's report, unless they are given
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

    def understands(self, name: str, value: Any) -> bool:
        """Of a checked setting. Missing cells belong to the data, so they are refused later, and never passed over."""
        if name == "loss":
            return self.losses is None or (value.built_in and value.name in self.losses)
        if name == "max_iters" and value < self.least_iters:
            return False
        return name in (*self.settings, *self.implied, "missing")


@cache
def _declared(options: Any) -> dict[str, Setting]:
    hints = get_type_hints(options, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
