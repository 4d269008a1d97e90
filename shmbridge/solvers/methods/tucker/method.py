"""This module declares the method tucker and its settings."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.solvers.core.task.options import DEFAULT_RANK, MaxIters, Memory
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import RANKS, Setting, Settings
from shmbridge.solvers.methods.tucker.options import TruncationOptions
from shmbridge.tensor import Fitted, Shape
from shmbridge.tensor.boxes.box import format_shape

# The limit for a sparse tensor, where each thread sums into a core of its own. Such a core takes 32 MiB.
MOST_CORE_CELLS = 1 << 22

_RANK = Setting(RANKS, "R", "One for all modes, or one for each.", carries=lambda rank: isinstance(rank, int))


@dataclass(frozen=True)
class TuckerOptions(TruncationOptions):
    """TuckerOptions are the settings of a Tucker fit."""

    rank: Annotated[int, _RANK] = DEFAULT_RANK
    max_iters: MaxIters = 1000
    memory: Memory = None
    mode_ranks: tuple[int, ...] = ()  # in place of `rank`, if a list was given

    @classmethod
    def of(cls, **values: Any) -> Self:
        cls.check_tol(values)
        if isinstance(values.get("rank"), dict):
            raise InputError("the method tucker takes one rank, or a list with one for each mode")
        if isinstance(values.get("rank"), list):
            values["mode_ranks"] = tuple(values.pop("rank"))
        return cls(**values)

    @staticmethod
    def rank_beside_guess(guess: Fitted, values: Settings) -> Any:
        """Return the ranks that were asked for, or None if `tol` decides them, or else the guess's.

        Any ranks go with any guess: the fit takes the guess's first vectors, or adds random ones.
        """
        if "rank" in values:
            return values["rank"]
        if values.get("tol"):
            return None
        ranks = [max(np.count_nonzero(factor.any(axis=0)), 1) for factor in guess.factors]
        return RANKS("rank", ranks)

    @property
    def stops_when_settled(self) -> bool:
        return self.tol is None

    @property
    def plain_rank(self) -> int | list[int] | None:
        if self.tol:
            return None
        return list(self.mode_ranks) or self.rank

    def ranks_within(self, lengths: Shape) -> list[int]:
        """Return each mode's rank, cut to the mode's length and to the product of the other modes' ranks."""
        asked = self.mode_ranks or [self.rank] * len(lengths)
        ranks = list(map(min, asked, lengths))
        return [min(rank, math.prod(ranks) // rank) for rank in ranks]

    def check_suits(self, shape: Shape, is_dense: bool) -> None:
        if len(self.mode_ranks) not in (0, len(shape)):
            found = ",".join(map(str, self.mode_ranks))
            raise InputError(f"tucker takes one rank, or one for each of the {len(shape)} modes; found {found}")
        if is_dense:
            return
        if self.dtype != "float64":
            raise InputError(f"tucker fits a sparse tensor in float64 only; leave out {as_keyword('dtype')}")
        ranks = self.ranks_within(shape)
        if math.prod(ranks) > MOST_CORE_CELLS:
            raise InputError(
                f"the core of a sparse tensor has at most {MOST_CORE_CELLS:,} cells, and {format_shape(ranks)} is "
                f"{math.prod(ranks):,}; lower {as_keyword('rank')}"
            )


TUCKER = Method(
    "tucker",
    "a Tucker model",
    TuckerOptions,
    "shmbridge.solvers.methods.tucker.tucker:solver",
    family="Tucker",
    missing_in=("dense",),
    takes_guess=True,
    kept_from_guess=("scale",),
    rivals=("rank", "tol"),
)
