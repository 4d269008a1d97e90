"""A guess travels as a CP model. One of another family is only its factors, padded with zeros to one rank."""

from collections.abc import Sequence

import numpy as np

from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Matrix

CP = "CP"


def stand_in(family: str, factors: Sequence[Matrix], labels: Labels | None) -> Model:
    width = max(factor.shape[1] for factor in factors)
    padded = [np.pad(factor, ((0, 0), (0, width - factor.shape[1]))) for factor in factors]
    ranks = [max(int(np.count_nonzero(factor.any(axis=0))), 1) for factor in factors]
    return Model(np.ones(width), padded, report={"stands_for": family, "ranks": ranks}, labels=labels)


def family_behind(guess: Model) -> str:
    return str(guess.report.get("stands_for", CP))


def ranks_behind(guess: Model) -> object:
    """Unchecked, since they may come from a producer."""
    return guess.rank if family_behind(guess) == CP else guess.report.get("ranks")
