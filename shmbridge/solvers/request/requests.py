"""From keywords, a command line or a producer's request to one method's options."""

import textwrap
from collections import defaultdict
from contextlib import suppress
from typing import Any

from shmbridge.errors import InputError, spelled
from shmbridge.formats.models.families import family_of
from shmbridge.solvers.core.penalties.setting import by_number
from shmbridge.solvers.core.task.options import AUTO, Options
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import Check, Setting, Settings, choice, only
from shmbridge.solvers.request.refusals import check_guess, check_missing
from shmbridge.solvers.request.table import METHODS
from shmbridge.tensor import Fitted, Labels, Missing, Shape
from shmbridge.tensor.losses import GAUSSIAN, Loss, loss_named, spellings
from shmbridge.tensor.models.alignment import PREPARATIONS, preparation_behind

_LOSS = Check(str, "a name or a Loss", lambda v: v if isinstance(v, Loss) else loss_named(only(v, isinstance(v, str))))
_MISSING = Check(str, "", lambda value: value)  # checked against the tensor


def all_settings() -> dict[str, Setting]:
    """Those that choose a method, and then every method's own."""
    summaries = "; ".join(f"{method.name}: {method.summary}" for method in METHODS.values())
    names = *METHODS, AUTO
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
        settings |= {name: setting for name, setting in method.settings.items() if name not in settings}
    return settings


def help_for(name: str) -> str:
    """What the setting means to each method that takes it, with its defaults."""
    meanings: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for method in METHODS.values():
        if setting := method.settings.get(name):
            meanings[setting.help][getattr(method.options, name)].append(method.name)
    sentences = []
    for meaning, defaults in meanings.items():
        takers = [taker for some in defaults.values() for taker in some]
        shown = [f"{value}" + f" ({', '.join(some)})" * (some != takers) for value, some in defaults.items()]
        sentences += [f"{', '.join(takers)}:"] * (len(takers) < len(METHODS)) + [meaning]
        sentences += [f"Default: {', '.join(shown)}."] * any(v is not None and v is not False for v in defaults)
    return " ".join(sentences).strip() or all_settings()[name].help


def settings_in_words() -> str:
    """For a docstring."""
    return "\n".join(
        f"{name}: {setting.metavar or 'bool'}\n{textwrap.indent(textwrap.fill(help_for(name), 96), '    ')}"
        for name, setting in all_settings().items()
    )


def checked_settings(settings: Settings) -> dict[str, Any]:
    """Each setting on its own, converted to its type. None means not set."""
    known = all_settings()
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"unknown setting {unknown[0]!r:.80}; the settings are {', '.join(known)}")
    return {name: known[name].check(name, value) for name, value in settings.items() if value is not None}


def method_for(values: Settings) -> Method:
    """The one that checked settings ask for, or else the best for their loss."""
    if values.get("method", AUTO) != AUTO:
        return METHODS[values["method"]]
    if chosen := [method for method in METHODS.values() if method.chosen_by in values]:
        return chosen[0]
    able = _takers("loss", loss := values.get("loss", GAUSSIAN))
    return able[0] if loss.name == GAUSSIAN.name else min(able, key=lambda method: len(_refused(method, values)))


def model_grows(settings: Settings) -> bool:
    """Return whether `settings` ask for a model that can outgrow the tensor's shape. They need not be checked."""
    return any(method.grows and method.chosen_by in settings for method in METHODS.values())


def options_for(values: Settings) -> Options:
    """From checked settings."""
    method = method_for(values)
    if refused := _refused(method, values):
        raise InputError(_refusal(method, refused[0], values[refused[0]]))
    check_missing(method, values.get("missing"))
    own = {name: value for name, value in values.items() if name not in ("method", *method.implied)}
    is_named = values.get("method", AUTO) != AUTO
    options: Options = method.options.of(**{"method": method, "is_named": is_named, "loss": method.default_loss} | own)
    return options


def as_request(values: Settings) -> dict[str, Any]:
    """Checked settings, as the plain data that a producer can send."""
    options, request = options_for(values), dict(values)
    if isinstance(values.get("rank"), dict):
        request["rank"] = options.plain_rank
    if "loss" in values:
        if not options.loss.built_in:
            raise InputError("a request is data and cannot carry your own loss; give it to decompose in the consumer")
        request["loss"] = options.loss.name
    if isinstance(options.missing, Missing):
        request["missing"] = options.missing.name
    return request


def settings_of_guess(guess: Fitted, shape: Shape | None, values: Settings) -> dict[str, Any]:
    """What it adds to the checked settings: its rank, and the method for its family."""
    if shape is not None:
        guess.check_shape(shape, "the initial guess")
    family, method = family_of(guess).name, method_for(values)
    takers = [each for each in METHODS.values() if each.takes_guess and each.family == family]
    named = {"method": takers[0].name} if takers and method.family != family and "method" not in values else {}
    check_guess(method := method_for({**values, **named}), family)
    rank = method.options.rank_beside_guess(guess, values)
    return named | ({"rank": rank} if rank else {})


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
            with suppress(InputError):  # a user's own loss cannot be had from its name
                kept |= checked_settings({name: earlier.get(name)})
    return kept


def modes_by_number(values: Settings, labels: Labels) -> dict[str, Any]:
    """The checked settings that name modes, with the numbers of those."""
    numbered = {name: labels.mode_meant(values[name]) for name in ("center", "scale") if name in values}
    constraints, nonneg, centred = values.get("constraints") or {}, values.get("nonneg", False), numbered.get("center")
    is_by_mode = constraints or (nonneg and centred is not None)
    return numbered | (by_number(constraints, nonneg, centred, labels) if is_by_mode else {})


def can_start_from(guess: Fitted, values: Settings) -> bool:
    try:
        added = settings_of_guess(guess, None, values)
    except InputError:
        return False
    return "method" not in added or not _refused(method_for(added), values)


def _takers(name: str, value: Any) -> list[Method]:
    """A method that has to be asked for counts only if no other takes the setting."""
    takers = [method for method in METHODS.values() if method.understands(name, value)]
    return [method for method in takers if not method.chosen_by] or takers


def _refused(method: Method, values: Settings) -> list[str]:
    return sorted(name for name, value in values.items() if name != "method" and not method.understands(name, value))


def _refusal(method: Method, name: str, value: Any) -> str:
    better = f"needs the method {' or '.join(taker.name for taker in _takers(name, value))}"
    if name == "loss":
        return f"the method {method.name} fits only the {' or '.join(method.losses or ())} loss; {value.name} {better}"
    if name in method.settings:
        return f"the method {method.name} needs at least one {method.unit}"
    return f"{spelled(name)} does not apply to the method {method.name}; it {better}"
