"""A table's key columns: which they are, and each one's labels as it is read a batch at a time."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, spelled
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables import times
from shmbridge.formats.tables.bins import Bin, bin_named
from shmbridge.formats.tables.totals import Column, NeedsAllRowsError
from shmbridge.tensor.boxes.box import checked_order
from shmbridge.tensor.labels.labels import as_text, checked_texts, composed, find_name, loosely, without_midnights
from shmbridge.tensor.labels.order import Texts, naturally_sorted

log = logging.getLogger(__name__)

MANY_TIMES = 100  # labels, from which a bin is suggested
_INSTANT = re.compile(r".{6,}[ T]\d\d?:(\d\d).*|(1\d{9}|[7-9]\d{8})(\d{3})*")  # a date with its minutes, or a Unix time


class Asked(NamedTuple):
    """The columns to make a tensor of."""

    modes: list[str]
    value: str | None
    timezone: str | None

    @classmethod
    def of(cls, modes: Iterable[str | int] | None, value: str | int | None, timezone: str | None) -> "Asked":
        if modes is None:
            raise InputError("this is a table: name the columns that make the modes, as in `modes='a,b,c'`")
        names = modes.split(",") if isinstance(modes, str) else list(map(str, modes))
        checked_order(len(names))
        return cls(names, None if value is None else str(value), timezone)

    def keys(self, names: Sequence[str], shown: Sequence[str] | None = None) -> tuple[list["Key"], int | None]:
        """In a table with these columns, and the value's place. The modes are named as `shown`, if that is given."""
        keys = []
        for mode in self.modes:
            column, _, width = mode.rpartition(":")
            is_binned = loosely(mode) not in map(loosely, names) and loosely(column) in map(loosely, names) and column
            name = (shown or names)[place := find_name(column if is_binned else mode, names, "column")]
            name += f":{loosely(width)}" * bool(is_binned)
            keys.append(Key(place, name, bin_named(width) if is_binned else None, self.timezone))
        value = None if self.value is None else find_name(self.value, names, "column")
        if len(set(found := [key.name for key in keys])) < len(keys) or any(key.place == value for key in keys):
            found += [] if value is None else [(shown or names)[value]]
            raise InputError(f"a column can be only one mode, or the value; found {found}")
        if self.timezone is not None:
            if not any(key.bin for key in keys):
                raise InputError("`timezone` applies to times in bins, such as date:day, and no mode has one")
            times.check_zone(self.timezone)
        return keys, value


class Key:
    """One mode. Each distinct value gets a code when it is first seen, and a label at the end."""

    def __init__(self, place: int, name: str, bin: Bin | None, zone: str | None) -> None:
        self.place, self.name, self.bin, self._zone = place, name, bin, zone
        self._known: Any = None
        self._is_ordered = self._is_binned_last = False

    def __len__(self) -> int:
        return len(self._known)

    def codes(self, column: Any) -> tuple[NDArray[np.int32], NDArray[np.int8] | None]:
        """Of the next rows, and for text how much each sounds like a total."""
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if self._known is None:
            self._is_ordered = getattr(column.type, "ordered", False)
        distinct, places = self._encoded(self._binned(column) if self.bin else column)
        known = distinct[:0] if self._known is None else self._known
        self._known, codes = _united([known, distinct])
        is_text = not self.bin and "string" in str(distinct.type)
        sounds = (
            Column(np.arange(len(distinct)), distinct.cast(pa.string()).fill_null("")).sounds() if is_text else None
        )
        return codes[len(known) :][places], sounds[places] if sounds is not None and sounds.any() else None

    def column(self, codes: NDArray[np.int32], team: Procs | None) -> Column:
        """Once every row has been seen. With a `team`, the labels are those of all procs' rows."""
        known = self._known
        if team:
            if team.any(self._is_binned_last):
                raise NeedsAllRowsError
            theirs, first = team.gather(known), sum(team.gather_all(len(known))[: team.proc])
            known, united = team.on_first(lambda: _united(theirs))
            codes = united[first:][codes]
        with self._blamed():
            places, texts = self._bins_of(known) if self.bin else _texts_of(known)
        return Column(places.astype(np.int32)[codes], texts)

    def labels(self, texts: list[str], uses: NDArray[Any]) -> Texts:
        """In their order, from how many rows have each of the `texts`."""
        used = np.flatnonzero(uses).tolist()
        if self.bin:
            return tuple(texts[used[0] : used[-1] + 1] if self.bin.start else texts)
        labels = checked_texts(texts[code] for code in used)
        instants = [_INSTANT.fullmatch(label) for label in labels[:: len(labels) // MANY_TIMES + 1]]
        if len(labels) >= MANY_TIMES and all(instants):
            are_hours = all(instant and instant[1] == "00" for instant in instants)
            if not are_hours or 2 * len(labels) > uses.sum():
                hint = spelled("modes", f"{self.name}:day,{self.name}:hour")
                log.warning(
                    "the column %r has %s different times; put them in bins, as in %s",
                    self.name,
                    f"{len(labels):,}",
                    hint,
                )
        if not self._is_ordered:
            labels, doubt = naturally_sorted(labels)
            if doubt:
                log.warning("in the column %r, %s", self.name, doubt)
        return labels

    def _encoded(self, column: Any) -> tuple[Any, NDArray[Any]]:
        """Its distinct values, one of which may be null, and each row's place among them."""
        is_category = pa.types.is_dictionary(column.type)
        kind = column.type.value_type if is_category else column.type
        refusal = InputError(
            f"the column {self.name!r} holds {column.type}, which cannot be labels; convert it to text"
        )
        if pa.types.is_nested(kind) or hasattr(kind, "storage_type"):
            raise refusal
        try:
            column = column if is_category else pc.dictionary_encode(column)
        except pa.ArrowException:
            raise refusal from None
        distinct, indices = column.dictionary, column.indices.cast(pa.int32())
        if not indices.null_count:
            return distinct, np.from_dlpack(indices)
        return pa.concat_arrays([distinct, pa.nulls(1, distinct.type)]), np.from_dlpack(
            indices.fill_null(len(distinct))
        )

    def _binned(self, column: Any) -> Any:
        with self._blamed():
            if not self._is_binned_last:
                try:
                    return self._numbers(column)
                except times.NotIsoError:
                    if self._known is not None and self._known.null_count < len(self._known):
                        raise
                self._is_binned_last = True
                self._known = None if self._known is None else self._known.cast(pa.string())
            return times.as_texts(column)

    def _numbers(self, column: Any) -> Any:
        assert self.bin
        seconds = times.seconds_of(column, self._zone)
        return times.like(seconds, self.bin.number(times.numbers_in(seconds)))

    def _bins_of(self, known: Any) -> tuple[NDArray[Any], list[str]]:
        assert self.bin
        if self._is_binned_last:
            known = self._numbers(times.in_iso(known, self.bin.needs_day or bool(self._zone)))
        ends = pc.min_max(known).as_py()
        first, texts = self.bin.labels(ends["min"] or 0, ends["max"] or 0)
        return times.numbers_in(known.fill_null(first - 1)) - first, texts

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"in the column for {self.name!r}, {error}") from None


def places_of(keys: Iterable[Key], value: int | None) -> list[int]:
    """The columns to read, each once."""
    return list(dict.fromkeys([*(key.place for key in keys), *([] if value is None else [value])]))


def _united(arrays: list[Any]) -> tuple[Any, NDArray[Any]]:
    """Their distinct values in the order of their first appearance, and each one's place there."""
    united = pc.dictionary_encode(pa.concat_arrays(arrays), null_encoding="encode")
    return united.dictionary, np.from_dlpack(united.indices.fill_null(0))


def _texts_of(distinct: Any) -> tuple[NDArray[Any], list[str]]:
    """Each one's place among the labels, or -1 if it has none; and those labels."""
    is_float = pa.types.is_floating(distinct.type)
    items = distinct.to_numpy(zero_copy_only=False) + 0 if is_float else distinct.to_pylist()  # 0 for -0, too
    texts = ["" if item is None or item != item else as_text(item).strip() for item in items]
    if pa.types.is_timestamp(distinct.type):
        texts = without_midnights(texts)
    spellings: dict[str, str] = {}
    texts = [spellings.setdefault(composed(text), text) for text in texts]
    labels = list(filter(None, spellings.values()))
    places = {text: place for place, text in enumerate(labels)}
    return np.array([places.get(text, -1) for text in texts], int), labels
