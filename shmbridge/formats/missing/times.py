"""Dates and times in a list of missing cells. A field holds one, a range ``first..last``, or ``*``."""

import re
from collections.abc import Iterable, Sequence

from shmbridge.errors import InputError
from shmbridge.formats.tables.bins import Binning
from shmbridge.formats.tables.mode_columns import bin_labels
from shmbridge.formats.tables.times import blaming_column
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.timekeeping import Timekeeping

ALL = "*"
TO = ".."


def ends_of(field: str) -> list[str]:
    return [end.strip() for end in field.split(TO, 1)]


def all_ends(fields: Iterable[str]) -> list[str]:
    """Return the distinct texts that the fields hold, alone or as the ends of ranges."""
    ends = dict.fromkeys(end for field in dict.fromkeys(fields) for end in ends_of(field))
    return [end for end in ends if end not in ("", ALL)]


def in_bins(fields: list[str], mode: str, bin: Binning, kept: Timekeeping) -> list[str]:
    """Turn times into the labels of their bins. A day or a month stands for all the bins that it touches."""
    ends = all_ends(fields)
    with blaming_column(mode):
        isos = dict(zip(ends, _in_iso(ends, kept), strict=True))
        spans = {end: dates.first_and_last_minute(iso) for end, iso in isos.items() if _is_date(iso)}
    moments = {end: iso for end, iso in isos.items() if end not in spans}
    firsts = dict(zip(moments, bin_labels(list(moments.values()), mode, bin, kept), strict=True))
    lasts = dict(firsts)
    for side, labels in enumerate([firsts, lasts]):
        minutes = [span[side] for span in spans.values()]
        labels.update(zip(spans, bin_labels(minutes, mode, bin, kept._replace(is_local=True)), strict=True))

    def binned(field: str) -> str:
        own = ends_of(field)
        if field in ("", ALL):
            return field
        first, last = firsts.get(own[0], ""), lasts.get(own[-1], "")
        if not bin.repeats:
            return str(first if first == last else first + TO + last)
        if bin.splits_days and not any(end in moments for end in own):
            return ALL
        if len(own) > 1 or dates.is_month(isos[field]):
            raise InputError(f"{field!r:.80} is not a box in {mode!r}, which repeats; give that mode its own column")
        return str(first)

    by_field = {field: binned(field) for field in dict.fromkeys(fields)}
    return [by_field[field] for field in fields]


def _in_iso(texts: list[str], kept: Timekeeping) -> Sequence[str]:
    """Return the texts in ISO's form. Numbers stay, as Unix times do, unless they are days such as 20130731."""
    if all(map(str.isdecimal, texts)):
        return [re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text) for text in texts]
    return dates.only_spelling(texts, dates.spellings_in_iso(texts, kept.example))


def _is_date(iso: str) -> bool:
    return ":" not in iso and not iso.isdecimal()
