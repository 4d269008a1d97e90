"""How a setting is declared: what it may be, and the words that say so in the help and in a refusal."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError, spelled

Settings = Mapping[str, Any]


class Check(NamedTuple):
    kind: type  # as the command line reads it
    expected: str
    convert: Callable[[Any], Any]

    def __call__(self, name: str, value: Any) -> Any:
        return self.check(spelled(name), value)

    def check(self, name: str, value: Any) -> Any:
        """Of an argument that is no setting."""
        try:
            return self.convert(value)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError, SyntaxError):
            raise InputError(f"{name} must be {self.expected}, found {value!r:.80}") from None


class Setting(NamedTuple):
    """Annotates a field of a method's options. Methods that share a setting's name share its check."""

    check: Check
    metavar: str
    help: str
    carries: Callable[[Any], bool] = lambda _: True  # whether this value means the same to another method


def only(value: Any, acceptable: bool) -> Any:
    if not acceptable:
        raise ValueError
    return value


def whole_number(lowest: int, highest: int) -> Check:
    return Check(
        int,
        f"a whole number from {lowest} to {highest:,}",
        lambda value: only(operator.index(value), type(value) is not bool and lowest <= value <= highest),
    )


def choice(*names: str) -> Check:
    return Check(str, " or ".join(names), lambda value: only(str(value), value in names))


def _ranks(value: Any) -> Any:
    """One; several, from a list or from text such as ``2,4,8``; or one for each node's modes."""
    checked = whole_number(1, 100_000).convert
    if isinstance(value, Mapping):
        return {tuple(map(operator.index, np.atleast_1d(node))): checked(rank) for node, rank in value.items()}
    listed = map(int, value.split(",")) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    ranks = list(map(checked, islice(listed, 101)))
    return only(ranks, 1 < len(ranks) <= 100) if len(ranks) != 1 else ranks[0]


def _size(value: Any) -> int:
    """Bytes, with binary units as ``ls -h`` and Slurm have them."""
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) ?(?:([kmgt])i?)?b?", str(value).lower())):
        raise ValueError
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


RANKS = Check(str, "a whole number from 1 to 100,000, or a list of up to 100 such as 2,4,8", _ranks)
MODE = Check(str, "a mode's name, or its number from 0", lambda v: v if isinstance(v, str) else operator.index(v))
SIZE = Check(str, "a size such as 500M or 4G", _size)
FLAG = Check(bool, "true or false", lambda value: only(bool(value), value in (True, False)))
FLOAT_TYPE = Check(str, "float32 or float64", lambda value: only(np.dtype(value).name, np.dtype(value).char in "fd"))
# Numbers go through float() because YAML 1.1 reads 1e-8 as text.
ZERO_OR_MORE = Check(float, "0 or more", lambda value: only(float(value), 0 <= float(value) < math.inf))
ABOVE_ZERO = Check(float, "above 0", lambda value: only(float(value), 0 < float(value) < math.inf))
