"""This module reads users' constraints: ``{"time": "nonneg+smooth:0.1"}``, or ``time=nonneg+smooth:0.1``."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shmbridge.errors import InputError
from shmbridge.solvers.core.penalties.constraints import CONSTRAINTS, Combination
from shmbridge.solvers.core.task.settings import MODE, Check, only
from shmbridge.tensor import Labels

ByMode = Mapping[Any, str]  # each mode's constraints, joined by "+"

MOST_STRENGTH = 1e12
_BETWEEN_CONSTRAINTS = re.compile(r"\+(?=\s*[a-z])")  # and not the plus of an exponent, as in 1e+3


def spellings() -> str:
    """List the constraints for a message, with a placeholder for the strength of those that take one."""
    return ", ".join(name if each.default_strength is None else f"{name}[:X]" for name, each in CONSTRAINTS.items())


def strengths_in(text: str) -> dict[str, float | None]:
    """Return the names and strengths of one mode's constraints, in the order that a `Combination` needs."""
    found: dict[str, float | None] = {}
    for word in _BETWEEN_CONSTRAINTS.split(text.lower()):
        name, _, number = word.strip().partition(":")
        if name not in CONSTRAINTS or (number and CONSTRAINTS[name].default_strength is None):
            raise InputError(f"a constraint is one of {spellings()}; found {text!r:.80}")
        if number and not 0 < float(number) <= MOST_STRENGTH:
            raise InputError(f"the strength of {name} is above 0 and up to {MOST_STRENGTH:g}, found {number:.40}")
        found[name] = float(number) if number else CONSTRAINTS[name].default_strength
    if "fixed" in found and len(found) > 1:
        raise InputError(f"a mode that is fixed takes no other constraint; found {text!r:.80}")
    names = [name for name in CONSTRAINTS if name in found]
    return {name: found[name] for name in sorted(names, key=lambda name: found[name] is None)}


def combination_in(text: str) -> Combination:
    """Return the constraints that the `text` names for one mode."""
    return Combination([(CONSTRAINTS[name], strength or 0.0) for name, strength in strengths_in(text).items()])


def is_bounded(text: str | None) -> bool:
    """Return whether one mode's constraints, if it has any, keep its entries at zero or above."""
    return combination_in(text).is_bounded if text else False


def without_penalties(constraints: ByMode) -> dict[Any, str]:
    """Return only the hard limits among each mode's constraints. A mode that has none is left out."""
    limits = {
        mode: [name for name, strength in strengths_in(text).items() if strength is None]
        for mode, text in constraints.items()
    }
    return {mode: "+".join(names) for mode, names in limits.items() if names}


def _joined(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, str]:
    """Return one text in standard form for each mode, from pairs of a mode and its text or list of texts."""
    words: dict[Any, list[str]] = {}
    for mode, given in pairs:
        words.setdefault(mode, []).extend([given] if isinstance(given, str) else given)
    return {mode: _standard_form("+".join(some)) for mode, some in words.items()}


def _standard_form(text: str) -> str:
    return "+".join(f"{name}:{strength}" if strength else name for name, strength in strengths_in(text).items())


def _checked(value: Any) -> dict[Any, str]:
    if not isinstance(value, str):
        pairs = list(dict(value).items())
    elif value == "none":
        pairs = []
    else:
        pairs = [only(item.rpartition("=")[::2], "=" in item) for item in value.split(",")]
    return _joined((MODE.convert(mode.strip() if isinstance(mode, str) else mode), given) for mode, given in pairs)


BY_MODE = Check(str, "modes with their constraints, as in {'time': 'nonneg+smooth'} or time=nonneg+smooth", _checked)


def by_number(constraints: ByMode, nonneg: bool, centred: int | None, labels: Labels) -> dict[str, Any]:
    """Return the settings `nonneg` and `constraints`, with each mode by its number.

    `nonneg` joins the constraints, unless it is all that they say. It spares a `centred` mode, whose columns add up
    to zero.
    """
    found = _joined((labels.mode_meant(mode), text) for mode, text in constraints.items())
    free = [mode for mode in range(len(labels)) if found.get(mode) != "fixed"]
    if not free:
        raise InputError("every mode is fixed, so there is nothing to fit")
    if is_bounded(found.get(centred)):
        raise InputError("a centred mode needs negative entries, so it cannot be nonneg or unimodal")
    bounded = [(mode, "nonneg") for mode in free if nonneg and mode != centred]
    found = _joined([*found.items(), *bounded])
    is_only_nonneg = list(found.values()) == ["nonneg"] * len(labels)
    return {"nonneg": is_only_nonneg, "constraints": {} if is_only_nonneg else dict(sorted(found.items()))}
