"""Match the columns of a table with the modes of an existing tensor, so that the table's rows can name its cells.

A mode such as ``start:day`` takes the column of that name, or else the column ``start``, whose times are put in bins.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.tables.bins import NO_BIN, Binning, column_and_bin
from shmbridge.formats.tables.frames import Frame, as_arrow, as_plain_array, is_table
from shmbridge.formats.tables.times import blaming_column, check_zone, with_zone_of_column
from shmbridge.tensor import Coords, Labels
from shmbridge.tensor.labels.labels import find_name, loosely, unpadded
from shmbridge.tensor.labels.timekeeping import Timekeeping
from shmbridge.tensor.lookup import BadIndexError, cells_by_position, cells_named


class ModeColumn(NamedTuple):
    """A ModeColumn says which column of a table belongs to a mode."""

    position: int
    binning: Binning | None  # This is set if the column holds times that are not yet in the mode's bins.


def mode_columns(labels: Labels, names: Sequence[str]) -> dict[str, ModeColumn]:
    """Return the column of each mode that has one, by the mode's name. `names` are those of the table's columns."""
    present = set(map(loosely, names))
    found = {}
    for mode in labels.names:
        time_column, binning = column_and_bin(mode)
        if loosely(mode) in present:
            found[mode] = ModeColumn(find_name(mode, names, "column"), None)
        elif loosely(time_column) in present:
            found[mode] = ModeColumn(find_name(time_column, names, "column"), binning)
    return found


def cells_asked(labels: Labels, cells: Any, keywords: Mapping[str, Any]) -> Coords:
    """Return the coordinates of the cells that a model is asked to predict.

    `cells` is a table, or has an item for each mode in turn. If it is None, `keywords` give the labels by mode.
    """
    if cells is not None and not is_table(cells):
        return cells_by_position(labels, cells)
    frame = Frame(keywords if cells is None else cells)
    columns = mode_columns(labels, frame.names)
    if cells is None:
        refuse_unknown_names(labels, frame.names, columns)
    for mode in labels.names:
        if mode not in columns:
            given = "" if cells is None else f"; the columns are {', '.join(map(repr, frame.names)):.400}"
            raise BadIndexError(f"expected labels for every mode, found none for {mode}{given}")
    labels_by_mode = {}
    for mode, (position, binning) in columns.items():
        column = frame[position]
        labels_by_mode[mode] = bin_labels(column, mode, binning, labels.timekeeping_of(mode)) if binning else column
    return cells_named(labels, labels_by_mode)


def refuse_unknown_names(labels: Labels, names: Sequence[str], columns: Mapping[str, ModeColumn]) -> None:
    """Refuse a column that belongs to no mode, since its name may be a mode's that is misspelt."""
    used = {column.position for column in columns.values()}
    for position, name in enumerate(names):
        if name and position not in used:
            labels.mode(name)  # raises an error that lists the modes


def bin_labels(times: Any, mode: str, binning: Binning, timekeeping: Timekeeping) -> NDArray[Any]:
    """Return the label of each time's bin, or "" where there is no time. `times` is a column, an array or one time."""
    is_column = hasattr(times, "to_list") or hasattr(times, "to_pylist")
    if is_column:  # numpy would drop its time zone
        shape = (len(times),)
    else:
        array = unpadded(times)
        shape = array.shape
        times = array.ravel()
    column = as_plain_array(as_arrow(mode, times))
    if timekeeping.zone:
        check_zone(timekeeping.zone)  # it may come from a file
    timekeeping = with_zone_of_column(timekeeping, column)
    with blaming_column(mode):
        bins, bin_of_row = np.unique(binning.bins_of(column, timekeeping), return_inverse=True)
    texts = np.full(len(bins), "", object)
    is_bin = bins != NO_BIN
    texts[is_bin] = binning.labels(bins[is_bin], timekeeping.zone)
    return texts[bin_of_row].reshape(shape)
