"""Fit a stream by least squares, with ALS on the new steps and the summary together.

The summary has factors W_k, and step rows S of which only Sᵀ S is used. The new model has factors A_k and rows R for
the new steps X. Its rows for the past are S T, where T is a change of basis. A refit lowers

    ‖X - [[R, A]]‖² + ‖[[S, W]] - [[S T, A]]‖²

Any other loss with unbounded factors takes the place of the first term, and is fitted through quadratics above it.
Those have one curvature for all cells, so dense steps go to `dense.replay` where they can.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import all_but, grams_of
from shmbridge.solvers.methods.recipes.narrowing import by_dropping
from shmbridge.solvers.methods.stream.fitters.fitter import (
    Fitter,
    RefitContext,
    normalised,
    with_zero_columns,
)
from shmbridge.solvers.methods.stream.fitters.narrowing import narrowed
from shmbridge.solvers.methods.stream.fitters.row_solve import DEGENERACY_RIDGE, ROUNDING, WORTHWHILE_GAIN, solve_rows
from shmbridge.solvers.methods.stream.state.summary import Refit, Summary
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix

# A refit takes the least sweeps times its effort. Under least squares it goes on while each sweep is worthwhile, up to
# MOST_EXTENSION times as long. Another loss needs more, since each update only minimises a bound.
LEAST_SWEEPS = 2
MOST_EXTENSION = 4
SAMPLED_SWEEPS = 5
SAMPLED_PROJECTION_UPDATES = 6

COMPONENTS_PER_NEW_ONE = 8  # a refit tries one random component for every so many, so that new patterns can enter
RANDOM_ENTRY_SHIFT = 0.4  # off uniform entries from 0 to 1. They get both signs, and still lean towards a baseline
SURPRISE = 2  # times the usual excess loss. Above that, one pattern may make up most of the residual
MOST_DOMINANT_SWEEPS = 30  # for one dominant component, while those of the past stay still

# The search for a quadratic that lies above a sampled loss.
MOST_CURVATURE_TRIALS = 60
CURVATURE_GROWTH = 4  # after a trial that failed
CURVATURE_SLACK = 1.5  # a step still lowers the loss if the true curvature is under twice the one assumed
LOSS_ROUNDING = 1e-12  # of a sampled loss. A smaller difference says nothing of its curvature

Solve = Callable[[Matrix, Matrix, Matrix], Matrix]  # takes the same arguments as `solve_rows`


class SquaresFitter(Fitter):
    """A SquaresFitter fits least squares, and any other loss whose factors have no bounds."""

    def project(self, stack: Stack, gram: Matrix, data: StepData, total: float) -> float:
        stack[0] = np.zeros(1)
        term = self._data_term(data, stack)
        for _ in range(SAMPLED_PROJECTION_UPDATES if data.sample else 1):
            term.update(0, gram, 0.0, 0.0)
        return term.loss(gram)

    def refit(self, past: Summary, data: StepData, rows: Matrix, context: RefitContext) -> Refit:
        stack = Stack([rows, *past.factors])
        change_of_basis = np.eye(past.width)
        # A pattern can dominate only if it makes up most of the residual, and outweighs a component of the past.
        weakest = past.step_gram.diagonal().min() if past.width else 0.0
        if context.excess > max(SURPRISE * context.usual_excess, weakest):
            stack, change_of_basis = self._with_dominant_components(past, data, stack, change_of_basis, context)

        lacking = max(self.width - change_of_basis.shape[1], 0)
        count = lacking + math.ceil(self.width / COMPONENTS_PER_NEW_ONE)
        fit = self._with_random_components(past, data, stack, change_of_basis, count, context.random)
        fewest = context.effort * (SAMPLED_SWEEPS if data.sample else LEAST_SWEEPS)
        most = fewest if data.sample else MOST_EXTENSION * fewest
        for sweep in range(1, most + 1):
            error = fit.loss + data.squares
            fit.sweep()
            if sweep >= fewest and not fit.has_gained(error, fit.loss + data.squares):
                break

        fit = fit.narrowed(self.width)
        fit.sweep()
        return fit.result()

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        return narrowed(past, rows, self.rank, self.options.nonneg, self.options.forget, random)

    def summary_of(self, rows: Matrix, factors: Sequence[Matrix]) -> tuple[Summary, Matrix]:
        factors, sizes = normalised(factors, np.array([np.linalg.norm(factor, axis=0) for factor in factors]))
        rows = rows * sizes
        return Summary(factors, rows.T @ (self.step_weights(len(rows)) * rows), np.zeros(0)), sizes

    def least_loss_in_closed_form(self, totals: Totals) -> float:
        return -totals.squares

    def _data_term(self, data: StepData, stack: Stack) -> "_DataTerm":
        return _SampledLoss(data, stack, self, data.sample) if data.sample else _SquaredError(data, stack)

    def _with_dominant_components(
        self, past: Summary, data: StepData, stack: Stack, change_of_basis: Matrix, context: RefitContext
    ) -> tuple[Stack, Matrix]:
        """Give each pattern that dominates the residual a component of its own, while those of the past stay still.

        ALS would turn all components towards such a pattern, be it a baseline or one wild cell. They would then lose
        what they held, and be too nearly parallel to learn anything else. Return the wider stack and change of basis.
        """
        least = self.least_loss(data, Totals(squares=data.squares))
        for _ in range(self.rank):
            fit = self._with_random_components(past, data, stack, change_of_basis, 1, context.random)
            initial_excess = fit.loss - least
            if initial_excess <= SURPRISE * context.usual_excess:
                break
            for sweep in range(MOST_DOMINANT_SWEEPS):
                excess = fit.loss - least
                fit.sweep(only_new=True)
                if sweep and not fit.has_gained(excess, fit.loss - least):  # the first may only find the direction
                    break
            stack = fit.stack
            change_of_basis = fit.change_of_basis
            if not fit.has_gained(initial_excess, fit.loss - least):
                break
        return stack, change_of_basis

    def _with_random_components(
        self,
        past: Summary,
        data: StepData,
        stack: Stack,
        change_of_basis: Matrix,
        count: int,
        random: np.random.Generator,
    ) -> "_JointFit":
        """Begin a fit with `count` random components beside those in `stack`."""
        rows, *factors = stack.factors
        wider_factors = [np.hstack([factor, _random_columns(len(factor), count, random)]) for factor in factors]
        wider = Stack([with_zero_columns(rows, count), *wider_factors])
        fit = _JointFit(past, with_zero_columns(change_of_basis, count), self._data_term(data, wider))
        fit.update_steps()
        return fit


def _random_columns(length: int, count: int, random: np.random.Generator) -> Matrix:
    columns = random.random((length, count)) - RANDOM_ENTRY_SHIFT
    return np.asarray(columns / np.linalg.norm(columns, axis=0))


def _solve_last_columns(first: int, sides: Matrix, gram: Matrix, rows: Matrix) -> Matrix:
    """Do as `solve_rows` does, but leave the columns before the `first` as they are."""
    remaining_sides = sides[:, first:] - rows[:, :first] @ gram[:first, first:]
    return np.hstack([rows[:, :first], solve_rows(remaining_sides, gram[first:, first:], rows[:, first:])])


class _DataTerm:
    """A _DataTerm is the new steps' term of the objective, for the model in `stack`.

    Near that model it is taken to be `curvature` times a squared error.
    """

    def __init__(self, data: StepData, stack: Stack, curvature: float = 1.0) -> None:
        self.data = data
        self.stack = stack
        self.curvature = curvature

    def with_stack(self, stack: Stack) -> "_DataTerm":
        """Return the same term for another model."""
        raise NotImplementedError

    def update(
        self,
        mode: int,
        gram: Matrix,
        other_gram: Matrix | float,
        other_sides: Matrix | float,
        solve: Solve = solve_rows,
    ) -> None:
        """Lower the objective by changing one mode's factor, in place.

        `gram` is the elementwise product of the other modes' Gram matrices, with the new steps as mode 0.
        The objective's other terms add `other_gram` and `other_sides` to the normal equations.
        """
        raise NotImplementedError

    def loss(self, gram: Matrix) -> float:
        """Return the term's value, straight after an `update` of mode 0 with the same `gram`."""
        raise NotImplementedError


class _SquaredError(_DataTerm):
    """A _SquaredError is ‖X - M‖² - ‖X‖² = ‖M‖² - 2 ⟨X, M⟩ for the model M, over all cells of the new steps X."""

    _inner_product = 0.0

    def with_stack(self, stack: Stack) -> "_SquaredError":
        return _SquaredError(self.data, stack)

    def update(
        self,
        mode: int,
        gram: Matrix,
        other_gram: Matrix | float,
        other_sides: Matrix | float,
        solve: Solve = solve_rows,
    ) -> None:
        stack = self.stack
        mttkrp = self.data.mttkrp(stack, mode)
        stack[mode] = solve(mttkrp + other_sides, gram + other_gram, stack[mode])
        self._inner_product = float(np.vdot(mttkrp, stack[mode]))

    def loss(self, gram: Matrix) -> float:
        rows = self.stack[0]
        return float(np.vdot(rows @ gram, rows)) - 2 * self._inner_product


class _SampledLoss(_DataTerm):
    """A _SampledLoss is any loss f over a weighted sample of the new steps' cells.

    An update of a factor by Δ minimises the bound f + ⟨∇f, Δ⟩ + c ⟨Δ G, Δ⟩, where G is the Gram matrix of the other
    modes. The curvature c is found by backtracking.
    """

    def __init__(self, data: StepData, stack: Stack, fitter: Fitter, sample: CellList, curvature: float = 1.0) -> None:
        super().__init__(data, stack, curvature)
        self._fitter = fitter
        self._sample = sample
        self._model = sample.model(stack)
        self._loss = fitter.loss_of(sample, self._model)

    def with_stack(self, stack: Stack) -> "_SampledLoss":
        return _SampledLoss(self.data, stack, self._fitter, self._sample, self.curvature)

    def update(
        self,
        mode: int,
        gram: Matrix,
        other_gram: Matrix | float,
        other_sides: Matrix | float,
        solve: Solve = solve_rows,
    ) -> None:
        stack = self.stack
        sample = self._sample
        start = stack[mode].copy()
        gradient = sample.weighted_products(stack, self._fitter.array_loss.slope(sample.values, self._model), mode)
        for _ in range(MOST_CURVATURE_TRIALS):
            sides = self.curvature * start @ gram - gradient / 2 + other_sides
            stack[mode] = solve(sides, self.curvature * gram + other_gram, start)
            change = stack[mode] - start
            model = sample.model(stack)
            loss = self._fitter.loss_of(sample, model)
            squared_change = float(np.vdot(change @ gram, change))
            above_tangent = loss - self._loss - float(np.vdot(gradient, change))
            if above_tangent <= CURVATURE_SLACK * self.curvature * squared_change:
                self._model = model
                self._loss = loss
                if squared_change > 0:  # the next update starts from the curvature that was met, or half of this one
                    self.curvature = max(above_tangent / squared_change, self.curvature / 2)
                return
            if abs(above_tangent) < LOSS_ROUNDING * abs(self._loss):
                break
            self.curvature *= CURVATURE_GROWTH
        stack[mode] = start

    def loss(self, gram: Matrix) -> float:
        return self._loss


class _JointFit:
    """A _JointFit is one model of the past and of the new steps, which ALS improves. The module gives its symbols."""

    def __init__(self, past: Summary, change_of_basis: Matrix, term: _DataTerm, ridge: float = 0.0) -> None:
        self.stack = term.stack  # R, and then each A_k
        self.change_of_basis = change_of_basis  # T
        self.loss = 0.0  # of both terms, as of the last `update_steps`
        self._past = past
        self._term = term
        self._ridge_strength = ridge
        self._grams = grams_of(self.stack.factors)
        pairs = zip(past.factors, self.stack.factors[1:], strict=True)
        self._cross_grams = np.array([old.T @ new for old, new in pairs])  # W_kᵀ A_k
        self._past_squares = float(np.vdot(past.step_gram, grams_of(past.factors).prod(axis=0)))  # ‖[[S, W]]‖²

    def has_gained(self, before: float, after: float) -> bool:
        """Say whether an error fell by a worthwhile share, and by more than rounding could explain."""
        return after < (1 - WORTHWHILE_GAIN) * before - ROUNDING * (self._past_squares + abs(self.loss))

    def sweep(self, only_new: bool = False) -> None:
        """Update every mode once. With `only_new`, the components of the past change only their step rows.

        With H = ∏ A_jᵀ A_j and C = ∏ W_jᵀ A_j elementwise over j ≠ k, the past adds (Tᵀ Sᵀ S T) ∘ H to the Gram matrix
        of mode k, and W_k ((Sᵀ S T) ∘ C) to its right sides.
        """
        solve: Solve = partial(_solve_last_columns, self._past.width) if only_new else solve_rows
        grams = self._grams
        step_cross_gram = self._past.step_gram @ self.change_of_basis
        for k, old in enumerate(self._past.factors):
            mode = k + 1
            others = all_but(k, grams[1:])
            past_sides = old @ (step_cross_gram * all_but(k, self._cross_grams))
            past_gram = self.change_of_basis.T @ step_cross_gram * others
            gram = grams[0] * others
            # The ridge follows only the new steps. One on the past would shrink the past again in every refit.
            self._term.update(mode, gram, past_gram + self._ridge(gram), past_sides, solve)
            new = self.stack[mode]
            grams[mode] = new.T @ new
            self._cross_grams[k] = old.T @ new
        self.update_steps()

    def update_steps(self) -> None:
        """Update the change of basis and the new steps' rows, and then the loss.

        The change of basis solves T ∏ A_kᵀ A_k = ∏ W_kᵀ A_k, which projects each old component on the new ones.
        """
        term = self._term
        gram = self._grams[1:].prod(axis=0)
        cross_gram = self._cross_grams.prod(axis=0)
        self.change_of_basis = change = solve_rows(cross_gram, gram, self.change_of_basis)
        term.update(0, gram, self._ridge(gram), 0.0)
        self._grams[0] = self.stack[0].T @ self.stack[0]

        new_loss = term.loss(gram)
        past_error = self._past_squares + np.vdot(self._past.step_gram @ change, change @ gram - 2 * cross_gram)
        self.loss = max(float(past_error), 0) + new_loss
        squares = term.data.squares
        unexplained = 1 if term.data.sample else min(max(new_loss + squares, 0) / (squares + MASS_GUARD), 1)
        self._ridge_strength = DEGENERACY_RIDGE * unexplained

    def narrowed(self, width: int) -> "_JointFit":
        """Return a fit with only `width` components, which make up as well as they can for those that are dropped."""
        mixes = by_dropping(np.array([self._step_gram(), *self._grams[1:]]), width)
        stack = Stack(list(map(np.matmul, self.stack.factors, mixes)))
        change_of_basis = self.change_of_basis @ mixes[0]
        return _JointFit(self._past, change_of_basis, self._term.with_stack(stack), self._ridge_strength)

    def result(self) -> Refit:
        """Return the model as a new summary. Its factors' columns have unit length, and the steps hold the sizes."""
        lengths = np.sqrt(np.einsum("krr->kr", self._grams[1:]))
        factors, sizes = normalised(self.stack.factors[1:], lengths)
        summary = Summary(factors, self._step_gram() * sizes * sizes[:, None], np.zeros(0))
        return Refit(summary, self.stack[0] * sizes, self.change_of_basis * sizes, self.loss)

    def _step_gram(self) -> Matrix:
        """Return the Gram matrix of all steps' rows, Tᵀ Sᵀ S T + c Rᵀ R, where c is the new steps' curvature."""
        change = self.change_of_basis
        return np.asarray(change.T @ self._past.step_gram @ change + self._term.curvature * self._grams[0])

    def _ridge(self, gram: Matrix) -> Matrix:
        return np.diag(gram.diagonal() * (self._ridge_strength * self._term.curvature))
