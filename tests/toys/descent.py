"""A toy CP method on the shared workspace: steps along the gradient, for least squares or Poisson."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from shmbridge.solvers.core.task.options import CpOptions
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import ABOVE_ZERO, Setting
from shmbridge.solvers.core.task.solver import Solver
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr import starts
from shmbridge.solvers.request.table import METHODS


@dataclass(frozen=True)
class DescentOptions(CpOptions):
    step: Annotated[float, Setting(ABOVE_ZERO, "X", "The first step.")] = 1.0


class Descent(Solver):
    """It descends in the logarithms of the factors, so that they stay positive."""

    def __init__(self, task):
        self._options, self._work = task.options, Workspace(task)
        weights = starts.plain(task, self._work).weights ** (1 / len(task.tensor.shape))
        self._work.set_rows([rows * weights for rows in self._work.rows()])

    def iterations(self):
        work, step, here = self._work, self._options.step, self._work.visit(self._work.rows())
        while True:
            while True:
                pairs = zip(here.rows, here.gradient, strict=True)
                if (there := work.visit([a * np.exp(-np.tanh(step * a * g)) for a, g in pairs])).value <= here.value:
                    break
                step /= 2
            here, value, step = there, there.value, 2 * step
            if self._options.loss.is_least_squares:
                self.figures = {"fit": 1 - math.sqrt(value / work.data.sum_of_squares)}
            else:
                self.figures = {"loss": work.poisson_loss(value)}
            yield self.figures

    def model(self):
        return self._work.model()


METHODS["descent"] = Method(
    "descent",
    "CP by its gradient",
    DescentOptions,
    "toys.descent:Descent",
    losses=("gaussian", "poisson"),
    takes_guess=True,
)
