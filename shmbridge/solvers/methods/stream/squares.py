"""Folding by least squares: ALS on the new steps and the old model together. docs/streams.md has the formulas.

Another loss with free factors is fitted through quadratics that lie above it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.methods.recipes.narrowing import by_dropping
from shmbridge.solvers.methods.stream.batch import Batch
from shmbridge.solvers.methods.stream.folding import Background, Folded, Folding, Summary, grams_of, widened
from shmbridge.solvers.methods.stream.narrowing import DEAD, GUARD, ROUNDING, WORTHWHILE, narrowed, solved
from shmbridge.solvers.methods.stream.pieces import Stack
from shmbridge.tensor import Matrix

SWEEPS, SAMPLED_SWEEPS, SAMPLED_PROJECTIONS = 2, 5, 6
WIDTH_PER_DRAW = 8
MORE_SWEEPS = 4  # times the least, while each is worthwhile
MOST_LONE_SWEEPS = 30  # for dominant components, while the others stay still

Solve = Callable[[Matrix, Matrix, Matrix], Matrix]


class Squares(Folding):
    def project(self, stack: Stack, gram: Matrix, batch: Batch, total: float) -> float:
        stack[0] = np.zeros(1)
        data = _Data(self, batch, stack)
        for _ in range(SAMPLED_PROJECTIONS if batch.sample else 1):
            data.update(0, gram, 0.0, 0.0)
        return data.loss(gram)

    def fold(self, past: Summary, batch: Batch, rows: Matrix, background: Background) -> Folded:
        stack = Stack([rows, *past.factors])
        turn = np.eye(len(past.gram))
        # A pattern can dominate only if it makes up most of the residual, and outweighs a component of the past.
        weakest = past.gram.diagonal().min() if past.gram.size else 0.0
        if background.excess > max(2 * background.usual_excess, weakest):
            stack, turn = self._with_dominant(past, batch, stack, turn, background)
        draws = max(self.width - turn.shape[1], 0) + math.ceil(self.width / WIDTH_PER_DRAW)
        fit = self._with_drawn(past, batch, stack, turn, draws, background.random)
        fewest = background.effort * (SAMPLED_SWEEPS if batch.sample else SWEEPS)
        for sweep in range(1, fewest * (1 if batch.sample else MORE_SWEEPS) + 1):
            error = fit.loss + batch.squares
            fit.sweep()
            if sweep >= fewest and not fit.has_gained(error, fit.loss + batch.squares):
                break
        (fit := fit.narrowed(self.width)).sweep()
        lengths = np.sqrt(np.einsum("krr->kr", fit.grams[1:]))
        factors = [f / np.where(n > 0, n, 1) for f, n in zip(fit.stack.factors[1:], lengths, strict=True)]
        sizes = lengths.prod(axis=0)
        summary = Summary(factors, fit.step_gram() * sizes * sizes[:, None], np.zeros(0))
        return Folded(summary, fit.stack[0] * sizes, fit.turn * sizes, fit.loss)

    def _with_dominant(
        self, past: Summary, batch: Batch, stack: Stack, turn: Matrix, background: Background
    ) -> tuple[Stack, Matrix]:
        """Give each pattern that dominates the residual a component of its own, while those of the past stay still.

        ALS would turn all components towards such a pattern, be it a baseline or one wild cell. They would then lose
        what they held, and be too nearly parallel to learn anything else.
        """
        least = self.least_loss_of(batch.sample) if batch.sample else -batch.squares
        for _ in range(self.rank):
            fit = self._with_drawn(past, batch, stack, turn, 1, background.random)
            without = fit.loss - least
            if without <= 2 * background.usual_excess:
                break
            for sweep in range(MOST_LONE_SWEEPS):
                before = fit.loss - least
                fit.sweep(only_new=True)
                if sweep and not fit.has_gained(before, fit.loss - least):  # the first may only find the direction
                    break
            stack, turn = fit.stack, fit.turn
            if not fit.has_gained(without, fit.loss - least):
                break
        return stack, turn

    def _with_drawn(
        self, past: Summary, batch: Batch, stack: Stack, turn: Matrix, count: int, random: np.random.Generator
    ) -> "_Joint":
        """Begin a fit with `count` random components beside those in `stack`."""
        rows, *factors = stack.factors
        wider = Stack([widened(rows, count), *(np.hstack([f, _drawn(f, count, random)]) for f in factors)])
        fit = _Joint(past, wider, widened(turn, count), _Data(self, batch, wider))
        fit.update_steps()
        return fit

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        return narrowed(past, rows, self.rank, self.options.nonneg, self.options.forget, random)


def _solved_from(first: int, sums: Matrix, gram: Matrix, rows: Matrix) -> Matrix:
    """Do as `solved` does, but leave the columns before the `first` as they are."""
    rest = sums[:, first:] - rows[:, :first] @ gram[:first, first:]
    return np.hstack([rows[:, :first], solved(rest, gram[first:, first:], rows[:, first:])])


def _drawn(factor: Matrix, count: int, random: np.random.Generator) -> Matrix:
    columns = random.random((len(factor), count)) - 0.4
    return np.asarray(columns / np.linalg.norm(columns, axis=0))


class _Data:
    """The new steps' part of the objective, as `weight` times a squared error."""

    def __init__(self, squares: Squares, batch: Batch, stack: Stack, weight: float = 1.0) -> None:
        self._squares, self.batch, self._stack, self._sample = squares, batch, stack, batch.sample
        self.weight, self._inner = weight, 0.0
        if self._sample:
            self._model = self._sample.model(stack)
            self._loss = squares.loss_of(self._sample, self._model)

    def with_stack(self, stack: Stack) -> "_Data":
        return _Data(self._squares, self.batch, stack, self.weight)

    def update(
        self, mode: int, gram: Matrix, other_gram: Matrix | float, other_sums: Matrix | float, solve: Solve = solved
    ) -> None:
        """Solve for a mode. `gram` is that of the other modes on these steps, and the rest is from other terms."""
        stack, sample = self._stack, self._sample
        if not sample:
            products = self.batch.products(stack, mode)
            stack[mode] = solve(products + other_sums, gram + other_gram, stack[mode])
            self._inner = float(np.vdot(products, stack[mode]))
            return
        before, sums = stack[mode].copy(), np.zeros((stack.offsets[mode + 1], len(gram)))
        sample.add_products(sums, stack, sample.weights * self._squares.slopes(sample.values, self._model), mode)
        gradient = sums[stack.offsets[mode] :]
        for _ in range(60):  # until the quadratic is steep enough
            pull = self.weight * before @ gram - gradient / 2 + other_sums
            stack[mode] = solve(pull, self.weight * gram + other_gram, before)
            step, model = stack[mode] - before, sample.model(stack)
            loss, moved = self._squares.loss_of(sample, model), float(np.vdot(step @ gram, step))
            if (bend := loss - self._loss - float(np.vdot(gradient, step))) <= 1.5 * self.weight * moved:
                self._model, self._loss = model, loss
                self.weight = max(bend / moved, self.weight / 2) if moved > 0 else self.weight
                return
            if abs(bend) < 1e-12 * abs(self._loss):  # only rounding is left
                break
            self.weight *= 4
        stack[mode] = before

    def loss(self, gram: Matrix) -> float:
        """After an `update` of the step rows, with the same `gram`."""
        rows = self._stack[0]
        return self._loss if self._sample else float(np.vdot(rows @ gram, rows)) - 2 * self._inner


class _Joint:
    """One model of the past and of the new steps. The past's rows are the old ones times `turn`."""

    def __init__(self, past: Summary, stack: Stack, turn: Matrix, data: _Data, guard: float = 0.0) -> None:
        self._past, self.stack, self.turn, self._data, self._guard = past, stack, turn, data, guard
        self.grams = grams_of(stack.factors)
        self._crosses = np.array([old.T @ new for old, new in zip(past.factors, stack.factors[1:], strict=True)])
        self._past_size = float(np.vdot(past.gram, grams_of(past.factors).prod(axis=0)))
        self.loss = 0.0

    def has_gained(self, before: float, after: float) -> bool:
        """Say whether an error fell by a worthwhile share, and by more than rounding could explain."""
        return after < (1 - WORTHWHILE) * before - ROUNDING * (self._past_size + abs(self.loss))

    def step_gram(self) -> Matrix:
        return np.asarray(self.turn.T @ self._past.gram @ self.turn + self._data.weight * self.grams[0])

    def sweep(self, only_new: bool = False) -> None:
        """Update every mode once. With `only_new`, the components of the past change only their step rows."""
        solve: Solve = partial(_solved_from, len(self._past.gram)) if only_new else solved
        stack, grams, weighted = self.stack, self.grams, self._past.gram @ self.turn
        for mode, old in enumerate(self._past.factors, 1):
            others, past_sums = all_but(mode - 1, grams[1:]), old @ (weighted * all_but(mode - 1, self._crosses))
            past_gram, gram = self.turn.T @ weighted * others, grams[0] * others
            # A ridge on the past would shrink it again in every fold.
            self._data.update(mode, gram, past_gram + self._ridge(gram), past_sums, solve)
            grams[mode], self._crosses[mode - 1] = stack[mode].T @ stack[mode], old.T @ stack[mode]
        self.update_steps()

    def update_steps(self) -> None:
        gram, crosses, data = self.grams[1:].prod(axis=0), self._crosses.prod(axis=0), self._data
        self.turn = solved(crosses, gram, self.turn)
        data.update(0, gram, self._ridge(gram), 0.0)
        self.grams[0], squares, own = self.stack[0].T @ self.stack[0], data.batch.squares, data.loss(gram)
        moved = self._past_size + np.vdot(self._past.gram @ self.turn, self.turn @ gram - 2 * crosses)
        self.loss = max(float(moved), 0) + own
        self._guard = GUARD if data.batch.sample else GUARD * min(max(own + squares, 0) / (squares + DEAD), 1)

    def _ridge(self, gram: Matrix) -> Matrix:
        return np.diag(gram.diagonal() * (self._guard * self._data.weight))

    def narrowed(self, width: int) -> "_Joint":
        mixes = by_dropping(np.array([self.step_gram(), *self.grams[1:]]), width)
        stack = Stack(list(map(np.matmul, self.stack.factors, mixes)))
        return _Joint(self._past, stack, self.turn @ mixes[0], self._data.with_stack(stack), self._guard)
