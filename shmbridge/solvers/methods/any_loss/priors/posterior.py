"""This module holds what the two priors for any loss share. Each is learned between a fit's steps, and acts in them.

The loss over the noise is taken for minus a log likelihood, up to a constant. docs/missing.md has the formulas.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Protocol

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.data_sums import least_loss
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.penalties.penalty import Quadratic
from shmbridge.solvers.core.priors.normal import VarianceLimit
from shmbridge.solvers.core.priors.strength import prior_strengths
from shmbridge.solvers.core.rows.approximation import RowQuadratics
from shmbridge.solvers.core.survey import Survey
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.methods.any_loss.priors.outliers import Excesses
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import BINARY, REAL

LEAST_NOISE = 1e-150  # so that an exact fit has a finite evidence, and the noise can still be squared


class FitState(Protocol):
    """A FitState is what a posterior needs of a method's workspace. Matrices are laid out like the stack."""

    tensor: DistributedTensor
    data: Survey
    factors: Factors
    owned: list[Indices]  # by mode, as rows of the window

    @property
    def options(self) -> Options: ...

    def cells(self, samples: int, uses_closed_form: bool) -> Cells:
        """Return the cells that count, with so many `samples` of the zeros."""

    def sum_at_owners(self, sums: Rows) -> None:
        """Total the procs' own `sums` in the rows that each one owns."""

    def fetch(self, matrix: Rows) -> None:
        """Hand the owned rows of a shared `matrix` to the procs that use them."""


class SampledPosterior(ABC):
    """A SampledPosterior learns a prior, the noise and each entry's variance. Every call is collective."""

    def __init__(self, work: FitState, samples: int) -> None:
        """Sums over the zeros are estimated from so many `samples`."""
        tensor = work.tensor
        loss = work.options.loss
        self._work = work
        self._factors = factors = work.factors
        self._cells = work.cells(samples, uses_closed_form=False)
        self._loss = self._cells.loss
        factors.reserve(3 * factors.longest_bytes)
        self._owned_in_stack = [rows + first for rows, first in zip(work.owned, factors.offsets, strict=False)]
        self._strengths = prior_strengths(tensor, factors.window)
        self._variance_limit = VarianceLimit(tensor, work.data, work.data.scale) if loss.models_the_mean else None
        self._least_loss = least_loss(tensor, self._loss)
        # Beside a positive mean, a zero tells little of how large the noise is.
        self._observations = float(tensor.cells if loss.domain is REAL else tensor.count_nonzeros())
        self._noise = 0.0  # in units of the loss
        self.variances = factors.variances(factors.dtype)
        self.figures: Figures = {}

    def learn(self, loss: float, is_warming_up: bool = False) -> float:
        """Learn from the present factors, whose `loss` that is, and return minus the logarithm of their evidence.

        While the fit `is_warming_up` from a random guess, the prior stays weak.
        """
        deviance = 2 * max(loss - self._least_loss - self._excess_of_outliers(), 0)
        with_prior = self._learn(deviance, is_warming_up)
        without_prior = self._minus_log_likelihood(deviance, self._noise_for(deviance))
        strength = self._strengths.mean
        cost = self._factors.team.broadcast(float(strength * with_prior + (1 - strength) * without_prior))
        self.figures["evidence"] = -cost
        return cost

    @property
    def is_strengthening(self) -> bool:
        """Say whether the prior is still on its way from its weak beginning."""
        return False

    def own_variances(self) -> Iterator[Matrix]:
        """Yield a copy of the variances of each mode's owned rows."""
        return (self._take_owned(self.variances, mode) for mode in range(len(self._factors.shape)))

    def moments(self, rows: Iterable[Matrix]) -> Matrix:
        """Return each mode's Gram matrix, with its column sums below it, from its owned `rows`."""
        team = self._factors.team
        return team.broadcast(team.sum(np.array([np.vstack([own.T @ own, own.sum(axis=0)]) for own in rows])))

    def strengths(self, mode: int) -> Matrix:
        """Return the share of the whole prior that acts on each of the mode's owned rows, as a column."""
        return np.asarray(self._strengths.by_row[mode][self._work.owned[mode], None])

    def gradients(self, mode: int, rows: Matrix, moments: Matrix) -> Matrix:
        """Return the prior's gradient at these owned `rows` of a mode, beside factors that have the `moments`."""
        return self.strengths(mode) * self._slopes(mode, rows, moments[mode, -1])

    def hessians(self, mode: int, rows: Matrix) -> Matrix:
        """Return the derivatives of the `gradients`."""
        return self.strengths(mode)[..., None] * self._hessians(mode, rows)

    def rises(self, mode: int, old: Matrix, new: Matrix, moments: Matrix) -> Matrix:
        """Return how much more the prior charges for each of the `new` rows than for the `old` one."""
        slopes = self.strengths(mode) * self._mean_slopes(mode, old, new, moments[mode, -1])
        return np.asarray(np.einsum("ir,ir->i", slopes, new - old))

    @property
    def limits_variance(self) -> bool:
        """Say whether there is a `VarianceLimit`, whose charge the methods above leave out."""
        return self._variance_limit is not None

    def excess(self, moments: Matrix) -> float:
        """Return the share by which factors with these `moments` exceed the limit on the variance, or else 0."""
        return self._variance_limit.excess(moments[:, :-1], moments[:, -1]) if self._variance_limit else 0.0

    def limit_charge(self, moments: Matrix) -> float:
        """Return the charge for the `excess`, in units of the loss."""
        return self._strengths.mean * self._noise * self._work.tensor.cells * self.excess(moments) ** 2 / 2

    def limit_terms(self, mode: int, moments: Matrix, excess: float) -> RowQuadratics:
        """Return a quadratic for each of the mode's owned rows that has the gradient of the charge at this `excess`."""
        matrix, side = self._limit_quadratic(mode, moments, excess)
        halves = self.strengths(mode) / 2
        return RowQuadratics(halves[..., None] * matrix, halves * side)

    def add_gradient(self, gradient: Rows, slots: Indices, steps: int) -> None:
        """Add the whole gradient for so many `steps`, at the owned rows' `slots`. Those rows must be up to date."""
        factors = self._factors
        rows_by_mode = [self._take_owned(factors.stack, mode) for mode in range(len(factors.shape))]
        moments = self.moments(rows_by_mode)
        excess = self.excess(moments)
        slots_by_mode = np.split(slots, np.cumsum([len(rows) for rows in rows_by_mode[:-1]]))
        for mode, rows in enumerate(rows_by_mode):
            slopes = self.gradients(mode, rows, moments)
            if excess:
                matrix, side = self._limit_quadratic(mode, moments, excess)
                slopes += self.strengths(mode) * (rows @ matrix - side)
            gradient[slots_by_mode[mode], : factors.rank] += steps * slopes

    def _limit_quadratic(self, mode: int, moments: Matrix, excess: float) -> Quadratic:
        assert self._variance_limit
        return self._variance_limit.quadratic(mode, moments[:, :-1], moments[:, -1], excess, self._noise)

    @abstractmethod
    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        """Set the noise, the variances and the prior. Return minus the log evidence, at the prior's full strength."""

    @abstractmethod
    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        """Return the prior's gradient at the mode's owned `entries`, in units of the loss."""

    @abstractmethod
    def _mean_slopes(self, mode: int, old: Matrix, new: Matrix, column_sums: Matrix) -> Matrix:
        """Return the mean of the `_slopes` on the straight way from the `old` entries to the `new`."""

    @abstractmethod
    def _hessians(self, mode: int, entries: Matrix) -> Matrix:
        """Return the derivatives of the `_slopes`, as a matrix for each row."""

    def _excess_of_outliers(self) -> float:
        """Return what a robust loss's outliers have above a cap. As noise, they would make the prior too strong."""
        if not self._loss.record.may_be_robust:
            return 0.0
        excesses = Excesses()
        for cells in self._cells.stored_lists():
            losses = self._loss.value(cells.values, fused.model_at(cells, self._factors))
            excesses.add(cells.weighted(losses - self._loss.least(cells.values))[cells.values != 0])
        return excesses.above_cap(self._factors.team)

    def _minus_log_likelihood(self, deviance: float, noise: float) -> float:
        """Return (n log noise + deviance / noise) / 2, for n observations."""
        return (self._observations * math.log(noise) + deviance / noise) / 2

    def _noise_for(self, deviance: float) -> float:
        """Return the deviance per observation. Binary data have a fixed noise, and counts at most their mean."""
        loss = self._loss.record
        if loss.domain is BINARY:
            return self._work.tensor.mean_weight
        noise = max(deviance / self._observations, LEAST_NOISE)
        if loss.noise.of_counts:
            data = self._work.data
            return min(noise, data.sum_of_magnitudes / data.scale / self._observations)
        return noise

    def _cells_with_model(self) -> Iterator[tuple[CellList, Matrix]]:
        """Yield the stored entries and a sample of the zeros, each with the model's values there."""
        for cells in chain(self._cells.stored_lists(), self._cells.sampled_lists()):
            yield cells, fused.model_at(cells, self._factors)

    def _clear(self, *matrices: Rows) -> None:
        """Set this proc's window to zero in matrices that are laid out like the stack."""
        for mode in range(len(self._factors.shape)):
            for matrix in matrices:
                matrix[self._factors.span(mode)] = 0

    def _take_owned(self, matrix: Rows, mode: int) -> Matrix:
        """Return the mode's owned rows of a matrix that is laid out like the stack, in float64 and without padding."""
        return np.asarray(matrix.take(self._owned_in_stack[mode], axis=0)[:, : self._factors.rank], float)
