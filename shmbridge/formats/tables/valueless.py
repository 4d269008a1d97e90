"""Find the cells that a table leaves unknown by rows without a value.

A cell is unknown if it has only such rows. So is the whole slice of a label for which the table states no value.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import as_keyword
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.totals import Flags
from shmbridge.tensor import Shape, SparseTensor
from shmbridge.tensor.labels.order import naturally_sorted
from shmbridge.tensor.sparse import distinct

log = logging.getLogger(__name__)

# A tensor lists its missing cells one by one. So the unknown slices may have only this many more than there are rows.
SPARE_CELLS = 1 << 20


class Valueless(NamedTuple):
    """Valueless has what a proc's rows without a value say of a tensor."""

    coords: NDArray[Any]  # The cells of those rows, with -1 for a label that the tensor lacks.
    unknown_slices: Sequence[Flags]  # For each mode, which of its slices are wholly unknown. All procs have the same.


def missing_cells(
    valueless: Valueless, stored: NDArray[Any], rows: float, lists_slices: bool, team: Procs | None
) -> NDArray[Any]:
    """Return the missing cells of all procs, sorted, for a table with so many `rows`.

    `stored` has the coordinates of this proc's cells that do have a value. `lists_slices` is false if every cell
    without a row is unknown anyway.
    """
    shape = tuple(map(len, valueless.unknown_slices))
    cells = _without_any_value(valueless.coords, stored, shape, team)
    if cells.size:
        log.warning("%s cell(s) have only rows without a value, and count as missing", f"{cells.shape[1]:,}")
    known_lengths = [int(np.count_nonzero(~is_unknown)) for is_unknown in valueless.unknown_slices]
    in_slices = math.prod(shape) - math.prod(known_lengths)
    if not (lists_slices and in_slices):
        return cells

    labels = f"{sum(shape) - sum(known_lengths):,}"
    if in_slices > rows + SPARE_CELLS:
        log.warning(
            "%s label(s) have no value at all, but too many cells to list as missing, so those without a row are "
            "zeros; if they are unknown, remove these labels' rows or use %s",
            labels,
            as_keyword("missing", "unlisted"),
        )
        return cells
    all_cells = distinct(np.hstack([cells, _cells_in(valueless.unknown_slices)]), shape)
    if added := all_cells.shape[1] - cells.shape[1]:
        log.warning("so do %s cell(s) without a row, at %s label(s) that have no value at all", f"{added:,}", labels)
    return all_cells


def notes_among(texts: Sequence[str], has_value: Flags, has_row: Flags) -> list[int]:
    """Return the positions of the `texts` without any value that would put the order of the others in doubt.

    Among dates or numbers, such a text is a heading or a note, and no label.
    """
    unknown = np.flatnonzero(has_row & ~has_value).tolist()
    known = np.flatnonzero(has_value).tolist()

    def are_in_doubt(more: list[int]) -> bool:
        return naturally_sorted(tuple(texts[position] for position in known + more))[1] is not None

    def notes_in(some: list[int]) -> list[int]:
        if not are_in_doubt(some):
            return []
        half = len(some) // 2
        return notes_in(some[:half]) + notes_in(some[half:]) if half else some

    return notes_in(unknown) if unknown and not are_in_doubt([]) else []


def _without_any_value(valueless: NDArray[Any], stored: NDArray[Any], shape: Shape, team: Procs | None) -> NDArray[Any]:
    """Return the cells of all procs that have rows without a value, and no others."""
    if team:
        valueless = np.hstack(team.gather_all(valueless))
    cells = distinct(valueless[:, (valueless >= 0).all(axis=0)], shape)
    if not cells.size:
        return cells
    times_stored = SparseTensor(stored, np.ones(stored.shape[1]), shape)[tuple(cells)]
    if team:
        times_stored = team.sum(times_stored)
    return cells[:, times_stored == 0]


def _cells_in(slices: Sequence[Flags]) -> NDArray[Any]:
    """Return each cell once that lies in any of the marked `slices` of each mode."""
    indices = [np.arange(len(is_marked), dtype=np.int32) for is_marked in slices]
    pieces = []
    for mode, is_marked in enumerate(slices):
        if is_marked.any():
            grid = np.meshgrid(*indices[:mode], indices[mode][is_marked], *indices[mode + 1 :], indexing="ij")
            pieces.append(np.reshape(grid, (len(slices), -1)))
            indices[mode] = indices[mode][~is_marked]  # the later modes must not list these cells again
    return np.hstack(pieces)
