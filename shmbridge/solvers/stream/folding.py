"""What it takes to fit a stream: a summary that stands in for its past, and a way to fold new steps into that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.gcp import deviance
from shmbridge.solvers.stream.batch import Batch
from shmbridge.solvers.stream.options import StreamOptions
from shmbridge.solvers.stream.pieces import Listed, Stack
from shmbridge.tensor import Matrix

LEAST_SPARE = 4  # components beyond the model's rank


class Summary(NamedTuple):
    """A model of the past, wider than the one that was asked for. Its step rows enter only through weighted sums."""

    factors: Sequence[Matrix]  # without the step's
    gram: Matrix  # of the step rows
    masses: Matrix  # their sums, where the factors' columns add up to 1

    @classmethod
    def empty(cls, order: int) -> "Summary":
        return cls([np.zeros((0, 0))] * order, np.zeros((0, 0)), np.zeros(0))

    def faded(self, share: float) -> "Summary":
        return Summary(self.factors, share * self.gram, share * self.masses)


class Folded(NamedTuple):
    summary: Summary
    rows: Matrix  # of the new steps
    turn: Matrix  # what to multiply the earlier steps' rows by
    loss: float  # of the new steps, plus about what the earlier ones have lost


class Folding:
    """Runs on proc 0. Unless it is of a sample, a loss leaves out the term that only the data decide."""

    def __init__(self, options: StreamOptions) -> None:
        self.options, self.loss, self.rank = options, options.loss, options.rank
        self.width = self.rank + max(self.rank, LEAST_SPARE)

    def prepare(self, summary: Summary) -> None:
        """For many calls of `project`, none of which should visit every row."""

    def project(self, stack: Stack, batch: Batch, total: float) -> float:
        """Fit only the row of one step, whose data add up to `total`, in place. Returns its loss."""
        raise NotImplementedError

    def fold(self, past: Summary, batch: Batch, rows: Matrix, random: np.random.Generator, effort: int) -> Folded:
        """The `rows` are the steps' projections. `effort` multiplies the sweeps."""
        raise NotImplementedError

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Factors of the rank that was asked for, the step's first, and about how much they add to the loss."""
        raise NotImplementedError

    def loss_of(self, sample: Listed, model: Matrix) -> float:
        with np.errstate(all="ignore"):
            return float(sample.weights @ deviance.evaluate(self.loss, "value", sample.values, model))

    def slopes(self, values: Matrix, model: Matrix) -> Matrix:
        return deviance.evaluate(self.loss, "derivative", values, model)


def grams_of(factors: Sequence[Matrix]) -> Matrix:
    return np.array([factor.T @ factor for factor in factors])


def widened(matrix: Matrix, columns: int) -> Matrix:
    return np.hstack([matrix, np.zeros((len(matrix), columns))])
