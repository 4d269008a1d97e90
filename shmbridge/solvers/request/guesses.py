"""This module says which settings follow from an initial guess.

Throughout, `values` are settings that `checked_settings` has returned.
"""

from contextlib import suppress
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.models.families import family_of
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.refusals import check_guess
from shmbridge.solvers.request.requests import checked_settings, method_for, refused_settings
from shmbridge.solvers.request.table import METHODS
from shmbridge.tensor import Fitted, Shape
from shmbridge.tensor.models.alignment import PREPARATIONS, preparation_behind


def settings_of_guess(guess: Fitted, shape: Shape | None, values: Settings) -> dict[str, Any]:
    """Return what `guess` adds to `values`: its rank, and a method for its family if the default one has another.

    This refuses a guess that does not suit the method, the rank, or the `shape` if one is given.
    """
    if shape is not None:
        guess.check_shape(shape, "the initial guess")
    family = family_of(guess).name
    added: dict[str, Any] = {}
    if "method" not in values and method_for(values).family != family:
        of_family = [method for method in METHODS.values() if method.takes_guess and method.family == family]
        if of_family:
            added["method"] = of_family[0].name
    method = method_for({**values, **added})
    check_guess(method, family)
    rank = method.options.rank_beside_guess(guess, values)
    if rank:
        added["rank"] = rank
    return added


def settings_kept(guess: Fitted, values: Settings) -> dict[str, Any]:
    """Return the settings that the method keeps from the fit that made `guess`, where `values` do not give them."""
    reported = guess.report.get("settings")
    if not isinstance(reported, dict):
        return {}
    preparation = preparation_behind(guess)
    earlier = reported | {name: preparation.get(name) for name in PREPARATIONS}  # only modes that the guess has
    kept: dict[str, Any] = {}
    for name in method_for(values).kept_from_guess:
        if name not in values:
            with suppress(InputError):  # A user's own loss cannot be found again by its name.
                kept |= checked_settings({name: earlier.get(name)})
    return kept


def can_start_from(guess: Fitted, values: Settings) -> bool:
    """Return whether a fit with the settings `values` can start from `guess`, whatever the tensor's shape."""
    try:
        added = settings_of_guess(guess, None, values)
    except InputError:
        return False
    if "method" not in added:
        return True
    return not refused_settings(method_for(added), values)
