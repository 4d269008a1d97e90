"""Missing cells that were given once, and hold for the tensors of later rounds."""

from typing import Any

from shmbridge.formats.missing_file import as_setting, is_file, read_listing
from shmbridge.tensor.alignment import moved, with_labels_kept
from shmbridge.tensor.labels import Labels
from shmbridge.tensor.missing import Missing


class CarriedMissing:
    """They follow their labels, and come back with them. A file's ranges also take in labels that are new."""

    def __init__(self, given: Any, labels: Labels) -> None:
        self._listing = read_listing(given, labels) if is_file(given) else None
        self._first = as_setting(self._listing.missing(labels) if self._listing else given, labels)
        self._first_labels = self._last_labels = labels

    def at(self, labels: Labels) -> Missing | str | None:
        """As `as_setting` gives it."""
        if not (isinstance(self._first, Missing) and self._first.name == "marked"):
            return self._first
        labels = with_labels_kept(labels, self._last_labels)
        if (labels, labels.shape) == (self._first_labels, self._first_labels.shape):
            missing = self._first
        elif self._listing and self._listing.base is None:
            missing = self._listing.missing(labels, partly=True)
        else:
            missing = moved(self._first, self._first_labels, labels)
        self._last_labels = labels
        return as_setting(missing, labels)
