"""Keep the indices and labels that a stream has met in one mode."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.limits import require_room
from shmbridge.tensor.labels.labels import composed, printable


class Growth(NamedTuple):
    """A Growth is what one mode gains from a step."""

    length: int  # of the mode afterwards
    texts: list[str]  # the new labels
    indices: Indices  # that get factor rows, in the order of those rows


class Catalogue:
    """A Catalogue maps one mode's labels to indices, and its indices to factor rows.

    An index gets a row only when it is first used, so a long mode with few used indices has a short factor.
    """

    def __init__(self, name: str, has_labels: bool) -> None:
        self.name = name
        self.length = 0
        self.row_count = 0
        self.texts: list[str] | None = [] if has_labels else None
        self._index_of_label: dict[str, int] = {}
        self._row_numbers = np.zeros(0, np.int64)  # each index's row counted from 1, or 0 if it has none
        self._used_chunks = [np.zeros(0, np.int64)]

    @property
    def used(self) -> Indices:
        """Return the index that each factor row belongs to."""
        self._used_chunks[:] = [np.concatenate(self._used_chunks)]
        return self._used_chunks[0]

    def match(self, texts: Sequence[str] | None, length: int) -> tuple[Indices | None, list[str]]:
        """Match a step's labels with those met so far, without changing the catalogue.

        Return the stream's index for each of the step's indices, and the labels that are new.
        A step without labels keeps its own indices, and gets None for them.
        """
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
        if len(set(keys)) < len(keys) or len(self._index_of_label) < self.length:
            raise InputError(f"the labels of {name} repeat, so they cannot be paired with those of other steps")
        indices = np.array([self._index_of_label.get(key, -1) for key in keys], np.int64)
        unmatched = np.flatnonzero(indices < 0)
        indices[unmatched] = self.length + np.arange(unmatched.size)
        return indices, [texts[position] for position in unmatched.tolist()]

    def unused(self, indices: Indices) -> Indices:
        """Return those of the `indices` that have no row yet, sorted and without repeats."""
        has_row = indices < self.length
        has_row[has_row] = self._row_numbers[indices[has_row]] > 0
        if has_row.all():  # as in most steps
            return indices[:0]
        return np.unique(indices[~has_row])

    def grow(self, growth: Growth) -> None:
        length, texts, indices = growth
        if self.texts is not None:
            self._index_of_label.update(zip(map(composed, texts), range(self.length, length), strict=True))
            self.texts += texts
        if length > self._row_numbers.size:
            # A model file may declare any length. Room to grow is free, since untouched pages take no memory.
            require_room(length * self._row_numbers.itemsize, f"a mode of length {length:,}")
            self._row_numbers = np.zeros(max(length, 2 * self._row_numbers.size), np.int64)
            self._row_numbers[self.used] = 1 + np.arange(self.row_count)
        self._row_numbers[indices] = 1 + self.row_count + np.arange(indices.size)
        if indices.size:
            self._used_chunks.append(indices)
        self.length = length
        self.row_count += indices.size

    def rows(self, indices: Indices) -> Indices:
        """Return the factor rows of `indices` that are in use."""
        return self._row_numbers[indices] - 1
