"""Kernels that draw GCP's samples and weigh them.

A draw fills columns ``span`` of every step in ``cells`` (steps x modes x samples), with rows of the factor stack.
Each step has its own random stream, so the samples do not depend on how steps are shared among threads.
Loops that wait for memory do one thing for many samples, so that the waits overlap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.cells import AHEAD, GOLDEN, Corner, Table, hash_of, is_stored, mix, prefetch_bucket
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.rows import filled, magnitude, prefetch, rows, total
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

COLUMNS: int = constant()
WIDTH: int = constant()
LOOKAHEAD: int = constant()
FUNCTION: Callable[[float, float], float] = constant()

GROUP = 128  # searches that advance together

Floats = NDArray[np.float64]


@helper
def _stream(key: int, step: int) -> Any:
    return mix(np.uint64(key) + mix(np.uint64(step) * GOLDEN))


@helper
def _random(stream: Any, number: int) -> Any:
    return mix(stream + np.uint64(number) * GOLDEN)


@helper
def fraction(bits: Any) -> Any:
    """Random bits to a number in [0, 1)."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@helper
def below(bits: Any, limit: int) -> Any:
    """Random bits to an integer under `limit`, without a division."""
    return min(np.int64(fraction(bits) * limit), limit - 1)


@Kernel
def draw_entries(
    cells: Indices,
    data: Floats,
    span: tuple[int, int],
    key: int,
    first_step: int,
    shifts: tuple[int, ...],
    coords: NDArray[Any],
    values: NDArray[Any],
    entries: tuple[int, int],
) -> None:
    """Stored entries, one from each of as many equal stretches, which varies less than independent draws."""
    positions = np.empty(span[1] - span[0], np.int64)
    stretch = (entries[1] - entries[0]) / positions.size
    for step in range(len(cells)):
        stream = _stream(key, first_step + step)
        for s in range(positions.size):
            positions[s] = min(entries[0] + int((s + fraction(_random(stream, s))) * stretch), entries[1] - 1)
        drawn = data[step, span[0] : span[1]]
        for s in range(positions.size):
            drawn[s] = values[np.uint64(positions[s])]
        for k in range(len(shifts)):
            indices, shift = cells[step, k, span[0] : span[1]], shifts[k]
            for s in range(positions.size):
                indices[s] = shift + index(coords, k, positions[s])


@Kernel
def draw_cells(cells: Indices, span: tuple[int, int], key: int, first_step: int, starts: Corner, stops: Corner) -> None:
    """Cells of a box of the stack's rows, uniformly."""
    for step in range(len(cells)):
        for k in range(len(starts)):
            stream, start, length = _random(_stream(key, first_step + step), k), starts[k], stops[k] - starts[k]
            indices = cells[step, k, span[0] : span[1]]
            for s in range(indices.size):
                indices[s] = start + below(_random(stream, s), length)


@Kernel
def keep_zeros(
    cells: Indices,
    weights: Floats,
    span: tuple[int, int],
    key: int,
    first_step: int,
    starts: Corner,
    stops: Corner,
    no_shifts: tuple[int, ...],
    table: Table,
    weight: float,
    tries: int,
) -> None:
    """Give each cell the `weight`. One that is in `table` is drawn again, and after `tries` hits it weighs nothing."""
    hashes = np.empty(span[1] - span[0], np.uint64)
    for step in range(len(cells)):
        stream, drawn, draws = _stream(key, first_step + step), cells[step], 0
        for s in range(hashes.size):
            hashes[s] = hash_of(drawn, span[0] + s, no_shifts)
        for s in range(span[0], span[1]):
            prefetch_bucket(table, hashes[np.uint64(min(s - span[0] + 2 * AHEAD, hashes.size - 1))])
            weights[step, np.uint64(s)] = weight * (not is_stored(table, hashes[np.uint64(s - span[0])]))
        for s in range(span[0], span[1] if tries > 1 else 0):
            for _ in range(1, 1 if weights[step, np.uint64(s)] else tries):
                for k in range(len(starts)):
                    draws += 1
                    drawn[k, s] = starts[k] + below(_random(stream, draws), stops[k] - starts[k])
                if not is_stored(table, hash_of(drawn, s, no_shifts)):
                    weights[step, s] = weight
                    break


@Kernel
def sum_magnitudes(running: Floats, stack: Rows) -> None:
    """Row i of `running` becomes the sum of the magnitudes of the stack's rows up to i."""
    for i in range(len(stack)):
        for block in range(COLUMNS // WIDTH):
            sums, size = rows(running, COLUMNS, WIDTH, block), magnitude(rows(stack, COLUMNS, WIDTH, block)[i])
            sums[i] = sums[i - 1] + size if i else filled(sums, size)


@Kernel
def draw_by_mass(
    cells: Indices,
    span: tuple[int, int],
    key: int,
    first_step: int,
    starts: Corner,
    stops: Corner,
    running: Floats,
    components: Floats,
) -> None:
    """Cells of a box of the stack's rows, in proportion to the model's mass: a component, then its row in each mode.

    `running` is from `sum_magnitudes`, and `components` sums the components' masses within the box.
    """
    flat, count = running.flat, span[1] - span[0]
    chosen, places, targets = np.empty(count, np.int64), np.empty(GROUP, np.int64), np.empty(GROUP)
    for step in range(len(cells)):
        stream, r = _stream(key, first_step + step), 0
        for s in range(count):  # one from each equal share of the mass
            target = (s + fraction(_random(stream, s))) * (components[-1] / count)
            while r + 1 < components.size and components[np.uint64(r)] <= target:
                r += 1
            chosen[s] = r
        for k in range(len(starts)):
            indices, low, high = cells[step, k, span[0] : span[1]], running[starts[k]], running[stops[k]]
            for first in range(0, count, GROUP):
                size, length = min(GROUP, count - first), stops[k] - starts[k]
                for s in range(size):
                    column, share = np.uint64(chosen[first + s]), fraction(_random(stream, (k + 1) * count + first + s))
                    places[s] = starts[k] * COLUMNS + np.int64(column)
                    targets[s] = low[column] + share * (high[column] - low[column])
                while length > 1:  # bisection with no branch to mispredict
                    jump = (length >> 1) * COLUMNS
                    for s in range(size):
                        places[s] += jump * (flat[np.uint64(places[s] + jump)] <= targets[s])
                    length -= length >> 1
                for s in range(size):
                    indices[first + s] = np.uint64(places[s]) // np.uint64(COLUMNS)


@Kernel
def balance(
    cells: Indices, weights: Floats, span: tuple[int, int], running: Floats, order: Corner, flat: float, per_mass: float
) -> None:
    """Weigh each drawn zero by the inverse of how often the two kinds of draw together are expected to find it."""
    for step in range(len(cells)):
        drawn, out = cells[step], weights[step]
        for s in range(span[0], span[1]):
            expected = flat
            for block in range(COLUMNS // WIDTH):
                sums = rows(running, COLUMNS, WIDTH, block)
                mass = filled(sums, per_mass)
                for k in range(len(order)):
                    if LOOKAHEAD:
                        prefetch(sums, index(drawn, k, min(s + LOOKAHEAD, span[1] - 1)))
                        prefetch(sums, index(drawn, k, min(s + LOOKAHEAD, span[1] - 1)) + 1)
                    mass *= sums[index(drawn, k, s) + 1] - sums[index(drawn, k, s)]
                expected += total(mass)
            out[np.uint64(s)] = (out[np.uint64(s)] != 0) / expected


@Kernel
def weigh(model: Floats, data: Floats, weights: Floats, corrected: bool) -> None:
    """Replace each model value m by ``weight * FUNCTION(x, m)``, less that of a zero if `corrected`."""
    for s in range(model.size):
        term = FUNCTION(data[s], model[s])
        if corrected:
            term -= FUNCTION(0.0, model[s])
        model[s] = weights[s] * term if weights[s] else 0.0
