"""Dates and times in a list of missing cells. A field holds one, a range ``first..last``, or ``*``."""

from collections.abc import Iterable

from shmbridge.errors import InputError
from shmbridge.formats.tables.bins import Bin
from shmbridge.formats.tables.keys import blaming_column
from shmbridge.formats.tables.mode_columns import bin_labels
from shmbridge.tensor.labels import dates

ALL = "*"
TO = ".."


def ends_of(field: str) -> list[str]:
    return [end.strip() for end in field.split(TO, 1)]


def all_ends(fields: Iterable[str]) -> list[str]:
    """Return the distinct texts that the fields hold, alone or as the ends of ranges."""
    ends = dict.fromkeys(end for field in dict.fromkeys(fields) for end in ends_of(field))
    return [end for end in ends if end not in ("", ALL)]


def in_bins(fields: list[str], mode: str, bin: Bin, zone: str | None) -> list[str]:
    """Turn times into the labels of their bins. A date stands for all the bins within it."""
    ends = all_ends(fields)
    with blaming_column(mode):
        isos = dict(zip(ends, dates.spelled_in_iso(ends), strict=True))
    moments = {end: iso for end, iso in isos.items() if ":" in iso}
    days = {end: iso for end, iso in isos.items() if ":" not in iso}
    labels = dict(zip(moments, bin_labels(list(moments.values()), mode, bin, zone), strict=True))
    for (end, iso), label in zip(days.items(), bin_labels(list(days.values()), mode, bin, zone), strict=True):
        labels[end] = iso if label.startswith(iso) else label

    def binned(field: str) -> str:
        own = ends_of(field)
        if bin.runs_on or field in ("", ALL):
            return TO.join(labels.get(end, end) for end in own)
        if bin.splits_days and not any(end in moments for end in own):
            return ALL
        if len(own) > 1 or len(days.get(field, "")) == len("2013-07"):
            raise InputError(f"{field!r:.80} is not a box in {mode!r}, which repeats; give that mode its own column")
        return str(labels[field])

    by_field = {field: binned(field) for field in dict.fromkeys(fields)}
    return [by_field[field] for field in fields]
