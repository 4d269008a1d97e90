"""Match the columns of a table with the modes of an existing tensor, so that the table's rows can name its cells.

A mode such as ``start:day`` takes the column of that name, or else the column ``start``, whose times are put in bins.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import nulls_as, pa, pc
from shmbridge.formats.tables.bins import NO_BIN, Binning, column_and_bin
from shmbridge.formats.tables.frames import Frame, as_arrow, as_plain_array, is_table
from shmbridge.formats.tables.times import blaming_column, check_zone, with_zone_of_column
from shmbridge.tensor import Coords, Labels
from shmbridge.tensor.labels.labels import find_name, loosely, unpadded
from shmbridge.tensor.labels.timekeeping import Timekeeping
from shmbridge.tensor.lookup import BadIndexError, cells_by_position, checked_cells

LONG_COLUMN = 1000  # rows, from which it pays to let Arrow find the distinct ones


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
    key = []
    for number, mode in enumerate(labels.names):
        position, binning = columns[mode]
        if binning:
            distinct, of_rows = _distinct_bins(frame[position], mode, binning, labels.timekeeping_of(mode))
        else:
            distinct, of_rows = _distinct_values(frame[position], mode)
        key.append(labels.indices(number, distinct)[of_rows])
    return checked_cells(tuple(key), tuple(length + 1 for length in labels.shape))  # A new label has the length.


def _distinct_values(column: Any, mode: str) -> tuple[Any, Any]:
    """Return the first row with each value of a table's column, and the index that repeats those as the column does.

    What Arrow cannot tell apart is returned whole, and so is anything but a long column.
    """
    whole = column, ...
    if not _is_column(column) or len(column) < LONG_COLUMN:
        return whole
    try:
        values = as_plain_array(as_arrow(mode, column))
        of_rows = nulls_as(0, pc.dictionary_encode(values, null_encoding="encode").indices)
    except (InputError, pa.ArrowException):
        return whole
    if values.null_count and str(getattr(column, "dtype", "")) == "object":  # None and NaN are different texts
        return whole
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(of_rows), prepend=-1))  # Values are numbered as they come.
    return column.gather(firsts) if hasattr(type(column), "gather") else column.take(firsts), of_rows


def _is_column(given: Any) -> bool:
    return hasattr(given, "to_list") or hasattr(given, "to_pylist")


def refuse_unknown_names(labels: Labels, names: Sequence[str], columns: Mapping[str, ModeColumn]) -> None:
    """Refuse a column that belongs to no mode, since its name may be a mode's that is misspelt."""
    used = {column.position for column in columns.values()}
    for position, name in enumerate(names):
        if name and position not in used:
            labels.mode(name)  # raises an error that lists the modes


def bin_labels(times: Any, mode: str, binning: Binning, timekeeping: Timekeeping) -> NDArray[Any]:
    """Return the label of each time's bin, or "" where there is no time. `times` is a column, an array or one time."""
    texts, of_times = _distinct_bins(times, mode, binning, timekeeping)
    return texts[of_times.ravel()].reshape(of_times.shape)


def _distinct_bins(times: Any, mode: str, binning: Binning, timekeeping: Timekeeping) -> tuple[NDArray[Any], Coords]:
    """Return the labels of the bins that hold the `times`, and each time's position among those."""
    if _is_column(times):  # numpy would drop its time zone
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
    return texts, bin_of_row.reshape(shape)
