"""Tables in memory: pandas', Polars' and Arrow's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa
from shmbridge.formats.tables.keys import Asked, places_of
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.tensor import Matrix, SparseTensor
from shmbridge.tensor.labels.labels import column_names


def from_table(
    table: Any, modes: Iterable[str], value: str | None = None, *, timezone: str | None = None
) -> SparseTensor:
    """Count the rows of a pandas, Polars or Arrow table by the columns `modes`, or sum their `value`.

    Rows with an empty key or value are left out, and so are totals. A cell whose rows all lack a value is missing.
    Labels are sorted naturally, or as an ordered category says. A column of times takes a bin, as in ``date:day``,
    which follows the clock of `timezone`.
    """
    table = table.collect() if hasattr(type(table), "collect") else table  # a lazy frame
    if not (isinstance(table, Mapping) or hasattr(table, "columns")):
        raise InputError(
            f"expected a pandas, Polars or Arrow table, or a dict of columns; found {type(table).__name__}"
        )
    names = column_names(table)
    levels = [name for name in getattr(getattr(table, "index", None), "names", ()) if name and name not in names]
    keys, summed = Asked.of(modes, value, timezone).keys(list(map(str, names + levels)))
    columns = {}
    for place in places_of(keys, summed):
        name = (names + levels)[place]
        columns[place] = _in_arrow(name, table[name] if place < len(names) else table.index.get_level_values(name))
    tally, rows = Tally(keys, summed is not None), max(map(len, columns.values()))
    for start in range(0, rows or 1, BATCH_ROWS):
        batch = {place: column[start : start + BATCH_ROWS] for place, column in columns.items()}
        values = None if summed is None else as_values(str((names + levels)[summed]), batch[summed], start)
        tally.add([batch[key.place] for key in keys], values)
    return tally.tensor()


def _in_arrow(name: object, column: Any) -> Any:
    try:
        column = column.map(str, na_action="ignore") if _is_pandas_only(column) else column
        column = column.to_arrow() if hasattr(type(column), "to_arrow") else column
        return column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"the column {name!r} does not hold values of one type: {error}") from None


def _is_pandas_only(column: Any) -> bool:
    """Periods, intervals and durations, which Arrow would show as their inner numbers or in other words."""
    dtype = getattr(column, "dtype", None)
    name = str(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    return hasattr(column, "map") and name.startswith(("period", "interval", "timedelta"))


def as_values(name: str, column: Any, first_row: int = 0) -> Matrix:
    try:
        values: Matrix = np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowException as error:
        raise InputError(f"the column {name!r} must hold numbers: {error}") from None
    if (infinite := np.isinf(values)).any():
        row = first_row + infinite.argmax()
        raise InputError(f"the column {name!r} must be finite, found {values[infinite][0]} in row {row}")
    return values
