"""Look up the built-in losses by name."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shmbridge.errors import InputError
from shmbridge.tensor.losses import definitions
from shmbridge.tensor.losses.record import Loss

LOSSES: dict[str, Callable[..., Loss]] = {
    "gaussian": definitions.gaussian,
    "poisson": definitions.poisson,
    "zero-truncated-poisson": definitions.zero_truncated_poisson,
    "poisson-log": definitions.poisson_log,
    "bernoulli-odds": definitions.bernoulli_odds,
    "bernoulli-logit": definitions.bernoulli_logit,
    "rayleigh": definitions.rayleigh,
    "gamma": definitions.gamma,
    "huber": definitions.huber,
    "negative-binomial": definitions.negative_binomial,
    "beta": definitions.beta,
}


class BuiltInLoss(Loss):
    """A BuiltInLoss travels to other procs by its name alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return loss_named, (self.name,)


def takes_parameter(name: str) -> bool:
    return LOSSES[name].__code__.co_argcount > 0


def spellings() -> str:
    """List the losses as a user writes them, for help and errors."""
    return ", ".join(f"{name}:X" if takes_parameter(name) else name for name in LOSSES)


def loss_named(text: str) -> Loss:
    """Return a built-in loss. Its parameter follows a colon, as in ``huber:0.25``."""
    name, colon, parameter = text.lower().partition(":")
    if name not in LOSSES:
        raise InputError(f"unknown loss {text!r}; choose from {spellings()}")
    if not takes_parameter(name):
        if colon:
            raise InputError(f"the {name} loss takes no parameter, found {text!r}")
        return _as_built_in(LOSSES[name](), name)
    try:
        number = float(parameter)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"the {name} loss needs a number after a colon, as in {name}:0.5; found {text!r}")
    return _as_built_in(LOSSES[name](number), f"{name}:{number!r}".removesuffix(".0"))


def loss_in_report(name: str) -> Loss:
    """Return the loss that a report names, for its mean and its noise.

    A report cannot hold a user's own loss. That is taken to have the mean m and normal noise, as least squares does.
    """
    if name.partition(":")[0] in LOSSES:
        with suppress(InputError):
            return loss_named(name)
    return GAUSSIAN


def _as_built_in(loss: Loss, name: str) -> Loss:
    fields: dict[str, Any] = vars(loss) | {"name": name, "built_in": True}
    return BuiltInLoss(**fields)


GAUSSIAN = loss_named("gaussian")
