"""Merge the rows of a table that fall in the same cell, into their sum or their mean."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import as_keyword
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.unlisted import judge_unlisted
from shmbridge.tensor import Matrix, Shape
from shmbridge.tensor.missing import Unlisted, keys_of
from shmbridge.tensor.sparse import summed

log = logging.getLogger(__name__)


class TableCells(NamedTuple):
    """TableCells are those of a tensor that have rows, each listed once. `unlisted` says what the other cells are."""

    coords: NDArray[Any]
    values: Matrix
    unlisted: Unlisted


def cells_of(
    coords: NDArray[Any], sums: Matrix, row_counts: Matrix, shape: Shape, query: Query, team: Procs | None
) -> TableCells:
    """Merge entries into cells. Each entry has the sum of so many rows. With a `team`, a cell ends up on one proc."""

    def sum_over_procs(own: Any) -> Matrix:
        return team.sum(np.array(own, float)) if team else np.array(own, float)

    if query.aggregate == "mean":
        coords, merged = _merged(coords, np.column_stack([sums, row_counts]), shape, team)
        cell_sums, rows_per_cell = merged.T
        values = cell_sums / rows_per_cell
    else:
        coords, values = _merged(coords, sums, shape, team)
    row_count, cell_count = sum_over_procs([row_counts.sum(dtype=float), values.size])
    if row_count > cell_count:
        _log_merging(f"{row_count:,.0f}", f"{cell_count:,.0f}", query)

    if query.aggregate == "mean":
        return TableCells(coords, values, Unlisted.UNKNOWN)
    if query.value is None or query.aggregate == "sum":
        return TableCells(coords, values, Unlisted.ZEROS)
    with np.errstate(all="ignore"):  # a spread that overflows just counts as wide
        unlisted = judge_unlisted(coords, values, shape, sum_over_procs, may_warn=not query.has_missing_setting)
    return TableCells(coords, values, unlisted)


def _merged(coords: NDArray[Any], sums: Matrix, shape: Shape, team: Procs | None) -> tuple[NDArray[Any], Matrix]:
    """Return the distinct coordinates, and the total of `sums` at each. A hash of a cell decides which proc gets it."""
    if not team:
        return summed(coords, sums, shape)
    with team.together():
        owners = keys_of(coords) % np.uint64(team.size)
        outgoing = {}
        for proc in range(team.size):
            entries = np.flatnonzero(owners == proc)
            outgoing[proc] = coords.take(entries, axis=1), sums[entries]
    received_coords, received_sums = zip(*team.swap(outgoing).values(), strict=True)
    with team.together():
        return summed(np.hstack(received_coords), np.concatenate(received_sums), shape)


def _log_merging(rows: str, cells: str, query: Query) -> None:
    """Say that rows were merged. It is a warning if their values were added and the user did not ask for that."""
    if query.value is None:
        log.info("counted %s rows in %s cells", rows, cells)
    elif query.aggregate:
        log.info("%s %s rows into %s cells", "averaged" if query.aggregate == "mean" else "added", rows, cells)
    else:
        hint = as_keyword("aggregate", "mean")
        log.warning("added %s rows into %s cells; if the values are measurements, use %s", rows, cells, hint)
