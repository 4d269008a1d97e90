"""What ``missing=`` can be, and how it is carried over to the tensors of later rounds."""

import os
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.missing.listing import Listing, listing_of, read_listing
from shmbridge.formats.tables.frames import is_table
from shmbridge.tensor import Box, Labels, Missing, SparseTensor
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.alignment import moved, with_labels_kept

_WORDS = {"none": Missing(), "unlisted": Missing(unlisted=True), "nan": Missing(nan=True)}


def is_file(given: Any) -> bool:
    return isinstance(given, os.PathLike) or (isinstance(given, str) and given not in _WORDS)


def _as_listing(given: Any, labels: Labels) -> Listing | None:
    if is_file(given):
        return read_listing(given, labels)
    return listing_of(given, labels) if is_table(given) else None


def as_missing(given: Any, labels: Labels) -> Missing:
    """Take a word, a file, a table, a box, a sparse tensor's cells, or an array that is true at unknown cells."""
    listing = _as_listing(given, labels)
    if listing:
        given = listing.missing(labels)
    elif isinstance(given, str):
        given = _WORDS[given]
    elif isinstance(given, Box):
        given = Missing(boxes=[given])
    elif isinstance(given, SparseTensor):
        given = Missing(given.coords)
    elif isinstance(given, np.ndarray) and given.dtype == bool and given.shape == labels.shape:
        given = Missing(np.nonzero(given))
    if not isinstance(given, Missing):
        kinds = f"'unlisted', 'nan', a file, a table, a Missing, a Box or a {format_shape(labels.shape)} boolean array"
        raise InputError(f"missing must be {kinds}, found {type(given).__name__}")
    given.check(labels.shape)
    return given


def as_setting(given: Any, labels: Labels) -> Missing | str | None:
    """Only the word "none" overrules a tensor's own missing cells, and a list that happens to be empty does not."""
    if given is None or (isinstance(given, str) and given == "none"):
        return given
    return missing if (missing := as_missing(given, labels)).name != "none" else None


def with_nan(setting: Any) -> Any:
    """As `as_setting` gives it, for a tensor whose own NaN are missing too."""
    asked = Missing() if setting is None else setting
    return asked if isinstance(asked, str) else Missing(asked.cells, asked.boxes, unlisted=asked.unlisted, nan=True)


class CarriedMissing:
    """Cells given once follow their labels, and come back with them. A file's ranges also take in new labels."""

    def __init__(self, given: Any, labels: Labels) -> None:
        self._listing = _as_listing(given, labels)
        self._first = as_setting(self._listing.missing(labels) if self._listing else given, labels)
        self._first_labels = self._last_labels = labels
        self._full_labels = self._listing.full_labels(labels) if self._listing else {}

    def read_again(self, labels: Labels) -> None:
        """If the file has changed, it now speaks of this tensor, and may name labels that have gone."""
        labels = with_labels_kept(labels, self._last_labels)
        assert self._listing and self._listing.path
        listing = read_listing(self._listing.path, labels)
        if listing != self._listing:
            full_labels = self._full_labels if listing.base is None else None
            self._first = as_setting(listing.missing(labels, full_labels), labels)
            self._listing, self._first_labels = listing, labels

    def at(self, labels: Labels) -> Missing | str | None:
        """As `as_setting` gives it."""
        first = self._first
        if not (self._listing or (isinstance(first, Missing) and first.name == "marked")):
            return first
        labels = with_labels_kept(labels, self._last_labels)
        if (labels, labels.shape) == (self._first_labels, self._first_labels.shape):
            missing = first
        elif self._listing and self._listing.base is None:
            missing = self._listing.missing(labels, self._full_labels)
        else:
            missing = moved(first, self._first_labels, labels) if isinstance(first, Missing) else first
        self._last_labels = labels
        return as_setting(missing, labels)
