"""Tables in memory: pandas', Polars' and Arrow's."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa
from shmbridge.formats.reader import Source
from shmbridge.formats.tables.asked import Asked, places_of
from shmbridge.formats.tables.frames import Frame, as_arrow
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.tensor import Matrix, SparseTensor


def from_table(
    table: Any,
    modes: Iterable[str],
    value: str | None = None,
    *,
    aggregate: str | None = None,
    timezone: str | None = None,
) -> SparseTensor:
    """Count the rows of a pandas, Polars or Arrow table by the columns `modes`, or sum their `value`.

    If `aggregate` is "mean", a cell's values are averaged, and a cell without rows is unknown.
    Rows with an empty key or value are left out, and so are totals. A cell whose rows all lack a value is missing.
    Labels are sorted naturally, or as an ordered category says. A column of times takes a bin, as in ``date:day``,
    which follows the clock of `timezone`.
    """
    frame = Frame(table)
    asked = Asked.of(Source("", modes=modes, value=value, aggregate=aggregate, timezone=timezone))
    keys, summed = asked.keys(frame.names)
    columns = {place: as_arrow(frame.names[place], frame[place]) for place in places_of(keys, summed)}
    tally, rows = Tally(keys, asked), max(map(len, columns.values()))
    for start in range(0, rows or 1, BATCH_ROWS):
        batch = {place: column[start : start + BATCH_ROWS] for place, column in columns.items()}
        values = None if summed is None else as_values(frame.names[summed], batch[summed], start)
        tally.add([batch[key.place] for key in keys], values)
    return tally.tensor()


def as_values(name: str, column: Any, first_row: int = 0) -> Matrix:
    try:
        values: Matrix = np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowException as error:
        raise InputError(f"the column {name!r} must hold numbers: {error}") from None
    if (infinite := np.isinf(values)).any():
        row = first_row + infinite.argmax()
        raise InputError(f"the column {name!r} must be finite, found {values[infinite][0]} in row {row}")
    return values
