"""The columns of a table in memory: pandas', Polars', Arrow's or a mapping's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa


class Frame:
    """A table's columns by their places. The named levels of a pandas index come after the others."""

    def __init__(self, table: Any) -> None:
        if not is_table(table):
            raise InputError(
                f"expected a pandas, Polars or Arrow table, or a dict of columns; found {type(table).__name__}"
            )
        self._table = table.collect() if _is_lazy(table) else table
        self._columns = _column_names(self._table)
        levels = getattr(getattr(self._table, "index", None), "names", ())
        self._levels = [name for name in levels if name and name not in self._columns]
        self.names = list(map(str, self._columns + self._levels))

    def __getitem__(self, place: int) -> Any:
        if place < len(self._columns):
            return self._table[self._columns[place]]
        return self._table.index.get_level_values(self._levels[place - len(self._columns)])


def is_table(given: Any) -> bool:
    return isinstance(given, Mapping) or _is_lazy(given) or hasattr(given, "columns")


def as_arrow(name: str, column: Any) -> Any:
    try:
        column = column.map(str, na_action="ignore") if _is_pandas_only(column) else column
        if isinstance(column, np.ndarray) and column.dtype in ("M8[h]", "M8[m]", "M8[W]", "M8[M]"):  # Arrow has none
            column = column.astype("M8[s]")
        column = column.to_arrow() if hasattr(type(column), "to_arrow") else column
        return column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise InputError(f"the column {name!r} does not hold values of one type: {error}") from None


def _is_lazy(table: Any) -> bool:
    return hasattr(type(table), "collect")


def _column_names(table: Any) -> list[Any]:
    if isinstance(table, Mapping):
        return list(table)
    return list(table.column_names if hasattr(type(table), "column_names") else table.columns)


def _is_pandas_only(column: Any) -> bool:
    """Tell periods, intervals and durations, which Arrow would show as their inner numbers or in other words."""
    dtype = getattr(column, "dtype", None)
    name = str(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    return hasattr(column, "map") and name.startswith(("period", "interval", "timedelta"))
