"""This module declares the method als and its settings."""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.options import ConstrainedOptions, ScaledMode
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import MODE, Check, Setting, only

_RANK_GROUPS = Setting(
    Check(int, "1, 2, 4 or 8", lambda value: only(operator.index(value), value in (1, 2, 4, 8))),
    "G",
    "On many nodes: less traffic, for G copies of the nonzeros.",
)


@dataclass(frozen=True)
class AlsOptions(ConstrainedOptions):
    """AlsOptions are the settings of CP by alternating least squares."""

    center: Annotated[int | str | None, Setting(MODE, "MODE", "Take out the means across this mode first.")] = None
    scale: ScaledMode = None
    rank_groups: Annotated[int, _RANK_GROUPS] = 1

    @classmethod
    def of(cls, **values: Any) -> Self:
        options = super().of(**values)
        if options.rank_groups > 1 and (options.ranks or options.constraints or options.device != "cpu"):
            raise InputError("`rank_groups` needs the cpu, one rank, and no `constraints`")
        return options


ALS = Method(
    "als",
    "CP by least squares",
    AlsOptions,
    "shmbridge.solvers.methods.als.recipes:published",
    "shmbridge.solvers.methods.als.recipes:default",
    gpu_tensors=("sparse", "dense"),
    cpu_settings=("nonneg", "constraints"),
    missing_in=("sparse", "dense"),
    takes_weights=True,
    takes_guess=True,
    kept_from_guess=("center", "scale"),
    walks_nonzeros=True,
)
