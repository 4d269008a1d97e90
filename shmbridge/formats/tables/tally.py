"""Build a labelled tensor from a table's rows. Rows with the same keys are merged as they come, to bound the memory.

An entry is one row, or the sum of several that were merged. Beside the codes of its keys each has a tag, and only
entries with the same tag are merged. That keeps apart the rows without a value, and each row that may be a total.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.cells import Entries, tensor_of
from shmbridge.formats.tables.keys import Key, LabelKey
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.row_weights import merging, pairs_of_rows
from shmbridge.formats.tables.totals import (
    Amounts,
    CodedColumn,
    Codes,
    Flags,
    NeedsAllRowsError,
    Resemblance,
    leniently_decoded,
    total_rows,
)
from shmbridge.formats.tables.valueless import Valueless, notes_among
from shmbridge.tensor import Labels, Matrix, SparseTensor
from shmbridge.tensor.labels.order import Texts
from shmbridge.tensor.sorting import sorting_order

log = logging.getLogger(__name__)

# The rows that a reader hands over at a time. It bounds the temporary arrays, and makes Python's overhead negligible.
BATCH_ROWS = 1 << 20

# An ordinary row has the tag 0.
_NO_VALUE_TAG = 1
_FIRST_SUSPECT_TAG = 2  # A suspect is a row that may be a total. Each has a tag of its own, from this one on.

Pieces = list[NDArray[Any]]  # One array with an item for each entry, in pieces that are yet to be concatenated.


class Tally:
    """A Tally counts a table's rows by their `keys`, or sums their values. Call `add` for each batch, then `tensor`."""

    def __init__(self, keys: Sequence[Key], query: Query) -> None:
        self._keys = keys
        self._query = query
        self._has_values = query.value is not None
        self._codes: list[Pieces] = [[] for _ in keys]
        self._tags: Pieces = []
        self._row_counts: Pieces = []
        self._amounts: list[Pieces] = [[] for _ in Amounts._fields] if self._has_values else []
        self._weight_pairs: Pieces = []
        self._unused_columns: dict[str, _UnusedColumn] = {}
        self._next_tag = _FIRST_SUSPECT_TAG
        self._empty_weights = 0  # the rows that have a value, but no weight
        self._entries = 0
        self._entries_after_merge = 0

    def add(
        self, columns: Sequence[Any], values: Matrix | None, weights: Matrix | None, unused: Mapping[str, Any] = {}
    ) -> None:
        """Add a batch of rows, given as an Arrow column for each key, and `values` and `weights` with NaN if empty.

        `unused` has more of the table's columns by name, since their text may mark a row as a total.
        """
        rows = len(columns[0] if values is None else values)
        if any(len(column) != rows for column in (*columns, weights) if column is not None):
            raise InputError("the columns differ in length")
        # Merging only when the entries have doubled keeps the work in proportion to the rows.
        if self._entries >= 2 * max(self._entries_after_merge, BATCH_ROWS):
            self._merge()

        resemblances = []
        for key, column, pieces in zip(self._keys, columns, self._codes, strict=True):
            codes, resemblance = key.encode(column)
            pieces.append(codes)
            if resemblance is not None:
                resemblances.append(resemblance)
        coded_unused = {name: CodedColumn.of(column) for name, column in unused.items()}
        resemblances += [column.resemblance() for column in coded_unused.values()]

        tags = self._new_tags(rows, values, resemblances)
        for name, column in coded_unused.items():
            self._unused_columns.setdefault(name, _UnusedColumn()).add(column, tags)
        self._tags.append(tags)
        self._row_counts.append(np.ones(rows))
        if values is not None:
            amounts = Amounts(values, magnitudes=np.abs(values), nonzeros=(values != 0).astype(np.float32))
            for pieces, by_row in zip(self._amounts, amounts, strict=True):
                pieces.append(by_row)
        if weights is not None:
            has_value = True if values is None else ~np.isnan(values)
            self._empty_weights += int(np.count_nonzero(np.isnan(weights) & has_value))
            self._weight_pairs.append(pairs_of_rows(weights, values, self._query))
        self._entries += rows

    def tensor(self, team: Procs | None = None) -> SparseTensor:
        """Return the tensor, and empty the tally. With a `team`, each proc has added some rows, and gets a share."""
        tags = _joined(self._tags)
        row_counts = _joined(self._row_counts)
        amounts = Amounts(*map(_joined, self._amounts)) if self._has_values else None
        sums = row_counts if amounts is None else amounts.values
        columns = {
            key.name: key.finish(_joined(pieces), team) for key, pieces in zip(self._keys, self._codes, strict=True)
        }
        pa.default_memory_pool().release_unused()
        has_suspects = self._next_tag > _FIRST_SUSPECT_TAG
        if team and team.any(has_suspects):
            raise NeedsAllRowsError

        has_keys = np.logical_and.reduce([column.codes >= 0 for column in columns.values()])
        lacks_value = np.isnan(sums)
        is_kept = has_keys & ~lacks_value
        _report_incomplete_rows(row_counts, is_kept, team)
        if empty_weights := sum(team.gather_all(self._empty_weights)) if team else self._empty_weights:
            log.warning(
                "%s row(s) have an empty weight, and so count once; a weight of 0 leaves a row out",
                f"{empty_weights:,}",
            )
        is_valueless = has_keys & lacks_value
        adds_labels = is_valueless & (not self._query.has_no_missing)
        if has_suspects:
            is_complete = is_kept
            is_kept = self._without_totals(columns, tags, amounts, is_kept)
            adds_labels &= ~_may_be_totals(columns.values(), is_complete & ~is_kept, is_kept)
        sums = sums[is_kept]
        row_counts = row_counts[is_kept]
        weight_pairs = _joined(self._weight_pairs)[is_kept] if self._weight_pairs else None
        del amounts, tags  # frees their memory before the coordinates are made

        labels_by_mode = {}
        coords = np.empty((len(self._keys), sums.size), np.int32)
        valueless_coords = []
        unknown_slices = []
        for number, key in enumerate(self._keys):
            codes, texts = columns.pop(key.name)
            kept_codes = codes[is_kept]
            mode = _mode_of(key, texts, kept_codes, row_counts, codes[adds_labels], team)
            labels_by_mode[key.name] = mode.labels
            coords[number] = mode.index_of_code[kept_codes]
            valueless_coords.append(mode.index_of_code[codes[is_valueless]])
            unknown_slices.append(mode.unknown_slices)

        shape = tuple(map(len, labels_by_mode.values()))
        timekeeping = {key.name: key.timekeeping for key in self._keys if any(key.timekeeping)}
        labels = Labels(shape, labels_by_mode, base=1, timekeeping=timekeeping)
        entries = Entries(coords, sums, row_counts, weight_pairs)
        return tensor_of(entries, Valueless(np.array(valueless_coords), unknown_slices), labels, self._query, team)

    def _new_tags(self, rows: int, values: Matrix | None, resemblances: list[NDArray[np.int8]]) -> NDArray[np.int32]:
        """Return the tags for a batch of rows, given how much each row of each text column resembles a total."""
        tags = np.zeros(rows, np.int32)
        if values is not None:
            tags[np.isnan(values)] = _NO_VALUE_TAG
        if resemblances:
            # Without values there is no sum to check, so only a sure label can make a row a total.
            threshold = Resemblance.FAINT if self._has_values else Resemblance.SURE
            suspects = np.flatnonzero(np.any([resemblance >= threshold for resemblance in resemblances], axis=0))
            tags[suspects] = self._next_tag + np.arange(suspects.size)
            self._next_tag += suspects.size
        return tags

    def _without_totals(
        self, columns: Mapping[str, CodedColumn], tags: NDArray[np.int32], amounts: Amounts | None, is_kept: Flags
    ) -> Flags:
        """Return `is_kept` without the entries that are totals, unless that would leave none."""
        unused = {name: column.for_entries(tags, self._next_tag) for name, column in self._unused_columns.items()}
        remaining = is_kept & ~total_rows(columns, unused, amounts, is_kept)
        return remaining if remaining.any() else is_kept

    def _merge(self) -> None:
        """Sort the entries, and add up those with the same codes and tag. To save memory, go one array at a time."""
        identifying = [*self._codes, self._tags]
        columns = [_joined(pieces) for pieces in identifying]
        limits = (*(key.code_limit for key in self._keys), self._next_tag)
        order = sorting_order(columns, limits)
        for position, column in enumerate(columns):
            columns[position] = column[order]
        differs_from_previous = np.logical_or.reduce([codes[1:] != codes[:-1] for codes in columns])
        starts = np.flatnonzero(np.append(True, differs_from_previous))
        for pieces in identifying:
            pieces.append(columns.pop(0)[starts])
        with np.errstate(over="ignore", invalid="ignore"):  # the tensor refuses what is not finite
            for pieces in [*self._amounts, self._row_counts]:
                pieces.append(np.add.reduceat(_joined(pieces)[order], starts))
            if self._weight_pairs:
                self._weight_pairs.append(merging(self._query).reduceat(_joined(self._weight_pairs)[order], starts))
        self._entries = starts.size
        self._entries_after_merge = starts.size


class _UnusedColumn:
    """This stands for a column that is neither a key nor the value. It keeps only the texts that may mark totals."""

    def __init__(self) -> None:
        self._code_by_text: dict[str, int] = {}
        self._code_by_tag: dict[int, int] = {}

    def add(self, batch: CodedColumn, tags: NDArray[np.int32]) -> None:
        """Remember the text of each row that resembles a total, under that row's tag."""
        for text in batch.relevant_texts():
            self._code_by_text.setdefault(text, len(self._code_by_text))
        rows = np.flatnonzero(batch.resemblance())
        texts = leniently_decoded(batch.texts.take(batch.codes[rows]))
        for tag, text in zip(tags[rows].tolist(), texts, strict=True):
            self._code_by_tag[tag] = self._code_by_text[text]

    def for_entries(self, tags: NDArray[np.int32], tag_limit: int) -> CodedColumn:
        """Return the column for entries with these tags. It is empty wherever its text did not resemble a total."""
        code_of_tag = np.full(tag_limit, -1)
        code_of_tag[list(self._code_by_tag)] = list(self._code_by_tag.values())
        return CodedColumn(code_of_tag[tags], list(self._code_by_text))


def _joined(pieces: Pieces) -> NDArray[Any]:
    """Concatenate the pieces, and empty the list to free their memory."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole


def _report_incomplete_rows(row_counts: Matrix, is_complete: Flags, team: Procs | None) -> None:
    """Warn of the rows that lack a key or a value, and refuse a table that has no others."""
    own = [row_counts.sum(dtype=float), row_counts.sum(dtype=float, where=is_complete)]
    rows, complete = np.sum(team.gather_all(own), axis=0) if team else own
    if complete < rows:
        incomplete = f"{rows - complete:,.0f}"
        log.warning("left out %s of %s rows, which have an empty key or value", incomplete, f"{rows:,.0f}")
    if not rows:
        raise InputError("the table has no rows")
    if not complete:
        raise InputError("the table has no rows with every key and a value")


def _may_be_totals(columns: Iterable[CodedColumn], is_total: Flags, is_kept: Flags) -> Flags:
    """Mark the entries with a label that only totals have, or that looks like one. No sum can tell without a value."""
    may_be_total = np.zeros_like(is_total)
    for column in columns:
        is_doubtful = (column.resemblance() >= Resemblance.LIKELY) | np.isin(column.codes, column.codes[is_total])
        may_be_total |= is_doubtful & ~np.isin(column.codes, column.codes[is_kept])
    return may_be_total


class _Mode(NamedTuple):
    """A _Mode is what one key has made of its column."""

    labels: Texts
    index_of_code: NDArray[np.int32]  # The index of each of the column's texts among the labels, or -1.
    unknown_slices: Flags


def _mode_of(
    key: Key, texts: list[str], codes: Codes, row_counts: Matrix, valueless_codes: Codes, team: Procs | None
) -> _Mode:
    """Return the mode for entries with these `codes` and `row_counts`, and for the entries without a value."""
    own = [np.bincount(codes, row_counts, len(texts)), np.bincount(valueless_codes, minlength=len(texts))]
    with_value, valueless = team.sum(np.array(own, float)) if team else own
    with_row = with_value + valueless
    if isinstance(key, LabelKey):
        with_row[notes_among(texts, with_value > 0, with_row > 0)] = 0
    labels = key.labels(texts, with_row)
    indices = {label: index for index, label in enumerate(labels)}
    index_of_code = np.array([indices.get(text, -1) for text in texts], np.int32)

    def labels_with(counts: NDArray[Any]) -> Flags:
        has_any = np.zeros(len(labels), bool)
        has_any[index_of_code[counts > 0]] = True
        return has_any

    return _Mode(labels, index_of_code, key.unknown_slices(labels_with(with_value), labels_with(with_row)))
