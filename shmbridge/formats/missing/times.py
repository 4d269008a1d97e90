"""Read the dates and times in a list of missing cells. A field holds one of them, a range ``first..last``, or ``*``."""

import re
from collections.abc import Iterable, Sequence

from shmbridge.errors import InputError
from shmbridge.formats.tables.bins import Binning
from shmbridge.formats.tables.mode_columns import bin_labels
from shmbridge.formats.tables.times import blaming_column
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.timekeeping import Timekeeping

WHOLE_MODE = "*"  # The field that stands for every index of its mode.
RANGE_DOTS = ".."  # These stand between the two ends of a range. An end that is left out is open.


def ends_of(field: str) -> list[str]:
    """Return the two ends of a range, or the only text of any other field."""
    return [end.strip() for end in field.split(RANGE_DOTS, 1)]


def all_ends(fields: Iterable[str]) -> list[str]:
    """Return the distinct texts that the fields hold, alone or as the ends of ranges."""
    ends = dict.fromkeys(end for field in dict.fromkeys(fields) for end in ends_of(field))
    return [end for end in ends if end not in ("", WHOLE_MODE)]


def fields_in_bins(fields: list[str], mode: str, binning: Binning, timekeeping: Timekeeping) -> list[str]:
    """Return the fields with the labels of bins in place of times. A day or a month covers all bins that it touches."""
    ends = all_ends(fields)
    with blaming_column(mode):
        in_iso = dict(zip(ends, _in_iso(ends, timekeeping), strict=True))
        periods = {end: dates.first_and_last_minute(iso) for end, iso in in_iso.items() if _is_period(iso)}
    moments = {end: iso for end, iso in in_iso.items() if end not in periods}

    def bins_by_end(times: dict[str, str], timekeeping: Timekeeping) -> dict[str, str]:
        return dict(zip(times, bin_labels(list(times.values()), mode, binning, timekeeping), strict=True))

    moment_bins = bins_by_end(moments, timekeeping)
    local = timekeeping._replace(is_local=True)  # a day begins and ends by the clock of the mode's zone
    first_bins = moment_bins | bins_by_end({end: first for end, (first, _) in periods.items()}, local)
    last_bins = moment_bins | bins_by_end({end: last for end, (_, last) in periods.items()}, local)

    def in_bins(field: str) -> str:
        if field in ("", WHOLE_MODE):
            return field
        own_ends = ends_of(field)
        first = first_bins.get(own_ends[0], "")
        last = last_bins.get(own_ends[-1], "")
        if not binning.repeats:
            return first if first == last else first + RANGE_DOTS + last
        if binning.splits_days and not any(end in moments for end in own_ends):  # whole days have every hour
            return WHOLE_MODE
        if len(own_ends) > 1 or dates.is_month(in_iso[field]):
            raise InputError(f"{field!r:.80} is not a box in {mode!r}, which repeats; give that mode its own column")
        return first

    by_field = {field: in_bins(field) for field in dict.fromkeys(fields)}
    return [by_field[field] for field in fields]


def _in_iso(texts: list[str], timekeeping: Timekeeping) -> Sequence[str]:
    """Return the texts in ISO's form. Numbers such as Unix times stay as they are, but for days such as 20130731."""
    if all(map(str.isdecimal, texts)):
        return [re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text) for text in texts]
    return dates.only_spelling(texts, dates.spellings_in_iso(texts, timekeeping.example))


def _is_period(iso: str) -> bool:
    """Tell whether a text in ISO's form is a whole day or month, and not a moment."""
    return ":" not in iso and not iso.isdecimal()
