"""Take GCP's step: sum the gradient of some samples, and apply Adam at a cost in proportion to those samples.

With the gradient g, Adam's step t (Kingma and Ba 2015) changes a factor entry a and its two moments by

    mean = β₁ mean + (1 - β₁) g        square = β₂ square + (1 - β₂) g²
    a -= rate sₜ mean / (√square + ε)        sₜ = √(1 - β₂ᵗ) / (1 - β₁ᵗ)

That moves every row at every step. But a row with no gradient only *coasts*: it keeps its direction, and the ratio
mean / √square shrinks by c = β₁ / √β₂ in each step. So a row keeps its last gradient, and makes all the steps that it
owes at once when it is next read.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain, prefetch_copies, upcoming
from shmbridge.kernels.cpu.basics.rows import as_row, if_less, lane_sum, prefetch, rows, square_root
from shmbridge.kernels.cpu.basics.subscripts import index_at
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
WIDTH: int = constant()
ORDER: int = constant()  # the number of modes
LOOKAHEAD: int = constant()  # samples between a prefetch and its use
FILTERED: bool = constant()  # only some rows of the gradient are written
RELATIVE: bool = constant()  # the steps are taken in the logarithms of the entries
DERIVATIVE: Callable[[float, float], float] = constant()  # of the loss f(x, m), in m

# The decay rates of the two moments, as Kingma and Ba recommend them.
BETA1 = 0.9
BETA2 = 0.999

HORIZON = 40_000  # steps after which the powers of BETA2 are below rounding
NEGLIGIBLE_POWER = 1e-18  # a smaller power of a decay rate counts as 0

# The columns of `schedule()`, in its row t.
DISTANCE = 0  # sₜ + c sₜ₊₁ + c² sₜ₊₂ + …: how far a row coasts from step t on, per unit of rate and of mean / √square
COASTING = 1  # cᵗ
MEAN_DECAY = 2  # β₁ᵗ
SQUARE_DECAY = 3  # β₂ᵗ

# The limits for each type of the factors.
# - The floor is added to gradients, and keeps idle moments from becoming slow subnormal numbers.
# - The ceiling caps the magnitude of gradients, and keeps their squares finite.
# - Adam's ε only guards 0 / 0. A larger one would stall data in small units.
FLOOR_CEILING_EPSILON = {"float64": (1e-140, 1e150, 1e-100), "float32": (1e-17, 1e18, 1e-12)}


@functools.cache
def schedule() -> Matrix:
    """Return a table with a row for each step up to `HORIZON`, and the four columns that are named above."""
    steps = np.arange(HORIZON)
    coasting = BETA1 / math.sqrt(BETA2)
    table = np.power([1, coasting, BETA1, BETA2], steps[:, None])
    table[table < NEGLIGIBLE_POWER] = 0

    step_sizes = np.sqrt(1 - BETA2**steps) / (1 - BETA1 ** np.maximum(steps, 1))
    powers = np.trim_zeros(table[:, COASTING])
    beyond_horizon = np.ones(powers.size - 1)
    table[:, DISTANCE] = np.correlate(np.append(step_sizes, beyond_horizon), powers)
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
    """Make the steps that each listed row of the stack owes, up to but not including the step `now`.

    The first of those steps has the row's gradient, which is drained, and the others coast. The row then is clipped to
    the `bounds`, whose two rows are the lower and the upper bound of each column.

    The row ``listed[j]`` keeps its state at the slot ``i = slots[j]``. ``gradient[:, i]`` has its sums, and
    ``owed_since[i]`` is its first step that has not been made. Its mean is ``moments[2 i]``, and its square comes next.
    `table` is the `schedule()`, and `limits` is from `FLOOR_CEILING_EPSILON`.
    """
    floor, ceiling, epsilon = limits
    distance_from_now = table[min(now, HORIZON - 1), DISTANCE]
    for j, i in enumerate(slots):
        row = listed[j]
        later = upcoming(slots, j)
        since = owed_since[np.uint64(i)]
        prefetch(owed_since, later)
        owed_since[np.uint64(i)] = now
        owed = np.uint64(min(now - since, HORIZON - 1))
        if not owed:
            continue

        # The row goes as far as it would coast for ever, less what is still to come from now on.
        whole_distance = table[np.uint64(min(since, HORIZON - 1)), DISTANCE]
        distance = rate * (whole_distance - table[owed, COASTING] * distance_from_now)
        mean_decay = table[owed - np.uint64(1), MEAN_DECAY]
        square_decay = table[owed - np.uint64(1), SQUARE_DECAY]
        for block in range(COLUMNS // WIDTH):
            factors = rows(stack, COLUMNS, WIDTH, block)
            slopes = rows(gradient, COLUMNS, WIDTH, block)
            moment_rows = rows(moments, COLUMNS, WIDTH, block)
            bound_rows = rows(bounds, COLUMNS, WIDTH, block)
            prefetch(factors, upcoming(listed, j))
            prefetch(moment_rows, 2 * later)
            prefetch(moment_rows, 2 * later + 1)
            prefetch_copies(slopes, gradient.shape, later)

            slope = drain(slopes, gradient.shape, i)
            if RELATIVE:
                slope *= factors[row]
            slope += floor
            capped = if_less(as_row(slopes, ceiling), slope, ceiling, slope)
            slope = if_less(slope, -ceiling, -ceiling, capped)

            mean = BETA1 * moment_rows[2 * i] + (1 - BETA1) * slope
            square = BETA2 * moment_rows[2 * i + 1] + (1 - BETA2) * slope * slope
            moment_rows[2 * i] = mean_decay * mean
            moment_rows[2 * i + 1] = square_decay * square

            step = distance * mean / (square_root(square) + epsilon)
            moved = factors[row] - step
            if RELATIVE:  # multiply by exp(-step) to second order, in operations that vectors have
                moved = factors[row] * (square_root(1.0 + step * step) - step)
            lower = bound_rows[0]
            upper = bound_rows[1]
            factors[row] = if_less(moved, lower, lower, if_less(upper, moved, upper, moved))  # NaN stays NaN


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
    """Add to `out` the gradient of the samples in `span`, in every mode.

    A sample has the datum x, the weight w and the model's value m. To its row in each mode it adds ``w f'(x, m) p``,
    where f' is DERIVATIVE and p is the product of its rows in the other modes. The first `corrected` samples use
    ``f'(x, m) - f'(0, m)``, since another sum has already counted them as zeros.

    `cells` (modes x samples) has rows of the stack, and `slots` has the place of each of those rows in `out`.
    If FILTERED, only the stack's rows from ``owned[mode, 0]`` up to ``owned[mode, 1]`` get their gradient.
    """
    for s in range(span[0], span[1]):
        is_wanted = not FILTERED
        for k in range(ORDER):
            is_wanted |= owned[k, 0] <= index_at(cells, k, s) < owned[k, 1]
            if LOOKAHEAD:
                later = min(s + LOOKAHEAD, span[1] - 1)
                for block in range(COLUMNS // WIDTH):
                    prefetch(rows(stack, COLUMNS, WIDTH, block), index_at(cells, k, later))
                    if not FILTERED:
                        prefetch(rows(out, COLUMNS, WIDTH, block), index_at(slots, k, later))
        if not (is_wanted and weights[np.uint64(s)]):
            continue

        model = 0.0
        for block in range(COLUMNS // WIDTH):
            factors = rows(stack, COLUMNS, WIDTH, block)
            row = as_row(factors, 1.0)
            for k in range(ORDER):
                row *= factors[index_at(cells, k, s)]
            model += lane_sum(row)
        slope = DERIVATIVE(data[np.uint64(s)], model)
        if s < corrected:
            slope -= DERIVATIVE(0.0, model)

        # For mode k, p is the product over the modes before k times that over the modes after it.
        for block in range(COLUMNS // WIDTH):
            factors = rows(stack, COLUMNS, WIDTH, block)
            sums = rows(out, COLUMNS, WIDTH, block)
            before = as_row(factors, slope * weights[np.uint64(s)])
            for k in range(ORDER):
                after = as_row(factors, 1.0)
                i = index_at(cells, k, s)
                for other in range(ORDER - 1, k, -1):
                    after *= factors[index_at(cells, other, s)]
                if not FILTERED or owned[k, 0] <= i < owned[k, 1]:
                    sums[index_at(slots, k, s)] += before * after
                before *= factors[i]


@Kernel
def list_distinct(out: Indices, cells: Indices, seen: NDArray[Any]) -> int:
    """List in `out` each row that occurs in `cells` (modes x samples), once, and return how many there are.

    `out` needs room for one more than that. `seen` has a flag for each row of the stack, and is 0 before and after.
    """
    count = 0
    for k in range(len(cells)):
        for s in range(cells.shape[1]):
            # Every row is written, and only a new one is kept. That leaves no branch to mispredict.
            i = index_at(cells, k, s)
            out[np.uint64(count)] = i
            count += 1 - seen[np.uint64(i)]
            seen[np.uint64(i)] = 1
    for i in out[:count]:
        seen[np.uint64(i)] = 0
    return count
