"""What GCP's two priors share. Each is learned between epochs, and pulls on the rows during them."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.priors.normal import VarianceLimit
from shmbridge.solvers.core.priors.strength import prior_strengths
from shmbridge.solvers.core.task.method import Figures
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import BINARY, REAL, Mean


class SampledPosterior:
    """Every call is collective. The noise is in units of the loss, which it turns into minus a log likelihood."""

    def __init__(self, work: GcpWorkspace, samples: int) -> None:
        """Sums over the zeros are estimated from so many `samples`."""
        self._work = work
        self._factors = factors = work.factors
        self._loss = loss = work.options.loss
        self._cells = work.cells(samples, uses_closed_form=False)
        self._array_loss = self._cells.loss
        factors.reserve(3 * factors.longest_bytes)
        self._owned = [rows + first for rows, first in zip(work.owned, factors.offsets, strict=False)]  # in the stack
        self._strengths = prior_strengths(work.tensor, factors.window)
        models_the_mean = loss.to_mean == Mean() and not loss.hides_its_mean
        self._restraint = VarianceLimit(work.tensor, work.data, work.data.scale) if models_the_mean else None
        self._least_loss = self._loss_of_the_data()
        # Beside a positive mean, a zero tells little of how large the noise is.
        self._count = float(work.tensor.cells if loss.domain is REAL else work.tensor.count_nonzeros())
        self._noise = 0.0
        self.variances = factors.variances(factors.dtype)
        self.figures: Figures = {}

    def learn(self, loss: float, is_warming_up: bool = False) -> float:
        """Learn from the present factors, whose `loss` that is, and return minus the logarithm of their evidence.

        While the fit `is_warming_up` from a random guess, the prior stays weak.
        """
        deviance = 2 * max(loss - self._least_loss, 0)
        with_prior = self._learn(deviance, is_warming_up)
        strength = self._strengths.mean
        cost = strength * with_prior + (1 - strength) * self._misfit(deviance, self._noise_for(deviance))
        self.figures["evidence"] = -self._factors.team.broadcast(float(cost))
        return float(-self.figures["evidence"])

    def pull(self, gradient: Rows, slots: Indices, steps: int) -> None:
        """Add the prior's `gradient` for so many steps, at the owned rows' `slots`. Those must be up to date."""
        factors = self._factors
        entries = [self._take(factors.stack, rows) for rows in self._owned]
        moments = factors.team.sum(np.array([np.vstack([own.T @ own, own.sum(axis=0)]) for own in entries]))
        grams, sums = moments[:, :-1], moments[:, -1]
        by_mode = np.split(slots, np.cumsum([rows.size for rows in self._owned[:-1]], dtype=int))
        for mode, own in enumerate(entries):
            slopes = self._slopes(mode, own, sums[mode])
            if self._restraint and (excess := self._restraint.excess(grams, sums)):
                terms = self._restraint.quadratic(mode, grams, sums, excess, self._noise)
                slopes += own @ terms.matrix - terms.side
            strengths = self._strengths.by_row[mode][self._work.owned[mode], None]
            gradient[by_mode[mode], : factors.rank] += steps * strengths * slopes

    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        """Set the noise, the variances and the prior. Return minus the log evidence, at the prior's full strength."""
        raise NotImplementedError

    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        """Return the prior's gradient at the mode's owned `entries`, in units of the loss."""
        raise NotImplementedError

    def _misfit(self, deviance: float, noise: float) -> float:
        """Return minus the log likelihood."""
        return (self._count * math.log(noise) + deviance / noise) / 2

    def _noise_for(self, deviance: float) -> float:
        data = self._work.data
        noise = max(deviance / self._count, 1e-150)
        if self._loss.domain is BINARY:
            return 1.0
        return min(noise, data.sum_of_magnitudes / data.scale / self._count) if self._loss.noise.of_counts else noise

    def _loss_of_the_data(self) -> float:
        """Return the least loss that any model could have."""
        tensor = self._work.tensor
        own = sum(self._array_loss.least(cells.values) @ cells.weights for cells in self._cells.stored_lists())
        of_zeros = tensor.zeros * float(self._array_loss.least(np.zeros(1))[0]) if tensor.zeros > 0 else 0.0
        return float(tensor.team.sum(np.array([own], float))[0]) + of_zeros

    def _lists(self) -> Iterator[tuple[CellList, Matrix]]:
        """Yield the stored entries and a sample of the zeros, with the model's values there."""
        for cells in chain(self._cells.stored_lists(), self._cells.sampled_lists()):
            yield cells, fused.model_at(cells, self._factors)

    def _take(self, stack: Rows, rows: Indices) -> Matrix:
        return np.asarray(stack.take(rows, axis=0)[:, : self._factors.rank], float)
