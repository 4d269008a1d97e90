"""Find where the fibers of a part's entries start, and sort the entries by another mode."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import BATCH
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.runtime.compiler import Kernel


@Kernel
def find_fibers(starts: NDArray[np.int64], coords: NDArray[Any], heads: tuple[int, ...], span: tuple[int, int]) -> int:
    """Return the number of fibers in `span`, and write as many of their first positions as fit into `starts`.

    A fiber is a stretch of up to `BATCH` consecutive entries whose indices agree in the modes `heads`.
    """
    count = 0
    start = span[0] - BATCH  # as if a full fiber came before, so that the first entry begins a new one
    for n in range(span[0], span[1]):
        is_new = n - start == BATCH
        for k in range(len(heads)):
            is_new |= index_at(coords, heads[k], n) != index_at(coords, heads[k], start if count else n)
        if is_new:
            if count < starts.size:
                starts[count] = n
            count += 1
            start = n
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
    """Copy the entries of a range of indices in `mode` to where a stable sort of all entries would put them.

    The range starts at `first_index`. `places` is scratch space that comes in as zeros, with one element more than
    the range has indices. So threads can each take a range, and fill one copy between them.
    """
    length = np.uint64(places.size - 1)
    before = 0
    for n in range(values.size):
        i = index_at(coords, mode, n) - first_index
        before += i < 0
        if np.uint64(i) < length:  # which a negative one is not
            places[i + 1] += 1
    places[0] = before
    for i in range(1, places.size):
        places[i] += places[i - 1]

    # Now places[i] is where the next entry with the index i goes.
    for n in range(values.size):
        i = index_at(coords, mode, n) - first_index
        if np.uint64(i) < length:
            new_values[places[i]] = values[n]
            for k in range(len(coords)):
                new_coords[k, places[i]] = coords[k, n]
            places[i] += 1
