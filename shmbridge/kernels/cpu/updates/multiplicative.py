"""Do the dense half of a CP-APR update in one pass: scale each row, extrapolate, and measure its distance to optimal.

The update works on masses. An entry's mass is the count that its component puts on its slice, and a row's mass is the
sum of those. The multiplicative update (Chi and Kolda 2012) multiplies each mass by a ratio Φ. At an optimum,
Φ is 1 for every mass that is not zero.
"""

from typing import Any

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices, drain, prefetch_copies, upcoming
from shmbridge.kernels.cpu.basics.rows import as_row, if_less, lane_sum, magnitude, prefetch, rows
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.kernels.thresholds import FLOOR, MASS_GUARD
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
EXTRAPOLATES: bool = constant()

# The rows of `scales`. Each has a number for each component.
TO_RATIO = 0  # 1 over the mass of a factor entry of 1, before the update. It also turns a row of `sums` into Φ
TO_ENTRY = 1  # the same after the update
IS_REAL = 2  # 1 for a component, and 0 for a column of padding
SMOOTHING = 3  # the share of each row's mass that the component gets on top
LEAST_IF_GROWING = 4  # the least share of its row's mass that an entry has if its Φ is above 1; others have FLOOR


@Kernel
def update_rows(
    factor: Rows, sums: Rows, previous: Rows, scales: Matrix, column_sums: Matrix, listed: Indices, momentum: float
) -> Any:
    """Multiply the listed rows of `factor` by their ratios Φ, which come from draining `sums`.

    With EXTRAPOLATES, each mass then goes on in the direction that it came from, and the row keeps its total.
    `previous` holds the masses that the last update gave before it extrapolated, and gets this update's.

    `column_sums` gets the column sums of the new rows. Return the violation of the KKT conditions before the update:
    the sum over the entries of ``|min(the entry's mass, (1 - Φ) * the row's new mass)|``.
    """
    entries = rows(factor, COLUMNS, COLUMNS, 0)
    sum_rows = rows(sums, COLUMNS, COLUMNS, 0)
    previous_rows = rows(previous, COLUMNS, COLUMNS, 0)
    scale_rows = rows(scales, COLUMNS, COLUMNS, 0)
    to_ratio = scale_rows[TO_RATIO]
    to_entry = scale_rows[TO_ENTRY]
    is_real = scale_rows[IS_REAL]
    smoothing = scale_rows[SMOOTHING]
    least_if_growing = scale_rows[LEAST_IF_GROWING]
    to_mass = is_real / (to_ratio + MASS_GUARD)
    entry_sums = violations = as_row(scale_rows, 0.0)
    for j, i in enumerate(listed):
        prefetch(entries, upcoming(listed, j))
        prefetch_copies(sum_rows, sums.shape, upcoming(listed, j))
        ratio = to_ratio * drain(sum_rows, sums.shape, i)
        before = to_mass * entries[i]
        after = before * ratio
        row_mass = lane_sum(after)
        slack = row_mass * (is_real - ratio)
        violations += magnitude(if_less(before, slack, before, slack))

        masses = after
        if EXTRAPOLATES:
            prefetch(previous_rows, upcoming(listed, j))
            last = previous_rows[i]
            previous_rows[i] = as_row(previous_rows, after)
            # This multiplies by nearly (after / last) ** momentum, but by a bounded number, and needs no power.
            both = after + last + MASS_GUARD
            change = momentum * (after - last)
            masses = after * ((both + change) / (both - change))
            masses *= row_mass / (lane_sum(masses) + MASS_GUARD)
        masses += row_mass * smoothing
        least = row_mass * if_less(is_real, ratio, least_if_growing, FLOOR)
        entries[i] = as_row(entries, to_entry * if_less(masses, least, least, masses))
        entry_sums += entries[i]
    rows(column_sums, COLUMNS, COLUMNS, 0)[0] = entry_sums
    return lane_sum(violations)
