"""Missing cells that were given once, and hold for the tensors of later rounds."""

from typing import Any

from shmbridge.formats.missing_file import as_setting, is_file, read_listing
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.models.alignment import moved, with_labels_kept


class CarriedMissing:
    """They follow their labels, and come back with them. A file's ranges also take in labels that are new."""

    def __init__(self, given: Any, labels: Labels) -> None:
        self._listing = read_listing(given, labels) if is_file(given) else None
        self._first = as_setting(self._listing.missing(labels) if self._listing else given, labels)
        self._first_labels = self._last_labels = labels

    def read_again(self, labels: Labels) -> None:
        """If the file has changed, it now speaks of this tensor, and may name labels that have gone."""
        labels = with_labels_kept(labels, self._last_labels)
        if self._listing and (listing := read_listing(self._listing.path, labels)) != self._listing:
            self._first = as_setting(listing.missing(labels, partly=listing.base is None), labels)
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
            missing = self._listing.missing(labels, partly=True)
        else:
            missing = moved(first, self._first_labels, labels) if isinstance(first, Missing) else first
        self._last_labels = labels
        return as_setting(missing, labels)
