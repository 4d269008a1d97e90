"""GCP's step: the gradient of some samples, and Adam at a cost that follows them.

Adam moves every row at every step, but a row with no gradient only coasts: its moments decay geometrically, and it
goes one way. So a row keeps its last gradient, and makes all the moves that it owes when it is next read.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices, drain, prefetch_copies, upcoming
from shmbridge.kernels.cpu.rows import filled, if_less, prefetch, rows, square_root, total
from shmbridge.kernels.cpu.sparse import index
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
ORDER: int = constant()
LOOKAHEAD: int = constant()
FILTERED: bool = constant()
RELATIVE: bool = constant()
DERIVATIVE: Callable[[float, float], float] = constant()

BETA1, BETA2 = 0.9, 0.999
HORIZON = 40_000  # steps after which BETA2's powers are below rounding
REACH, COASTING, MEAN_DECAY, SQUARE_DECAY = range(4)

# A floor under gradients keeps idle moments from becoming slow subnormal numbers, and a ceiling keeps their squares
# finite. Adam's epsilon only guards 0 / 0: a larger one would stall data in small units.
FLOOR_CEILING_EPSILON = {"float64": (1e-140, 1e150, 1e-100), "float32": (1e-17, 1e18, 1e-12)}


@functools.cache
def schedule() -> Matrix:
    """Row t has the powers t of the decays, and the REACH: how far a row coasts from step t on, per unit of rate."""
    steps, coasting = np.arange(HORIZON), BETA1 / math.sqrt(BETA2)
    table = np.power([1, coasting, BETA1, BETA2], steps[:, None])
    table[table < 1e-18] = 0
    sizes = np.sqrt(1 - BETA2**steps) / (1 - BETA1 ** np.maximum(steps, 1))
    weights = np.trim_zeros(table[:, COASTING])
    table[:, REACH] = np.correlate(np.append(sizes, np.ones(weights.size - 1)), weights)
    return table


@Kernel
def settle_rows(
    stack: Rows,
    gradient: Rows,
    moments: Rows,
    owed_since: Indices,
    bounds: Rows,
    table: Matrix,
    limits: tuple[float, float, float],
    rate: float,
    now: int,
    listed: Indices,
    slots: Indices,
) -> None:
    """Make each listed row's steps before `now`. The first has the row's sums in `gradient`, and the others have none.

    The `slots` are the listed rows' places in `gradient` and `owed_since`, and `moments` has two rows for each.
    `bounds` has the lower and the upper. If RELATIVE, the steps are taken in the entries' logarithms.
    """
    floor, ceiling, epsilon = limits
    reach_now = table[min(now, HORIZON - 1), REACH]
    for j, i in enumerate(slots):
        row, later, since = listed[j], upcoming(slots, j), owed_since[np.uint64(i)]
        prefetch(owed_since, later)
        owed_since[np.uint64(i)] = now
        gap = np.uint64(min(now - since, HORIZON - 1))
        if not gap:
            continue
        reach = rate * (table[np.uint64(min(since, HORIZON - 1)), REACH] - table[gap, COASTING] * reach_now)
        mean_decay, square_decay = table[gap - np.uint64(1), MEAN_DECAY], table[gap - np.uint64(1), SQUARE_DECAY]
        for block in range(COLUMNS // WIDTH):
            factors, slopes = rows(stack, COLUMNS, WIDTH, block), rows(gradient, COLUMNS, WIDTH, block)
            both, ends = rows(moments, COLUMNS, WIDTH, block), rows(bounds, COLUMNS, WIDTH, block)
            prefetch(factors, upcoming(listed, j))
            prefetch(both, 2 * later)
            prefetch(both, 2 * later + 1)
            prefetch_copies(slopes, gradient.shape, later)

            slope = drain(slopes, gradient.shape, i)
            if RELATIVE:
                slope *= factors[row]
            slope += floor
            slope = if_less(slope, -ceiling, -ceiling, if_less(filled(slopes, ceiling), slope, ceiling, slope))
            mean = BETA1 * both[2 * i] + (1 - BETA1) * slope
            square = BETA2 * both[2 * i + 1] + (1 - BETA2) * slope * slope
            both[2 * i], both[2 * i + 1] = mean_decay * mean, square_decay * square
            step = reach * mean / (square_root(square) + epsilon)
            moved = factors[row] - step
            if RELATIVE:  # exp(-step) to second order, in operations that vectors have
                moved = factors[row] * (square_root(1.0 + step * step) - step)
            factors[row] = if_less(moved, ends[0], ends[0], if_less(ends[1], moved, ends[1], moved))  # NaN stays


@Kernel
def add_gradient(
    out: Rows,
    stack: Rows,
    cells: Indices,
    slots: Indices,
    data: Matrix,
    weights: Matrix,
    corrected: int,
    span: tuple[int, int],
    owned: Indices,
) -> None:
    """Add to `out` the gradient of the samples in `span`, in every mode. The first `corrected` lose that of a zero.

    `slots` has the place in `out` of each row in `cells`.
    If FILTERED, only rows from ``owned[mode, 0]`` up to ``owned[mode, 1]`` are written.
    """
    for s in range(span[0], span[1]):
        wanted = not FILTERED
        for k in range(ORDER):
            wanted |= owned[k, 0] <= index(cells, k, s) < owned[k, 1]
            for block in range(COLUMNS // WIDTH if LOOKAHEAD else 0):
                later = index(cells, k, min(s + LOOKAHEAD, span[1] - 1))
                prefetch(rows(stack, COLUMNS, WIDTH, block), later)
                if not FILTERED:
                    prefetch(rows(out, COLUMNS, WIDTH, block), index(slots, k, min(s + LOOKAHEAD, span[1] - 1)))
        if not (wanted and weights[np.uint64(s)]):
            continue

        model = 0.0
        for block in range(COLUMNS // WIDTH):
            factors = rows(stack, COLUMNS, WIDTH, block)
            row = filled(factors, 1.0)
            for k in range(ORDER):
                row *= factors[index(cells, k, s)]
            model += total(row)
        slope = DERIVATIVE(data[np.uint64(s)], model)
        if s < corrected:
            slope -= DERIVATIVE(0.0, model)

        for block in range(COLUMNS // WIDTH):
            factors, sums = rows(stack, COLUMNS, WIDTH, block), rows(out, COLUMNS, WIDTH, block)
            before = filled(factors, slope * weights[np.uint64(s)])
            for k in range(ORDER):
                after, i = filled(factors, 1.0), index(cells, k, s)
                for other in range(ORDER - 1, k, -1):
                    after *= factors[index(cells, other, s)]
                if not FILTERED or owned[k, 0] <= i < owned[k, 1]:
                    sums[index(slots, k, s)] += before * after
                before *= factors[i]


@Kernel
def list_distinct(out: Indices, cells: Indices, seen: NDArray[Any]) -> int:
    """List each row in `cells` once, and return how many there are. `seen` is all zeros, before and after."""
    count = 0
    for k in range(len(cells)):
        for s in range(cells.shape[1]):
            i = out[np.uint64(count)] = index(cells, k, s)
            count += 1 - seen[np.uint64(i)]
            seen[np.uint64(i)] = 1
    for i in out[:count]:
        seen[np.uint64(i)] = 0
    return count
