"""Which columns of a table the user asks for, and what is to be made of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.reader import Source
from shmbridge.formats.tables.bins import SPELLINGS, bin_named
from shmbridge.formats.tables.keys import BinnedKey, Key, LabelKey
from shmbridge.formats.tables.times import check_zone
from shmbridge.tensor.boxes.box import checked_order
from shmbridge.tensor.labels.labels import find_name, loosely


class Asked(NamedTuple):
    """The columns to make a tensor of."""

    modes: list[str]
    value: str | None
    aggregate: str | None
    timezone: str | None
    says_what_is_missing: bool

    @classmethod
    def of(cls, source: Source) -> "Asked":
        modes = source.modes
        value = source.value
        aggregate = source.aggregate
        if modes is None:
            raise InputError("this is a table: name the columns that make the modes, as in `modes='a,b,c'`")
        names = modes.split(",") if isinstance(modes, str) else list(map(str, modes))
        checked_order(len(names))
        if aggregate not in (None, "sum", "mean"):
            raise InputError(f"`aggregate` is sum or mean, found {aggregate!r:.40}")
        if aggregate == "mean" and value is None:
            raise InputError("a mean needs a column as the `value`")
        return cls(names, None if value is None else str(value), aggregate, source.timezone, source.missing is not None)

    def keys(self, names: Sequence[str], shown: Sequence[str] | None = None) -> tuple[list[Key], int | None]:
        """Return the keys in a table with these columns, and the value's place.

        The modes are named as `shown`, if that is given.
        """
        keys = [self._key(mode, names, shown or names) for mode in self.modes]
        value = None if self.value is None else find_name(self.value, names, "column")
        found = [key.name for key in keys]
        if len(set(found)) < len(keys) or any(key.place == value for key in keys):
            found += [] if value is None else [(shown or names)[value]]
            raise InputError(f"a column can be only one mode, or the value; found {found}")
        if self.timezone is not None:
            if not any(isinstance(key, BinnedKey) for key in keys):
                raise InputError("`timezone` applies to times in bins, such as date:day, and no mode has one")
            check_zone(self.timezone)
        return keys, value

    def _key(self, mode: str, names: Sequence[str], shown: Sequence[str]) -> Key:
        column, _, width = mode.rpartition(":")
        present = set(map(loosely, names))
        if loosely(mode) in present or not column or loosely(column) not in present:
            place = find_name(mode, names, "column")
            return LabelKey(place, shown[place])
        place = find_name(column, names, "column")
        bin = bin_named(width)
        if bin is None:
            raise InputError(f"a bin of times is {SPELLINGS}; found {loosely(width)!r:.40}")
        return BinnedKey(place, f"{shown[place]}:{loosely(width)}", bin, self.timezone)


def places_of(keys: Iterable[Key], value: int | None) -> list[int]:
    """Return the places of the columns to read, each once."""
    return list(dict.fromkeys([*(key.place for key in keys), *([] if value is None else [value])]))
