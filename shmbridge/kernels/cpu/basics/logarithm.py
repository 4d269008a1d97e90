"""Compute logarithms in plain arithmetic, which LLVM vectorises. The C library's take a third of a CP-APR iteration."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import helper

_MANTISSA_BITS = 52  # of a float64
_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)

# The coefficients of 2 atanh(z) / z as a series in z², highest power first. Ten reach rounding for |z| < 0.172.
_SERIES = tuple(2 / odd for odd in range(19, 0, -2))


@helper
def _log(number: float) -> Any:
    """Return the logarithm of a positive number that is not subnormal.

    With number = 2ᵉ f and √½ ≤ f < √2, the logarithm is e log 2 + 2 atanh(z), where z = (f - 1) / (f + 1).
    """
    bits = np.float64(number).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for k in range(len(_SERIES)):
        series = series * (z * z) + _SERIES[k]
    return exponent * math.log(2) + z * series


@numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def sum_of_logs(weights: NDArray[np.float64], numbers: NDArray[np.float64], count: int, offset: float) -> float:
    """Return the sum of ``weights[i] * log(numbers[i] + offset)`` over the first `count` elements."""
    result = 0.0
    for i in range(count):
        result += weights[i] * _log(numbers[i] + offset)
    return result
