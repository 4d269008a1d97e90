"""The dense half of a CP-APR update in one pass: scale each row, extrapolate, and measure its distance to optimal."""

from typing import Any

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices, drain, prefetch_copies, upcoming
from shmbridge.kernels.cpu.rows import filled, if_less, magnitude, prefetch, rows, total
from shmbridge.kernels.runtime.compiler import Kernel, constant
from shmbridge.kernels.thresholds import FLOOR, TINY
from shmbridge.tensor import Matrix

COLUMNS: int = constant()
EXTRAPOLATES: bool = constant()


@Kernel
def update_rows(
    factor: Rows, sums: Rows, previous: Rows, scales: Matrix, column_sums: Matrix, listed: Indices, momentum: float
) -> Any:
    """Multiply the listed rows by their ratios Φ, and go on in the direction that they came from, by `momentum`.

    The rows of `scales` are, for each component: 1 over the mass that a factor entry of 1 has before the update, the
    same after it, 1 or else 0 for padding, the share of each row's mass that it gets on top, and the least share
    that it has if it grows. `previous` keeps each entry's mass before the extrapolation.
    Fills in `column_sums`, and returns the sum over entries of ``|min(share of the row, 1 - Φ)|`` times the row's mass.
    """
    entries, right = rows(factor, COLUMNS, COLUMNS, 0), rows(sums, COLUMNS, COLUMNS, 0)
    earlier, given = rows(previous, COLUMNS, COLUMNS, 0), rows(scales, COLUMNS, COLUMNS, 0)
    to_ratio, to_entry, is_real, smoothing, lift = given[0], given[1], given[2], given[3], given[4]
    to_mass = is_real / (to_ratio + TINY)
    added = violations = filled(given, 0.0)
    for j, i in enumerate(listed):
        prefetch(entries, upcoming(listed, j))
        prefetch_copies(right, sums.shape, upcoming(listed, j))
        ratio, before = to_ratio * drain(right, sums.shape, i), to_mass * entries[i]
        after = before * ratio
        mass = total(after)
        slack = mass * (is_real - ratio)
        violations += magnitude(if_less(before, slack, before, slack))

        further = after
        if EXTRAPOLATES:
            prefetch(earlier, upcoming(listed, j))
            last, earlier[i] = earlier[i], filled(earlier, after)
            both, change = after + last + TINY, momentum * (after - last)
            further = after * ((both + change) / (both - change))  # near (after / last) ** momentum, and bounded
            further *= mass / (total(further) + TINY)
        further += mass * smoothing
        least = mass * if_less(is_real, ratio, lift, FLOOR)
        entries[i] = filled(entries, to_entry * if_less(further, least, least, further))
        added += entries[i]
    rows(column_sums, COLUMNS, COLUMNS, 0)[0] = added
    return total(violations)
