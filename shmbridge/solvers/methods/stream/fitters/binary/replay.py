"""Fit a binary stream by replay: past steps come back as cells whose values are their model's probabilities.

A Bernoulli loss cares about a few cells and hardly at all about the rest, so no Gram matrix can stand in for it.
It is linear in the data, so the loss at a cell's probability is the loss that the cell is expected to have.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.binary import BinarySampler, Sample, Stratum
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.scores import squared_norms
from shmbridge.solvers.methods.stream.fitters.binary.updates import (
    MultiplicativeUpdates,
    NewtonUpdates,
    column_mean_squares,
)
from shmbridge.solvers.methods.stream.fitters.earlier_steps import rows_to_replay
from shmbridge.solvers.methods.stream.fitters.fitter import Fitter, RefitContext, normalised, with_zero_columns
from shmbridge.solvers.methods.stream.fitters.row_solve import (
    CONVERGED_PASSES,
    ROUNDING,
    solve_nonnegative_rows,
    solve_rows,
)
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.state.summary import Refit, Summary
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import FREE

ONES_PER_FACTOR_ENTRY = 6  # wait for a refit. A one says less than a real value does, and a refit costs more
SAMPLES_PER_ENTRY = 4  # of the factors or of the new steps, whichever have fewer
LEAST_REFIT_SAMPLES = 20_000  # cost little, and a small model would overfit fewer. A projection takes no more
LEAST_PROJECTION_SAMPLES = 256  # so that the row of a nearly empty step is not all noise
PROJECTION_UPDATES = 6  # from the typical row, which is seldom far off
REPLAYED_PER_COMPONENT = 4  # steps. They decide the change of basis, which has one unknown for each component
BASIS_RIDGE = 1e-3  # of the diagonal, in the regression that gives the change of basis


class BinaryFitter(Fitter):
    """A BinaryFitter fits the Bernoulli losses. Its summary has no spare components, but for one in a refit."""

    starts_from_typical_row = True

    def __init__(self, options: StreamOptions) -> None:
        super().__init__(options)
        self.width = self.rank
        self._is_free = self.loss.bounds == FREE
        self._updates = (
            NewtonUpdates(self.array_loss, options.nonneg) if self._is_free else MultiplicativeUpdates(self.array_loss)
        )
        self._is_nonneg = options.nonneg or not self._is_free

    def entries_per_refit(self, row_counts: Sequence[int]) -> int:
        return ONES_PER_FACTOR_ENTRY * super().entries_per_refit(row_counts)

    def bytes_per_refit(self, row_counts: Sequence[int]) -> int:
        hessians = 2 * 8 * self.rank**2 * max(row_counts) if self._is_free else 0
        return super().bytes_per_refit(row_counts) + hessians

    def least_loss(self, data: StepData, totals: Totals) -> float:
        return 0.0

    def project(self, stack: Stack, gram: Matrix, data: StepData, total: float) -> float:
        count = int(np.clip(2 * total, LEAST_PROJECTION_SAMPLES, LEAST_REFIT_SAMPLES))
        random = np.random.default_rng([self.options.seed, int(total)])
        sampler = BinarySampler(data.cells, count, self.loss.to_mean, random)
        # Each mode's last row stands for the indices that are new to this step. It has no zeros of its own.
        known = Stack([stack[0], *(factor[:-1] for factor in stack.factors[1:])])
        sample = Sample([sampler.new(known, range(1))])
        for _ in range(PROJECTION_UPDATES):
            self._updates.update(stack, sample, mode=0, new_share=0.0)
        return self.loss_of(sample.cells, sample.cells.model(stack))

    def refit(self, past: Summary, data: StepData, rows: Matrix, context: RefitContext) -> Refit:
        return self._refit(past, context.earlier_rows.whole(), data.cells, rows, context.random)

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Return the summary's own factors. Only a state of version 1, or one that `nonneg` is new to, needs a fit."""
        factors = [rows, *past.factors]
        if rows.shape[1] == self.rank and not (self._is_nonneg and min(map(np.min, factors)) < 0):
            return factors, 0.0
        refit = self._refit(past, rows, CellList.none(len(factors)), rows[:0], random)
        rows = rows @ refit.change_of_basis
        return [rows.clip(0) if self._is_nonneg else rows, *refit.summary.factors], 0.0

    def _refit(
        self, past: Summary, earlier_rows: Matrix, entries: CellList, rows: Matrix, random: np.random.Generator
    ) -> Refit:
        """Fit one model to the `entries` of new steps, whose projections are the `rows`, and to replayed past steps.

        Mode 0 of the model has the new steps, and then the replayed ones.
        """
        updates = self._updates
        count = REPLAYED_PER_COMPONENT * self.rank
        replayed_rows, replayed_weights = rows_to_replay(earlier_rows, count, self.options.forget, len(rows), random)
        earlier = Stack([np.vstack([rows, replayed_rows]), *past.factors])
        new_steps = range(len(rows))
        replayed_steps = range(len(rows), len(earlier[0]))
        stack, change_of_basis = self._start(earlier, entries, random)
        sampler = BinarySampler(entries, self._sample_size(stack, entries), self.loss.to_mean, random)

        def draw(model: Stack) -> Sample:
            strata = []
            if new_steps:
                strata.append(sampler.new(model, new_steps))
            if replayed_steps:
                strata.append(sampler.replayed(model, earlier, replayed_steps, replayed_weights))
            return Sample(strata)

        new_share = len(rows) / (len(rows) + replayed_weights.sum()) if new_steps else 1.0
        is_warm_start = change_of_basis.any()
        sweeps = updates.most_sweeps
        if is_warm_start:
            sweeps = max(updates.fewest_sweeps, int(sweeps * new_share))

        # A spare component lets a new pattern in. For the last third of the sweeps, the least useful one is left out.
        last_sweeps = sweeps // 3
        spare = updates.spare_component(stack, random)
        stack = Stack([np.hstack(pair) for pair in zip(stack.factors, spare, strict=True)])
        sample = self._sweep(stack, draw, sweeps - last_sweeps, new_share)
        is_kept = np.arange(self.rank + 1) != self._least_useful_component(stack, sample.cells)
        stack = Stack([factor[:, is_kept] for factor in stack.factors])
        change_of_basis = with_zero_columns(change_of_basis, 1)[:, is_kept]
        sample = self._sweep(stack, draw, last_sweeps, new_share)

        updates.update(stack, sample, 0, new_share)
        if replayed_steps:
            self._undo_needless_growth(stack, earlier, sample.strata[-1])
            change_of_basis = self._regression(replayed_rows, stack[0][len(rows) :], change_of_basis)
        return _normalised_refit(past, stack[0][: len(rows)], stack.factors[1:], change_of_basis)

    def _sample_size(self, stack: Stack, entries: CellList) -> int:
        size = self.rank * len(stack.matrix)
        if entries.values.size:
            size = min(size, entries.values.size)
        return max(SAMPLES_PER_ENTRY * size, LEAST_REFIT_SAMPLES)

    def _sweep(self, stack: Stack, draw: Callable[[Stack], Sample], count: int, new_share: float) -> Sample:
        """Update every mode `count` times, in place, and return the last sample."""
        updates = self._updates
        previous = stack.matrix.copy()
        for sweep in range(count):
            if sweep % updates.sweeps_per_sample == 0:
                sample = draw(stack)
            current = stack.matrix.copy()
            if sweep > 1:
                stack.matrix[:] = updates.extrapolated(current, previous, sweep)
            previous = current
            for mode in range(len(stack.factors)):
                updates.update(stack, sample, mode, new_share)
        return sample

    def _least_useful_component(self, stack: Stack, cells: CellList) -> int:
        """Return the component without which the loss of the `cells` is lowest."""
        model = cells.model(stack)
        lowest, _ = self.loss.bounds
        losses = []
        for component in range(stack.rank):
            own = cells.model(Stack([factor[:, [component]] for factor in stack.factors]))
            losses.append(self.loss_of(cells, np.maximum(model - own, lowest)))
        return int(np.argmin(losses))

    def _start(self, earlier: Stack, entries: CellList, random: np.random.Generator) -> tuple[Stack, Matrix]:
        """Return the model to start from, and the change of basis from the `earlier` model's step rows to its own."""
        width = earlier.rank
        if width == self.rank:
            stack = Stack(earlier.factors)
            change_of_basis = np.eye(width)
        else:  # there is no model yet, or a wide one from a state of version 1
            lengths = list(map(len, earlier.factors))
            share_of_ones = (entries.values.sum() + 1) / (math.prod(lengths) + 2)  # Laplace's, so never 0 or 1
            stack = Stack(self._updates.random_start(lengths, self.rank, self.loss.link(share_of_ones), random))
            change_of_basis = np.zeros((width, self.rank))
        if self._is_nonneg:
            np.maximum(stack.matrix, 0, out=stack.matrix)
        return stack, change_of_basis

    def _undo_needless_growth(self, stack: Stack, earlier: Stack, replayed: Stratum) -> None:
        """Shrink each replayed row that has grown back to its `earlier` size, in place, unless that raises its loss.

        The loss is flat where the model is sure. Such rows would grow whenever the factors do, and never come back.
        """
        cells = replayed.cells
        old_norms = _slice_norms(earlier)
        new_norms = _slice_norms(stack)
        ratios = np.divide(old_norms, new_norms, out=np.ones(len(new_norms)), where=new_norms > old_norms)
        model = cells.model(stack)
        step_of_cell = cells.coords[:, 0]
        losses = self.array_loss.value(cells.values, model)
        shrunk_losses = self.array_loss.value(cells.values, model * ratios[step_of_cell])
        rises = np.bincount(step_of_cell, cells.weights * (shrunk_losses - losses), len(ratios))
        is_no_worse = rises <= ROUNDING * cells.weights.sum()
        stack[0][replayed.steps] *= np.where(is_no_worse, ratios, 1)[replayed.steps, None]

    def _regression(self, old_rows: Matrix, new_rows: Matrix, guess: Matrix) -> Matrix:
        """Return the change of basis T that minimises ‖old_rows T - new_rows‖², with a small ridge towards `guess`."""
        gram = old_rows.T @ old_rows
        ridge = np.diag(BASIS_RIDGE * gram.diagonal())
        sides = new_rows.T @ old_rows + guess.T @ ridge
        if self._is_nonneg:
            return solve_nonnegative_rows(sides, gram + ridge, guess.T, CONVERGED_PASSES).T
        return solve_rows(sides, gram + ridge, guess.T).T


def _slice_norms(stack: Stack) -> Matrix:
    """Return the norm of the model's slice for each step."""
    return np.asarray(np.sqrt(squared_norms(stack[0], grams_of(stack.factors[1:]).prod(axis=0))))


def _normalised_refit(past: Summary, rows: Matrix, factors: Sequence[Matrix], change_of_basis: Matrix) -> Refit:
    """Return a refit whose factors' columns have a mean square of 1, so that their sizes cannot drift apart."""
    norms = np.sqrt(column_mean_squares(factors))
    factors, sizes = normalised(factors, norms)
    rows = rows * sizes
    change_of_basis = change_of_basis * sizes
    step_gram = change_of_basis.T @ past.step_gram @ change_of_basis + rows.T @ rows
    return Refit(Summary(factors, step_gram, np.zeros(0)), rows, change_of_basis, 0.0)
