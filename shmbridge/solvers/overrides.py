"""New settings on top of earlier ones: a consumer's over a request, or a round's over the last round's."""

import logging
from typing import Any

from shmbridge.solvers.options import method_for, understands
from shmbridge.solvers.settings import Settings, checked_settings, spelled

log = logging.getLogger(__name__)


def overridden(request: Settings, overrides: Settings) -> dict[str, Any]:
    """`request` with `overrides` on top. Another method keeps every setting that it understands."""
    chosen = {name: value for name, value in overrides.items() if value is not None}
    kept = {name: value for name, value in request.items() if value is not None and name not in chosen}
    if request.get("method") == "apr" and "method" in chosen:
        kept.setdefault("loss", "poisson")  # the method implied it
    if "method" in chosen or "loss" in chosen:
        kept = _surviving(kept, checked_settings(chosen), method_for(checked_settings(request)))
    if (kept | chosen).get("method") == "ht":  # of ranks and a tolerance, the later one counts
        for name, rival in ("rank", "tol"), ("tol", "rank"):
            if rival in chosen:
                kept.pop(name, None)
    return kept | chosen


def name_dropped(request: Settings, settings: Settings) -> None:
    """Warn of what `overridden` left out of `request`."""
    if dropped := [name for name, value in request.items() if value is not None and name not in settings]:
        listed = ", ".join(f"{spelled(name)} {request[name]}" for name in dropped)
        log.warning("dropped %s, to fit by %s as now asked", listed, method_for(checked_settings(settings)))


def _surviving(kept: Settings, chosen: Settings, old_method: str) -> dict[str, Any]:
    values = checked_settings(kept)
    if "method" in values and not all(understands(values["method"], *setting) for setting in chosen.items()):
        del values["method"]
    method = method_for(values | dict(chosen))

    def survives(name: str, value: Any) -> bool:
        if (old_method == "ht") != (method == "ht") and (name == "tol" or isinstance(value, list | dict)):
            return False  # for ht, tol is an error to meet, and several ranks are the nodes'
        return name == "method" or understands(method, name, value)

    return {name: kept[name] for name, value in values.items() if survives(name, value)}
