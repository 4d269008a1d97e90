"""Turn each key column of a table into the labels of a mode, while the table is read a batch of rows at a time.

The labels and their order are known only after the last row. Until then each row has a provisional integer code.
"""

import logging
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.arrow import arrow_texts, in_arrow, nulls_as, pa, pc
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables import times
from shmbridge.formats.tables.bins import NO_BIN, Binning
from shmbridge.formats.tables.frames import as_plain_array, in_one_chunk
from shmbridge.formats.tables.totals import CodedColumn, Codes, Flags
from shmbridge.tensor.labels.labels import as_text, checked_texts, composed, without_midnights
from shmbridge.tensor.labels.order import Texts, naturally_sorted
from shmbridge.tensor.labels.timekeeping import Timekeeping

log = logging.getLogger(__name__)

# From this many labels that are times, the user has probably forgotten a bin. About as many are sampled to find out.
MANY_TIMES = 100
# A date with a time of day, whose minutes are captured; or a Unix time.
_INSTANT = re.compile(r".{6,}[ T]\d\d?:(?P<minutes>\d\d).*|(1\d{9}|[7-9]\d{8})(\d{3})*")


class Key:
    """A Key makes one mode from the column at `position`. Call `encode` for each batch, then `finish` and `labels`."""

    def __init__(self, position: int, name: str) -> None:
        self.position = position
        self.name = name
        self.timekeeping = Timekeeping()

    @property
    def code_limit(self) -> int:
        """A number that is larger than every code so far."""
        raise NotImplementedError

    def encode(self, column: Any) -> tuple[Codes, NDArray[np.int8] | None]:
        """Return the provisional code of each row of an Arrow column, and its `Resemblance` to the label of a total.

        The second is None if no row has any resemblance.
        """
        raise NotImplementedError

    def finish(self, codes: Codes, team: Procs | None) -> CodedColumn:
        """Return the texts for provisional codes, once every row has been seen. With a `team`, all procs share them."""
        raise NotImplementedError

    def labels(self, texts: list[str], row_counts: NDArray[Any]) -> Texts:
        """Return the mode's labels in their order, given how many rows have each of the `texts`."""
        raise NotImplementedError

    def unknown_slices(self, has_value: Flags, has_row: Flags) -> Flags:
        """Mark the labels that the table leaves wholly unknown, given which have a value, and which have any row."""
        return has_row & ~has_value


class LabelKey(Key):
    """A LabelKey makes a mode with a label for each distinct value of its column."""

    def __init__(self, position: int, name: str) -> None:
        super().__init__(position, name)
        self._seen = _Dictionary(pa.null())
        self._is_ordered_category = False

    @property
    def code_limit(self) -> int:
        return len(self._seen.values)

    def encode(self, column: Any) -> tuple[Codes, NDArray[np.int8] | None]:
        self._is_ordered_category = getattr(column.type, "ordered", False)
        distinct, inverse = self._checked_unique(in_one_chunk(column))
        distinct = self._bytes_as_text(distinct)
        codes = self._seen.add(distinct)[inverse]
        if "string" not in str(distinct.type):
            return codes, None
        texts = pc.coalesce(distinct.cast(pa.string()), arrow_texts("")[0])
        resemblance = CodedColumn(np.arange(len(texts)), texts).resemblance()
        if not resemblance.any():
            return codes, None
        return codes, resemblance[inverse]

    def finish(self, codes: Codes, team: Procs | None) -> CodedColumn:
        values, own_positions = self._seen.over_procs(team)
        try:
            text_of_value, texts = _as_texts(values)
        except OverflowError:  # from Python's own times, which labels are made of
            raise InputError(f"the column {self.name!r} has a time outside the years 1 to 9999") from None
        text_of_code = text_of_value.astype(np.int32)[own_positions]
        return CodedColumn(text_of_code[codes], texts)

    def labels(self, texts: list[str], row_counts: NDArray[Any]) -> Texts:
        labels = checked_texts(texts[code] for code in np.flatnonzero(row_counts).tolist())
        self._suggest_bins(labels, row_counts.sum())
        if not self._is_ordered_category:
            labels, ambiguity = naturally_sorted(labels)
            if ambiguity:
                log.warning("in the column %r, %s", self.name, ambiguity)
        return labels

    def _suggest_bins(self, labels: Texts, rows: float) -> None:
        """Warn if the labels are many raw times. Whole hours with at least two rows each may be in bins already."""
        if len(labels) < MANY_TIMES:
            return
        sample = labels[:: len(labels) // MANY_TIMES + 1]
        instants = [_INSTANT.fullmatch(label) for label in sample]
        if not all(instants):
            return
        are_whole_hours = all(instant and instant["minutes"] == "00" for instant in instants)
        if are_whole_hours and rows >= 2 * len(labels):
            return
        hint = as_keyword("modes", f"{self.name}:day,{self.name}:hour")
        count = f"{len(labels):,}"
        log.warning("the column %r has %s different times; put them in bins, as in %s", self.name, count, hint)

    def _bytes_as_text(self, distinct: Any) -> Any:
        """Return an array of bytes as text, and any other array as it is.

        Older writers store text as bytes. Bytes of a fixed size, such as IDs, need not be text, and are shown in hex.
        """
        if pa.types.is_large_string(distinct.type):  # another proc may have read it as a dictionary of strings
            return distinct.cast(pa.string())
        has_fixed_size = pa.types.is_fixed_size_binary(distinct.type)
        if not has_fixed_size and distinct.type not in (pa.binary(), pa.large_binary(), pa.binary_view()):
            return distinct
        to_text = bytes.hex if has_fixed_size else bytes.decode
        try:
            return pa.array([None if raw is None else to_text(raw) for raw in distinct.to_pylist()], pa.string())
        except UnicodeDecodeError as error:
            found = f"{error.object!r:.60}"
            raise InputError(f"the column {self.name!r} holds bytes that are not UTF-8 text: {found}") from None

    def _checked_unique(self, column: Any) -> tuple[Any, NDArray[Any]]:
        """Return what `_unique` does, but refuse a column of lists, records or an extension type."""
        is_category = pa.types.is_dictionary(column.type)
        value_type = column.type.value_type if is_category else column.type
        refusal = InputError(
            f"the column {self.name!r} holds {column.type}, which cannot be labels; convert it to text"
        )
        if pa.types.is_nested(value_type) or hasattr(value_type, "storage_type"):
            raise refusal
        try:
            return _unique(column)
        except pa.ArrowException:
            raise refusal from None


class BinnedKey(Key):
    """A BinnedKey makes a mode with a label for each bin of times.

    Most batches are put in their bins at once, and the code 2k stands for the k-th bin seen. Dates such as 1/2/2013
    are deferred until the whole column can show which number is the day, and 2k + 1 stands for the k-th of those.
    """

    def __init__(self, position: int, name: str, binning: Binning, zone: str | None) -> None:
        super().__init__(position, name)
        self.timekeeping = Timekeeping(zone)
        self._binning = binning
        self._bins_seen = _Dictionary(pa.int64())
        self._deferred = _Dictionary(pa.string())

    @property
    def code_limit(self) -> int:
        return 2 * max(len(self._bins_seen.values), len(self._deferred.values))

    def encode(self, column: Any) -> tuple[Codes, None]:
        column = as_plain_array(column)
        self.timekeeping = times.with_zone_of_column(self.timekeeping, column)
        with times.blaming_column(self.name):
            if times.is_unambiguous(column):
                bins = in_arrow(self._binning.bins_of(column, self.timekeeping), pa.int64())
                distinct, inverse = _unique(bins)
                codes = 2 * self._bins_seen.add(distinct)
            else:
                distinct, inverse = _unique(times.without_seconds(column))
                codes = 2 * self._deferred.add(distinct) + 1
        return codes[inverse], None

    def finish(self, codes: Codes, team: Procs | None) -> CodedColumn:
        seen, own_seen = self._bins_seen.over_procs(team)
        deferred, own_deferred = self._deferred.over_procs(team)
        zone = self.timekeeping.zone
        with times.blaming_column(self.name):
            bins = np.concatenate([np.from_dlpack(seen), self._binning.bins_of(deferred, self.timekeeping)])
            used = bins[bins != NO_BIN]
            all_bins = self._binning.spanning(used.min(), used.max(), zone) if used.size else used
        self.timekeeping = self.timekeeping._replace(example=times.unambiguous_day(deferred))
        text_of_bin = np.where(bins == NO_BIN, -1, np.searchsorted(all_bins, bins))
        text_of_code = np.full(self.code_limit, -1, np.int32)
        text_of_code[0::2][: len(own_seen)] = text_of_bin[own_seen]
        text_of_code[1::2][: len(own_deferred)] = text_of_bin[len(seen) + own_deferred]
        return CodedColumn(text_of_code[codes], self._binning.labels(all_bins, zone))

    def labels(self, texts: list[str], row_counts: NDArray[Any]) -> Texts:
        """Return every bin of a cycle, and otherwise the bins from the first that has a row to the last."""
        if self._binning.repeats:
            return tuple(texts)
        used = np.flatnonzero(row_counts)
        return tuple(texts[used[0] : used[-1] + 1])

    def unknown_slices(self, has_value: Flags, has_row: Flags) -> Flags:
        """Also mark the empty bins before the first value and after the last, which only valueless rows have added."""
        is_unknown = super().unknown_slices(has_value, has_row)
        if not self._binning.repeats:
            with_value = np.flatnonzero(has_value)
            is_unknown[: with_value[0]] = True
            is_unknown[with_value[-1] + 1 :] = True
        return is_unknown


class _Dictionary:
    """A dictionary holds the distinct values so far, in the order in which they came. A value's code is its index."""

    def __init__(self, arrow_type: Any) -> None:
        self.values = pa.nulls(0, arrow_type)

    def add(self, values: Any) -> Codes:
        """Add the values that are new, and return the codes of all the given ones."""
        known = self.values if len(self.values) else values[:0]  # the first values settle the type
        self.values, codes = _union([known, values])
        return codes[len(known) :]

    def over_procs(self, team: Procs | None) -> tuple[Any, NDArray[Any]]:
        """Return the distinct values of all procs, and where this proc's are among them. All procs call it together."""
        count = len(self.values)
        if not team:
            return self.values, np.arange(count)
        values_by_proc = team.gather(self.values)
        first = sum(team.gather_all(count)[: team.proc])
        values, positions = team.on_first(lambda: _union(values_by_proc))
        return values, positions[first : first + count]


def label_of_each_row(column: Any, mode: str) -> list[str]:
    """Return the label that each row of an Arrow column would get in a tensor, or "" for an empty row."""
    key = LabelKey(0, mode)
    provisional_codes, _ = key.encode(column)
    codes, texts = key.finish(provisional_codes, None)
    return list(np.array([*texts, ""], object)[codes])  # the code -1 picks the last


def _unique(column: Any) -> tuple[Any, NDArray[Any]]:
    """Return the distinct values of a column, one of which may be null, and each row's position among them."""
    encoded = column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column)
    distinct = encoded.dictionary
    inverse = nulls_as(len(distinct), encoded.indices.cast(pa.int32()))
    if encoded.indices.null_count:
        distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
    return distinct, inverse


def _union(arrays: list[Any]) -> tuple[Any, NDArray[Any]]:
    """Return the distinct values of the arrays in the order in which they come, and each item's position among them."""
    encoded = pc.dictionary_encode(pa.concat_arrays(arrays), null_encoding="encode")
    return encoded.dictionary, nulls_as(0, encoded.indices)


def _as_texts(distinct: Any) -> tuple[NDArray[Any], list[str]]:
    """Return each value's position among the texts that the values are shown as, and those texts.

    A null, NaN or blank value has no text, and the position -1. Values that look alike share the first one's text.
    """
    is_float = pa.types.is_floating(distinct.type)
    values = distinct.to_numpy(zero_copy_only=False) + 0 if is_float else distinct.to_pylist()  # + 0 turns -0 into 0
    texts = ["" if value is None or value != value else as_text(value).strip() for value in values]
    if pa.types.is_timestamp(distinct.type):
        texts = without_midnights(texts)
    first_spellings: dict[str, str] = {}
    texts = [first_spellings.setdefault(composed(text), text) for text in texts]
    distinct_texts = [text for text in first_spellings.values() if text]
    positions = {text: position for position, text in enumerate(distinct_texts)}
    return np.array([positions.get(text, -1) for text in texts], int), distinct_texts
