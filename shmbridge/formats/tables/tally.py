"""From a table's rows to a labelled tensor. Rows with the same keys are merged as they come, to bound the memory."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.asked import Asked
from shmbridge.formats.tables.cells import cells_of
from shmbridge.formats.tables.keys import Key
from shmbridge.formats.tables.totals import Amounts, Column, NeedsAllRowsError, Sound, decoded, total_rows
from shmbridge.tensor import Labels, Matrix, Shape, SparseTensor
from shmbridge.tensor.sorting import sorting_order
from shmbridge.tensor.sparse import summed

log = logging.getLogger(__name__)

BATCH_ROWS = 1 << 20
_PLAIN, _GAP, _APART = range(3)  # kinds of rows. Each that may be a total has its own, from the last on


class Tally:
    """It counts rows by their `keys`, or sums their values."""

    def __init__(self, keys: Sequence[Key], asked: Asked) -> None:
        self._keys = keys
        self._asked = asked
        self._has_values = asked.value is not None
        self._kinds = _APART
        # In pieces: each key's codes and the kinds; then the sums of the rows, or those of `Amounts` and the rows.
        self._codes: list[list[NDArray[Any]]] = [[] for _ in range(len(keys) + 1)]
        self._sums: list[list[NDArray[Any]]] = [[] for _ in range(4 if self._has_values else 1)]
        self._notes: dict[str, tuple[dict[int, int], dict[str, int]]] = {}  # by column: codes by kind, and by text
        self._rows = self._merged = 0

    def add(self, columns: Sequence[Any], values: Matrix | None, others: Mapping[str, Any] = {}) -> None:
        """An Arrow column for each key. An empty one of the `values` is NaN. Text in `others` may mark totals."""
        if len({*map(len, columns), len(columns[0] if values is None else values)}) > 1:
            raise InputError("the columns differ in length")
        if self._rows >= 2 * max(self._merged, BATCH_ROWS):
            self._merge()
        codes, sounds = zip(*(key.codes(column) for key, column in zip(self._keys, columns, strict=True)), strict=True)
        notes = {name: Column.of(column) for name, column in others.items()}
        kinds = np.zeros(len(codes[0]), np.int32) if values is None else np.isnan(values).astype(np.int32)
        telling = [
            sound >= self._telling for sound in (*sounds, *(n.sounds() for n in notes.values())) if sound is not None
        ]
        apart = np.flatnonzero(np.any(telling, axis=0)) if telling else np.empty(0, int)
        kinds[apart] = self._kinds + np.arange(apart.size)
        self._kinds += apart.size
        for name, note in notes.items():
            self._note(name, note, kinds)
        if values is None:
            sums = [np.ones(kinds.size)]
        else:
            sums = [values, np.abs(values), (values != 0).astype(np.float32), np.ones(kinds.size)]
        for pieces, new in zip(self._codes + self._sums, (*codes, kinds, *sums), strict=True):
            pieces.append(new)
        self._rows += kinds.size

    def tensor(self, team: Procs | None = None) -> SparseTensor:
        """Return the tensor. With a `team`, each proc has had some of the rows, and gets a share of it."""
        everyones: Callable[[Any], list[Any]] = team.gather_all if team else lambda own: [own]
        kinds, sums = _joined(self._codes.pop()), list(map(_joined, self._sums))
        encoded = {key.name: key.column(_joined(self._codes.pop(0)), team) for key in self._keys}
        pa.default_memory_pool().release_unused()
        if team and team.any(self._kinds > _APART):
            raise NeedsAllRowsError
        has_keys = np.logical_and.reduce([codes >= 0 for codes, _ in encoded.values()])
        lacks_value, rows = np.isnan(sums[0]), sums[-1]
        kept = has_keys & ~lacks_value
        _tell_of_gaps(*np.sum(everyones([rows.sum(dtype=float), rows.sum(dtype=float, where=kept)]), axis=0))
        if self._kinds > _APART:
            amounts = Amounts(*sums[:3]) if self._has_values else None
            parts = kept & ~total_rows(encoded, self._noted(kinds), amounts, kept)
            kept = parts if parts.any() else kept
        values, rows, per_mode, gaps = sums[0][kept], rows[kept], {}, []
        coords = np.empty((len(self._keys), values.size), np.int32)
        del sums, kinds
        for key, indices in zip(self._keys, coords, strict=True):
            codes, texts = encoded.pop(key.name)
            uses = np.asarray(np.bincount(used := codes[kept], rows, len(texts)), float)
            per_mode[key.name] = labels = key.labels(texts, team.sum(uses) if team else uses)
            places = {text: place for place, text in enumerate(labels)}
            index_of = np.array([places.get(text, -1) for text in texts], np.int32)
            indices[:] = index_of[used]
            gaps.append(index_of[codes[has_keys & lacks_value]])
        shape = tuple(map(len, per_mode.values()))
        coords, values, unlisted = cells_of(coords, values, rows, shape, self._asked, team)
        missing = _without_a_value(np.hstack(everyones(np.array(gaps))), coords, shape, team)
        timekeeping = {key.name: key.timekeeping for key in self._keys if any(key.timekeeping)}
        labelled = Labels(shape, per_mode, 1, timekeeping)
        own_cells = None if team and team.proc else missing
        with team.together() if team else nullcontext():
            return SparseTensor(coords, values, shape, labelled, missing_cells=own_cells, unlisted=unlisted)

    @property
    def _telling(self) -> Sound:
        return Sound.FAINTLY if self._has_values else Sound.SURELY

    def _note(self, name: str, column: Column, kinds: NDArray[np.int32]) -> None:
        by_kind, codes = self._notes.setdefault(name, ({}, {}))
        for text in column.telling_texts():
            codes.setdefault(text, len(codes))
        rows = np.flatnonzero(column.sounds())
        by_kind |= zip(
            kinds[rows].tolist(), map(codes.__getitem__, decoded(column.texts.take(column.codes[rows]))), strict=True
        )

    def _noted(self, kinds: NDArray[np.int32]) -> dict[str, Column]:
        columns = {}
        for name, (by_kind, codes) in self._notes.items():
            of_kinds = np.full(self._kinds, -1)
            of_kinds[list(by_kind)] = list(by_kind.values())
            columns[name] = Column(of_kinds[kinds], list(codes))
        return columns

    def _merge(self) -> None:
        codes = list(map(_joined, self._codes))
        order = sorting_order(codes, (*map(len, self._keys), self._kinds))
        for place, column in enumerate(codes):
            codes[place] = column[order]
        starts = np.flatnonzero(np.append(True, np.logical_or.reduce([each[1:] != each[:-1] for each in codes])))
        for pieces in self._codes:
            pieces.append(codes.pop(0)[starts])
        with np.errstate(over="ignore", invalid="ignore"):  # the tensor refuses what is not finite
            for pieces in self._sums:
                pieces.append(np.add.reduceat(_joined(pieces)[order], starts))
        self._rows = self._merged = starts.size


def _joined(pieces: list[NDArray[Any]]) -> NDArray[Any]:
    """It empties the list."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole


def _tell_of_gaps(rows: float, kept: float) -> None:
    if kept < rows:
        log.warning("left out %s of %s rows, which have an empty key or value", f"{rows - kept:,.0f}", f"{rows:,.0f}")
    if not kept:
        raise InputError("the table has no rows" + " with every key and a value" * bool(rows))


def _without_a_value(gaps: NDArray[Any], stored: NDArray[Any], shape: Shape, team: Procs | None) -> NDArray[Any] | None:
    """The cells of `gaps` that the tensor has, and in which no other row is `stored`."""
    if not (gaps := gaps[:, (gaps >= 0).all(axis=0)]).size:
        return None
    cells = summed(gaps, np.zeros(gaps.shape[1]), shape)[0]
    found = SparseTensor(stored, np.ones(stored.shape[1]), shape)[tuple(cells)]
    cells = cells[:, (team.sum(found) if team else found) == 0]
    if cells.size:
        log.warning("%s cell(s) have only rows without a value, and count as missing", f"{cells.shape[1]:,}")
    return cells
