"""Constraints as users give them: ``{"time": "nonneg+smooth:0.1"}``, or ``time=nonneg+smooth:0.1`` as text."""

import re
from collections.abc import Mapping
from typing import Any

from shmbridge.errors import InputError
from shmbridge.solvers.core.penalties.definitions import CONSTRAINTS, Constraint
from shmbridge.solvers.core.task.settings import MODE, Check, only
from shmbridge.tensor import Labels

ByMode = Mapping[Any, str]

MOST_STRENGTH = 1e12
SPELLINGS = ", ".join(name + "[:X]" * (each.strength is not None) for name, each in CONSTRAINTS.items())


def strengths_in(text: str) -> dict[str, float | None]:
    """Of one mode, in the order of the table."""
    found: dict[str, float | None] = {}
    for name, _, number in (word.strip().partition(":") for word in re.split(r"\+(?=\s*[a-z])", text.lower())):
        if name not in CONSTRAINTS or (number and CONSTRAINTS[name].strength is None):
            raise InputError(f"a constraint is one of {SPELLINGS}; found {text!r:.80}")
        if number and not 0 < float(number) <= MOST_STRENGTH:
            raise InputError(f"the strength of {name} is above 0 and up to {MOST_STRENGTH:g}, found {number:.40}")
        found[name] = float(number) if number else CONSTRAINTS[name].strength
    if "fixed" in found and len(found) > 1:
        raise InputError(f"a mode that is fixed takes no other constraint; found {text!r:.80}")
    return {name: found[name] for name in CONSTRAINTS if name in found}


def definitions_in(text: str) -> list[tuple[Constraint, float]]:
    return [(CONSTRAINTS[name], strength or 0.0) for name, strength in strengths_in(text).items()]


def is_bounded(text: str | None) -> bool:
    return bool(text) and any(each.is_bounded for each, _ in definitions_in(text or ""))


def _joined(pairs: Any) -> dict[Any, str]:
    words: dict[Any, list[str]] = {}
    for mode, given in pairs:
        words.setdefault(mode, []).extend([given] if isinstance(given, str) else given)
    found = {mode: strengths_in("+".join(some)) for mode, some in words.items()}
    return {mode: "+".join(f"{n}:{s}" if s else n for n, s in each.items()) for mode, each in found.items()}


def _checked(value: Any) -> dict[Any, str]:
    if isinstance(value, str):
        pairs = [only(item.rpartition("=")[::2], "=" in item) for item in value.split(",") if value != "none"]
    else:
        pairs = list(dict(value).items())
    return _joined((MODE.convert(mode.strip() if isinstance(mode, str) else mode), given) for mode, given in pairs)


BY_MODE = Check(str, "modes with their constraints, as in {'time': 'nonneg+smooth'} or time=nonneg+smooth", _checked)


def by_number(constraints: ByMode, nonneg: bool, centred: int | None, labels: Labels) -> dict[str, Any]:
    """The settings with each mode's number. `nonneg` joins the others, unless it is all that they say.

    It spares a `centred` mode, whose columns add up to zero.
    """
    found = _joined((labels.mode_meant(mode), text) for mode, text in constraints.items())
    free = [mode for mode in range(len(labels)) if found.get(mode) != "fixed"]
    if not free:
        raise InputError("every mode is fixed, so there is nothing to fit")
    if is_bounded(found.get(centred)):
        raise InputError("a centred mode needs negative entries, so it cannot be nonneg or unimodal")
    found = _joined([*found.items(), *((mode, "nonneg") for mode in free if nonneg and mode != centred)])
    is_plain = list(found.values()) == ["nonneg"] * len(labels)
    return {"nonneg": is_plain, "constraints": {} if is_plain else dict(sorted(found.items()))}
