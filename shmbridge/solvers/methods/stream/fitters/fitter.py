"""Define what a stream needs from each way of fitting a loss: a projection, a refit and a final narrowing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.state.step_rows import StepRows
from shmbridge.solvers.methods.stream.state.summary import Refit, Summary
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import FREE

LEAST_SPARE_COMPONENTS = 4  # in a summary, beyond the rank. Twice a small rank leaves too little room for new patterns
FACTOR_COPIES = 8  # about how many copies of the summary's factors a refit holds at once
MOST_CACHED_VALUES = 256  # whose least loss is remembered, since finding one can take longer than the step


class RefitContext(NamedTuple):
    """A RefitContext is what a refit needs to know of the stream, beside the summary and the new steps."""

    random: np.random.Generator
    effort: int  # multiplies the number of sweeps
    earlier_rows: StepRows
    excess: float  # the new steps' loss above its least, as they were projected. It is infinite without a model
    usual_excess: float  # the same for as many ordinary steps, or 0 if that is not known yet
    misfits: Matrix  # the roots of the recent steps' own excesses. They end with those of the new steps


class Fitter:
    """A Fitter does the numerical work of a stream under one kind of loss, on proc 0.

    Unless the data are a sample, the losses that it returns leave out the term that depends on the data alone.
    Under least squares that is Σ x², so a perfect model has the loss -Σ x².
    """

    starts_from_typical_row = False  # whether `project` needs the `typical_row` as its start

    def __init__(self, options: StreamOptions) -> None:
        self.options = options
        self.loss = options.loss
        self.array_loss = ArrayLoss(self.loss)
        self.rank = options.rank
        self.width = self.rank + max(self.rank, LEAST_SPARE_COMPONENTS)  # the number of components in a summary
        # Under a link such as the logit, a model value of 0 does not predict a zero.
        self.zero_rows_fit_zeros = bool(self.loss.closed_form) or self.loss.bounds != FREE
        self._least_by_value: dict[float, float] = {}

    def entries_per_refit(self, row_counts: Sequence[int]) -> int:
        """Return how many entries of data are worth a refit of factors with so many rows."""
        return self.rank * sum(row_counts)

    def bytes_per_refit(self, row_counts: Sequence[int]) -> int:
        """Estimate the memory for a refit of factors with so many rows."""
        return 8 * FACTOR_COPIES * self.width * (sum(row_counts) + self.width)

    def typical_row(self, recent_rows: Matrix) -> Matrix:
        """Return a row that is typical of the recent ones."""
        return np.asarray(recent_rows.mean(axis=0))

    def project(self, stack: Stack, gram: Matrix, data: StepData, total: float) -> float:
        """Fit the row of one step in place, with the other factors fixed, and return its loss.

        `gram` is the elementwise product of those factors' Gram matrices, and `total` the sum of the step's values.
        """
        raise NotImplementedError

    def refit(self, past: Summary, data: StepData, rows: Matrix, context: RefitContext) -> Refit:
        """Fit one model to the summary of the `past` and to new steps, whose projections are the `rows`."""
        raise NotImplementedError

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Fit a model of the rank that was asked for to a summary, whose steps have these `rows`.

        Return its factors, with the steps' first, and an estimate of how much higher its loss is than the summary's.
        """
        raise NotImplementedError

    def summary_of(self, rows: Matrix, factors: Sequence[Matrix]) -> tuple[Summary, Matrix]:
        """Return the summary of a model whose steps have these `rows`, and the sizes that its columns pass to them."""
        raise NotImplementedError

    def step_weights(self, count: int) -> Matrix:
        """Return the weight that forgetting has left each of the last `count` steps, as a column."""
        return self.options.forget ** np.arange(count, dtype=float)[::-1, None]

    def least_loss(self, data: StepData, totals: Totals) -> float:
        """Return the loss of the `data` under a model that has the best value in every cell."""
        if data.sample:
            return self._least_loss_of(data.sample)
        return self.least_loss_in_closed_form(totals)

    def least_loss_in_closed_form(self, totals: Totals) -> float:
        """Return the `least_loss` of steps with these `totals`, under a loss that needs no sample."""
        raise NotImplementedError

    def _least_loss_of(self, sample: CellList) -> float:
        values, positions = np.unique(sample.values, return_inverse=True)
        if values.size > MOST_CACHED_VALUES:
            return float(sample.weights @ self.array_loss.least(values)[positions])
        cache = self._least_by_value
        if len(cache) > MOST_CACHED_VALUES:
            cache.clear()
        if unknown := [value for value in values.tolist() if value not in cache]:
            cache.update(zip(unknown, self.array_loss.least(np.array(unknown)).tolist(), strict=True))
        return float(sample.weights @ np.array([cache[value] for value in values.tolist()])[positions])

    def loss_of(self, sample: CellList, model: Matrix) -> float:
        """Return the weighted loss of a `sample` in whose cells the model has these values."""
        with np.errstate(all="ignore"):
            return float(sample.weights @ self.array_loss.value(sample.values, model))


def normalised(factors: Sequence[Matrix], norms: Matrix) -> tuple[list[Matrix], Matrix]:
    """Return the factors with their columns divided by their `norms`, and the product of each component's norms."""
    return list(map(np.divide, factors, np.where(norms > 0, norms, 1))), norms.prod(axis=0)


def with_zero_columns(matrix: Matrix, count: int) -> Matrix:
    return np.hstack([matrix, np.zeros((len(matrix), count))])
