"""Record how a table's times were put in bins, so that later times are read in the same way."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shmbridge.errors import InputError, as_keyword

log = logging.getLogger(__name__)


class Timekeeping(NamedTuple):
    """A Timekeeping says how the times of one mode were read."""

    zone: str | None = None  # the time zone whose clock the bins follow
    is_local: bool = False  # whether a time that names no zone is by that clock, and not in UTC
    example: str | None = None  # one of the table's dates that shows which number is the day


ByMode = Mapping[str, Timekeeping]  # by the name of the mode


def as_data(by_mode: ByMode) -> dict[str, Any]:
    """Return the timekeeping of each mode as a plain dict, which JSON can hold."""
    return {mode: timekeeping._asdict() for mode, timekeeping in by_mode.items()}


def from_data(data: Any) -> ByMode:
    """Return the timekeeping from which `as_data` made `data`. Refuse data of any other form."""
    try:
        by_mode = {mode: Timekeeping(**fields) for mode, fields in data.items()}
    except (TypeError, AttributeError) as error:
        raise InputError(f"the timekeeping of the labels is not valid: {error}") from None
    for timekeeping in by_mode.values():
        if not (isinstance(timekeeping.zone, str | None) and isinstance(timekeeping.example, str | None)):
            raise InputError("the timekeeping of the labels is not valid: its zone and its example must be text")
    return by_mode


def warn_of_other_time_zones(of_model: ByMode, of_data: ByMode, modes: Iterable[str]) -> None:
    """Warn, once, if in any of the `modes` the data's bins follow another time zone than the model's.

    This is no error, since the data may come from another place, and be meant in that place's time.
    """
    for mode in modes:
        model = of_model.get(mode, Timekeeping())
        data = of_data.get(mode, Timekeeping())
        is_taken_as_local = model.is_local and not data.zone
        if model.zone and model.zone != data.zone and not is_taken_as_local:
            setting = as_keyword("timezone", model.zone)
            log.warning("the data's bins follow another clock than the model's; unless that is meant, use %s", setting)
            return
