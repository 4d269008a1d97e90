"""How a table's times were put in bins, so that later times are read in the same way."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shmbridge.errors import InputError, spelled

log = logging.getLogger(__name__)


class Timekeeping(NamedTuple):
    zone: str | None = None  # whose clock the bins follow
    is_local: bool = False  # whether a time that names no zone is by that clock, and not in UTC
    example: str | None = None  # one of the table's dates that shows which number is the day


ByMode = Mapping[str, Timekeeping]


def as_data(by_mode: ByMode) -> dict[str, Any]:
    """Return it as JSON can hold it."""
    return {mode: each._asdict() for mode, each in by_mode.items()}


def from_data(data: Any) -> ByMode:
    try:
        by_mode = {mode: Timekeeping(**fields) for mode, fields in data.items()}
    except (TypeError, AttributeError) as error:
        raise InputError(f"the timekeeping of the labels is not valid: {error}") from None
    if not all(isinstance(text, str | None) for each in by_mode.values() for text in (each.zone, each.example)):
        raise InputError("the timekeeping of the labels is not valid: its zone and its example must be text")
    return by_mode


def tell_of_other_clocks(of_model: ByMode, of_data: ByMode, modes: Iterable[str]) -> None:
    """Warn of data that were put in bins by another clock. That can be meant: they may be in another place's time."""
    for mode in modes:
        ours, theirs = of_model.get(mode, Timekeeping()), of_data.get(mode, Timekeeping())
        is_taken_as_local = ours.is_local and not theirs.zone
        if ours.zone and ours.zone != theirs.zone and not is_taken_as_local:
            cure = spelled("timezone", ours.zone)
            log.warning("the data's bins follow another clock than the model's; unless that is meant, use %s", cure)
            return
