"""Merge the rows of a table that fall in the same cell, into their sum or their mean."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import as_keyword
from shmbridge.formats.reader import Procs, together
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.row_weights import agreed_weights, merging, weighted_means
from shmbridge.formats.tables.unlisted import judge_unlisted
from shmbridge.formats.tables.valueless import Valueless, missing_cells
from shmbridge.tensor import Labels, Matrix, Shape, SparseTensor
from shmbridge.tensor.missing import Unlisted, keys_of
from shmbridge.tensor.sparse import merged

log = logging.getLogger(__name__)


class Entries(NamedTuple):
    """Entries are rows of a table, some of which have been merged. Several entries may still share a cell."""

    coords: NDArray[Any]
    sums: Matrix
    row_counts: Matrix
    weight_pairs: Matrix | None  # These are explained in row_weights.py.


def tensor_of(entries: Entries, valueless: Valueless, labels: Labels, query: Query, team: Procs | None) -> SparseTensor:
    """Merge entries into the cells of a tensor. With a `team`, a cell ends up on one proc."""

    def sum_over_procs(own: Any) -> Matrix:
        return team.sum(np.array(own, float)) if team else np.array(own, float)

    shape = labels.shape
    coords, values, weights = _cells(entries, labels, query, team)
    own_counts = [entries.row_counts.sum(dtype=float), values.size, valueless.coords.shape[1]]
    row_count, cell_count, valueless_count = sum_over_procs(own_counts)
    if row_count > cell_count:
        _log_merging(f"{row_count:,.0f}", f"{cell_count:,.0f}", query)

    is_mean = query.aggregate == "mean"
    missing = missing_cells(valueless, coords, row_count + valueless_count, not is_mean, team)
    if is_mean:
        unlisted = Unlisted.UNKNOWN
    elif query.value is None or query.aggregate == "sum":
        unlisted = Unlisted.ZEROS
    else:
        may_warn = not query.has_missing_setting
        with np.errstate(all="ignore"):  # a spread that overflows just counts as wide
            unlisted = judge_unlisted(coords, values, shape, missing.shape[1], sum_over_procs, may_warn)
    own = None if team and team.proc else missing  # the first proc holds them all
    with together(team):
        return SparseTensor(coords, values, shape, labels, missing_cells=own, unlisted=unlisted, cell_weights=weights)


def _cells(
    entries: Entries, labels: Labels, query: Query, team: Procs | None
) -> tuple[NDArray[Any], Matrix, Matrix | None]:
    """Return the sorted coordinates of this proc's cells, their values, and their weights if the rows have any."""
    is_mean = query.aggregate == "mean"
    arrays = [entries.sums, entries.row_counts] if is_mean else [entries.sums]
    operations: list[np.ufunc] = [np.add] * len(arrays)
    if entries.weight_pairs is not None:
        arrays.append(entries.weight_pairs)
        operations.append(merging(query))
    coords, by_cell = _merged(entries.coords, arrays, operations, labels.shape, team)
    pairs = None if entries.weight_pairs is None else by_cell.pop()
    if not is_mean:
        with together(team):
            return coords, by_cell[0], None if pairs is None else agreed_weights(pairs, coords, labels)

    sums, rows_per_cell = by_cell
    means = sums / rows_per_cell
    if pairs is None:
        return coords, means, None
    return coords, *weighted_means(pairs, means, rows_per_cell)


def _merged(
    coords: NDArray[Any], arrays: list[Matrix], operations: list[np.ufunc], shape: Shape, team: Procs | None
) -> tuple[NDArray[Any], list[Matrix]]:
    """Do as `merged` does, over all procs. A hash of a cell decides which proc gets it."""
    if not team:
        return merged(coords, arrays, operations, shape)
    with team.together():
        owners = keys_of(coords) % np.uint64(team.size)
        outgoing = {}
        for proc in range(team.size):
            entries = np.flatnonzero(owners == proc)
            outgoing[proc] = coords.take(entries, axis=1), *(array[entries] for array in arrays)
    received_coords, *received = zip(*team.swap(outgoing).values(), strict=True)
    with team.together():
        return merged(np.hstack(received_coords), list(map(np.concatenate, received)), operations, shape)


def _log_merging(rows: str, cells: str, query: Query) -> None:
    """Say that rows were merged. It is a warning if their values were added and the user did not ask for that."""
    if query.value is None:
        log.info("counted %s rows in %s cells", rows, cells)
    elif query.aggregate:
        log.info("%s %s rows into %s cells", "averaged" if query.aggregate == "mean" else "added", rows, cells)
    else:
        hint = as_keyword("aggregate", "mean")
        log.warning("added %s rows into %s cells; if the values are measurements, use %s", rows, cells, hint)
