"""Turn a table's Arrow columns of values and of weights into floats. An error names the first bad row."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrow import nulls_as, pa
from shmbridge.formats.tables.frames import as_plain_array
from shmbridge.formats.tables.query import Columns
from shmbridge.formats.tables.row_weights import VALID_WEIGHT, are_valid
from shmbridge.tensor import Matrix


def numbers_in(
    batch: Mapping[int, Any], columns: Columns, names: Sequence[str], first_row: int
) -> tuple[Matrix | None, Matrix | None]:
    """Return the values and the weights in a batch of Arrow columns by position, or None for what is not asked for.

    Both have NaN where they are empty. Messages count the rows from `first_row`.
    """
    values = None
    weights = None
    if columns.value is not None:
        values = _as_values(names[columns.value], batch[columns.value], first_row)
    if columns.weight is not None:
        weights = _as_weights(names[columns.weight], batch[columns.weight], first_row)
    return values, weights


def _as_floats(name: str, column: Any, first_row: int) -> Matrix:
    if pa.types.is_dictionary(column.type):  # it may hold texts that no row has
        column = as_plain_array(column)
    try:
        return nulls_as(math.nan, column.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        row = bisect_left(range(len(column)), True, key=lambda last: not _holds_numbers(column[: last + 1]))
        found = f"{column[row].as_py()!r:.80} in row {first_row + row}"
        raise InputError(f"the column {name!r} must hold numbers, found {found}") from None
    except pa.ArrowException as error:
        raise InputError(f"the column {name!r} must hold numbers: {error}") from None


def _holds_numbers(column: Any) -> bool:
    try:
        column.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        return False
    return True


def _as_weights(name: str, column: Any, first_row: int) -> Matrix:
    weights = _as_floats(name, column, first_row)
    is_valid = are_valid(weights)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(
            f"expected {VALID_WEIGHT} in the column {name!r}, found {weights[row]:g} in row {first_row + row}"
        )
    return weights


def _as_values(name: str, column: Any, first_row: int) -> Matrix:
    values = _as_floats(name, column, first_row)
    is_infinite = np.isinf(values)
    if is_infinite.any():
        row = is_infinite.argmax()
        raise InputError(f"the column {name!r} must be finite, found {values[row]} in row {first_row + row}")
    return values
