"""This module declares the method als and its settings."""

import operator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from shmbridge.errors import InputError
from shmbridge.solvers.core.penalties.setting import BY_MODE, ByMode, is_bounded, spellings
from shmbridge.solvers.core.task.options import CpOptions, Nonneg, ScaledMode
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import MODE, ZERO_OR_MORE, Check, Setting, only

Ridge = Annotated[float, Setting(ZERO_OR_MORE, "X", "Add X times the factors' squared norms to the squared error.")]
_CONSTRAINTS = Setting(BY_MODE, "MODE=A+B,...", f"For chosen modes, any of {spellings()}.")
_RANK_GROUPS = Setting(
    Check(int, "1, 2, 4 or 8", lambda value: only(operator.index(value), value in (1, 2, 4, 8))),
    "G",
    "On many nodes: less traffic, for G copies of the nonzeros.",
)


@dataclass(frozen=True)
class AlsOptions(CpOptions):
    """AlsOptions are the settings of CP by alternating least squares."""

    nonneg: Nonneg = False
    ridge: Ridge = 0.0
    constraints: Annotated[ByMode | None, _CONSTRAINTS] = None  # keyed by mode number once a fit begins
    center: Annotated[int | str | None, Setting(MODE, "MODE", "Take out the means across this mode first.")] = None
    scale: ScaledMode = None
    rank_groups: Annotated[int, _RANK_GROUPS] = 1

    @classmethod
    def of(cls, **values: Any) -> Self:
        options = super().of(**values)
        if options.rank_groups > 1 and (options.ranks or options.constraints or options.device != "cpu"):
            raise InputError("`rank_groups` needs the cpu, one rank, and no `constraints`")
        if options.fixed_modes and options.start_count > 1:
            raise InputError("a fixed mode comes from the guess, so there can be only one rank and one start")
        if options.fixed_modes:
            return replace(options, prior="none")
        return options

    def bounds(self, order: int) -> list[bool]:
        """Return, for each of `order` modes, whether its factor must stay at zero or above."""
        constraints = self.constraints or {}
        return [self.nonneg or is_bounded(constraints.get(mode)) for mode in range(order)]


ALS = Method(
    "als",
    "CP by least squares",
    AlsOptions,
    "shmbridge.solvers.methods.als.recipes:published",
    "shmbridge.solvers.methods.als.recipes:default",
    gpu_tensors=("sparse", "dense"),
    cpu_settings=("nonneg", "constraints"),
    missing_in=("sparse", "dense"),
    takes_guess=True,
    kept_from_guess=("center", "scale"),
    walks_nonzeros=True,
)
