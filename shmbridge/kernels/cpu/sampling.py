"""Kernels that draw GCP's samples and weigh them.

A draw fills columns ``span`` of every step in ``cells`` (steps x modes x samples), with rows of the factor stack.
Each step has its own random stream, so the samples do not depend on how steps are shared among threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.cells import GOLDEN, Corner, below, find_slot, fraction, mix
from shmbridge.kernels.cpu.compiler import Kernel, constant, helper
from shmbridge.kernels.cpu.rows import blocks, filled, rows, total
from shmbridge.kernels.cpu.sparse import index

COLUMNS: int = constant()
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
def draw_by_mass(
    cells: NDArray[np.int64],
    weights: Floats,
    span: tuple[int, int],
    key: int,
    first_step: int,
    shifts: tuple[int, ...],
    starts: Corner,
    stops: Corner,
    running: Floats,
    components: Floats,
    coords: NDArray[Any],
    table: NDArray[Any],
) -> None:
    """Cells of a box, in proportion to the model's mass: a component, then a row of it in each mode.

    `running` sums the stack's magnitudes down each column, from a row of zeros, and `components` sums the components'
    masses within the box. The weight is 1, or 0 for a cell that is in `table`.
    """
    for step in range(len(cells)):
        state, drawn = _stream(key, first_step + step), cells[step]
        for s in range(span[0], span[1]):
            state += GOLDEN
            target, r = fraction(mix(state)) * components[-1], 0
            while r + 1 < components.size and components[r] <= target:
                r += 1
            for k in range(len(shifts)):
                state += GOLDEN
                row, count = shifts[k] + starts[k], stops[k] - starts[k]
                target = running[row, r] + fraction(mix(state)) * (running[row + count, r] - running[row, r])
                while count > 1:  # bisection with no branch to mispredict
                    half = count >> 1
                    row += half * (running[np.uint64(row + half), np.uint64(r)] <= target)
                    count -= half
                drawn[k, s] = row - shifts[k]
            weights[step, s] = not table.size or not table[find_slot(table, coords, drawn, s, len(shifts))]
            for k in range(len(shifts)):
                drawn[k, s] += shifts[k]


@Kernel
def balance(
    cells: NDArray[np.int64], weights: Floats, span: tuple[int, int], running: Floats, flat: float, per_mass: float
) -> None:
    """Weigh each drawn zero by the inverse of how often the two kinds of draw together are expected to find it."""
    for block in range(blocks(COLUMNS)):
        sums = rows(running, COLUMNS, block)
        for step in range(len(cells)):
            for s in range(span[0], span[1]):
                if weights[step, s]:
                    mass = filled(per_mass, COLUMNS)
                    for k in range(cells.shape[1]):
                        mass *= sums[cells[step, k, s] + 1] - sums[cells[step, k, s]]
                    expected = total(mass) + (weights[step, s] if block else flat)
                    weights[step, s] = 1 / expected if block == blocks(COLUMNS) - 1 else expected


@Kernel
def weigh(model: Floats, data: Floats, weights: Floats, corrected: int) -> None:
    """Replace each model value m by ``weight * FUNCTION(x, m)``; the first `corrected` lose ``FUNCTION(0, m)``."""
    for s in range(model.size):
        term = FUNCTION(data[s], model[s])
        if s < corrected:
            term -= FUNCTION(0.0, model[s])
        model[s] = weights[s] * term if weights[s] else 0.0
