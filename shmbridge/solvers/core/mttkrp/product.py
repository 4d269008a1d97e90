"""This module has the interface that every MTTKRP offers, whatever the tensor and the device."""

import numpy as np

from shmbridge.kernels.device import Array
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix

NO_LOGS = np.zeros(2)  # the result of a call that has no sums of logarithms to give

# Before the data are divided by the model's values, a guard is added to those so that no ratio overflows.
RELATIVE_GUARD = 1e-305  # of the largest value in the data, which keeps every ratio well under float64's 1.8e308
LEAST_GUARD = 1e-307  # just above the least normal float64


class Mttkrp:
    """An Mttkrp computes this proc's terms of each mode's MTTKRP, for one tensor and one set of factors.

    Call it for each mode in turn, and change only that mode's factor before the next call, or else call `refresh`.
    The modes may share one output, so drain `sums` before the next call: read them, and leave zeros.

    With `ratios`, the tensor in the product is the data divided by the model, entry by entry. That is what the
    Poisson losses need.
    """

    sums: list[Array]  # the output of each mode, as copies x rows x columns; the copies add up to the result
    plan_lines: list[str]  # how each mode is computed, as lines for the report's `plan`

    def __init__(self, factors: Factors, data: Survey, ratios: bool) -> None:
        self._factors = factors
        self._data = data
        self._ratios = ratios
        # A kernel computes in its output's type. At a rare cell, a model's value is below float32's range.
        self.dtype = np.dtype(np.float64) if ratios else factors.dtype

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        """Add the mode's MTTKRP to `sums[mode]`. With `ratios`, every call must give the model's `weights`.

        With `ratios`, mode 0 returns this proc's terms of Σ x log m and Σ x log(m + ε), where x is a value of the
        scaled data and m is the model's value there. All other calls return `NO_LOGS`.
        """
        raise NotImplementedError

    def refresh(self) -> None:
        """Forget any partial products. Call this after changing the factors between two iterations."""


def ratio_guard(data: Survey) -> float:
    """Return what to add to the model's values before dividing the data by them, so that no ratio overflows."""
    return max(data.largest * RELATIVE_GUARD, LEAST_GUARD)
