"""Make a tensor of a pandas, Polars or Arrow table in memory."""

from collections.abc import Iterable
from typing import Any

from shmbridge.formats.reader import Source
from shmbridge.formats.tables.frames import Frame, as_arrow, as_values
from shmbridge.formats.tables.query import Query, positions_to_read
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.tensor import SparseTensor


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
    query = Query.of(Source("", modes=modes, value=value, aggregate=aggregate, timezone=timezone))
    keys, value_position = query.find_columns(frame.names)
    columns = {
        position: as_arrow(frame.names[position], frame[position])
        for position in positions_to_read(keys, value_position)
    }
    tally = Tally(keys, query)
    rows = max(map(len, columns.values()))
    for start in range(0, max(rows, 1), BATCH_ROWS):  # a tally needs a batch, even if it is empty
        batch = {position: column[start : start + BATCH_ROWS] for position, column in columns.items()}
        values = None
        if value_position is not None:
            values = as_values(frame.names[value_position], batch[value_position], first_row=start)
        tally.add([batch[key.position] for key in keys], values)
    return tally.tensor()
