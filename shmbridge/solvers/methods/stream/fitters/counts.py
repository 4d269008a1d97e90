"""Fit a stream by multiplicative updates, under Poisson's loss or any other that keeps the factors non-negative.

The columns of all factors but the steps' add up to 1, so a step's row says how many counts each component has there.
An update is one of EM: it allocates each count among the components, in proportion to their values in its cell, and
makes each column the distribution of what its component was allocated. The summary stands in for the past by keeping
the counts that each component was allocated earlier. New components join each refit, and then some components merge.
"""

import math
from collections.abc import Sequence

import numpy as np

from shmbridge.kernels.thresholds import MODEL_GUARD, NORM_GUARD, ZERO_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.drawing import every_cell, systematic_sample
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.methods.recipes.narrowing import by_merging
from shmbridge.solvers.methods.stream.fitters.fitter import Fitter, RefitContext, normalised, with_zero_columns
from shmbridge.solvers.methods.stream.fitters.momentum import capped_momentum, extrapolated_in_logs
from shmbridge.solvers.methods.stream.state.summary import Refit, Summary
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix

# Numbers of updates. A sampled loss takes twice as many in a projection or a refit, since each goes only halfway.
PROJECTION_UPDATES = 8
REFIT_UPDATES = 8  # times the effort
NARROWING_UPDATES = 30

COMPONENTS_PER_NEW_ONE = 32  # more new components would force merges that blur the old ones
MOMENTUM_PACE = 1.5  # the momentum grows faster than in ALS, since multiplicative updates take small steps
SMOOTHING = 0.03  # the share of a broad distribution that is added to a start, since an entry at 0 could never grow
LEAST_EXPLAINED = 1e-6  # of a step's counts. A projection that has less shares next to no index with the model

# The sample of a summary's cells to which the narrow model is fitted.
SAMPLES_PER_FACTOR_ENTRY = 20
LEAST_SAMPLES = 30_000
MOST_SAMPLES = 2_000_000
FLATTENING = 0.7  # indices are drawn in proportion to this power of their entries, so that rare ones are met too


class CountsFitter(Fitter):
    """A CountsFitter fits Poisson's loss, and any other that keeps the factors at 0 or more."""

    def project(self, stack: Stack, gram: Matrix, data: StepData, total: float) -> float:
        previous = np.full((1, self.width), total / self.width)
        stack[0] = previous
        for update in range(PROJECTION_UPDATES * (2 if data.sample else 1)):
            row, loss = self._allocation(stack, data, 1)
            if data.sample:
                row = _halfway(stack[0], row)
            stack[0] = _with_row_sums_of(_extrapolated(row, previous, update), row)
            previous = row
        return loss

    def refit(self, past: Summary, data: StepData, rows: Matrix, context: RefitContext) -> Refit:
        added = self.width - past.width + math.ceil(self.width / COMPONENTS_PER_NEW_ONE)
        stack = self._start(past, data, rows, added, context.random)
        past_counts = np.concatenate([np.zeros_like(rows), *(factor * past.masses for factor in past.factors)])
        past_counts = with_zero_columns(past_counts, added)
        previous = stack.matrix.copy()
        for age in _momentum_ages(context.effort * REFIT_UPDATES * (2 if data.sample else 1)):
            updated, loss = self._allocation(stack, data, len(past.factors) + 1)
            updated += past_counts
            _normalise_all_but_steps(stack.split(updated))
            if data.sample:
                updated = _halfway(stack.matrix, updated)
            stack.matrix[:] = _extrapolated(updated, previous, age)
            stack[0] = _with_row_sums_of(stack[0], updated[: len(rows)])
            _normalise_all_but_steps(stack.factors)
            previous = updated

        rows, *factors = stack.factors
        widening = np.eye(past.width, past.width + added)
        step_gram = widening.T @ past.step_gram @ widening + rows.T @ _unit_sums(rows.T).T
        masses = past.masses @ widening + rows.sum(axis=0)
        summary, merging = _merged(Summary(factors, step_gram, masses), self.width)
        return Refit(summary, rows @ merging, widening @ merging, loss)

    def summary_of(self, rows: Matrix, factors: Sequence[Matrix]) -> tuple[Summary, Matrix]:
        factors, sizes = normalised(factors, np.array([factor.sum(axis=0) for factor in factors]))
        rows = rows.clip(0) * sizes
        weighted = self.step_weights(len(rows)) * rows
        return Summary(factors, weighted.T @ _unit_sums(rows.T).T, weighted.sum(axis=0)), sizes

    def least_loss_in_closed_form(self, totals: Totals) -> float:
        return totals.sum - totals.x_log_x

    def _start(self, past: Summary, data: StepData, rows: Matrix, added: int, random: np.random.Generator) -> Stack:
        """Return the summary's components, smoothed towards the new steps' marginal sums, and `added` random ones."""
        ones = Stack([np.ones((len(factor), 1)) for factor in (rows, *past.factors)])
        sums_by_slice, _ = data.allocation(ones, len(past.factors) + 1)
        step_totals, *marginals = ones.split(sums_by_slice)
        explained = rows.sum(axis=1, keepdims=True)
        step_totals = np.where(explained > LEAST_EXPLAINED * step_totals, explained, step_totals)
        # The first steps have no projections, so all of their counts are spread over the new components.
        spread = step_totals / self.width * (SMOOTHING if rows.size else 1)
        # The random step rows vary a little about their mean, and the random columns a lot.
        factors = [np.hstack([rows + spread, spread * random.gamma(4, 1 / 4, (len(rows), added))])]
        for factor, marginal in zip(past.factors, map(_unit_sums, marginals), strict=True):
            random_columns = marginal * random.gamma(0.5, size=(len(marginal), added))
            factors.append(_unit_sums(np.hstack([factor + SMOOTHING * marginal, random_columns])))
        return Stack(factors)

    def _allocation(self, stack: Stack, data: StepData, modes: int) -> tuple[Matrix, float]:
        """Return the counts that each component is allocated in each slice of the first `modes`, and the loss.

        Under Poisson's loss they are Σ m_r x / m over the slice, where m_r is the component's part of the model m.
        Another loss's slope is split into p - q, with both at least 0, as Poisson's is into 1 - x / m.
        Its counts are Σ m_r · Σ m_r q / Σ m_r p.
        """
        sample = data.sample
        if not sample:
            counts, x_log_m = data.allocation(stack, modes)
            return counts, float(stack[0].sum()) - x_log_m
        model = sample.model(stack)
        slopes = self.array_loss.slope(sample.values, model)
        positive_part = np.maximum(self.array_loss.slope(np.zeros_like(model), model), slopes).clip(ZERO_GUARD)
        numerators = sample.by_slice_and_component(stack, sample.weights * (positive_part - slopes), modes)
        denominators = sample.by_slice_and_component(stack, sample.weights * positive_part, modes)
        if self.loss.needs_listed_cells:  # then the sample has no zeros, and says nothing of a slice's sum
            masses = stack[0].sum(axis=0)
            current = np.concatenate([stack[0], *(factor * masses for factor in stack.factors[1:modes])])
        else:
            current = sample.by_slice_and_component(stack, np.array(sample.weights), modes)
        counts = np.where(denominators > 0, current * (numerators / (denominators + ZERO_GUARD)), current)
        return counts, self.loss_of(sample, model)

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Merge components down to the rank, and then fit them to the summary's own values under Poisson's loss."""
        merged, merging = _merged(past, self.rank)
        rows = rows.clip(0)  # a change of basis from the dense fitter may have both signs
        if not rows.any():
            return [rows @ merging, *merged.factors], 0.0
        remembered_rows = _unit_sums(rows) * past.masses  # in which each component has the mass that is remembered
        wide = Stack([remembered_rows, *past.factors])
        count = np.clip(SAMPLES_PER_FACTOR_ENTRY * self.rank * sum(map(len, past.factors)), LEAST_SAMPLES, MOST_SAMPLES)
        if math.prod(map(len, wide.factors)) <= count:  # a sample's noise can exceed that of large counts
            cells = _all_cells_of(wide)
        else:
            cells = _sample_of(wide, count // self.width + 1, random)
        mixing, *factors = _fitted_to_cells(cells, remembered_rows, merged, merging)
        narrow = Stack([remembered_rows @ mixing.T, *factors])
        added_loss = cells.values @ np.log((cells.model(wide) + ZERO_GUARD) / (cells.model(narrow) + ZERO_GUARD))
        return [rows @ mixing.T, *factors], float(added_loss)


def _fitted_to_cells(cells: CellList, wide_rows: Matrix, merged: Summary, merging: Matrix) -> list[Matrix]:
    """Fit a narrow model to `cells` by EM, from the `merged` summary. Return a mixing matrix P, and then the factors.

    The narrow model's step rows are `wide_rows` Pᵀ. Each column of P shares one wide component among the narrow ones.
    """
    data = StepData([cells])
    prior_counts = [SMOOTHING * factor * merged.masses for factor in merged.factors]  # for rows that a sample misses
    smoothed = [factor + SMOOTHING * factor.mean(axis=1, keepdims=True) for factor in merged.factors]
    current = previous = [_unit_sums(each) for each in (merging.T + SMOOTHING, *smoothed)]
    for age in _momentum_ages(NARROWING_UPDATES):
        mixing, *factors = current
        stack = Stack([wide_rows @ mixing.T, *factors])
        allocated, _ = data.allocation(stack, len(current))
        step_counts, *factor_counts = stack.split(allocated)
        mixing_counts = mixing * ((step_counts / (stack[0] + ZERO_GUARD)).T @ wide_rows)
        updated = [_unit_sums(each) for each in (mixing_counts, *map(np.add, factor_counts, prior_counts))]
        current = [_unit_sums(_extrapolated(new, old, age)) for new, old in zip(updated, previous, strict=True)]
        previous = updated
    return current


def _all_cells_of(model: Stack) -> CellList:
    """Return every cell, with the model's value."""
    lengths = list(map(len, model.factors))
    cells = CellList(every_cell(lengths), np.empty(math.prod(lengths)))
    cells.values[:] = cells.model(model)
    return cells


def _sample_of(model: Stack, count: int, random: np.random.Generator) -> CellList:
    """Draw `count` cells for each component. On average, the values drawn in a cell add up to the model's value there.

    In each mode, the indices are a systematic sample from the component's flattened column, in random order.
    """
    probabilities = Stack([_unit_sums(factor**FLATTENING) for factor in model.factors])
    coords = []
    for factor in probabilities.factors:
        drawn = [systematic_sample(cumulative, count, random) for cumulative in factor.cumsum(axis=0).T]
        coords.append(random.permuted(drawn, axis=1).ravel())
    cells = CellList(np.stack(coords, axis=1), np.empty(coords[0].size))
    cells.values[:] = cells.model(model) / (count * cells.model(probabilities) + ZERO_GUARD)
    return cells


def _merged(summary: Summary, width: int) -> tuple[Summary, Matrix]:
    """Merge the components that are most alike, until `width` are left.

    Return the new summary, and the matrix of zeros and ones that says which new component each old one went into.
    """
    masses = summary.masses + MODEL_GUARD
    # `by_merging` needs the Gram matrices of the entries' square roots. For the steps, whose rows are not at hand,
    # the summary's own matrix stands in, scaled so that it has the masses on its diagonal.
    sizes = np.sqrt(summary.step_gram.diagonal() / masses) + NORM_GUARD
    root_factors = [np.sqrt(factor) for factor in summary.factors]
    root_grams = np.array([summary.step_gram / sizes / sizes[:, None], *grams_of(root_factors)])
    diagonals = np.einsum("krr->kr", root_grams)
    diagonals[0] = masses
    diagonals[1:] = 1
    merging = (by_merging(root_grams, width)[1] > 0).astype(float)
    factors = [_unit_sums(factor * masses @ merging) for factor in summary.factors]
    return Summary(factors, merging.T @ summary.step_gram @ merging, masses @ merging), merging


def _momentum_ages(updates: int) -> list[int]:
    """Return the age of the momentum for each of so many `updates`. The last has none, since its result is kept."""
    return [*range(updates - 1), 0]


def _extrapolated(current: Matrix, previous: Matrix, age: int) -> Matrix:
    return extrapolated_in_logs(current, previous, capped_momentum(MOMENTUM_PACE * age), ZERO_GUARD)


def _halfway(current: Matrix, target: Matrix) -> Matrix:
    """Return the geometric mean. Under a loss that is steeper than Poisson's, a whole update would overshoot."""
    return np.asarray(np.sqrt(current * target))


def _with_row_sums_of(rows: Matrix, others: Matrix) -> Matrix:
    """Return the `rows`, each scaled to have the same sum as its counterpart among the `others`."""
    return np.asarray(_unit_sums(rows.T).T * others.sum(axis=1, keepdims=True))


def _normalise_all_but_steps(factors: Sequence[Matrix]) -> None:
    for factor in factors[1:]:
        _unit_sums(factor, out=factor)


def _unit_sums(columns: Matrix, out: Matrix | None = None) -> Matrix:
    """Return the `columns`, each divided by its sum. A column of zeros stays so."""
    return np.asarray(np.divide(columns, np.einsum("ir->r", columns) + ZERO_GUARD, out=out))
