"""From a table's rows to its cells: their sums or means, and what a cell without rows is."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import spelled
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.asked import Asked
from shmbridge.tensor import Box, Matrix, Shape
from shmbridge.tensor.missing import Unlisted, keys_of
from shmbridge.tensor.sparse import summed

log = logging.getLogger(__name__)

# Zero is far outside values of one sign if the standard deviation of their logarithms is under this.
NARROW = 0.25
ONE_SIGN = 0.99  # the share of the values that must have it, so that a stray -999 does not decide
WELL_FILLED = 0.25  # the share of the cells with rows, from which a value is judged within its slice
STANDARD_ERRORS = 4  # by which a standard deviation may be larger than it was measured
SMALL_COUNT = 10  # up to this mean, whole numbers are taken for counts however little they vary

Total = Callable[[Any], Matrix]  # over the procs


class Cells(NamedTuple):
    coords: NDArray[Any]
    values: Matrix
    unlisted: Unlisted


def cells_of(
    coords: NDArray[Any], values: Matrix, rows: Matrix, shape: Shape, asked: Asked, team: Procs | None
) -> Cells:
    """Merge entries that each stand for so many `rows`. With a `team`, each cell ends up on one proc."""

    def total(own: Any) -> Matrix:
        return team.sum(np.array(own, float)) if team else np.array(own, float)

    is_mean = asked.aggregate == "mean"
    coords, sums = _merged(coords, np.column_stack([values, rows]) if is_mean else values, shape, team)
    values = sums[:, 0] / sums[:, 1] if is_mean else sums
    row_count, cell_count = total([rows.sum(dtype=float), values.size])
    if row_count > cell_count:
        _tell_of_merging(f"{row_count:,.0f}", f"{cell_count:,.0f}", asked)
    if is_mean:
        return Cells(coords, values, Unlisted.UNKNOWN)
    if asked.value is None or asked.aggregate == "sum":
        return Cells(coords, values, Unlisted.ZEROS)
    with np.errstate(all="ignore"):  # what overflows is not found to be narrow
        return Cells(coords, values, _unlisted_beside(coords, values, shape, total, asked))


def _merged(coords: NDArray[Any], sums: Matrix, shape: Shape, team: Procs | None) -> tuple[NDArray[Any], Matrix]:
    if not team:
        return summed(coords, sums, shape)
    with team.together():
        owners = keys_of(coords) % np.uint64(team.size)
        places = (np.flatnonzero(owners == proc) for proc in range(team.size))
        sent = {proc: (coords.take(some, axis=1), sums[some]) for proc, some in enumerate(places)}
    all_coords, all_sums = zip(*team.swap(sent).values(), strict=True)
    with team.together():
        return summed(np.hstack(all_coords), np.concatenate(all_sums), shape)


def _tell_of_merging(rows: str, cells: str, asked: Asked) -> None:
    if asked.value is None:
        log.info("counted %s rows in %s cells", rows, cells)
    elif asked.aggregate:
        log.info("%s %s rows into %s cells", "averaged" if asked.aggregate == "mean" else "added", rows, cells)
    else:
        hint = spelled("aggregate", "mean")
        log.warning("added %s rows into %s cells; if the values are measurements, use %s", rows, cells, hint)


def _unlisted_beside(coords: NDArray[Any], values: Matrix, shape: Shape, total: Total, asked: Asked) -> Unlisted:
    """Judge whether the cells without rows can be zeros, given the values of the others."""
    count, fractions, whole_sum = total([values.size, np.count_nonzero(values != np.rint(values)), values.sum()])
    mean = whole_sum / count
    deviation = np.sqrt(total([np.square(values - mean).sum()])[0] / count)
    is_pattern = deviation <= 1e-12 * abs(mean)
    if is_pattern or (not fractions and 0 <= mean <= SMALL_COUNT):
        return Unlisted.ZEROS
    cells = Box.whole(shape).cells
    is_well_filled = int(count) >= WELL_FILLED * min(cells, 2**100)
    is_far = _log_spread(coords if is_well_filled else coords[:0], values, shape, total) < NARROW
    # Counts vary at least as much as a Poisson's, whose variance is their mean.
    may_be_counts = not fractions and mean > 0 and _at_most(deviation, count - 1) ** 2 >= mean / 2
    if is_far and not may_be_counts:
        return Unlisted.IN_DOUBT
    may_be_measurements = is_far or (fractions and is_well_filled)
    if may_be_measurements and int(count) < cells and not asked.says_what_is_missing:
        log.warning(
            "%s of %s cells have no row, and are zeros; if the values are measurements, use %s",
            *(f"{cells - int(count):,}", f"{cells:,}", spelled("aggregate", "mean")),
        )
    return Unlisted.ZEROS


def _log_spread(coords: NDArray[Any], values: Matrix, shape: Shape, total: Total) -> float:
    """Return the standard deviation of log |value|, or infinity unless nearly all values have one sign.

    It is the least of that over the whole table, and those within the slices of each mode that has `coords`.
    """
    count, positive, negative = total([values.size, np.count_nonzero(values > 0), np.count_nonzero(values < 0)])
    if max(positive, negative) < ONE_SIGN * count:
        return np.inf
    has_sign = values > 0 if positive > negative else values < 0
    logs = np.log(np.abs(values[has_sign]))
    squares = total([np.square(logs).sum()])[0]  # a dot product would wake BLAS's threads in every proc
    spreads = []
    for groups, length in [(np.zeros(values.size, np.int8), 1), *zip(coords, shape, strict=False)]:
        members = groups[has_sign]
        sizes, sums = total([np.bincount(members, None, length), np.bincount(members, logs, length)])
        freedom = sizes.sum() - np.count_nonzero(sizes)
        within = squares - np.sum(sums**2 / np.maximum(sizes, 1))
        spreads.append(_at_most(np.sqrt(max(within, 0) / max(freedom, 1)), freedom))
    return min(spreads)


def _at_most(deviation: float, freedom: float) -> float:
    """Return how large a standard deviation may be, if it was measured with so many degrees of freedom."""
    return float(deviation * (1 + STANDARD_ERRORS / np.sqrt(2 * freedom))) if freedom > 1 else np.inf
