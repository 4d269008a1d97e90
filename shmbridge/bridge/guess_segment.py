"""Write and read the segment that holds a producer's guess.

Protocol 1 lays out every guess like a CP model, so that a peer needs only one reader. Of a Tucker guess it stores the
factors, padded to one width, since HOOI needs no core to start. Only this module knows of that layout.
"""

import math
from typing import Any

import numpy as np

from shmbridge.bridge.tables import read_model, write_model
from shmbridge.errors import InputError
from shmbridge.limits import require_room
from shmbridge.tensor import Fitted, Model, TuckerModel
from shmbridge.tensor.models.cp import CP


def write_guess(name: str, guess: Fitted) -> None:
    """Create the segment `name` with a CP or a Tucker `guess`."""
    write_model(name, _padded(guess) if isinstance(guess, TuckerModel) else guess)


def read_guess(name: str) -> Fitted:
    """Return the guess in the segment `name`, as a model of its own family."""
    guess = read_model(name)
    if not isinstance(guess, Model):
        raise InputError("the producer's guess must be a CP model")
    return guess if guess.report.get("stands_for", CP) == CP else _unpadded(guess)


def _padded(guess: TuckerModel) -> Model:
    width = max(guess.ranks)
    factors = [np.pad(factor, ((0, 0), (0, width - factor.shape[1]))) for factor in guess.factors]
    report = {"stands_for": "Tucker", "ranks": list(guess.ranks), "settings": guess.report.get("settings", {})}
    return Model(np.ones(width), factors, report=report)


def _unpadded(padded: Model) -> TuckerModel:
    """Return the Tucker guess that has the `padded` factors, and a core of zeros."""
    report = padded.report
    if report["stands_for"] != "Tucker":
        raise InputError(f"expected the producer's guess to stand for Tucker, found {report['stands_for']!r:.40}")
    ranks: Any = report.get("ranks")
    if type(ranks) is int:
        ranks = [ranks] * len(padded.shape)
    has_one_for_each_mode = isinstance(ranks, list) and len(ranks) == len(padded.shape)
    if not (has_one_for_each_mode and all(type(rank) is int and 1 <= rank <= padded.rank for rank in ranks)):
        raise InputError(
            f"expected the producer's guess to have a rank from 1 to {padded.rank} for each mode, found {ranks!r:.80}"
        )
    require_room(8 * math.prod(ranks), "the core of the producer's guess")
    factors = [factor[:, :rank] for factor, rank in zip(padded.factors, ranks, strict=True)]
    return TuckerModel(np.zeros(ranks), factors, report={"settings": report.get("settings")})
