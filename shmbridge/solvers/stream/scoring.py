"""A step's score: the deviance that a model leaves in it, over what its own mean would leave."""

import math

import numpy as np

from shmbridge.solvers.gcp import deviance
from shmbridge.solvers.selection.scores import as_score
from shmbridge.solvers.stream.folding import Folding
from shmbridge.solvers.stream.pieces import Listed
from shmbridge.solvers.stream.step import Totals

FEW_VALUES = 256  # whose least loss is kept, since finding one can take longer than the step


class Scorer:
    def __init__(self, folding: Folding, is_least_squares: bool) -> None:
        self._folding, self._is_least_squares, self._least = folding, is_least_squares, dict[float, float]()

    def __call__(self, loss: float, step: Totals, sample: Listed | None) -> float:
        """The `loss` is as a `Folding` gives it."""
        mean = step.sum / step.cells if step.cells else 0.0
        if sample:
            level = self._folding.loss.link(mean or 1e-10)
            least, of_mean = self._least_loss(sample), self._folding.loss_of(sample, np.array(level))
        elif self._is_least_squares:
            least, of_mean = -step.squares, mean * (mean * step.cells - 2 * step.sum)
        else:
            least, of_mean = step.sum - step.logs, mean * step.cells - step.sum * math.log(mean or 1)
        return float(as_score(np.array(loss - least), np.array(of_mean - least), 1e-13 * abs(least)))

    def _least_loss(self, sample: Listed) -> float:
        loss, (values, places) = self._folding.loss, np.unique(sample.values, return_inverse=True)
        if values.size > FEW_VALUES:
            return float(sample.weights @ deviance.least(loss, values)[places])
        if len(self._least) > FEW_VALUES:
            self._least.clear()
        if news := [value for value in values.tolist() if value not in self._least]:
            self._least.update(zip(news, deviance.least(loss, np.array(news)).tolist(), strict=True))
        return float(sample.weights @ np.array([self._least[value] for value in values.tolist()])[places])
