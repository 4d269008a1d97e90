"""GCP's step on the GPU: a thread for each sample that is drawn, and for each factor entry that Adam moves."""

import math
from typing import Any

import numpy as np
from numba import cuda

from shmbridge.kernels.cpu import cells
from shmbridge.kernels.cpu.adam import BETA1, BETA2
from shmbridge.kernels.cpu.cells import GOLDEN, SLOTS
from shmbridge.kernels.device import Array
from shmbridge.kernels.runtime.compiler import constant

ORDER: int = constant()

_mix = cuda.jit(device=True)(cells.mix)


@cuda.jit(device=True)
def _fraction(key: int, step: int, sample: int, draw: int) -> Any:
    """A random number in [0, 1) for each combination."""
    bits = _mix(_mix(np.uint64(key) + np.uint64(step) * GOLDEN) + np.uint64(sample) * GOLDEN)
    return np.float64(_mix(bits + np.uint64(draw + 1) * GOLDEN) >> np.uint64(11)) * 2.0**-53


@cuda.jit(device=True)
def _is_stored(table: Array, rows: Array, sample: int) -> bool:
    """In a table that `cells.fill_table` has filled, of at least one bucket."""
    bits = GOLDEN
    for k in range(rows.shape[0]):
        bits = (bits ^ (bits >> np.uint64(32)) ^ np.uint64(rows[k, sample])) * GOLDEN
    bits = _mix(bits)
    bucket: Any = np.int64((bits >> np.uint64(32)) * np.uint64(table.shape[0]) >> np.uint64(32))
    mark = max(bits & np.uint64(0xFFFFFFFF), np.uint64(1))
    while True:
        for slot in range(SLOTS):
            if table[bucket, slot] == mark:
                return True
            if table[bucket, slot] == 0:
                return False
        bucket = bucket + 1 if bucket + 1 < table.shape[0] else 0


def draw_entries(
    rows: Array, data: Array, first: int, count: int, source: Array, values: Array, key: int, step: int
) -> None:
    """Fill `count` samples from `first` on with stored entries, one from each of as many equal stretches."""
    for s in range(cuda.grid(1), count, cuda.gridsize(1)):
        n = min(np.int64((s + _fraction(key, step, s, 0)) * (values.size / count)), values.size - 1)
        data[first + s] = values[n]
        for k in range(ORDER):
            rows[k, first + s] = source[k, n]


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
    """Cells of `box` (modes x 2) that are not in `table`: ``counts[0]`` uniformly, then ``counts[1]`` by mass.

    This is `Sampler`'s estimate, in which a uniform draw alone would have the `weight`. `running` has the running sums
    of the stack's magnitudes, and `components` those of the components' masses in the box.
    """
    total = components[components.size - 1]
    has_mass = counts[1] > 0 and 1e-290 < total < math.inf
    for s in range(cuda.grid(1), counts[0] + counts[1], cuda.gridsize(1)):
        place, found = first + s, False
        if s < counts[0]:
            for attempt in range(tries):
                for k in range(ORDER):
                    length = box[k, 1] - box[k, 0]
                    rows[k, place] = box[k, 0] + min(
                        np.int64(_fraction(key, step, s, attempt * ORDER + k) * length), length - 1
                    )
                found = not _is_stored(table, rows, place)
                if found:
                    break
        elif has_mass:
            target, r = (s - counts[0] + _fraction(key, step, s, ORDER)) * (total / counts[1]), 0
            while r + 1 < components.size and components[r] <= target:
                r += 1
            for k in range(ORDER):
                low, high = box[k, 0], box[k, 1]
                target = running[low, r] + _fraction(key, step, s, k) * (running[high, r] - running[low, r])
                while high - low > 1:
                    middle = (low + high) // 2
                    if running[middle, r] <= target:
                        low = middle
                    else:
                        high = middle
                rows[k, place] = low
            found = not _is_stored(table, rows, place)

        expected = 1 / weight  # how often the two kinds of draw together find this cell
        if found and has_mass:
            for r in range(components.size):
                mass = counts[1] / total
                for k in range(ORDER):
                    mass *= running[rows[k, place] + 1, r] - running[rows[k, place], r]
                expected += mass
        weights[place] = 1 / expected if found else 0.0


def adam(
    stack: Array, gradient: Array, moments: Array, bounds: Array, limits: tuple[float, float, float], size: float
) -> None:
    """One step of this `size` for every entry, which also clears `gradient`. `moments` is 2 x rows x columns."""
    floor, ceiling, epsilon = limits
    for place in range(cuda.grid(1), stack.size, cuda.gridsize(1)):
        i, r = place // stack.shape[1], place % stack.shape[1]
        slope = gradient[i, r] + floor
        slope = ceiling if slope > ceiling else -ceiling if slope < -ceiling else slope  # NaN stays
        gradient[i, r] = 0
        mean = BETA1 * moments[0, i, r] + (1 - BETA1) * slope
        square = BETA2 * moments[1, i, r] + (1 - BETA2) * slope * slope
        moments[0, i, r], moments[1, i, r] = mean, square
        moved = stack[i, r] - size * mean / (math.sqrt(square) + epsilon)
        stack[i, r] = bounds[0, r] if moved < bounds[0, r] else bounds[1, r] if moved > bounds[1, r] else moved


def step_size(rate: float, step: int) -> float:
    """With the corrections for the moments' start at zero. Steps count from 1."""
    return float(rate * math.sqrt(1 - BETA2**step) / (1 - BETA1**step))
