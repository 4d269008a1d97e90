"""This module says how a setting is declared: which values it takes, and the words for the help and for a refusal."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError, as_keyword

Settings = Mapping[str, Any]  # values by the names of their settings

# These are far above any use, and only keep absurd values from the solvers.
HIGHEST_RANK = 100_000
MOST_RANKS = 100  # in one list


class Check(NamedTuple):
    """A Check converts a value to its type, and refuses one that is not acceptable."""

    kind: type  # as the command line reads the value
    expected: str  # completes the message "... must be"
    convert: Callable[[Any], Any]  # raises ValueError or the like for a bad value

    def __call__(self, name: str, value: Any) -> Any:
        """Return the converted `value` of the setting `name`."""
        return self.check(as_keyword(name), value)

    def check(self, name: str, value: Any) -> Any:
        """Return the converted `value` of any argument. A refusal shows `name` just as it is given."""
        try:
            return self.convert(value)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError, SyntaxError):
            raise InputError(f"{name} must be {self.expected}, found {value!r:.80}") from None


class Setting(NamedTuple):
    """A Setting annotates a field of a method's options. Methods that share a setting's name must share its check."""

    check: Check
    metavar: str  # stands for the value in the help, and is empty for a flag
    help: str
    carries: Callable[[Any], bool] = lambda _: True  # whether a value means the same to another method


def only(value: Any, acceptable: bool) -> Any:
    """Return `value` if it is `acceptable`. Otherwise raise the ValueError that a `Check` turns into its message."""
    if not acceptable:
        raise ValueError
    return value


def whole_number(lowest: int, highest: int) -> Check:
    """Return the check for an integer from `lowest` to `highest`, both included."""

    def convert(value: Any) -> Any:
        number = operator.index(value)
        return only(number, type(value) is not bool and lowest <= number <= highest)

    return Check(int, f"a whole number from {lowest} to {highest:,}", convert)


def choice(*names: str) -> Check:
    """Return the check for one of these `names`."""
    return Check(str, " or ".join(names), lambda value: only(str(value), value in names))


def _as_ranks(value: Any) -> Any:
    """Convert to one rank, to a list of several, or to a dict with a rank for each node of a tree of modes.

    A list may also be given as text, such as ``2,4,8``. A node is given by its mode, or by several.
    """
    as_rank = whole_number(1, HIGHEST_RANK).convert
    if isinstance(value, Mapping):
        return {_as_node(node): as_rank(rank) for node, rank in value.items()}
    if isinstance(value, str):
        listed: Iterable[Any] = map(int, value.split(","))
    elif isinstance(value, Iterable):
        listed = value
    else:
        return as_rank(value)
    ranks = [as_rank(rank) for rank in islice(listed, MOST_RANKS + 1)]  # The iterable may have no end.
    if len(ranks) == 1:
        return ranks[0]
    return only(ranks, 1 < len(ranks) <= MOST_RANKS)


def _as_node(modes: Any) -> tuple[int, ...]:
    return tuple(operator.index(mode) for mode in np.atleast_1d(modes))


def _as_mode(value: Any) -> int | str:
    return value if isinstance(value, str) else operator.index(value)


def _as_bytes(value: Any) -> int:
    """Convert a size such as 500M or 4GiB. The units are powers of 1024, as ``ls -h`` and Slurm have them."""
    match = re.fullmatch(r"(?P<number>\d+\.?\d*(?:e\+?\d+)?) ?(?:(?P<unit>[kmgt])i?)?b?", str(value).lower())
    if not match:
        raise ValueError
    power = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}[match["unit"]]
    return int(float(match["number"]) * 1024**power)


def _as_float_type(value: Any) -> Any:
    dtype = np.dtype(value)
    return only(dtype.name, dtype.char in "fd")


RANKS = Check(
    str, f"a whole number from 1 to {HIGHEST_RANK:,}, or a list of up to {MOST_RANKS} such as 2,4,8", _as_ranks
)
MODE = Check(str, "a mode's name, or its number from 0", _as_mode)
SIZE = Check(str, "a size such as 500M or 4G", _as_bytes)
FLAG = Check(bool, "true or false", lambda value: only(bool(value), value in (True, False)))
FLOAT_TYPE = Check(str, "float32 or float64", _as_float_type)
# Numbers go through float() because YAML 1.1 reads 1e-8 as text.
ZERO_OR_MORE = Check(float, "0 or more", lambda value: only(float(value), 0 <= float(value) < math.inf))
ABOVE_ZERO = Check(float, "above 0", lambda value: only(float(value), 0 < float(value) < math.inf))
