"""Kernels about the order of a part's entries: where its fibers start, and a copy that another mode leads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import BATCH
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.runtime.compiler import Kernel


@Kernel
def find_fibers(starts: NDArray[np.int64], coords: NDArray[Any], heads: tuple[int, ...], span: tuple[int, int]) -> int:
    """Count the runs of up to `BATCH` entries that agree in the modes `heads`, and note as many starts as fit."""
    count, start = 0, span[0] - BATCH
    for n in range(span[0], span[1]):
        is_new = n - start == BATCH
        for k in range(len(heads)):
            is_new |= index(coords, heads[k], n) != index(coords, heads[k], start if count else n)
        if is_new:
            if count < starts.size:
                starts[count] = n
            count, start = count + 1, n
    return count


@Kernel
def sort_by_mode(
    new_coords: NDArray[Any],
    new_values: NDArray[Any],
    places: NDArray[np.int64],
    coords: NDArray[Any],
    values: NDArray[Any],
    mode: int,
    first_index: int,
) -> None:
    """A stable counting sort. `places` comes in as zeros, one more than the mode has indices."""
    for n in range(values.size):
        places[index(coords, mode, n) - first_index + 1] += 1
    for i in range(1, places.size):
        places[i] += places[i - 1]
    for n in range(values.size):
        i = index(coords, mode, n) - first_index
        new_values[places[i]] = values[n]
        for k in range(len(coords)):
            new_coords[k, places[i]] = coords[k, n]
        places[i] += 1
