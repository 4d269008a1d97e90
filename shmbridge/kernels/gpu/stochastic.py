"""Take GCP's step on the GPU, with a thread for each sample that is drawn and for each factor entry that Adam moves.

`rows` (modes x samples) gets the samples' rows of the stack. The CPU's `sampling` and `adam` explain the mathematics.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from shmbridge.kernels.cpu.nonzeros import cells
from shmbridge.kernels.cpu.nonzeros.cells import GOLDEN, SLOTS
from shmbridge.kernels.cpu.stochastic.adam import BETA1, BETA2
from shmbridge.kernels.device import Array
from shmbridge.kernels.runtime.compiler import constant
from shmbridge.kernels.thresholds import MASS_GUARD

ORDER: int = constant()  # the number of modes

_mix = cuda.jit(device=True)(cells.mix)


@cuda.jit(device=True)
def _uniform(key: int, step: int, sample: int, draw: int) -> Any:
    """Return a random number in [0, 1) that depends only on the four arguments."""
    step_bits = _mix(np.uint64(key) + np.uint64(step) * GOLDEN)
    sample_bits = _mix(step_bits + np.uint64(sample) * GOLDEN)
    bits = _mix(sample_bits + np.uint64(draw + 1) * GOLDEN)
    return np.float64(bits >> np.uint64(11)) * 2.0**-53


@cuda.jit(device=True)
def _is_stored(table: Array, rows: Array, sample: int) -> bool:
    """Look a sample up in a table that `cells.fill_table` has filled, and that has at least one bucket."""
    cell_hash = GOLDEN
    for k in range(rows.shape[0]):
        cell_hash = (cell_hash ^ (cell_hash >> np.uint64(32)) ^ np.uint64(rows[k, sample])) * GOLDEN
    cell_hash = _mix(cell_hash)
    bucket: Any = np.int64((cell_hash >> np.uint64(32)) * np.uint64(table.shape[0]) >> np.uint64(32))
    tag = max(cell_hash & np.uint64(0xFFFFFFFF), np.uint64(1))
    while True:
        for slot in range(SLOTS):
            if table[bucket, slot] == tag:
                return True
            if table[bucket, slot] == 0:
                return False
        bucket = bucket + 1 if bucket + 1 < table.shape[0] else 0


def draw_entries(
    rows: Array, data: Array, first: int, count: int, entry_rows: Array, values: Array, key: int, step: int
) -> None:
    """Fill `count` samples from `first` on with stored entries, one from each of as many equal strata.

    The entries are given by `entry_rows` (modes x entries) and `values`. The samples' values go into `data`.
    """
    for s in range(cuda.grid(1), count, cuda.gridsize(1)):
        position = (s + _uniform(key, step, s, 0)) * (values.size / count)
        n = min(np.int64(position), values.size - 1)
        data[first + s] = values[n]
        for k in range(ORDER):
            rows[k, first + s] = entry_rows[k, n]


def draw_zeros(
    rows: Array,
    weights: Array,
    first: int,
    counts: tuple[int, int],
    box: Array,
    table: Array,
    weight: float,
    tries: int,
    running: Array,
    components: Array,
    key: int,
    step: int,
) -> None:
    """Fill the samples from `first` on with cells of `box` that are not stored in `table`, and give them `weights`.

    ``counts[0]`` samples are drawn uniformly, with up to so many `tries` each. Then ``counts[1]`` are drawn in
    proportion to the model's mass, with one try. A sample that finds no zero gets the weight 0. Any other gets the
    inverse of how often both kinds of draw together are expected to find its cell. With uniform draws alone, that
    would be `weight`.

    `box` is modes x 2, with the start and the stop of its rows of the stack. ``running[i]`` is the sum of the
    magnitudes of the stack's rows before i, and `components` has the running sums of the components' masses there.
    """
    uniform_count, mass_count = counts
    total_mass = components[components.size - 1]
    has_mass = mass_count > 0 and MASS_GUARD < total_mass < math.inf
    for s in range(cuda.grid(1), uniform_count + mass_count, cuda.gridsize(1)):
        place = first + s
        is_zero = False
        if s < uniform_count:
            for attempt in range(tries):
                for k in range(ORDER):
                    length = box[k, 1] - box[k, 0]
                    offset = np.int64(_uniform(key, step, s, attempt * ORDER + k) * length)
                    rows[k, place] = box[k, 0] + min(offset, length - 1)
                is_zero = not _is_stored(table, rows, place)
                if is_zero:
                    break
        elif has_mass:
            # Draw a component r from this sample's share of the mass, and then its row in each mode by bisection.
            target = (s - uniform_count + _uniform(key, step, s, ORDER)) * (total_mass / mass_count)
            r = 0
            while r + 1 < components.size and components[r] <= target:
                r += 1
            for k in range(ORDER):
                low = box[k, 0]
                high = box[k, 1]
                target = running[low, r] + _uniform(key, step, s, k) * (running[high, r] - running[low, r])
                while high - low > 1:
                    middle = (low + high) // 2
                    if running[middle, r] <= target:
                        low = middle
                    else:
                        high = middle
                rows[k, place] = low
            is_zero = not _is_stored(table, rows, place)

        expected = 1 / weight
        if is_zero and has_mass:
            for r in range(components.size):
                rate = mass_count / total_mass
                for k in range(ORDER):
                    rate *= running[rows[k, place] + 1, r] - running[rows[k, place], r]
                expected += rate
        weights[place] = 1 / expected if is_zero else 0.0


def adam(
    stack: Array, gradient: Array, moments: Array, bounds: Array, limits: tuple[float, float, float], size: float
) -> None:
    """Take one of Adam's steps for every entry of the stack, and clear `gradient`.

    `size` is from `step_size`, and `limits` is from `FLOOR_CEILING_EPSILON`. `moments` has the means and then the
    squares, each shaped like the stack. `bounds` has the lower and then the upper bound of each column.
    """
    floor, ceiling, epsilon = limits
    for place in range(cuda.grid(1), stack.size, cuda.gridsize(1)):
        i = place // stack.shape[1]
        r = place % stack.shape[1]

        # Clipping is by comparisons, and not by min and max, so that NaN stays NaN.
        slope = gradient[i, r] + floor
        if slope > ceiling:
            slope = ceiling
        elif slope < -ceiling:
            slope = -ceiling
        gradient[i, r] = 0

        mean = BETA1 * moments[0, i, r] + (1 - BETA1) * slope
        square = BETA2 * moments[1, i, r] + (1 - BETA2) * slope * slope
        moments[0, i, r] = mean
        moments[1, i, r] = square

        moved = stack[i, r] - size * mean / (math.sqrt(square) + epsilon)
        if moved < bounds[0, r]:
            moved = bounds[0, r]
        elif moved > bounds[1, r]:
            moved = bounds[1, r]
        stack[i, r] = moved


def step_size(rate: float, step: int) -> float:
    """Return ``rate √(1 - β₂ᵗ) / (1 - β₁ᵗ)`` for the step t, from 1. This corrects for the moments' start at zero."""
    return float(rate * math.sqrt(1 - BETA2**step) / (1 - BETA1**step))
