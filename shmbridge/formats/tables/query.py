"""Find the columns of a table that the user asks for, as modes and as the value."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.reader import Source
from shmbridge.formats.tables.bins import BIN_NAMES, binning_named
from shmbridge.formats.tables.keys import BinnedKey, Key, LabelKey
from shmbridge.formats.tables.times import check_zone
from shmbridge.tensor.boxes.box import checked_order
from shmbridge.tensor.cell_weights import means_no_weights
from shmbridge.tensor.labels.labels import find_name, loosely


class Columns(NamedTuple):
    """Columns are those of one table that a query needs: a key for each mode, and the positions of the numbers."""

    keys: list[Key]
    value: int | None
    weight: int | None

    @property
    def positions(self) -> list[int]:
        """The positions of all columns that must be read, each once. Two keys may share one."""
        positions = [*(key.position for key in self.keys), self.value, self.weight]
        return [position for position in dict.fromkeys(positions) if position is not None]


class Query(NamedTuple):
    """A Query says how to make a tensor of a table: group the rows by `modes`, and `aggregate` their `value`."""

    modes: list[str]  # Each is the name of a column, perhaps with a bin as in ``date:day``.
    value: str | None  # Without one, the rows are counted.
    aggregate: str | None  # "sum" or "mean". None sums too, but leaves open what a cell without rows is.
    timezone: str | None
    has_missing_setting: bool
    has_no_missing: bool  # Whether that setting is "none", so that rows without a value say nothing.
    weight: str | None  # The column with the rows' weights.

    @classmethod
    def of(cls, source: Source) -> "Query":
        """Return the query in the user's options, after checking what can be checked without the table."""
        if source.modes is None:
            raise InputError("this is a table: name the columns that make the modes, as in `modes='a,b,c'`")
        modes = source.modes.split(",") if isinstance(source.modes, str) else list(map(str, source.modes))
        checked_order(len(modes))
        if source.aggregate not in (None, "sum", "mean"):
            raise InputError(f"`aggregate` is sum or mean, found {source.aggregate!r:.40}")
        if source.aggregate == "mean" and source.value is None:
            raise InputError("a mean needs a column as the `value`")
        value = None if source.value is None else str(source.value)
        return cls(
            modes,
            value,
            source.aggregate,
            source.timezone,
            has_missing_setting=source.missing is not None,
            has_no_missing=isinstance(source.missing, str) and source.missing == "none",
            weight=_weight_column(source.cell_weights),
        )

    @property
    def wanted_names(self) -> list[str]:
        """The names of the modes, and those of the value and the weight if there are any."""
        return [name for name in (*self.modes, self.value, self.weight) if name is not None]

    def find_columns(self, names: Sequence[str], shown: Sequence[str] | None = None) -> Columns:
        """Return the query's columns, with a new key for each mode, in a table whose columns have these `names`.

        If the user picks columns by number, `names` are those numbers, and the modes are named after `shown`.
        """
        shown = shown or names
        keys = [self._key(mode, names, shown) for mode in self.modes]
        value_position = None if self.value is None else find_name(self.value, names, "column")
        found = [key.name for key in keys]
        if len(set(found)) < len(keys) or any(key.position == value_position for key in keys):
            if value_position is not None:
                found.append(shown[value_position])
            raise InputError(f"a column can be only one mode, or the value; found {found}")
        if self.timezone is not None:
            if not any(isinstance(key, BinnedKey) for key in keys):
                raise InputError("`timezone` applies to times in bins, such as date:day, and no mode has one")
            check_zone(self.timezone)
        weight_position = None if self.weight is None else find_name(self.weight, names, "column")
        return Columns(keys, value_position, weight_position)

    def _key(self, mode: str, names: Sequence[str], shown: Sequence[str]) -> Key:
        """Return the key for one mode. ``a:b`` is the column `a` in bins of `b`, unless a column has that very name."""
        column, _, bin_name = mode.rpartition(":")
        present = set(map(loosely, names))
        if loosely(mode) in present or not column or loosely(column) not in present:
            position = find_name(mode, names, "column")
            return LabelKey(position, shown[position])
        position = find_name(column, names, "column")
        binning = binning_named(bin_name)
        if binning is None:
            raise InputError(f"a bin of times is {BIN_NAMES}; found {loosely(bin_name)!r:.40}")
        return BinnedKey(position, f"{shown[position]}:{loosely(bin_name)}", binning, self.timezone)


def _weight_column(given: object) -> str | None:
    """Return the name of the column that the setting `cell_weights` gives, or None if it asks for no weights."""
    if given is None or means_no_weights(given):
        return None
    if not isinstance(given, str | Integral):
        raise InputError(f"for a table, `cell_weights` names a column; found {type(given).__name__}")
    return str(given)
