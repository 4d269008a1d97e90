"""A toy method: the sum of each slice, in one pass."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import ZERO_OR_MORE, Setting
from shmbridge.solvers.core.task.solver import Solver
from shmbridge.solvers.request.table import METHODS
from toys.family import MarginsModel


@dataclass(frozen=True)
class SumsOptions(Options):
    padding: Annotated[float, Setting(ZERO_OR_MORE, "X", "Add X to the sum of each slice.")] = 0.5


class Sums(Solver):
    def __init__(self, task):
        self._tensor, self._padding = task.tensor, task.options.padding

    def iterations(self):
        team, runs = self._tensor.team, self._tensor.runs()
        sums = [np.zeros(length) for length in self._tensor.shape]
        for run in runs:
            for of_mode, indices in zip(sums, run.coords - run.base, strict=True):
                np.add.at(of_mode, indices, run.values)
        sums = [team.sum(of_mode) for of_mode in sums]
        shares = [(of_mode + self._padding) / (of_mode + self._padding).sum() for of_mode in sums]
        self._model = model = MarginsModel([sums[0].sum()], shares)
        own = [[run.values @ run.values, run.values @ model.values_at(run.coords - run.base)] for run in runs]
        squares, inner = team.sum(np.sum([[0.0, 0.0], *own], axis=0))
        model_squares = model.mass[0] ** 2 * math.prod(some @ some for some in shares)
        self.figures = {"fit": 1 - math.sqrt(max(squares - 2 * inner + model_squares, 0) / squares)}
        yield self.figures

    def model(self):
        return self._model


METHODS["sums"] = Method("sums", "each slice's share of the total", SumsOptions, "toys.method:Sums", unit=None)
