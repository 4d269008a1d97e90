"""A logarithm in plain arithmetic, which LLVM vectorises. The C library's would take a third of a CP-APR iteration."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import helper

_SQRT_HALF = np.float64(math.sqrt(0.5)).view(np.int64)
_SERIES = tuple(2 / odd for odd in range(19, 0, -2))  # of 2 atanh(z) / z in z², highest power first


@helper
def _log(number: float) -> Any:
    """Of a positive, normal number: split off the power of two that leaves it between sqrt(1/2) and sqrt(2)."""
    bits = np.float64(number).view(np.int64)
    exponent = (bits - _SQRT_HALF) >> 52
    rest = np.int64(bits - (exponent << 52)).view(np.float64)
    z, series = (rest - 1) / (rest + 1), 0.0
    for k in range(len(_SERIES)):
        series = series * (z * z) + _SERIES[k]
    return exponent * math.log(2) + z * series


@numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def sum_of_logs(weights: NDArray[np.float64], numbers: NDArray[np.float64], count: int, offset: float) -> float:
    """The sum of the first `count` terms ``weight * log(number + offset)``."""
    result = 0.0
    for i in range(count):
        result += weights[i] * _log(numbers[i] + offset)
    return result
