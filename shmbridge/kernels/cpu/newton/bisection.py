"""Find the model value at which any loss f(x, m) is least."""

from typing import Any

from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

SLOPE: Any = constant()  # f'(x, m)

BISECTIONS = 80  # which narrow a bracket to the last digit of a float64


@Kernel
def bisect_slope(low: Matrix, high: Matrix, data: Matrix) -> None:
    """Narrow each datum's bracket from `low` to `high` down to where the slope turns positive."""
    for _ in range(BISECTIONS):
        for n in range(data.size):
            middle = (low[n] + high[n]) / 2
            if SLOPE(data[n], middle) > 0:
                high[n] = middle
            else:
                low[n] = middle
