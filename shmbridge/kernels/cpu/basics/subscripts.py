"""Read indices inside a kernel: as int64 whatever their type, and without Numba's test for negative subscripts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.runtime.compiler import helper


@helper
def index_at(table: NDArray[Any], row: int, column: int) -> Any:
    """Return ``table[row, column]``. For coordinates, the row is a mode and the column is an entry's position."""
    return np.int64(table[np.uint64(row), np.uint64(column)])


@helper
def int_at(array: NDArray[Any], position: int) -> Any:
    """Return ``array[position]``."""
    return np.int64(array[np.uint64(position)])
