"""The indices and labels that a stream has met in one mode. Only indices that were ever used have a factor row."""

from collections.abc import Sequence

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.limits import require_room
from shmbridge.tensor.labels.labels import composed, printable


class Catalogue:
    def __init__(self, name: str, has_labels: bool) -> None:
        self.name, self.length, self.row_count = name, 0, 0
        self.texts: list[str] | None = [] if has_labels else None
        self._index_of: dict[str, int] = {}
        self._rows = np.zeros(0, np.int64)  # for each index, from 1; or 0
        self._used = [np.zeros(0, np.int64)]

    @property
    def used(self) -> Indices:
        """The index of each row."""
        self._used[:] = [np.concatenate(self._used)]
        return self._used[0]

    def place(self, texts: Sequence[str] | None, length: int) -> tuple[Indices | None, list[str]]:
        """Where a step's indices belong, or None if they stay; and the labels that are new. It changes nothing."""
        name = printable(self.name)
        if texts is None:
            if self.texts is not None and length != self.length:
                raise InputError(f"{name} had labels in earlier steps, and now has none and another length")
            return None, []
        if self.texts is None:
            raise InputError(f"{name} had no labels in earlier steps, so there is nothing to pair these with")
        if not self.texts or list(texts) == self.texts:
            return np.arange(length), list(texts[self.length :])
        keys = list(map(composed, texts))
        if len(set(keys)) < len(keys) or len(self._index_of) < self.length:
            raise InputError(f"the labels of {name} repeat, so they cannot be paired with those of other steps")
        places = np.array([self._index_of.get(key, -1) for key in keys], np.int64)
        news = np.flatnonzero(places < 0)
        places[news] = self.length + np.arange(news.size)
        return places, [texts[index] for index in news.tolist()]

    def unused(self, indices: Indices) -> Indices:
        is_known = indices < self.length
        is_known[is_known] = self._rows[indices[is_known]] > 0
        if is_known.all():  # as in most steps
            return indices[:0]
        return np.unique(indices[~is_known])

    def grow(self, length: int, texts: Sequence[str], indices: Indices) -> None:
        if self.texts is not None:
            self._index_of.update(zip(map(composed, texts), range(self.length, length), strict=True))
            self.texts += texts
        if length > self._rows.size:
            require_room(length * self._rows.itemsize, f"a mode of length {length:,}")  # which a model file may declare
            self._rows = np.zeros(max(length, 2 * self._rows.size), np.int64)  # pages that are not touched cost nothing
            self._rows[self.used] = 1 + np.arange(self.row_count)
        self._rows[indices] = 1 + self.row_count + np.arange(indices.size)
        self._used += [indices] * bool(indices.size)
        self.length, self.row_count = length, self.row_count + indices.size

    def rows(self, indices: Indices) -> Indices:
        return self._rows[indices] - 1
