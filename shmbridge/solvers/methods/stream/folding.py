"""What it takes to fit a stream: a summary that stands in for its past, and a way to fold new steps into that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.methods.stream.batch import Batch
from shmbridge.solvers.methods.stream.options import StreamOptions
from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.solvers.methods.stream.step import Totals
from shmbridge.solvers.methods.stream.step_rows import StepRows
from shmbridge.tensor import Matrix

LEAST_SPARE = 4  # components beyond the model's rank
COPIES = 8  # of the wide factors, in a fold
FEW_VALUES = 256  # whose least loss is kept, since finding one can take longer than the step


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


class Background(NamedTuple):
    """What a fold needs to know of the stream, beside its summary."""

    random: np.random.Generator
    effort: int  # multiplies the sweeps
    earlier_rows: StepRows
    excess: float  # of the new steps' loss over its least, under the model so far. Infinite without a model
    usual_excess: float  # of as many steps before them, or 0


class Folding:
    """Runs on proc 0. Unless it is of a sample, a loss leaves out the term that only the data decide."""

    starts_from_typical_row = False  # in a projection. Otherwise it chooses its own start

    def __init__(self, options: StreamOptions) -> None:
        self.options, self.loss, self.rank = options, options.loss, options.rank
        self.width = self.rank + max(self.rank, LEAST_SPARE)
        self.array_loss = ArrayLoss(self.loss)
        self._least_by_value: dict[float, float] = {}

    def entries_per_fold(self, lengths: Sequence[int]) -> int:
        """Return how many entries are worth the work on all rows of factors of these `lengths`."""
        return self.rank * sum(lengths)

    def bytes_per_fold(self, lengths: Sequence[int]) -> int:
        return 8 * COPIES * self.width * (sum(lengths) + self.width)

    def project(self, stack: Stack, gram: Matrix, batch: Batch, total: float) -> float:
        """Fit only the row of one step, whose data add up to `total`, in place, and return its loss.

        `gram` is the product of the other modes' Gram matrices.
        """
        raise NotImplementedError

    def fold(self, past: Summary, batch: Batch, rows: Matrix, background: Background) -> Folded:
        """Fit one model to the `past` and to new steps, whose `rows` are their projections."""
        raise NotImplementedError

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Factors of the rank that was asked for, the step's first, and about how much they add to the loss."""
        raise NotImplementedError

    def least_loss(self, batch: Batch, totals: Totals) -> float:
        """Return the loss of the steps in `batch` under a model that suits every cell."""
        if batch.sample:
            return self.least_loss_of(batch.sample)
        return -totals.squares if self.options.loss.is_least_squares else totals.sum - totals.logs

    def least_loss_of(self, sample: Listed) -> float:
        values, places = np.unique(sample.values, return_inverse=True)
        if values.size > FEW_VALUES:
            return float(sample.weights @ self.array_loss.least(values)[places])
        known = self._least_by_value
        if len(known) > FEW_VALUES:
            known.clear()
        if unknown := [value for value in values.tolist() if value not in known]:
            known.update(zip(unknown, self.array_loss.least(np.array(unknown)).tolist(), strict=True))
        return float(sample.weights @ np.array([known[value] for value in values.tolist()])[places])

    def loss_of(self, sample: Listed, model: Matrix) -> float:
        with np.errstate(all="ignore"):
            return float(sample.weights @ self.array_loss.value(sample.values, model))

    def slopes(self, values: Matrix, model: Matrix) -> Matrix:
        return self.array_loss.slope(values, model)


def grams_of(factors: Sequence[Matrix]) -> Matrix:
    return np.array([factor.T @ factor for factor in factors])


def widened(matrix: Matrix, columns: int) -> Matrix:
    return np.hstack([matrix, np.zeros((len(matrix), columns))])
