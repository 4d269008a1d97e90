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

# Zero is far outside the values if under this share of them is within so many standard deviations of it.
FEW_NEAR_ZERO = 0.01
NEAR_DEVIATIONS = 2
SMALL_COUNT = 10  # up to this mean, whole numbers are taken for counts however little they vary

Total = Callable[..., Matrix]


class Cells(NamedTuple):
    coords: NDArray[Any]
    values: Matrix
    unlisted: Unlisted


def cells_of(
    coords: NDArray[Any], values: Matrix, rows: Matrix, shape: Shape, asked: Asked, team: Procs | None
) -> Cells:
    """Merge entries that each stand for so many `rows`. With a `team`, each cell ends up on one proc."""

    def total(*numbers: Any) -> Matrix:
        own = np.array(numbers, float)
        return team.sum(own) if team else own

    is_mean = asked.aggregate == "mean"
    coords, sums = _merged(coords, np.column_stack([values, rows]) if is_mean else values, shape, team)
    values = sums[:, 0] / sums[:, 1] if is_mean else sums
    row_count, cell_count = total(rows.sum(dtype=float), values.size)
    if row_count > cell_count:
        _tell_of_merging(f"{row_count:,.0f}", f"{cell_count:,.0f}", asked)
    if is_mean:
        return Cells(coords, values, Unlisted.UNKNOWN)
    if asked.value is None or asked.aggregate == "sum":
        return Cells(coords, values, Unlisted.ZEROS)
    return Cells(coords, values, _unlisted_beside(values, total, Box.whole(shape).cells))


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


def _unlisted_beside(values: Matrix, total: Total, cells: int) -> Unlisted:
    """Judge whether the cells without rows can be zeros, given the values of the others."""
    with np.errstate(over="ignore", invalid="ignore"):  # then zero is not found to be far
        count, fractions, whole_sum = total(values.size, np.count_nonzero(values != np.rint(values)), values.sum())
        mean = whole_sum / count
        variance = total(np.square(values - mean).sum())[0] / count
        near_zero = total(np.count_nonzero(~(np.abs(values) > NEAR_DEVIATIONS * np.sqrt(variance))))[0]
        is_constant = np.isclose(mean + np.sqrt(variance), mean, rtol=1e-12, atol=0)
    if is_constant or near_zero >= FEW_NEAR_ZERO * count:
        return Unlisted.ZEROS
    if fractions or mean < 0:
        return Unlisted.IN_DOUBT
    if mean <= SMALL_COUNT:
        return Unlisted.ZEROS
    if variance < mean / 2:  # counts vary at least as much as a Poisson's
        return Unlisted.IN_DOUBT
    if count < cells:
        log.warning(
            "the values look like counts, so the %s cells without rows are zeros; if they are unknown, fit with %s",
            f"{cells - int(count):,}",
            spelled("missing", "unlisted"),
        )
    return Unlisted.ZEROS
