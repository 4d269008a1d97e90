"""Draw the cells on which GCP estimates its gradient, and give them weights.

Samples are drawn for many steps at once. `cells` is steps x modes x samples, and holds rows of the stack. `data` and
`weights` are steps x samples. A kernel fills the samples `span` of every step.

Each step has its own random stream, which follows from `key` and from the step's number, ``first_step + step``. So the
samples do not depend on how steps are shared among threads. A box has the stack's rows from `starts` up to `stops`.

Loops that wait for memory do one thing for many samples, so that the waits overlap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.basics.rows import as_row, lane_sum, magnitude, prefetch, rows
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.cpu.nonzeros.cells import (
    CELLS_AHEAD,
    GOLDEN,
    Corner,
    Table,
    hash_of,
    is_stored,
    mix,
    prefetch_bucket,
)
from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

COLUMNS: int = constant()
WIDTH: int = constant()
LOOKAHEAD: int = constant()  # samples between a prefetch and its use
FUNCTION: Callable[[float, float], float] = constant()  # of a datum x and the model's value m

SEARCHES = 128  # bisections that advance together

Floats = NDArray[np.float64]


@helper
def _stream(key: int, step: int) -> Any:
    """Return the seed of a step's random stream."""
    return mix(np.uint64(key) + mix(np.uint64(step) * GOLDEN))


@helper
def _random_bits(stream: Any, number: int) -> Any:
    """Return the 64 random bits that have this `number` in the stream. They can be asked for in any order."""
    return mix(stream + np.uint64(number) * GOLDEN)


@helper
def _uniform(stream: Any, number: int) -> Any:
    """Return the stream's draw with this `number` as a float in [0, 1), which is made of its high 53 bits."""
    return np.int64(_random_bits(stream, number) >> np.uint64(11)) * 2.0**-53


@helper
def _integer_below(stream: Any, number: int, limit: int) -> Any:
    """Return the stream's draw with this `number` as an integer in [0, `limit`), without a division."""
    return min(np.int64(_uniform(stream, number) * limit), limit - 1)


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
    """Draw stored entries from the positions `entries`, and put their values in `data`.

    The positions are cut into one equal stratum for each sample, which varies less than independent draws.
    """
    first_entry, end = entries
    positions = np.empty(span[1] - span[0], np.int64)
    stratum = (end - first_entry) / positions.size
    for step in range(len(cells)):
        stream = _stream(key, first_step + step)
        for s in range(positions.size):
            positions[s] = min(first_entry + int((s + _uniform(stream, s)) * stratum), end - 1)
        drawn_values = data[step, span[0] : span[1]]
        for s in range(positions.size):
            drawn_values[s] = values[np.uint64(positions[s])]
        for k in range(len(shifts)):
            drawn_rows = cells[step, k, span[0] : span[1]]
            shift = shifts[k]
            for s in range(positions.size):
                drawn_rows[s] = shift + index_at(coords, k, positions[s])


@Kernel
def draw_cells(cells: Indices, span: tuple[int, int], key: int, first_step: int, starts: Corner, stops: Corner) -> None:
    """Draw cells of the box uniformly."""
    for step in range(len(cells)):
        for k in range(len(starts)):
            mode_stream = _random_bits(_stream(key, first_step + step), k)
            start = starts[k]
            length = stops[k] - starts[k]
            drawn_rows = cells[step, k, span[0] : span[1]]
            for s in range(drawn_rows.size):
                drawn_rows[s] = start + _integer_below(mode_stream, s, length)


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
    """Give the `weight` to each drawn cell that is not stored in `table`, and so is a zero.

    A stored cell is drawn again, uniformly from the box. If all of its `tries` hit stored cells, its weight is 0.
    `no_shifts` has a 0 for each mode, since the cells are rows of the stack already.
    """
    hashes = np.empty(span[1] - span[0], np.uint64)
    for step in range(len(cells)):
        stream = _stream(key, first_step + step)
        drawn = cells[step]
        for s in range(hashes.size):
            hashes[s] = hash_of(drawn, span[0] + s, no_shifts)
        for s in range(span[0], span[1]):
            later = min(s - span[0] + 2 * CELLS_AHEAD, hashes.size - 1)
            prefetch_bucket(table, hashes[np.uint64(later)])
            is_zero = not is_stored(table, hashes[np.uint64(s - span[0])])
            weights[step, np.uint64(s)] = weight * is_zero  # a branch here would often be mispredicted
        if tries <= 1:
            continue

        draws = 0
        for s in range(span[0], span[1]):
            if weights[step, np.uint64(s)]:
                continue
            for _ in range(1, tries):
                for k in range(len(starts)):
                    draws += 1
                    drawn[k, s] = starts[k] + _integer_below(stream, draws, stops[k] - starts[k])
                if not is_stored(table, hash_of(drawn, s, no_shifts)):
                    weights[step, s] = weight
                    break


@Kernel
def sum_magnitudes(running: Floats, stack: Rows) -> None:
    """Set ``running[i]`` to ``abs(stack[0]) + ... + abs(stack[i])``, in float64."""
    for i in range(len(stack)):
        for block in range(COLUMNS // WIDTH):
            sums = rows(running, COLUMNS, WIDTH, block)
            magnitudes = magnitude(rows(stack, COLUMNS, WIDTH, block)[i])
            sums[i] = sums[i - 1] + magnitudes if i else as_row(sums, magnitudes)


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
    """Draw cells of the box in proportion to their mass: the model's value there, if no factor entry had a sign.

    A sample first draws a component by its mass in the box, and then a row in each mode by that component's entries.
    ``running[i]`` is the sum of the magnitudes of the stack's rows *before* i, and `components` has the running sums
    of the components' masses in the box.
    """
    flat_running = running.flat
    count = span[1] - span[0]
    chosen = np.empty(count, np.int64)  # each sample's component
    places = np.empty(SEARCHES, np.int64)  # the lower end of each bisection, in `flat_running`
    targets = np.empty(SEARCHES)
    for step in range(len(cells)):
        stream = _stream(key, first_step + step)

        # One sample comes from each equal share of the mass, so the components are found in one ascending pass.
        r = 0
        for s in range(count):
            target = (s + _uniform(stream, s)) * (components[-1] / count)
            while r + 1 < components.size and components[np.uint64(r)] <= target:
                r += 1
            chosen[s] = r

        for k in range(len(starts)):
            drawn_rows = cells[step, k, span[0] : span[1]]
            low = running[starts[k]]
            high = running[stops[k]]
            for first in range(0, count, SEARCHES):
                searches = min(SEARCHES, count - first)
                for s in range(searches):
                    column = np.uint64(chosen[first + s])
                    share = _uniform(stream, (k + 1) * count + first + s)
                    places[s] = starts[k] * COLUMNS + np.int64(column)
                    targets[s] = low[column] + share * (high[column] - low[column])

                # Find the last row whose running sum is at most the target.
                length = stops[k] - starts[k]
                while length > 1:
                    half = length >> 1
                    jump = half * COLUMNS
                    for s in range(searches):
                        is_further = flat_running[np.uint64(places[s] + jump)] <= targets[s]
                        places[s] += jump * is_further  # a branch here would be mispredicted half of the time
                    length -= half
                for s in range(searches):
                    drawn_rows[first + s] = np.uint64(places[s]) // np.uint64(COLUMNS)


@Kernel
def balance(
    cells: Indices,
    weights: Floats,
    span: tuple[int, int],
    running: Floats,
    per_mode: tuple[int, ...],
    uniform_rate: float,
    rate_per_mass: float,
) -> None:
    """Weigh each drawn zero by the inverse of how often the uniform draws and those by mass are expected to find it.

    A weight that is not 0 becomes ``1 / (uniform_rate + rate_per_mass * mass)``, which is the balance heuristic of
    multiple importance sampling. The mass and `running` are as in `draw_by_mass`. Only the length of `per_mode` is
    used: it makes the number of modes a compile-time constant.
    """
    for step in range(len(cells)):
        drawn = cells[step]
        step_weights = weights[step]
        for s in range(span[0], span[1]):
            expected = uniform_rate
            for block in range(COLUMNS // WIDTH):
                sums = rows(running, COLUMNS, WIDTH, block)
                rates = as_row(sums, rate_per_mass)
                for k in range(len(per_mode)):
                    if LOOKAHEAD:
                        later = index_at(drawn, k, min(s + LOOKAHEAD, span[1] - 1))
                        prefetch(sums, later)
                        prefetch(sums, later + 1)
                    i = index_at(drawn, k, s)
                    rates *= sums[i + 1] - sums[i]
                expected += lane_sum(rates)
            is_zero = step_weights[np.uint64(s)] != 0  # `keep_zeros` has given stored cells no weight
            step_weights[np.uint64(s)] = is_zero / expected


@Kernel
def weigh(model: Floats, data: Floats, weights: Floats, corrected: bool) -> None:
    """Replace each model value m by ``w f(x, m)``, where f is FUNCTION, x the datum and w the weight.

    If `corrected`, use ``w (f(x, m) - f(0, m))``. That suits entries that another sum has already counted as zeros.
    A weight of 0 gives 0 even where f is not finite.
    """
    for s in range(model.size):
        term = FUNCTION(data[s], model[s])
        if corrected:
            term -= FUNCTION(0.0, model[s])
        model[s] = weights[s] * term if weights[s] else 0.0
