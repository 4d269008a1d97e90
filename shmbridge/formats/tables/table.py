"""Make a tensor of a pandas, Polars or Arrow table in memory."""

from collections.abc import Iterable
from typing import Any

from shmbridge.formats.reader import Source
from shmbridge.formats.tables.frames import Frame, as_arrow
from shmbridge.formats.tables.numeric_columns import numbers_in
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.tensor import SparseTensor


def from_table(
    table: Any,
    modes: Iterable[str],
    value: str | None = None,
    *,
    aggregate: str | None = None,
    timezone: str | None = None,
    cell_weights: str | None = None,
) -> SparseTensor:
    """Count the rows of a pandas, Polars or Arrow table by the columns `modes`, or sum their `value`.

    If `aggregate` is "mean", a cell's values are averaged, and a cell without rows is unknown.
    Rows with an empty key or value are left out, and so are totals. A cell whose rows all lack a value is missing.
    Labels are sorted naturally, or as an ordered category says. A column of times takes a bin, as in ``date:day``,
    which follows the clock of `timezone`.

    `cell_weights` names a column that says how many times each cell's loss counts. A mean is weighted by it, and its
    cell gets the sum of the rows' weights. Rows that are summed or counted must agree on their cell's weight.
    """
    frame = Frame(table)
    source = Source("", modes=modes, value=value, aggregate=aggregate, timezone=timezone, cell_weights=cell_weights)
    query = Query.of(source)
    columns = query.find_columns(frame.names)
    arrays = {position: as_arrow(frame.names[position], frame[position]) for position in columns.positions}
    tally = Tally(columns.keys, query)
    rows = max(map(len, arrays.values()))
    for start in range(0, max(rows, 1), BATCH_ROWS):  # a tally needs a batch, even if it is empty
        batch = {position: array[start : start + BATCH_ROWS] for position, array in arrays.items()}
        values, weights = numbers_in(batch, columns, frame.names, first_row=start)
        tally.add([batch[key.position] for key in columns.keys], values, weights)
    return tally.tensor()
