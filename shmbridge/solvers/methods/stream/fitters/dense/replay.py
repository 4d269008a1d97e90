"""Fit a dense stream by replay: past steps come back as cells whose values are those that their model suits best.

Under a loss such as Huber's or the gamma loss, the cells' curvatures can differ by many orders of magnitude. Neither
a Gram matrix nor counts can then stand in for the past. So the past and the new steps are fitted under the loss itself,
and so is the narrow model. A refit reads only a bounded sample of the past steps, which the summary keeps.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.drawing import every_cell, systematic_sample
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.methods.stream.fitters.dense.newton_fit import NewtonFit, Targets
from shmbridge.solvers.methods.stream.fitters.dense.outliers import (
    credibilities_of,
    joint_discounts,
    step_discounts,
    tamed,
    usual_sizes,
)
from shmbridge.solvers.methods.stream.fitters.earlier_steps import drawn, thinned
from shmbridge.solvers.methods.stream.fitters.fitter import Fitter, RefitContext
from shmbridge.solvers.methods.stream.fitters.row_solve import solve_rows
from shmbridge.solvers.methods.stream.scoring import LATEST_STEPS
from shmbridge.solvers.methods.stream.state.summary import KeptSteps, Refit, Summary
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix

# The share of nonzeros from which replay does better. In sparser steps, a sample misses too many of the cells that hold
# a row in place. A non-negative model needs more. Among many zeros it can run off in the cells that are missed.
LEAST_DENSITY = 0.5
LEAST_NONNEGATIVE_DENSITY = 0.9

PROJECTION_UPDATES = 4
REFIT_SWEEPS = 5  # times the effort, with one spare component
LAST_SWEEPS = 2  # after a component has been dropped
RANK_ONE_SWEEPS = 8  # for the first component of a start, which gives each slice its size

REPLAYED_PER_COMPONENT = 4  # steps. They decide the change of basis, which has one unknown for each component
KEPT_PER_COMPONENT = 16  # steps. Those to replay are drawn from them, and the narrow factors are fitted to them
SAMPLES_PER_FACTOR_ENTRY = 6  # of the replayed steps' cells
LEAST_SAMPLES = 4000  # cost little, and a small model would overfit fewer
HESSIAN_COPIES = 2  # that an update holds at once

NEW_SIZE = 0.01  # of the random components together, beside the model
RANDOM_ENTRY_SHIFT = 0.4  # off uniform entries from 0 to 1. They get both signs, and still lean towards a baseline

# Under normal noise far above Huber's threshold, the loss's mean curvature is its secant at this many times the
# geometric mean of the residuals' sizes.
RESIDUAL_WIDENING = 2.4

# Each start of the narrow model gets a few sweeps, and only the best of them is run to its end.
NARROWING_SAMPLES_PER_FACTOR_ENTRY = 20
LEAST_NARROWING_SAMPLES = 30_000
LEAST_STEP_WEIGHT = 1e-30  # so that a step that is all but forgotten still gets its best row
TRIAL_SWEEPS = 12
MOST_SWEEPS = 150
TOLERANCE = 1e-4  # the fit ends once a sweep takes away less than this share of its excess loss
SAMPLES_PER_ROW_ENTRY = 100  # of a step that the narrow factors were not fitted to
CELLS_AT_ONCE = 200_000  # of those steps


class DenseFitter(Fitter):
    """A DenseFitter fits a built-in loss without a closed form, if enough of the cells are nonzeros.

    Its summaries have the form of those of the `sparse` fitter, so that either can go on from the other's.
    """

    starts_from_typical_row = True

    def __init__(self, sparse: Fitter) -> None:
        super().__init__(sparse.options)
        self._sparse = sparse
        self._lowest, _ = self.loss.bounds
        self.least_density = LEAST_NONNEGATIVE_DENSITY if self._lowest == 0 else LEAST_DENSITY
        # The datum that a model value suits best is in proportion to its mean. Under Rayleigh's loss they differ.
        datum = np.array([2.0])
        self._datum_per_mean = (datum / self.loss.to_mean(self.array_loss.best_for(datum))).item()
        # Huber's is the one robust loss that is built in. Its slope is 2 t at any residual above its threshold t.
        self._threshold = self.loss.derivative(0.0, math.inf) / 2 if self.loss.may_be_robust else None

    def bytes_per_refit(self, row_counts: Sequence[int]) -> int:
        return super().bytes_per_refit(row_counts) + HESSIAN_COPIES * 8 * self.width**2 * max(row_counts)

    def typical_row(self, recent_rows: Matrix) -> Matrix:
        if self._threshold:  # one wild row would move the mean further than a projection's few updates can undo
            return np.asarray(np.quantile(recent_rows[-LATEST_STEPS:], 0.5, axis=0, method="lower"))
        return super().typical_row(recent_rows)

    def project(self, stack: Stack, gram: Matrix, data: StepData, total: float) -> float:
        row, *factors = stack.factors
        fit = NewtonFit(self.array_loss, self._targets_of(data.cells), [row.clip(self._lowest), *factors], self._lowest)
        for _ in range(PROJECTION_UPDATES):
            fit.update(0)
        stack[0] = fit.stack[0]
        return self.loss_of(data.cells, data.cells.model(stack))

    def refit(self, past: Summary, data: StepData, rows: Matrix, context: RefitContext) -> Refit:
        """Fit one model to the new steps and to replayed ones. Its mode 0 has the steps in that order."""
        random = context.random
        kept = past.kept or self._sample_of_steps(context.earlier_rows.whole(), len(rows), random)
        chosen = kept.at(*drawn(kept.rows, kept.weights, REPLAYED_PER_COMPONENT * self.width, random))
        credibilities = credibilities_of(context.misfits, len(rows))
        if past.width:
            fit = self._joint_start(data.cells, rows, credibilities, chosen, past.factors, context)
        else:
            fit = self._first_start(data.cells, [len(rows), *map(len, past.factors)], random)

        fit.run(context.effort * REFIT_SWEEPS)
        change_of_basis = np.eye(past.width, fit.stack.rank)
        while fit.stack.rank > self.width:
            change_of_basis = np.delete(change_of_basis, fit.drop_least_useful(), axis=1)
        fit.run(LAST_SWEEPS)

        all_rows, *factors = fit.stack.factors
        if past.width:
            hessians = fit.hessians(0)[len(rows) :]
            change_of_basis = _regression(chosen.rows, all_rows[len(rows) :], hessians, change_of_basis)
        new, sizes = self._sparse.summary_of(all_rows[: len(rows)], factors)
        rows = all_rows[: len(rows)] * sizes
        change_of_basis = change_of_basis * sizes
        kept = KeptSteps(
            np.vstack([kept.rows @ change_of_basis, rows]),
            np.append(kept.weights, self.step_weights(len(rows))),
            np.append(kept.credibilities, credibilities),
        )
        kept = kept.at(*thinned(kept.rows, kept.weights, KEPT_PER_COMPONENT * self.width, random))
        return Refit(_with_past(new, past, change_of_basis)._replace(kept=kept), rows, change_of_basis, 0.0)

    def _sample_of_steps(self, rows: Matrix, later: int, random: np.random.Generator) -> KeptSteps:
        """Choose the steps to keep for a summary that has none, and weigh them as after `later` more steps."""
        weights = self.step_weights(len(rows))[:, 0]
        positions, weights = thinned(rows, weights, KEPT_PER_COMPONENT * self.width, random)
        return KeptSteps(rows[positions], weights * self.options.forget**later, np.ones(positions.size))

    def _first_start(self, cells: CellList, lengths: Sequence[int], random: np.random.Generator) -> NewtonFit:
        """Begin a fit to the `cells` of a stream's first steps, with one fitted component and small random ones."""
        if self._threshold:  # a wild cell could capture even that component, so the values are first judged by size
            zeros = Stack([np.zeros((length, 1)) for length in lengths])
            rough = self._rank_one_fit(self._targets_of(tamed(cells, zeros, self._threshold)), lengths, self._lowest)
            targets = self._targets_of(tamed(cells, rough.stack, self._threshold))
            fit = NewtonFit(self.array_loss, targets, rough.stack.factors, self._lowest)
        else:
            fit = self._rank_one_fit(self._targets_of(cells), lengths, self._lowest)
        return _with_random_components(fit, self.width - 1, self._lowest, random)

    def _joint_start(
        self,
        cells: CellList,
        rows: Matrix,
        credibilities: Matrix,
        chosen: KeptSteps,
        factors: Sequence[Matrix],
        context: RefitContext,
    ) -> NewtonFit:
        """Begin a fit to the new steps' `cells` and to the `chosen` earlier steps, with one random component more."""
        earlier = Stack([chosen.rows.clip(self._lowest), *factors])  # a change of basis has both signs
        samples = max(SAMPLES_PER_FACTOR_ENTRY * earlier.matrix.size, LEAST_SAMPLES)
        replayed = self._sample_of(earlier, chosen.weights, samples, context.random)
        replayed.cells.coords[:, 0] += len(rows)
        if self._threshold:
            projection = Stack([rows, *factors])
            cells = tamed(cells, projection, self._threshold)
            replayed = _softened(replayed, cells, projection, self._threshold, context)
            discounts = joint_discounts(cells, credibilities, chosen, factors)
            targets = self._targets_of(cells).followed_by(replayed).discounted(discounts)
        else:
            targets = self._targets_of(cells).followed_by(replayed)
        fit = NewtonFit(self.array_loss, targets, [np.vstack([rows, earlier[0]]), *factors], self._lowest)
        fit = _with_random_components(fit, 1, self._lowest, context.random)
        fit.update(0)
        return fit

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Fit the narrow model to the values of the wide one, for some of the steps and then for each."""
        lowest, _ = self.loss.bounds_if(self.options.nonneg)
        kept = past.kept or self._sample_of_steps(rows, 0, random)
        rows = rows.clip(self._lowest)
        some_rows = kept.rows.clip(self._lowest)
        wide = Stack([some_rows, *past.factors])
        samples = max(NARROWING_SAMPLES_PER_FACTOR_ENTRY * self.rank * len(wide.matrix), LEAST_NARROWING_SAMPLES)
        targets = self._sample_of(wide, kept.weights + LEAST_STEP_WEIGHT, samples, random)
        if self._threshold:
            targets = targets.discounted(step_discounts(kept, past.factors))
        trials = (start.run(TRIAL_SWEEPS) for start in self._narrow_starts(past, wide, targets, lowest, random))
        fit = min(trials, key=lambda trial: trial.excess).run(MOST_SWEEPS, TOLERANCE)
        if len(some_rows) == len(rows):
            return fit.stack.factors, 0.0

        narrow_rows, *factors = fit.stack.factors
        mixing = _regression(some_rows, narrow_rows, fit.hessians(0), np.zeros((past.width, self.rank)))
        samples_per_step = SAMPLES_PER_ROW_ENTRY * self.rank
        projections = []
        for batch in np.array_split(rows, min(math.ceil(len(rows) * samples_per_step / CELLS_AT_ONCE), len(rows))):
            wide = Stack([batch, *past.factors])
            targets = self._sample_of(wide, np.ones(len(batch)), samples_per_step * len(batch), random)
            fit = NewtonFit(self.array_loss, targets, [(batch @ mixing).clip(lowest), *factors], lowest)
            for _ in range(TRIAL_SWEEPS):
                fit.update(0)
            projections.append(fit.stack[0])
        return [np.vstack(projections), *factors], 0.0

    def _narrow_starts(
        self, past: Summary, wide: Stack, targets: Targets, lowest: float, random: np.random.Generator
    ) -> Iterator[NewtonFit]:
        """Yield fits to try: the sparse fitter's narrow model, and one that drops wide components.

        A random model takes the place of the second if only the narrow factors have to be non-negative.
        """
        yield NewtonFit(self.array_loss, targets, self._sparse.narrowed(past, wide[0], random)[0], lowest)
        if lowest == self._lowest:
            fit = NewtonFit(self.array_loss, targets, wide.factors, lowest)
            while fit.stack.rank > self.rank:
                fit.drop_least_useful()
                fit.run(1)
            yield fit
        else:
            fit = self._rank_one_fit(targets, list(map(len, wide.factors)), lowest)
            yield _with_random_components(fit, self.rank - 1, lowest, random) if self.rank > 1 else fit

    def _rank_one_fit(self, targets: Targets, lengths: Sequence[int], lowest: float) -> NewtonFit:
        """Fit one component from a constant start, which gives each slice its size."""
        cells = targets.cells
        mean_size = float(np.average(np.abs(cells.values), weights=cells.weights))
        factors = [np.ones((length, 1)) for length in lengths]
        factors[0] *= max(self.loss.link(mean_size or 1.0), lowest)
        return NewtonFit(self.array_loss, targets, factors, lowest).run(RANK_ONE_SWEEPS)

    def _targets_of(self, cells: CellList) -> Targets:
        return Targets.of(cells, self.array_loss.best_for(cells.values))

    def _sample_of(self, model: Stack, step_weights: Matrix, count: int, random: np.random.Generator) -> Targets:
        """Return up to `count` weighted cells that stand for all of a model's, with the data that it suits best.

        Every step is drawn equally often. In each other mode, half of the draws follow the components' squares, so
        that one which lies in a few slices is met too.
        """
        lengths = list(map(len, model.factors))
        if math.prod(lengths) <= count:
            coords = every_cell(lengths)
            weights = step_weights[coords[:, 0]]
        else:
            chances = [np.ones(lengths[0])]
            chances += [1 + _relative_squares(factor) for factor in model.factors[1:]]
            chances = [each / each.sum() for each in chances]
            drawn = [random.permutation(systematic_sample(each.cumsum(), count, random)) for each in chances]
            coords = np.stack(drawn, axis=1)
            weights = step_weights[drawn[0]] / (count * math.prod(map(np.take, chances, drawn)))
        cells = CellList(coords, np.empty(len(coords)), weights)
        best = cells.model(model)
        cells.values[:] = self._datum_per_mean * self.loss.to_mean(best)
        return Targets.of(cells, best)


def _softened(replayed: Targets, new: CellList, projection: Stack, threshold: float, context: RefitContext) -> Targets:
    """Give the `replayed` cells the curvature that Huber's loss has at their usual residuals in the `new` steps.

    They have no residuals themselves, so the past would be far stiffer than its data were. The residuals of a
    surprising step are first shrunk to the usual size, or it would loosen the past and then drag it away.
    """
    residuals = RESIDUAL_WIDENING * np.abs(new.model(projection) - new.values)
    if 0 < context.usual_excess < context.excess:
        residuals *= context.usual_excess / context.excess
    lengths = dict(enumerate(map(len, projection.factors[1:]), 1))
    usual = usual_sizes(new, np.maximum(residuals, threshold), replayed.cells.coords, lengths)
    return replayed._replace(stiffness=threshold / np.maximum(usual, threshold))


def _with_past(new: Summary, past: Summary, change_of_basis: Matrix) -> Summary:
    """Add the sums over the `past` steps to a summary of the `new` ones."""
    step_gram = new.step_gram + change_of_basis.T @ past.step_gram @ change_of_basis
    if not past.masses.size:
        return new._replace(step_gram=step_gram)
    return Summary(new.factors, step_gram, new.masses + (past.masses @ change_of_basis).clip(0))


def _with_random_components(fit: NewtonFit, count: int, lowest: float, random: np.random.Generator) -> NewtonFit:
    """Begin a fit with `count` small random components more. Their entries follow the sizes of the slices."""
    rows, *factors = fit.stack.factors
    step_sizes = np.abs(rows) @ np.prod([np.abs(factor).mean(axis=0) for factor in factors], axis=0)
    columns = [np.outer(step_sizes, np.full(count, NEW_SIZE / count))]
    for factor in factors:
        shape = (len(factor), count)
        entries = random.exponential(size=shape) if lowest == 0 else random.random(shape) - RANDOM_ENTRY_SHIFT
        columns.append(entries * (np.sqrt(_relative_squares(factor)) + NEW_SIZE)[:, None])
    return fit.with_factors([np.hstack(pair) for pair in zip(fit.stack.factors, columns, strict=True)])


def _relative_squares(factor: Matrix) -> Matrix:
    """Return the mean square of each row, where every column is scaled to a mean square of 1."""
    squares = factor * factor
    return np.asarray((squares / (squares.mean(axis=0) + ZERO_GUARD)).mean(axis=1))


def _regression(old_rows: Matrix, new_rows: Matrix, hessians: Matrix, guess: Matrix) -> Matrix:
    """Return the T that minimises ‖old_rows T - new_rows‖², where each step counts by the size of its row's Hessian.

    What the rows leave undecided stays as in the `guess`.
    """
    diagonals = np.einsum("irr->ir", hessians)
    step_weights = (diagonals / (diagonals.sum(axis=0) + ZERO_GUARD)).mean(axis=1, keepdims=True)
    weighted = step_weights * old_rows
    return solve_rows(new_rows.T @ weighted, old_rows.T @ weighted, guess.T).T
