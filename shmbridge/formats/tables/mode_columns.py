"""The columns of a table that name cells of a tensor. The mode ``start:day`` has its own column, or that of `start`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.tables.bins import NO_BIN, Bin, column_and_bin
from shmbridge.formats.tables.frames import Frame, as_arrow, is_table
from shmbridge.formats.tables.keys import blaming_column, plain, with_own_zone
from shmbridge.formats.tables.times import check_zone
from shmbridge.tensor import Coords, Labels
from shmbridge.tensor.labels.labels import find_name, loosely, unpadded
from shmbridge.tensor.labels.timekeeping import Timekeeping
from shmbridge.tensor.lookup import BadIndexError, cells_in_turn, cells_named


class ModeColumn(NamedTuple):
    place: int
    bin: Bin | None  # if it holds times that are not yet in the mode's bins


def mode_columns(labels: Labels, names: Sequence[str]) -> dict[str, ModeColumn]:
    """Return the column for each mode that has one among those of these `names`."""
    present, found = set(map(loosely, names)), {}
    for mode in labels.names:
        times, bin = column_and_bin(mode)
        if loosely(mode) in present:
            found[mode] = ModeColumn(find_name(mode, names, "column"), None)
        elif loosely(times) in present:
            found[mode] = ModeColumn(find_name(times, names, "column"), bin)
    return found


def cells_asked(labels: Labels, cells: Any, keywords: Mapping[str, Any]) -> Coords:
    """Return the cells that `Fitted.predict` is asked for: by a table, by keywords, or for each mode in turn."""
    if cells is not None and not is_table(cells):
        return cells_in_turn(labels, cells)
    frame = Frame(keywords if cells is None else cells)
    columns = mode_columns(labels, frame.names)
    if cells is None:
        refuse_strangers(labels, frame.names, columns)
    for mode in labels.names:
        if mode not in columns:
            given = "" if cells is None else f"; the columns are {', '.join(map(repr, frame.names)):.400}"
            raise BadIndexError(f"expected labels for every mode, found none for {mode}{given}")
    by_name = {
        mode: bin_labels(frame[place], mode, bin, labels.timekeeping_of(mode)) if bin else frame[place]
        for mode, (place, bin) in columns.items()
    }
    return cells_named(labels, by_name)


def refuse_strangers(labels: Labels, names: Sequence[str], columns: Mapping[str, ModeColumn]) -> None:
    """Refuse a name that is no mode's, since it may be one that is misspelt."""
    used = {column.place for column in columns.values()}
    for place, name in enumerate(names):
        if name and place not in used:
            labels.mode(name)


def bin_labels(times: Any, mode: str, bin: Bin, kept: Timekeeping) -> NDArray[Any]:
    """Return the label of each time's bin, or an empty one. `times` is a column, an array or a single time."""
    if not (hasattr(times, "to_list") or hasattr(times, "to_pylist")):
        times = unpadded(times)
    shape = times.shape if isinstance(times, np.ndarray) else (len(times),)
    column = plain(as_arrow(mode, times.ravel() if isinstance(times, np.ndarray) else times))
    if kept.zone:
        check_zone(kept.zone)  # it may come from a file
    kept = with_own_zone(kept, column)
    with blaming_column(mode):
        numbers, places = np.unique(bin.numbers(column, kept), return_inverse=True)
    texts = np.full(len(numbers), "", object)
    texts[numbers != NO_BIN] = bin.labels(numbers[numbers != NO_BIN], kept.zone)
    return texts[places].reshape(shape)
