"""Kernels that draw GCP's samples and weigh them.

A draw fills columns ``span`` of every step in ``cells`` (steps x modes x samples), with rows of the factor stack.
Each step has its own random stream, so the samples do not depend on how steps are shared among threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.cells import GOLDEN, Corner, below, find_slot, mix
from shmbridge.kernels.cpu.compiler import Kernel, constant, helper
from shmbridge.kernels.cpu.sparse import index

FUNCTION: Callable[[float, float], float] = constant()

Floats = NDArray[np.float64]


@helper
def _stream(key: int, step: int) -> Any:
    return mix(np.uint64(key) + mix(np.uint64(step) * GOLDEN))


@Kernel
def draw_entries(
    cells: NDArray[np.int64],
    data: Floats,
    span: tuple[int, int],
    key: int,
    first_step: int,
    shifts: tuple[int, ...],
    coords: NDArray[Any],
    values: NDArray[Any],
    entries: tuple[int, int],
) -> None:
    """Stored entries, uniformly and with replacement."""
    for step in range(len(cells)):
        state = _stream(key, first_step + step)
        for s in range(span[0], span[1]):
            state += GOLDEN
            n = entries[0] + below(mix(state), entries[1] - entries[0])
            data[step, s] = values[n]
            for k in range(len(shifts)):
                cells[step, k, s] = shifts[k] + index(coords, k, n)


@Kernel
def draw_cells(
    cells: NDArray[np.int64],
    weights: Floats,
    span: tuple[int, int],
    key: int,
    first_step: int,
    shifts: tuple[int, ...],
    starts: Corner,
    stops: Corner,
    weight: float,
    coords: NDArray[Any],
    table: NDArray[Any],
    tries: int,
) -> None:
    """Cells of a box, uniformly. One that is in `table` is drawn again, and after `tries` hits it weighs nothing."""
    for step in range(len(cells)):
        state, drawn = _stream(key, first_step + step), cells[step]
        for s in range(span[0], span[1]):
            weights[step, s] = 0.0
            for _ in range(tries):
                for k in range(len(shifts)):
                    state += GOLDEN
                    drawn[k, s] = starts[k] + below(mix(state), stops[k] - starts[k])
                if not table.size or not table[find_slot(table, coords, drawn, s, len(shifts))]:
                    weights[step, s] = weight
                    break
            for k in range(len(shifts)):
                drawn[k, s] += shifts[k]


@Kernel
def weigh(model: Floats, data: Floats, weights: Floats, corrected: int) -> None:
    """Replace each model value m by ``weight * FUNCTION(x, m)``; the first `corrected` lose ``FUNCTION(0, m)``."""
    for s in range(model.size):
        term = FUNCTION(data[s], model[s])
        if s < corrected:
            term -= FUNCTION(0.0, model[s])
        model[s] = weights[s] * term if weights[s] else 0.0
