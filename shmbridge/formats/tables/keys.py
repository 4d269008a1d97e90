"""A table's key columns, and each one's labels as it is read a batch at a time."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, spelled
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables import times
from shmbridge.formats.tables.bins import NO_BIN, Bin
from shmbridge.formats.tables.totals import Column
from shmbridge.tensor.labels.labels import as_text, checked_texts, composed, without_midnights
from shmbridge.tensor.labels.order import Texts, naturally_sorted
from shmbridge.tensor.labels.timekeeping import Timekeeping

log = logging.getLogger(__name__)

MANY_TIMES = 100  # labels, from which a bin is suggested
_INSTANT = re.compile(r".{6,}[ T]\d\d?:(\d\d).*|(1\d{9}|[7-9]\d{8})(\d{3})*")  # a date with its minutes, or a Unix time

Codes = NDArray[np.int32]


class Key:
    """One mode, made of the column at `place`. Rows get codes as they come, and the codes get labels at the end."""

    def __init__(self, place: int, name: str) -> None:
        self.place = place
        self.name = name
        self.timekeeping = Timekeeping()

    def __len__(self) -> int:
        """Return a bound on the codes so far."""
        raise NotImplementedError

    def codes(self, column: Any) -> tuple[Codes, NDArray[np.int8] | None]:
        """Return the codes of the next rows, and for text how much each sounds like a total."""
        raise NotImplementedError

    def column(self, codes: Codes, team: Procs | None) -> Column:
        """Turn codes into texts, once every row has been seen. With a `team`, the texts are those of all procs."""
        raise NotImplementedError

    def labels(self, texts: list[str], uses: NDArray[Any]) -> Texts:
        """Return the mode's labels in their order, given how many rows have each of the `texts`."""
        raise NotImplementedError


class LabelKey(Key):
    """A mode with a label for each distinct value."""

    def __init__(self, place: int, name: str) -> None:
        super().__init__(place, name)
        self._known = _Distinct(pa.null())
        self._is_ordered = False

    def __len__(self) -> int:
        return len(self._known.values)

    def codes(self, column: Any) -> tuple[Codes, NDArray[np.int8] | None]:
        self._is_ordered = getattr(column.type, "ordered", False)
        distinct, places = self._encoded(_in_one_piece(column))
        distinct = self._decoded(distinct)
        codes = self._known.codes(distinct)[places]
        if "string" not in str(distinct.type):
            return codes, None
        sounds = Column(np.arange(len(distinct)), distinct.cast(pa.string()).fill_null("")).sounds()
        return codes, sounds[places] if sounds.any() else None

    def column(self, codes: Codes, team: Procs | None) -> Column:
        values, own = self._known.among(team)
        try:
            places, texts = _as_labels(values)
        except OverflowError:  # from Python's own times, which labels are made of
            raise InputError(f"the column {self.name!r} has a time outside the years 1 to 9999") from None
        return Column(places.astype(np.int32)[own][codes], texts)

    def labels(self, texts: list[str], uses: NDArray[Any]) -> Texts:
        labels = checked_texts(texts[code] for code in np.flatnonzero(uses).tolist())
        self._suggest_bins(labels, uses.sum())
        if not self._is_ordered:
            labels, doubt = naturally_sorted(labels)
            if doubt:
                log.warning("in the column %r, %s", self.name, doubt)
        return labels

    def _suggest_bins(self, labels: Texts, rows: float) -> None:
        instants = [_INSTANT.fullmatch(label) for label in labels[:: len(labels) // MANY_TIMES + 1]]
        if len(labels) < MANY_TIMES or not all(instants):
            return
        are_hours = all(instant and instant[1] == "00" for instant in instants)
        if not are_hours or 2 * len(labels) > rows:
            hint = spelled("modes", f"{self.name}:day,{self.name}:hour")
            count = f"{len(labels):,}"
            log.warning("the column %r has %s different times; put them in bins, as in %s", self.name, count, hint)

    def _decoded(self, distinct: Any) -> Any:
        """Return bytes as text, which older writers do not mark. Those of a fixed size, as IDs are, may be any."""
        is_fixed = pa.types.is_fixed_size_binary(distinct.type)
        if pa.types.is_large_string(distinct.type):  # another proc may have read it as a dictionary of strings
            return distinct.cast(pa.string())
        if not is_fixed and distinct.type not in (pa.binary(), pa.large_binary(), pa.binary_view()):
            return distinct
        spell = bytes.hex if is_fixed else bytes.decode
        try:
            return pa.array([each and spell(each) for each in distinct.to_pylist()], pa.string())
        except UnicodeDecodeError as error:
            found = f"{error.object!r:.60}"
            raise InputError(f"the column {self.name!r} holds bytes that are not UTF-8 text: {found}") from None

    def _encoded(self, column: Any) -> tuple[Any, NDArray[Any]]:
        is_category = pa.types.is_dictionary(column.type)
        kind = column.type.value_type if is_category else column.type
        refusal = InputError(
            f"the column {self.name!r} holds {column.type}, which cannot be labels; convert it to text"
        )
        if pa.types.is_nested(kind) or hasattr(kind, "storage_type"):
            raise refusal
        try:
            return _encoded(column)
        except pa.ArrowException:
            raise refusal from None


class BinnedKey(Key):
    """A mode with a label for each bin of times.

    Rows are put in their bins as they come, and get even codes. Dates such as 1/2/2013 must wait for the whole column,
    and get odd ones.
    """

    def __init__(self, place: int, name: str, bin: Bin, zone: str | None) -> None:
        super().__init__(place, name)
        self._bin = bin
        self.timekeeping = Timekeeping(zone)
        self._numbers = _Distinct(pa.int64())
        self._waiting = _Distinct(pa.string())

    def __len__(self) -> int:
        return 2 * max(len(self._numbers.values), len(self._waiting.values))

    def codes(self, column: Any) -> tuple[Codes, None]:
        column = plain(column)
        self.timekeeping = with_own_zone(self.timekeeping, column)
        with blaming_column(self.name):
            if times.speaks_for_itself(column):
                distinct, places = _encoded(times.in_arrow(self._bin.numbers(column, self.timekeeping), pa.int64()))
                return (2 * self._numbers.codes(distinct))[places], None
            distinct, places = _encoded(times.to_the_minute(column))
            return (2 * self._waiting.codes(distinct) + 1)[places], None

    def column(self, codes: Codes, team: Procs | None) -> Column:
        binned, own_binned = self._numbers.among(team)
        waiting, own_waiting = self._waiting.among(team)
        with blaming_column(self.name):
            numbers = np.concatenate([np.from_dlpack(binned), self._bin.numbers(waiting, self.timekeeping)])
            given = numbers[numbers != NO_BIN]
            bins = self._bin.spanning(given.min(), given.max(), self.timekeeping.zone) if given.size else given
        self.timekeeping = self.timekeeping._replace(example=times.telling_day(waiting))
        places = np.where(numbers == NO_BIN, -1, np.searchsorted(bins, numbers))
        by_code = np.full(len(self), -1, np.int32)
        by_code[0::2][: len(own_binned)] = places[own_binned]
        by_code[1::2][: len(own_waiting)] = places[len(binned) + own_waiting]
        return Column(by_code[codes], self._bin.labels(bins, self.timekeeping.zone))

    def labels(self, texts: list[str], uses: NDArray[Any]) -> Texts:
        used = np.flatnonzero(uses)
        return tuple(texts[used[0] : used[-1] + 1] if self._bin.runs_on else texts)


class _Distinct:
    """The distinct values so far, in the order of their first appearance. A value's code is its place there."""

    def __init__(self, kind: Any) -> None:
        self.values = pa.nulls(0, kind)

    def codes(self, values: Any) -> Codes:
        known = self.values if len(self.values) else values[:0]
        self.values, codes = _united([known, values])
        return codes[len(known) :]

    def among(self, team: Procs | None) -> tuple[Any, NDArray[Any]]:
        """Return the values of all procs, and the places of this one's among them. Collective."""
        count = len(self.values)
        if not team:
            return self.values, np.arange(count)
        theirs = team.gather(self.values)
        first = sum(team.gather_all(count)[: team.proc])
        values, places = team.on_first(lambda: _united(theirs))
        return values, places[first : first + count]


def texts_of(column: Any, mode: str) -> list[str]:
    """Return the label that each row of an Arrow column would get, or an empty one."""
    key = LabelKey(0, mode)
    places, labels = key.column(key.codes(column)[0], None)
    return list(np.array([*labels, ""], object)[places])


def _in_one_piece(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def plain(column: Any) -> Any:
    """Return an Arrow column in one piece, and not as a category."""
    column = _in_one_piece(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def with_own_zone(kept: Timekeeping, column: Any) -> Timekeeping:
    """Take the zone of the column's timestamps, unless one is set."""
    own = getattr(column.type, "tz", None)
    return kept._replace(zone=own, is_local=True) if own and not kept.zone else kept


@contextmanager
def blaming_column(mode: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in the column for {mode!r}, {error}") from None


def _encoded(column: Any) -> tuple[Any, NDArray[Any]]:
    """Return the distinct values, one of which may be null, and each row's place among them."""
    column = column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column)
    distinct, indices = column.dictionary, column.indices.cast(pa.int32())
    if indices.null_count:
        indices = indices.fill_null(len(distinct))
        distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
    return distinct, np.from_dlpack(indices)


def _united(arrays: list[Any]) -> tuple[Any, NDArray[Any]]:
    """Return the distinct values in the order of their first appearance, and each one's place there."""
    united = pc.dictionary_encode(pa.concat_arrays(arrays), null_encoding="encode")
    return united.dictionary, np.from_dlpack(united.indices.fill_null(0))


def _as_labels(distinct: Any) -> tuple[NDArray[Any], list[str]]:
    """Return each value's place among the labels, or -1 if it has none; and those labels."""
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
