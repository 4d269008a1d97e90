"""Get Arrow columns from a table in memory, which may be pandas', Polars', Arrow's or a mapping."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa

# NumPy's times in hours, minutes, weeks and months, for which Arrow has no types.
_NUMPY_ONLY_TIMES = "M8[h]", "M8[m]", "M8[W]", "M8[M]"


class Frame:
    """A Frame gives the columns of any table by position. The named levels of a pandas index come after the others."""

    def __init__(self, table: Any) -> None:
        if not is_table(table):
            raise InputError(
                f"expected a pandas, Polars or Arrow table, or a dict of columns; found {type(table).__name__}"
            )
        self._table = table.collect() if _is_lazy(table) else table
        self._columns = _column_names(self._table)
        index = getattr(self._table, "index", None)
        self._levels = [name for name in getattr(index, "names", ()) if name and name not in self._columns]
        self.names = list(map(str, self._columns + self._levels))

    def __getitem__(self, position: int) -> Any:
        if position < len(self._columns):
            return self._table[self._columns[position]]
        return self._table.index.get_level_values(self._levels[position - len(self._columns)])


def is_table(given: Any) -> bool:
    return isinstance(given, Mapping) or _is_lazy(given) or hasattr(given, "columns")


def as_arrow(name: str, column: Any) -> Any:
    """Return a column of any library, an array or a list as an Arrow column, which may be in several chunks."""
    try:
        if _is_pandas_only(column):
            column = column.map(str, na_action="ignore")
        if isinstance(column, np.ndarray) and column.dtype in _NUMPY_ONLY_TIMES:
            column = column.astype("M8[s]")
        if hasattr(type(column), "to_arrow"):
            column = column.to_arrow()
        return column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise InputError(f"the column {name!r} does not hold values of one type: {error}") from None


def in_one_chunk(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def as_plain_array(column: Any) -> Any:
    """Return an Arrow column in one chunk, and without the dictionary encoding that a categorical column has."""
    column = in_one_chunk(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_lazy(table: Any) -> bool:
    """Tell whether the table is a query that has yet to run, as Polars' LazyFrame is."""
    return hasattr(type(table), "collect")


def _column_names(table: Any) -> list[Any]:
    if isinstance(table, Mapping):
        return list(table)
    return list(table.column_names if hasattr(type(table), "column_names") else table.columns)


def _is_pandas_only(column: Any) -> bool:
    """Tell whether a column holds pandas' periods, intervals or durations, as its values or as its categories.

    Arrow would show those as their inner numbers or in other words, so pandas has to turn them into text.
    """
    dtype = getattr(column, "dtype", None)
    categories = getattr(dtype, "categories", None)
    type_name = str(getattr(categories, "dtype", dtype))
    return hasattr(column, "map") and type_name.startswith(("period", "interval", "timedelta"))
