"""Turn what the user gives as ``missing=`` into a `Missing`, and carry it over to the tensors of later rounds."""

import os
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.missing.listing import Listing, listing_of, read_listing
from shmbridge.formats.tables.frames import is_table
from shmbridge.tensor import Box, Labels, Missing, SparseTensor
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.relabelling import moved, with_labels_kept

# The words that the setting can be. Any other text is the name of a file.
_WORDS = {"none": Missing(), "unlisted": Missing(unlisted=True), "nan": Missing(nan=True)}


def is_file(given: Any) -> bool:
    """Tell whether the setting names a file."""
    return isinstance(given, os.PathLike) or (isinstance(given, str) and given not in _WORDS)


def says_unlisted(given: Any) -> bool:
    """Tell whether the setting makes all cells unknown that a sparse tensor does not list."""
    missing = _WORDS.get(given) if isinstance(given, str) else given
    return isinstance(missing, Missing) and missing.unlisted


def _as_listing(given: Any, labels: Labels) -> Listing | None:
    """Return what a file or a table lists, or None if the setting is neither."""
    if is_file(given):
        return read_listing(given, labels)
    return listing_of(given, labels) if is_table(given) else None


def as_missing(given: Any, labels: Labels) -> Missing:
    """Return the missing cells of a tensor with these labels.

    `given` is a word, a file, a table, a `Missing`, a box, a sparse tensor whose entries mark the cells, or an array
    that is true at them.
    """
    listing = _as_listing(given, labels)
    if listing:
        missing = listing.missing(labels)
    elif isinstance(given, Missing):
        missing = given
    elif isinstance(given, str):
        missing = _WORDS[given]
    elif isinstance(given, Box):
        missing = Missing(boxes=[given])
    elif isinstance(given, SparseTensor):
        missing = Missing(given.coords)
    elif isinstance(given, np.ndarray) and given.dtype == bool and given.shape == labels.shape:
        missing = Missing(np.nonzero(given))
    else:
        kinds = f"'unlisted', 'nan', a file, a table, a Missing, a Box or a {format_shape(labels.shape)} boolean array"
        raise InputError(f"missing must be {kinds}, found {type(given).__name__}")
    missing.check(labels.shape)
    return missing


def as_setting(given: Any, labels: Labels) -> Missing | str | None:
    """Return the setting in the form that a fit takes: a `Missing`, the word "none", or None if it marks no cell.

    Only "none" overrules a tensor's own missing cells. A list that happens to be empty does not, so it becomes None.
    """
    if given is None or (isinstance(given, str) and given == "none"):
        return given
    missing = as_missing(given, labels)
    return missing if missing.hides_any else None


def including_nan(setting: Any) -> Any:
    """Return a result of `as_setting` with NaN cells missing too. The word "none" stays as it is."""
    if isinstance(setting, str):
        return setting
    missing = Missing() if setting is None else setting
    return Missing(missing.cells, missing.boxes, unlisted=missing.unlisted, nan=True)


class CarriedMissing:
    """CarriedMissing applies a setting that was given once to the tensors of later rounds, whose labels may differ.

    A missing cell follows its labels to their new indices. If they vanish and come back, it is missing again.
    A range of labels in a file or a table also takes in new labels that fall within it.
    """

    def __init__(self, given: Any, labels: Labels) -> None:
        self._listing = _as_listing(given, labels)
        self._first_setting = as_setting(self._listing.missing(labels) if self._listing else given, labels)
        self._first_labels = labels  # The indices of the first setting refer to these.
        self._last_labels = labels
        self._full_labels = self._listing.full_labels(labels) if self._listing else {}

    def read_again(self, labels: Labels) -> None:
        """Read the setting's file again. If it has changed, it refers to these `labels`, and may name vanished ones."""
        labels = with_labels_kept(labels, self._last_labels)
        assert self._listing
        assert self._listing.path
        listing = read_listing(self._listing.path, labels)
        if listing != self._listing:
            full_labels = self._full_labels if listing.has_labels else None
            self._first_setting = as_setting(listing.missing(labels, full_labels), labels)
            self._first_labels = labels
            self._listing = listing

    def at(self, labels: Labels) -> Missing | str | None:
        """Return the setting for a tensor with these labels, in the form that `as_setting` gives."""
        first = self._first_setting
        marks_cells = isinstance(first, Missing) and first.name == "marked"
        if not self._listing and not marks_cells:  # a word means the same for any tensor
            return first
        labels = with_labels_kept(labels, self._last_labels)
        if labels == self._first_labels and labels.shape == self._first_labels.shape:
            missing = first
        elif self._listing and self._listing.has_labels:
            missing = self._listing.missing(labels, self._full_labels)
        elif isinstance(first, Missing):
            missing = moved(first, self._first_labels, labels)
        else:
            missing = first
        self._last_labels = labels
        return as_setting(missing, labels)
