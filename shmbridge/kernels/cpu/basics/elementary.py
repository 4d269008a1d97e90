"""Compute logarithms and exponentials in plain arithmetic, which LLVM vectorises.

The C library's take one number at a time. They would be a third of a CP-APR iteration, and most of a Newton sweep.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import helper
from shmbridge.kernels.runtime.pipeline import renamed

_EXPONENT_BIAS = 1023  # of a float64
_MANTISSA_BITS = 52  # of a float64
_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)

# The coefficients of 2 atanh(z) / z as a series in z², highest power first. Ten reach rounding for |z| < 0.172.
_SERIES = tuple(2 / odd for odd in range(19, 0, -2))

# The coefficients of (exp(r) - 1) / r, highest power first. Thirteen reach rounding for |r| ≤ (log 2) / 2.
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, 0, -1))
_LOG_2_HIGH = 0.693145751953125  # has so few bits that its whole multiples are exact
_LOG_2_LOW = 1.4286068203094173e-06  # the rest of log 2
_LOWEST_POWER = -709.0  # Powers of e up to here are taken as 0, and those from the next constant on as infinite.
_HIGHEST_POWER = 709.5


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


@helper
def log(number: float) -> Any:
    """Do as `math.log` does in a kernel. A subnormal number counts as about 1e-308."""
    at_edge = -math.inf if number == 0 else (math.inf if number > 0 else math.nan)
    inside = _log(number)
    return inside if (number > 0) & (number < math.inf) else at_edge


@helper
def log1p(number: float) -> Any:
    """Return log(1 + `number`). What rounding takes from that sum is put back, to first order."""
    rounded = 1.0 + number
    lost = (number - (rounded - 1)) / rounded
    return log(rounded) + (lost if abs(lost) < 1 else 0.0)


@helper
def _exp_parts(power: float) -> Any:
    """Return 2ⁿ and exp(r) - 1, where `power` = n log 2 + r and n is the nearest whole number."""
    clipped = _LOWEST_POWER if power < _LOWEST_POWER else (_HIGHEST_POWER if power > _HIGHEST_POWER else power)
    # Adding a number this large rounds to a whole one, which then stands in the lowest bits.
    shifter = 1.5 * 2.0**_MANTISSA_BITS
    shifted = np.float64(clipped * (1 / math.log(2)) + shifter)
    n = shifted - shifter
    r = clipped - n * _LOG_2_HIGH - n * _LOG_2_LOW
    series = 0.0
    for k in range(len(_EXP_SERIES)):
        series = series * r + _EXP_SERIES[k]
    two_to_the_n = np.int64((shifted.view(np.int64) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)
    return two_to_the_n, r * series


@helper
def exp(power: float) -> Any:
    scale, rest = _exp_parts(power)
    return scale * (1 + rest)


@helper
def expm1(power: float) -> Any:
    scale, rest = _exp_parts(power)
    return scale * rest + (scale - 1) if scale < math.inf else scale


_VECTOR_MATH = ModuleType(f"{__name__}.math")
vars(_VECTOR_MATH).update({name: value for name, value in vars(math).items() if not name.startswith("_")})
vars(_VECTOR_MATH).update(log=log, log1p=log1p, exp=exp, expm1=expm1)


@functools.lru_cache
def vectorisable(function: Callable[..., float]) -> Callable[..., float]:
    """Return a copy of a scalar `function` for kernels, which finds the four functions above in the module `math`."""
    scope = getattr(function, "py_func", function).__globals__
    replaced = {name: _VECTOR_MATH for name, value in scope.items() if value is math}
    return cast(Callable[..., float], renamed(function, "vectorised", replaced))


@numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def sum_of_logs(weights: NDArray[np.float64], numbers: NDArray[np.float64], count: int, offset: float) -> float:
    """Return the sum of ``weights[i] * log(numbers[i] + offset)`` over the first `count` elements."""
    result = 0.0
    for i in range(count):
        result += weights[i] * _log(numbers[i] + offset)
    return result
