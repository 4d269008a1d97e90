"""New settings on top of earlier ones: a consumer's over a request, or a round's over the last round's."""

import logging
from typing import Any

from shmbridge.errors import spelled
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.requests import checked_settings, method_for

log = logging.getLogger(__name__)


def overridden(request: Settings, chosen: Settings) -> dict[str, Any]:
    """`request`, checked, with the checked settings `chosen` on top. Another method keeps all that it understands."""
    kept = checked_settings({name: value for name, value in request.items() if name not in chosen})
    if "method" in chosen or "loss" in chosen:
        kept = _surviving(kept, chosen, method_for(checked_settings(request)))
    rivals = method_for({**kept, **chosen}).rivals
    if any(name in chosen for name in rivals):
        kept = {name: value for name, value in kept.items() if name not in rivals}
    return {**kept, **chosen}


def name_dropped(request: Settings, values: Settings) -> None:
    """Warn of what `overridden` left out of `request`."""
    if dropped := [name for name, value in request.items() if value is not None and name not in values]:
        listed = ", ".join(spelled(name, request[name]) for name in dropped)
        log.warning("dropped %s, to fit by %s as now asked", listed, method_for(values).name)


def _surviving(kept: dict[str, Any], chosen: Settings, old: Method) -> dict[str, Any]:
    if not old.default_loss.is_least_squares:
        kept.setdefault("loss", old.default_loss)  # the method implied it
    if "method" in kept and not all(old.understands(*setting) for setting in chosen.items()):
        del kept["method"]
    new = method_for({**kept, **chosen})

    def survives(name: str, value: Any) -> bool:
        meanings = {method.settings[name] for method in (old, new) if name in method.settings}
        means_the_same = len(meanings) < 2 or all(meaning.carries(value) for meaning in meanings)
        return name == "method" or (means_the_same and new.understands(name, value))

    return {name: value for name, value in kept.items() if survives(name, value)}
