"""Fit a model to weighted cells whose values are 0, 1 or a probability between them, one mode at a time.

A stream's first few steps can be fitted exactly, at infinite odds, so each loss has a weak prior. Its strength is
multiplied by `new_share`, the new steps' share of all steps, since the model of the earlier ones has had the rest.

A Bernoulli loss is linear in x, so its slope in m is s₀ + x (s₁ - s₀), where s₀ and s₁ are its slopes at x = 0 and 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import MODEL_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.binary import Sample, Stratum
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.rows.algebra import damped_solve
from shmbridge.solvers.methods.stream.fitters.momentum import capped_momentum, extrapolated_in_logs
from shmbridge.tensor import Matrix


class BinaryUpdates:
    """BinaryUpdates are the start and the update rule for a Bernoulli loss."""

    fewest_sweeps: int  # in a refit whose new steps add little to the past
    most_sweeps: int  # in a refit that has no past
    sweeps_per_sample: int  # before a new one is drawn, so that the model is not fitted to one sample's noise

    def __init__(self, loss: ArrayLoss) -> None:
        self._loss = loss

    def random_start(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        """Return random factors whose model is near `level` everywhere."""
        raise NotImplementedError

    def spare_component(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        """Return the columns of one random component, which is small beside those in `stack`."""
        raise NotImplementedError

    def update(self, stack: Stack, sample: Sample, mode: int, new_share: float) -> None:
        """Lower the loss by changing one mode's factor, in place."""
        raise NotImplementedError

    def extrapolated(self, current: Matrix, previous: Matrix, sweeps: int) -> Matrix:
        """Return where the next sweep starts, after so many `sweeps`. The last led from `previous` to `current`."""
        return current


class MultiplicativeUpdates(BinaryUpdates):
    """MultiplicativeUpdates are for a loss with non-negative factors, such as log(1 + m) - x log m of the odds m.

    Let z be the product of the other modes' entries for a cell and a component. Over the cells of its slice, an entry a
    is allocated a Σ z x (s₀ - s₁) of the ones, and has the exposure Σ z s₀. Its update is the ratio of the two. For the
    odds, s₀ - s₁ = 1 / m and s₀ = 1 / (1 + m), and the update minimises a bound that touches the loss.
    """

    fewest_sweeps = 12
    most_sweeps = 40
    sweeps_per_sample = 4
    PRIOR_ONES = 0.05  # that each entry of a factor is credited with, at its column's typical rate
    SPARE_SIZE = 0.1  # of a new component, beside the average one

    def random_start(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        rows = np.full((lengths[0], rank), level / rank)
        return [rows, *(random.exponential(size=(length, rank)) for length in lengths[1:])]

    def spare_component(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        rows, *others = stack.factors
        mean_odds = rows @ np.prod([factor.mean(axis=0) for factor in others], axis=0)
        step_column = mean_odds[:, None] / rows.shape[1] * self.SPARE_SIZE
        return [step_column, *(random.exponential(size=(len(factor), 1)) for factor in others)]

    def update(self, stack: Stack, sample: Sample, mode: int, new_share: float) -> None:
        by_stratum = [self._ones_and_exposures(stack, stratum, mode) for stratum in sample.strata]
        ones, exposures = np.sum(by_stratum, axis=0)
        typical_rates = (ones.sum(axis=0) + MODEL_GUARD) / (exposures.sum(axis=0) + MODEL_GUARD)
        prior_ones = self.PRIOR_ONES * new_share
        stack[mode] = (ones + prior_ones) / (exposures + prior_ones / typical_rates + MODEL_GUARD)

    def _ones_and_exposures(self, stack: Stack, stratum: Stratum, mode: int) -> tuple[Matrix, Matrix]:
        """Return the ones that each entry of a mode's factor is allocated, and its exposure.

        A rare index meets few cells of a sample, or none, and would take its odds for infinite. But Σ z over all cells
        is known exactly. So an index's sample is scaled down to that sum, or made up to it with average cells.
        """
        cells = stratum.cells
        model = cells.model(stack)
        at_zero, at_one = _slopes(self._loss, model)
        ones = stack[mode] * cells.weighted_products(stack, cells.values * (at_zero - at_one), mode)
        exposures = cells.weighted_products(stack, at_zero, mode)
        if mode == 0:  # a step meets many cells
            return ones, exposures
        column_sums = [factor.sum(axis=0) for other, factor in enumerate(stack.factors) if other not in (0, mode)]
        exact_sums = stratum.step_weights @ stack[0][stratum.steps] * np.prod(column_sums, axis=0)
        sampled_sums = cells.weighted_products(stack, np.ones(model.size), mode) + MODEL_GUARD
        shrinkage = np.minimum(exact_sums / sampled_sums, 1)
        added_exposures = np.maximum(exact_sums - sampled_sums, 0) * exposures.sum(axis=0) / sampled_sums.sum(axis=0)
        if stratum.is_replayed:  # where the sample did not look, the past is taken to agree with the model
            ones = shrinkage * ones + added_exposures * stack[mode]
        return ones, shrinkage * exposures + added_exposures

    def extrapolated(self, current: Matrix, previous: Matrix, sweeps: int) -> Matrix:
        return extrapolated_in_logs(current, previous, capped_momentum(sweeps), MODEL_GUARD)


class _Evaluation(NamedTuple):
    """An _Evaluation is a model's value and loss at each of some cells."""

    cells: CellList
    factors: Matrix  # a copy of the model's stack
    model: Matrix
    losses: Matrix


class NewtonUpdates(BinaryUpdates):
    """NewtonUpdates are for a loss with free factors, such as log(1 + exp m) - x m. Each row takes one damped step."""

    fewest_sweeps = 6
    most_sweeps = 16
    sweeps_per_sample = 2
    START_SIZE = 0.3  # the standard deviation of a new component's entries
    POOLING = 0.2  # of the mean Hessian, added to each row's own. A row's few cells leave some directions unseen
    DAMPING = 1e-9  # of a Hessian's diagonal, so that components that repeat each other have an inverse
    TRIALS = 2  # of a row's step. A row that gains by none of them stays as it was
    BACKTRACKING = 4  # divides a step that did not gain

    def __init__(self, loss: ArrayLoss, nonneg: bool) -> None:
        super().__init__(loss)
        self._nonneg = nonneg
        self._latest: _Evaluation | None = None

    def random_start(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        factors = [self._random_entries((length, rank), random) for length in lengths]
        for factor in factors:  # the first component is the constant
            factor[:, 0] = 1
        factors[0][:, 0] = level
        return factors

    def spare_component(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        return [self._random_entries((len(factor), 1), random) for factor in stack.factors]

    def update(self, stack: Stack, sample: Sample, mode: int, new_share: float) -> None:
        cells = sample.cells
        start = stack[mode].copy()
        precisions = _prior_precisions(stack, sample, mode, new_share)

        def objective_by_row(losses: Matrix) -> Matrix:
            by_row = np.bincount(cells.coords[:, mode], cells.weights * losses, len(start))
            return np.asarray(by_row + np.sum(precisions * stack[mode] ** 2, axis=1) / 2)

        at_start = self._evaluated(cells, stack)
        objectives = objective_by_row(at_start.losses)
        step = self._newton_step(stack, cells, at_start.model, mode, precisions)
        for _ in range(self.TRIALS):
            stack[mode] = np.maximum(start - step, 0.0 if self._nonneg else -np.inf)
            is_worse = ~(objective_by_row(self._evaluated(cells, stack).losses) <= objectives)  # which includes NaN
            if not is_worse.any():
                return
            step[is_worse] /= self.BACKTRACKING
        stack[mode][is_worse] = start[is_worse]

    def _evaluated(self, cells: CellList, stack: Stack) -> _Evaluation:
        """Evaluate the model at the `cells`. One mode's update usually starts from the last trial of the one before."""
        latest = self._latest
        if latest is None or latest.cells is not cells or not np.array_equal(latest.factors, stack.matrix):
            model = cells.model(stack)
            latest = _Evaluation(cells, stack.matrix.copy(), model, self._loss.value(cells.values, model))
            self._latest = latest
        return latest

    def _newton_step(self, stack: Stack, cells: CellList, model: Matrix, mode: int, precisions: Matrix) -> Matrix:
        """Return H⁻¹ g for each row of a mode, where g is its gradient and H its Hessian, both with the prior's."""
        rows = stack[mode]
        at_zero, at_one = _slopes(self._loss, model)
        slopes = at_zero + cells.values * (at_one - at_zero)
        information = -at_zero * at_one  # Fisher's, which is the expected curvature
        # Where the model is sure and wrong, the loss is a straight line, and its own curvature would allow any step.
        # With this floor, one cell alone moves m by at most 2 + |m|.
        curvatures = np.maximum(information, np.abs(slopes) / (2 + np.abs(model)))
        gradients = cells.weighted_products(stack, slopes, mode) + precisions * rows
        hessians = np.zeros((len(rows), stack.rank, stack.rank))
        cells.add_outer_products(hessians, stack, curvatures * cells.weights, mode)
        if len(rows) > 1:
            entries_per_cell = rows.size / cells.values.size  # the fewer cells a row meets, the less its own counts
            hessians += (self.POOLING + entries_per_cell) * hessians.mean(axis=0)
        diagonals = np.einsum("irr->ir", hessians) * (1 + self.DAMPING) + precisions + MODEL_GUARD
        if self._nonneg:  # an entry that is pressed against zero must not move the others
            is_free = (rows > 0) | (gradients < 0)
            hessians *= is_free[:, :, None] & is_free[:, None, :]
        # The solve puts these `diagonals` in place of the Hessians' own, which brings in the prior and the damping.
        return damped_solve(hessians, gradients, np.sqrt(diagonals), damping=0.0)

    def _random_entries(self, shape: tuple[int, int], random: np.random.Generator) -> Matrix:
        entries = random.normal(scale=self.START_SIZE, size=shape)
        return np.abs(entries) if self._nonneg else entries


def _slopes(loss: ArrayLoss, model: Matrix) -> tuple[Matrix, Matrix]:
    """Return s₀ and s₁ at the `model`'s values."""
    return loss.slope(np.zeros(model.size), model), loss.slope(np.ones(model.size), model)


def column_mean_squares(factors: Sequence[Matrix]) -> Matrix:
    """Return the mean square of each column of each factor, as modes x components."""
    return np.array([np.einsum("ir,ir->r", factor, factor) / len(factor) for factor in factors])


def _prior_precisions(stack: Stack, sample: Sample, mode: int, new_share: float) -> Matrix:
    """Return the precision of the Newton updates' prior for each entry of a mode's factor.

    The prior is a unit normal one, for factors that are scaled to share each component's size equally among the modes.
    That would shrink a component ever harder as it gets smaller, and none could grow back from zero.
    So a component whose mean square is under 1 is treated as one of that size.
    """
    mean_squares = column_mean_squares(stack.factors)
    order = len(mean_squares)
    balanced = np.maximum(mean_squares.prod(axis=0), 1) ** (1 / order)  # each mode's mean square, if all were equal
    by_component = np.delete(mean_squares, mode, axis=0).prod(axis=0) / balanced ** (order - 1)
    by_row = np.full(len(stack[mode]), new_share)
    for stratum in sample.strata:
        if mode == 0 and not stratum.is_replayed:
            by_row[stratum.steps] = 1  # a new step's row has had none of its prior yet
    return np.outer(by_row, by_component)
