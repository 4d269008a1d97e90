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
    """A Method is the record of one way to fit a model. Other code asks the record, and does not test for its name.

    The help, the checks of settings, the overrides, the refusals and the wording of progress all follow from it.
    """

    name: str
    summary: str  # for the help
    options: type[Any]  # its subclass of `Options`, which declares its settings
    # Solvers are named as "module:callable", so that a producer can read this record without loading Numba.
    # A solver is made from a `Task`. If the method `reads_steps`, it is made from the state that it is to go on from.
    solver: str  # the method as published
    best: str | None = None  # for a fit that names no method: it reaches the same goal by any means
    chosen_by: str | None = None  # a setting whose presence asks for this method

    # What the method gives.
    family: str = CP  # the name of the family of its models, and so of its guesses
    squares_as: Literal["fit", "loss"] = "fit"  # the figure that it reports for least squares
    unit: str | None = "iteration"  # what its progress counts; None if it does not iterate, and so has no checkpoints
    grows: bool = False  # whether its model can outgrow the tensor's shape, so that a guess need not match that

    # What the method takes.
    reads_steps: bool = False  # whether it takes its data one step at a time, and never holds them all
    losses: tuple[str, ...] | None = (GAUSSIAN.name,)  # with the default first; None for any, a user's own included
    tensors: tuple[str, ...] = ("sparse", "dense")  # the kinds that it takes
    gpu_tensors: tuple[str, ...] = ()  # the kinds that it takes on a GPU
    cpu_settings: tuple[str, ...] = ()  # the settings that it takes only on the CPU
    missing_in: tuple[str, ...] = ()  # the kinds of tensor whose missing cells it can leave out. Others are made dense
    takes_weights: bool = False  # for cells, on the CPU
    takes_guess: bool = False
    kept_from_guess: tuple[str, ...] = ()  # settings that it takes from the guess's report, unless they are given
    least_iters: int = 1  # the lowest `max_iters`
    most_cells: float = math.inf  # of a tensor, zeros included
    implied: tuple[str, ...] = ()  # settings that always hold for it, and so are accepted and ignored
    rivals: tuple[str, ...] = ()  # settings that exclude each other, so that a later one replaces the others
    walks_nonzeros: bool = False  # whether it uses a `Workspace`, for which a producer can sort the nonzeros

    @property
    def settings(self) -> dict[str, Setting]:
        """Return the settings that the method's options declare, by name."""
        return _declared_settings(cast(Hashable, self.options))

    @property
    def takes_missing(self) -> bool:
        return bool(self.missing_in)

    @property
    def default_loss(self) -> Loss:
        return loss_named(self.losses[0]) if self.losses else GAUSSIAN

    def understands(self, name: str, value: Any) -> bool:
        """Return whether the method takes the setting `name` with this checked `value`.

        Every method understands `missing`. Missing cells belong to the data, so an override must never drop them, and
        a method that cannot leave them out refuses them later.
        """
        if name == "loss":
            return self.losses is None or (value.built_in and value.name in self.losses)
        if name == "max_iters" and value < self.least_iters:
            return False
        return name == "missing" or name in self.settings or name in self.implied


@cache
def _declared_settings(options: Any) -> dict[str, Setting]:
    """Return the `Setting` of each field of the class `options` that is annotated with one."""
    hints = get_type_hints(options, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
