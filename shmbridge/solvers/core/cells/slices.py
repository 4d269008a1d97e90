"""Give the loss of each slice of one mode, and its derivatives in that slice's factor row."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce

import numpy as np

from shmbridge.solvers.core.cells.all_cells import Polynomial
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.batching import BatchMaker
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.cells import Cells, Zeros, already_made
from shmbridge.solvers.core.rows.algebra import times_each
from shmbridge.tensor import Matrix


class Slices:
    """Slices are one mode's slices of some `Cells`, for a solver that changes only that mode's rows, on one proc.

    Every result has an entry for each of the mode's rows in the window, and is of those rows as they stand at the call.
    The other modes' factors must stay as they are, since what depends only on them is computed once.
    A sample of the zeros is drawn once too, by the factors as they are at first.

    With a the row of a slice and p the product of a cell's rows in the other modes, the model's value is m = a · p.
    """

    def __init__(self, cells: Cells, mode: int) -> None:
        assert cells.tensor.team.size == 1
        self._cells = cells
        self._mode = mode
        self._loss = cells.loss
        self._span = cells.factors.span(mode)
        self._length = cells.factors.window.lengths[mode]
        self._is_closed = cells.zeros is Zeros.CLOSED_FORM
        self._makers = [_kept(make) for make in cells.stored + cells.zero_batches()]

    @cached_property
    def counts(self) -> Matrix:
        """Return how many times each slice's cells count together. This is exact even if the zeros are sampled."""
        if self._cells.zeros in (Zeros.CLOSED_FORM, Zeros.SAMPLED):
            counts = self._cells.all_cells.counts[self._span]
            return counts if self._cells.tensor.has_weights else counts.round()
        return self.sums(lambda x, m: np.ones(x.shape))

    @cached_property
    def least_losses(self) -> Matrix:
        """Return the least loss that any model could have on each slice."""
        return self.sums(lambda x, m: self._loss.least(x))

    def losses(self) -> Matrix:
        """Return Σ f(x, m) over each slice."""
        return self.sums(self._loss.value, self._cells.loss_at_zero)

    def sums(self, terms_at: Callable[[Matrix, Matrix], Matrix], at_zero: Polynomial | None = None) -> Matrix:
        """Return Σ t(x, m) over each slice. For a loss with a closed form, `at_zero` is t(0, m) unless that is 0."""
        at_zero = at_zero or Polynomial()
        stack = self._cells.stack

        def of_batches(batches: Iterator[Batch]) -> Matrix:
            sums = np.zeros(self._span.stop)
            for batch in batches:
                m = batch.model(stack)
                terms = self._cells.counted(batch, terms_at(batch.values, m), m, at_zero)
                batch.add_by_slice(sums, stack, terms, [self._mode])
            return sums[self._span]

        sums: Matrix = reduce(np.add, self._cells.map(of_batches, self._makers))
        if self._is_closed and at_zero.constant:
            sums += at_zero.constant * self.counts
        if self._is_closed and (at_zero.linear or at_zero.square):
            over_m = Polynomial(at_zero.linear, at_zero.square)  # Σ m q(m) = a · Σ q(m) p
            sums += np.einsum("ir,ir->i", self._rows(), self._products_over_all(over_m))
        return sums

    def derivatives(self) -> tuple[Matrix, Matrix]:
        """Return each row's gradient Σ f'(x, m) p, and its Hessian Σ h p pᵀ, with h the loss's non-negative curvature.

        The Hessians of least squares are the same read-only array at every call. If all cells count alike,
        that array has a single matrix, which serves all rows.
        """
        is_quadratic = self._loss.record.is_least_squares
        by_thread = self._cells.map(partial(self._derivatives_over, not is_quadratic), self._makers)
        gradients = reduce(np.add, [own for own, _ in by_thread])
        slope_at_zero = self._cells.loss_at_zero.derivative()
        if self._is_closed:
            gradients += self._products_over_all(slope_at_zero)
        if is_quadratic:
            return gradients, self._hessians_of_squares
        hessians = reduce(np.add, [own for _, own in by_thread])
        if self._is_closed and slope_at_zero.linear:
            hessians += slope_at_zero.linear * self._outer_products
        return gradients, hessians

    def _derivatives_over(self, wants_hessians: bool, batches: Iterator[Batch]) -> tuple[Matrix, Matrix]:
        cells = self._cells
        stack = cells.stack
        slope_at_zero = cells.loss_at_zero.derivative()
        gradients = np.zeros((self._span.stop, stack.rank))
        hessians = np.zeros((self._length if wants_hessians else 0, stack.rank, stack.rank))
        for batch in batches:
            m = batch.model(stack)
            if wants_hessians:
                slopes, curvatures = self._loss.slope_and_curvature(batch.values, m)
                self._add_outer_products(
                    hessians, batch, cells.counted(batch, curvatures, m, slope_at_zero.derivative())
                )
            else:
                slopes = self._loss.slope(batch.values, m)
            batch.add_products(gradients, stack, cells.counted(batch, slopes, m, slope_at_zero), self._mode)
        return gradients[self._span], hessians

    @cached_property
    def _hessians_of_squares(self) -> Matrix:
        if self._is_closed or not self._cells.tensor.is_uneven:
            hessians = 2 * self._outer_products
        else:
            rank = self._cells.factors.rank
            hessians = np.zeros((self._length, rank, rank))
            for make in self._makers:
                batch = make()
                self._add_outer_products(hessians, batch, 2 * batch.weights)
        hessians.flags.writeable = False
        return hessians

    def _add_outer_products(self, systems: Matrix, batch: Batch, terms: Matrix) -> None:
        first = self._cells.factors.window[self._mode][0]
        batch.add_outer_products(systems, self._cells.stack, terms, self._mode, first)

    def _products_over_all(self, polynomial: Polynomial) -> Matrix:
        """Return Σ q(m) p over all cells of each slice, for a `polynomial` q without a square."""
        sums = np.zeros((self._length, self._cells.factors.rank))
        if polynomial.constant:
            sums += polynomial.constant * self._products
        if polynomial.linear:
            sums += polynomial.linear * times_each(self._rows(), self._outer_products)
        return sums

    @cached_property
    def _products(self) -> Matrix:
        """Return Σ p over all cells of each slice."""
        return self._without_rounding(self._cells.all_cells.products(self._mode))

    @cached_property
    def _outer_products(self) -> Matrix:
        """Return Σ p pᵀ over all cells of each slice."""
        return self._without_rounding(self._cells.all_cells.outer_products(self._mode))

    def _without_rounding(self, sums: Matrix) -> Matrix:
        """Clear the sums of slices that are wholly missing, where a closed form leaves the rounding of a difference."""
        if self._cells.tensor.mask:
            sums[self.counts == 0] = 0
        return sums

    def _rows(self) -> Matrix:
        factors = self._cells.factors
        return np.asarray(factors.of(self._mode)[:, : factors.rank], float)


def _kept(make: BatchMaker) -> BatchMaker:
    """Keep a list, which takes long to make. A tile is made quickly, and keeping all would copy a dense tensor."""
    batch = make()
    if not isinstance(batch, CellList):
        return make
    if batch.is_weighted:  # It may be a sample, whose arrays the next draw would overwrite.
        counts = batch.weights != 0
        batch = CellList(batch.coords[counts], batch.values[counts], batch.weights[counts])
    return already_made(batch)
