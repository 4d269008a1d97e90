"""This module holds what Newton's sweeps work on: the factors of one rank, and the loss's derivatives by their rows."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.cells.passes import Passes
from shmbridge.solvers.core.cells.sampler import Magnitudes, ZeroSample
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.rows.algebra import times_each
from shmbridge.solvers.methods.newton.problem import Problem
from shmbridge.tensor import Matrix

WORKING_SYSTEMS = 4  # copies of each row's Hessian
WORKING_ROWS = 8  # copies of the factors


class Measurement(NamedTuple):
    """A Measurement has the loss of some factors, and its derivatives by one mode's owned rows."""

    loss: float  # over the cells of all procs
    by_slice: list[Matrix]  # for each mode, the losses of its owned rows' slices
    gradients: Matrix
    hessians: Matrix

    def curved_squares(self, vectors: Matrix) -> Matrix:
        """Return v H vᵀ for each row's Hessian H and its own row v of the `vectors`."""
        return np.asarray(np.einsum("ir,ir->i", times_each(vectors, self.hessians), vectors))


class NewtonWorkspace:
    """A NewtonWorkspace holds factors in the data's own units. Every call is collective.

    Each proc updates the rows that it has `owned`, which are the same at any rank. `rows` has them, in float64.
    """

    def __init__(self, problem: Problem, rank: int) -> None:
        self.options = options = problem.options
        self.problem = problem
        self.tensor = problem.tensor
        self.data = problem.data
        self.team = problem.tensor.team
        self.modes = range(len(problem.tensor.shape))
        self.factors = factors = Factors(problem.tensor, problem.window, rank, options.dtype, options.memory)
        factors.reserve(WORKING_SYSTEMS * rank * factors.longest_bytes + WORKING_ROWS * factors.float64_bytes)
        self._passes = Passes(problem.cells, factors, options.loss, abs(problem.level), problem.threads)
        every_row = np.ones(len(factors.stack), bool)
        self.exchanges = [factors.exchange(mode, every_row, np.float64) for mode in self.modes]
        self.owned = [exchange.owned for exchange in self.exchanges]  # by mode, as rows of the window
        self.rows = [np.zeros((owned.size, rank)) for owned in self.owned]
        self.is_unseen = [problem.is_unseen[mode][self.indices_of(mode)] for mode in self.modes]  # by owned row
        self._all_cells = None
        self._linear = problem.cells.linear
        if self._linear:
            self._all_cells = Observed(self.tensor, factors, every_row, False, problem.threads)
        self.samples = 0  # of the zeros, on all procs
        if problem.samples_zeros:
            self._magnitudes = Magnitudes(factors)
            self._draws = count()
            self.resize_sample(problem.first_samples)

    def resize_sample(self, samples: int) -> None:
        """Let the draws from now on have so many `samples`."""
        regions = self.problem.regions
        self._sample = ZeroSample(self.tensor, self._magnitudes, regions, samples, self.options.seed, "by mass")
        self.samples = samples

    def draw_zeros(self) -> None:
        """Draw a new sample of the zeros, mostly where the model is large. Do nothing if the zeros are not sampled."""
        if self.samples:
            self._passes.sample = self._sample.draw(next(self._draws))

    def model_sum(self) -> float:
        """Return Σ m over all cells that count, if the zeros have a linear term."""
        return self.total(float(np.vdot(self.rows[0], self._products(0)))) / self._linear

    def take_filled(self) -> list[Matrix]:
        """Return the owned rows of a guess that was filled into the factors."""
        return [self._read(mode) for mode in self.modes]

    def set_rows(self, rows: Iterable[Matrix]) -> None:
        for mode, own in enumerate(rows):
            self.set_mode(mode, own)

    def set_mode(self, mode: int, rows: Matrix) -> None:
        """Set the mode's owned rows, and share them. The array that `rows` had for the mode stays as it is."""
        factors = self.factors
        factors.node.barrier()
        factors.of(mode)[self.owned[mode], : factors.rank] = rows
        self.exchanges[mode].fetch(factors.of(mode))
        self._passes.note(mode)
        if self._all_cells:
            self._all_cells.note(mode)
        self.rows[mode] = self._read(mode)

    def measure(self, mode: int | None) -> Measurement:
        """Pass over the cells. Without a `mode`, leave the derivatives empty."""
        losses, sums = self._passes(mode)
        by_slice = [self._at_owners(each, losses[self.factors.span(each), None])[:, 0] for each in self.modes]
        over_all_cells = [self._products(each) for each in self.modes] if self._all_cells else []
        for slice_losses, rows, products in zip(by_slice, self.rows, over_all_cells, strict=False):
            slice_losses += np.einsum("ir,ir->i", rows, products)
        loss = self.total(by_slice[0].sum())
        if mode is None:
            return Measurement(loss, by_slice, np.empty(0), np.empty(0))
        sums = self._at_owners(mode, sums)
        gradients = sums[:, : self.factors.rank] + (over_all_cells[mode] if over_all_cells else 0)
        return Measurement(loss, by_slice, gradients, sums.take(self._passes.packing.places, axis=1))

    def total(self, own: float) -> float:
        """Return the sum of a number over the procs, which is the very same on each."""
        return float(self.totals([own])[0])

    def totals(self, own: Sequence[float] | Matrix) -> Matrix:
        """Do as `total` does, for an array."""
        return self.team.broadcast(self.team.sum(np.array(own, float)))

    def grams(self) -> Matrix:
        return self.totals(grams_of(self.rows))

    def indices_of(self, mode: int) -> Indices:
        """Return the indices in the tensor of the mode's owned rows."""
        return self.owned[mode] + self.factors.window[mode][0]

    def cells(self, samples: int, uses_closed_form: bool) -> Cells:
        """Return the cells that count, with so many `samples` of the zeros, for a prior to learn from."""
        return Cells(
            self.tensor,
            self.factors,
            ArrayLoss(self.options.loss),
            self.problem.threads,
            samples=samples,
            seed=self.options.seed,
            regions=self.problem.regions,
            uses_closed_form=uses_closed_form,
        )

    def sum_at_owners(self, sums: Rows) -> None:
        """Total the procs' own `sums`, which are like the stack, in the rows that each one owns."""
        for mode, exchange in enumerate(self.exchanges):
            exchange.sum_at_owners(sums[None, self.factors.span(mode)])

    def fetch(self, matrix: Rows) -> None:
        """Hand the owned rows of a shared `matrix`, which is like the stack, to the procs that use them."""
        for mode, exchange in enumerate(self.exchanges):
            exchange.fetch(matrix[self.factors.span(mode)])

    def _products(self, mode: int) -> Matrix:
        """Return Σ c p over all cells of each owned row. For a missing slice, the closed form would leave rounding."""
        assert self._all_cells
        return np.where(self.is_unseen[mode][:, None], 0, self._linear * self._all_cells(mode))

    def _at_owners(self, mode: int, sums: Matrix) -> Matrix:
        """Return the owned rows of the total of all procs' `sums`."""
        if self.team.size == 1:
            return sums
        self.exchanges[mode].sum_at_owners(sums[None])
        return sums[self.owned[mode]]

    def _read(self, mode: int) -> Matrix:
        return np.asarray(self.factors.of(mode)[self.owned[mode], : self.factors.rank], float)
