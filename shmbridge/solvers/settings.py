"""What each setting may be, whatever the method, and the words that say so when it is not."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.losses import Loss, loss_named

SAMPLERS = ("weighted", "stratified", "semi-stratified")

Settings = Mapping[str, Any]


def checked_settings(settings: Settings) -> dict[str, Any]:
    """Each setting on its own, converted to its type. None means not set."""
    values = {}
    for name, value in settings.items():
        if name not in _CHECKS:
            raise InputError(f"unknown setting {name!r:.80}; the settings are {', '.join(_CHECKS)}")
        if value is not None:
            expected, convert = _CHECKS[name]
            try:
                values[name] = convert(value)
            except InputError:
                raise
            except (TypeError, ValueError, OverflowError, SyntaxError):
                raise InputError(f"{spelled(name)} must be {expected}, found {value!r:.80}") from None
    return values


def spelled(name: str) -> str:
    return f"{name} (--{name.replace('_', '-')})"


Check = tuple[str, Callable[[Any], Any]]


def _only(value: Any, acceptable: bool) -> Any:
    if not acceptable:
        raise ValueError
    return value


def _integer(lowest: int, highest: int) -> Check:
    return (
        f"a whole number from {lowest} to {highest:,}",
        lambda value: _only(operator.index(value), type(value) is not bool and lowest <= value <= highest),
    )


def _ranks(value: Any) -> Any:
    """One; several, from a list or from text such as ``2,4,8``; or one for each node's modes."""
    checked = _integer(1, 100_000)[1]
    if isinstance(value, Mapping):
        return {tuple(map(operator.index, np.atleast_1d(node))): checked(rank) for node, rank in value.items()}
    listed = map(int, value.split(",")) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    ranks = list(map(checked, islice(listed, 101)))
    return _only(ranks, 1 < len(ranks) <= 100) if len(ranks) != 1 else ranks[0]


def _size(value: Any) -> int:
    """Bytes, with binary units as ``ls -h`` and Slurm have them."""
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) ?(?:([kmgt])i?)?b?", str(value).lower())):
        raise ValueError
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _choice(*names: str) -> Check:
    return " or ".join(names), lambda value: _only(str(value), value in names)


# Numbers go through float() because YAML 1.1 reads 1e-8 as text.
_ZERO_OR_MORE: Check = "0 or more", lambda value: _only(float(value), 0 <= float(value) < math.inf)
_CHECKS: dict[str, Check] = {
    "method": _choice("als", "apr", "gcp", "ht"),
    "rank": ("a whole number from 1 to 100,000, or a list of up to 100 such as 2,4,8", _ranks),
    "seed": _integer(0, 2**63 - 1),
    "max_iters": _integer(0, 2**63 - 1),
    "tol": _ZERO_OR_MORE,
    "threads": _integer(1, 4096),
    "device": _choice("cpu", "gpu"),
    "dtype": ("float32 or float64", lambda value: _only(np.dtype(value).name, np.dtype(value).char in "fd")),
    "memory": ("a size such as 500M or 4G", _size),
    "loss": ("a name or a Loss", lambda v: v if isinstance(v, Loss) else loss_named(_only(v, isinstance(v, str)))),
    "starts": _integer(1, 1000),
    "missing": ("", lambda value: value),  # checked against the tensor
    "ridge": _ZERO_OR_MORE,
    "nonneg": ("true or false", lambda value: _only(bool(value), value in (True, False))),
    "sampler": _choice(*SAMPLERS),
    "samples": _integer(1, 2**31 - 1),
    "epoch_iters": _integer(1, 2**31 - 1),
    "rate": ("above 0", lambda value: _only(float(value), 0 < float(value) < math.inf)),
}
