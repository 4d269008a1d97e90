"""Put new settings on top of earlier ones: a consumer's over its producer's, or a round's over the last round's."""

import logging
from typing import Any

from shmbridge.errors import as_keyword
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.requests import checked_settings, method_for, refusal_count

log = logging.getLogger(__name__)


def overridden(earlier: Settings, chosen: Settings) -> dict[str, Any]:
    """Return the `earlier` settings, checked, with the checked settings `chosen` on top.

    If `chosen` leads to another method, the earlier settings that it does not take are dropped.
    """
    kept = checked_settings({name: value for name, value in earlier.items() if name not in chosen})
    if "method" in chosen or "loss" in chosen:
        old_method = method_for(checked_settings(earlier))
        kept = _carried_over(kept, chosen, old_method)
    rivals = method_for({**kept, **chosen}).rivals
    if any(name in chosen for name in rivals):
        kept = {name: value for name, value in kept.items() if name not in rivals}
    return {**kept, **chosen}


def warn_of_dropped(earlier: Settings, values: Settings) -> None:
    """Warn of the `earlier` settings that `overridden` has left out of its result, `values`."""
    dropped = [as_keyword(name, value) for name, value in earlier.items() if value is not None and name not in values]
    if dropped:
        log.warning("dropped %s, to fit by %s as now asked", ", ".join(dropped), method_for(values).name)


def _carried_over(earlier: Settings, chosen: Settings, old: Method) -> dict[str, Any]:
    """Return those of the `earlier` settings, which were for the method `old`, that still hold beside `chosen`."""
    kept = dict(earlier)
    if not old.default_loss.is_least_squares:
        kept.setdefault("loss", old.default_loss)  # The old method implied it.
    if not all(old.understands(name, value) for name, value in chosen.items()):
        kept.pop("method", None)
    new = method_for({**kept, **chosen})
    if refusal_count(new, chosen):  # The earlier settings must not lead to a method that refuses the chosen ones.
        new = method_for({name: kept[name] for name in ("method", "loss") if name in kept} | dict(chosen))

    def still_holds(name: str, value: Any) -> bool:
        if name == "method":
            return True
        declarations = {method.settings[name] for method in (old, new) if name in method.settings}
        means_the_same = len(declarations) < 2 or all(setting.carries(value) for setting in declarations)
        return means_the_same and new.understands(name, value)

    return {name: value for name, value in kept.items() if still_holds(name, value)}
