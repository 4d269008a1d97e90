"""The settings that the Tucker forms share: ranks, or else an error to meet."""

from dataclasses import dataclass
from typing import Annotated, Any

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.options import Options, ScaledMode
from shmbridge.solvers.core.task.settings import FLAG, ZERO_OR_MORE, Setting

LEAST_TOL = {"float64": 1e-13, "float32": 1e-5}

_TOL = Setting(ZERO_OR_MORE, "X", "The relative error to meet, in place of a rank.", carries=lambda _: False)


@dataclass(frozen=True)
class TruncationOptions(Options):
    tol: Annotated[float | None, _TOL] = None  # if above 0, it decides the ranks
    scale: ScaledMode = None
    diagnostics: Annotated[bool, Setting(FLAG, "", "With `tol`: find the worst slices, in one more pass.")] = True

    @property
    def error_bound(self) -> float:
        return self.tol or 0.0

    @staticmethod
    def check_tol(values: dict[str, Any]) -> None:
        least, name = LEAST_TOL[values.get("dtype", "float64")], values["method"].name
        if values.get("tol") and "rank" in values:
            raise InputError(f"the method {name} takes either `rank` or `tol`, since ranks decide the error")
        if "tol" in values and "rank" not in values and not least <= values["tol"] < 1:
            raise InputError(
                f"for the method {name}, `tol` is a relative error from {least:g} to under 1, in this dtype"
            )
