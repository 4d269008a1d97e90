"""What every MTTKRP does, whatever the tensor and the device."""

import numpy as np

from shmbridge.kernels.device import Array
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix

NO_LOGS = np.zeros(2)


class Mttkrp:
    """Call it for each mode in turn, and drain the sums before the next call.

    With `ratios`, each value is divided by the model's, and every call gives that model's `weights`.
    """

    sums: list[Array]  # this proc's terms for each mode, as copies x rows x columns
    words: list[str]  # how it does each mode

    def __init__(self, factors: Factors, data: Survey, ratios: bool) -> None:
        self._factors, self._data, self._ratios = factors, data, ratios
        # A kernel computes in its output's type. At a rare cell, a model's value is below float32's range.
        self.dtype = np.dtype(np.float64) if ratios else factors.dtype

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        """Add to `sums[mode]`. From mode 0 of ratios, return the sums of x log(m) and x log(m + ε), as scaled."""
        raise NotImplementedError

    def refresh(self) -> None:
        """After the factors were changed between two iterations."""
