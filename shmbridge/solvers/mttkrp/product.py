"""What every MTTKRP does, whatever the tensor and the device."""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.device import Array
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.survey import Survey
from shmbridge.tensor import Matrix

NO_LOGS = np.zeros(2)


class Product(NamedTuple):
    sums: Rows  # this proc's terms, as copies x rows x columns
    logs: Matrix = NO_LOGS  # from mode 0 of ratios: its sums of x log(m) and x log(m + ε), in the units of `data.scale`


class Mttkrp:
    """Call it for each mode in turn, and drain the sums before the next call.

    With `ratios`, each value is divided by the model's, and every call gives that model's `weights`.
    """

    sums: list[Array]  # where each mode's will be, for kernels that are bound once
    words: list[str]  # how it does each mode

    def __init__(self, factors: Factors, data: Survey, ratios: bool) -> None:
        self._factors, self._data, self._ratios = factors, data, ratios
        # A kernel computes in its output's type. At a rare cell, a model's value is below float32's range.
        self.dtype = np.dtype(np.float64) if ratios else factors.dtype

    def __call__(self, mode: int, weights: Matrix | None = None) -> Product:
        raise NotImplementedError

    def refresh(self) -> None:
        """After the factors were changed between two iterations."""
