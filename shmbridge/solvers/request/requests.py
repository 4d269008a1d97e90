"""Turn settings into one method's options. They come from keywords, a command line or a producer's request.

Throughout, `settings` are as the user gave them, and `values` are settings that `checked_settings` has returned.
"""

from typing import Any

from shmbridge.errors import InputError, as_keyword
from shmbridge.formats.missing.setting import says_unlisted
from shmbridge.solvers.core.penalties.setting import by_number
from shmbridge.solvers.core.task.options import AUTO, Options
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import Check, Setting, Settings, choice, only
from shmbridge.solvers.request.refusals import check_missing
from shmbridge.solvers.request.table import METHODS
from shmbridge.tensor import Labels, Missing
from shmbridge.tensor.losses import GAUSSIAN, Loss, loss_named, spellings
from shmbridge.tensor.models.alignment import PREPARATIONS


def _as_loss(value: Any) -> Loss:
    if isinstance(value, Loss):
        return value
    return loss_named(only(value, isinstance(value, str)))


_LOSS = Check(str, "a name or a Loss", _as_loss)
_MISSING = Check(str, "", lambda value: value)  # It can be checked only against the tensor.


def all_settings() -> dict[str, Setting]:
    """Return every setting by name: first `method`, `loss` and `missing`, and then those that the methods declare."""
    summaries = "; ".join(f"{method.name}: {method.summary}" for method in METHODS.values())
    names = [*METHODS, AUTO]
    settings = {
        "method": Setting(
            choice(*names), "|".join(names), f"{summaries}. Default: {AUTO}, the best answer for `loss`."
        ),
        "loss": Setting(_LOSS, "NAME", f"One of {spellings()}."),
        "missing": Setting(
            _MISSING, "unlisted|nan|FILE|none", "Unknown cells: those not listed, those with NaN, or those in a file."
        ),
    }
    for method in METHODS.values():
        for name, setting in method.settings.items():
            settings.setdefault(name, setting)
    return settings


def checked_settings(settings: Settings) -> dict[str, Any]:
    """Check each setting alone, and convert it to its type. One whose value is None is left out, as not set."""
    known = all_settings()
    for name in settings:
        if name not in known:
            raise InputError(f"unknown setting {name!r:.80}; the settings are {', '.join(known)}")
    return {name: known[name].check(name, value) for name, value in settings.items() if value is not None}


def method_for(values: Settings) -> Method:
    """Return the method that `values` ask for, by name or by a setting of its own, or else the best for the loss."""
    if _names_method(values):
        return METHODS[values["method"]]
    for method in METHODS.values():
        if method.chosen_by in values:
            return method
    return _by_preference(values)[0]


def second_choice(values: Settings) -> Options | None:
    """Return the options of the next best method that takes all of these `values`, if they leave the method open."""
    others = _by_preference(values)
    if _names_method(values) or method_for(values) is not others[0]:
        return None
    return next((_options_of(method, values) for method in others[1:] if not refusal_count(method, values)), None)


def takes_only_listed(settings: Settings) -> bool:
    """Tell whether a fit with these `settings` takes the cells that a sparse tensor does not list as unknown."""
    values = checked_settings(settings)
    return says_unlisted(values.get("missing")) or values.get("loss", GAUSSIAN).needs_listed_cells


def model_grows(settings: Settings) -> bool:
    """Return whether `settings` ask for a model that can outgrow the tensor's shape."""
    return any(method.grows and method.chosen_by in settings for method in METHODS.values())


def options_for(values: Settings) -> Options:
    """Return the options of the method for `values`. This refuses settings that do not go with it, or each other."""
    return _options_of(method_for(values), values)


def _options_of(method: Method, values: Settings) -> Options:
    refused = refused_settings(method, values)
    if refused:
        raise InputError(_why_refused(method, refused[0], values))
    check_missing(method, values.get("missing"))
    fields = {name: value for name, value in values.items() if name != "method" and name not in method.implied}
    fields = {name: value for name, value in fields.items() if method.understands(name, value)}  # or it is no penalty
    fields.setdefault("loss", method.default_loss)
    options: Options = method.options.of(method=method, is_named=_names_method(values), **fields)
    return options


def as_request(values: Settings) -> dict[str, Any]:
    """Check that `values` go together, and return them as the plain data that a producer can send."""
    options = options_for(values)
    request = dict(values)
    if isinstance(values.get("rank"), dict):
        request["rank"] = options.plain_rank
    if "loss" in values:
        if not options.loss.built_in:
            raise InputError("a request is data and cannot carry your own loss; give it to decompose in the consumer")
        request["loss"] = options.loss.name
    if isinstance(options.missing, Missing):
        request["missing"] = options.missing.name
    return request


def modes_by_number(values: Settings, labels: Labels) -> dict[str, Any]:
    """Return those of `values` that refer to modes, with each mode's number in place of its name."""
    numbered: dict[str, Any] = {name: labels.mode_meant(values[name]) for name in PREPARATIONS if name in values}
    constraints = values.get("constraints") or {}
    nonneg = values.get("nonneg", False)
    centred_mode = numbered.get("center")
    if constraints or (nonneg and centred_mode is not None):  # With centring, `nonneg` holds only for the other modes.
        numbered |= by_number(constraints, nonneg, centred_mode, labels)
    return numbered


def refused_settings(method: Method, values: Settings) -> list[str]:
    """Return the sorted names of the `values` that `method` does not take."""
    asked = {name: value for name, value in values.items() if name != "method" and not _is_no_penalty(name, value)}
    return sorted(name for name, value in asked.items() if not method.understands(name, value))


def refusal_count(method: Method, values: Settings) -> int:
    """Return how many of the `values` the `method` does not take. A GPU that it cannot use counts as one."""
    return len(refused_settings(method, values)) + (values.get("device") == "gpu" and not method.gpu_tensors)


def _is_no_penalty(name: str, value: Any) -> bool:
    """Say whether this setting is a ridge of 0 or no constraint at all, which asks nothing of any method."""
    return name in ("ridge", "constraints") and not value


def _names_method(values: Settings) -> bool:
    return bool(values.get("method", AUTO) != AUTO)


def _by_preference(values: Settings) -> list[Method]:
    """Return the methods for the loss, those first that refuse the fewest of the `values`."""
    loss = values.get("loss", GAUSSIAN)
    candidates = _methods_that_take("loss", loss)
    if loss.is_least_squares:
        return candidates[:1]
    return sorted(candidates, key=lambda method: refusal_count(method, values))


def _methods_that_take(name: str, value: Any) -> list[Method]:
    """Return the methods that take this setting. One that a setting must ask for counts only if there is no other."""
    methods = [method for method in METHODS.values() if method.understands(name, value)]
    return [method for method in methods if not method.chosen_by] or methods


def _why_refused(method: Method, name: str, values: Settings) -> str:
    """Return the message for the setting `name` of the `values`, which `method` does not take."""
    value = values[name]
    takers = _methods_that_take(name, value)
    others = " or ".join(other.name for other in takers)
    if name == "loss":
        losses = " or ".join(method.losses or ())
        return f"the method {method.name} fits only the {losses} loss; {value.name} needs the method {others}"
    if name in method.settings:  # Of its own settings, a method refuses only too low a `max_iters`.
        return f"the method {method.name} needs at least one {method.unit}"
    loss = values.get("loss", GAUSSIAN)
    if not (_names_method(values) or method.chosen_by or loss.is_least_squares):  # The user knows of no method.
        for_loss = [other for other in takers if other.understands("loss", loss)]
        if not for_loss:
            return f"{as_keyword(name)} applies only to least squares, and the loss is {loss.name}"
        rival = refused_settings(for_loss[0], values)[0]
        return f"{as_keyword(name)} does not go with {as_keyword(rival)} under the {loss.name} loss"
    return f"{as_keyword(name)} does not apply to the method {method.name}; it needs the method {others}"
