"""This module declares the settings that Tucker and hierarchical Tucker share."""

from dataclasses import dataclass
from typing import Annotated, Any

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.options import Options, ScaledMode
from shmbridge.solvers.core.task.settings import FLAG, ZERO_OR_MORE, Setting

# The smallest relative error that can be promised in each type, which is well above its rounding.
LEAST_TOL = {"float64": 1e-13, "float32": 1e-5}

# A fit with ranks has converged when a sweep gains no more than this share of what it loses, or of what it keeps.
SETTLED_GAIN = 1e-5

_TOL = Setting(ZERO_OR_MORE, "X", "The relative error to meet, in place of a rank.", carries=lambda _: False)


@dataclass(frozen=True)
class TruncationOptions(Options):
    """TruncationOptions are the settings of a fit that is given either its ranks or an error to meet."""

    tol: Annotated[float | None, _TOL] = None  # If this is above 0, it decides the ranks.
    max_iters: int = 1000
    scale: ScaledMode = None
    diagnostics: Annotated[bool, Setting(FLAG, "", "With `tol`: find the worst slices, in one more pass.")] = True
    caps_ranks: bool = False  # whether the ranks are upper limits for those that `tol` decides

    @property
    def error_bound(self) -> float:
        return self.tol or 0.0

    @staticmethod
    def check_tol(values: dict[str, Any]) -> None:
        """Refuse a `tol` beside a `rank`, and one that is out of range. With a rank, 0 runs every iteration."""
        least = LEAST_TOL[values.get("dtype", "float64")]
        name = values["method"].name
        if values.get("tol") and "rank" in values:
            raise InputError(f"the method {name} takes either `rank` or `tol`, since ranks decide the error")
        if "tol" in values and "rank" not in values and not least <= values["tol"] < 1:
            raise InputError(
                f"for the method {name}, `tol` is a relative error from {least:g} to under 1, in this dtype"
            )
