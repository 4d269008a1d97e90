"""Folding for binary data: the past is replayed as cells whose values are the chances that its model gives them.

A Bernoulli loss cares about a few cells and hardly at all about the rest, so no Gram matrix can stand in for it.
It is linear in the data, so the loss at a cell's chance is the loss that the cell is expected to have.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shmbridge.solvers.methods.stream.batch import Batch
from shmbridge.solvers.methods.stream.binary_cells import Sample, Sampler, Stratum
from shmbridge.solvers.methods.stream.binary_updates import LogitUpdates, OddsUpdates
from shmbridge.solvers.methods.stream.folding import Background, Folded, Folding, Summary, grams_of, widened
from shmbridge.solvers.methods.stream.narrowing import LAST_PASSES, ROUNDING, solved
from shmbridge.solvers.methods.stream.options import StreamOptions
from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.solvers.methods.stream.step import Totals
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import FREE

ONES_PER_ENTRY = 6  # of the factors, that wait for a fold
SAMPLES_PER_ENTRY = 4  # of the factors or of the new steps, whichever are fewer
LEAST_SAMPLES = 20_000  # in a fold. They cost little, and a small model would overfit fewer
LEAST_ZEROS = 256  # in a projection
REPLAYED_PER_COMPONENT = 4  # steps, which decide how all earlier rows are turned
PROJECTIONS = 6
TURN_RIDGE = 1e-3  # of the diagonal, in the regression that gives a turn


class Replay(Folding):
    """Its summary is the model itself, which has a spare component only during a fold."""

    starts_from_typical_row = True

    def __init__(self, options: StreamOptions) -> None:
        super().__init__(options)
        self.width = self.rank
        self._updates = LogitUpdates(options.nonneg) if self.loss.bounds == FREE else OddsUpdates()
        self._is_nonneg = options.nonneg or self.loss.bounds != FREE

    def entries_per_fold(self, lengths: Sequence[int]) -> int:
        return ONES_PER_ENTRY * super().entries_per_fold(lengths)

    def bytes_per_fold(self, lengths: Sequence[int]) -> int:
        hessians = 2 * 8 * self.rank**2 * max(lengths) if self.loss.bounds == FREE else 0
        return super().bytes_per_fold(lengths) + hessians

    def least_loss(self, batch: Batch, totals: Totals) -> float:
        return 0.0

    def project(self, stack: Stack, gram: Matrix, batch: Batch, total: float) -> float:
        count = int(np.clip(2 * total, LEAST_ZEROS, LEAST_SAMPLES))
        sampler = Sampler(batch.cells, count, self.loss.to_mean, np.random.default_rng([self.options.seed, int(total)]))
        # Each mode's last row stands for the indices that are new to this step. It has no zeros of its own.
        known = Stack([stack[0], *(factor[:-1] for factor in stack.factors[1:])])
        sample = Sample([sampler.new(known, range(1))])
        for _ in range(PROJECTIONS):
            self._updates.update(stack, sample, 0, 0.0)
        return self.loss_of(sample.cells, sample.cells.model(stack))

    def fold(self, past: Summary, batch: Batch, rows: Matrix, background: Background) -> Folded:
        return self._refitted(past, background.earlier_rows.whole(), batch.cells, rows, background.random)

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Return the summary's own factors. Only a state of version 1, or one that `nonneg` is new to, needs a fit."""
        factors = [rows, *past.factors]
        if rows.shape[1] == self.rank and not (self._is_nonneg and min(map(np.min, factors)) < 0):
            return factors, 0.0
        folded = self._refitted(past, rows, Listed.none(len(factors)), rows[:0], random)
        turned = rows @ folded.turn
        return [turned.clip(0) if self._is_nonneg else turned, *folded.summary.factors], 0.0

    def _refitted(
        self, past: Summary, earlier_rows: Matrix, steps: Listed, rows: Matrix, random: np.random.Generator
    ) -> Folded:
        """Fit one model to the new `steps`, whose `rows` are their projections, and to a replay of the earlier ones."""
        updates = self._updates
        replayed_rows, weights = self._some_of(earlier_rows, len(rows), random)
        earlier = Stack([np.vstack([rows, replayed_rows]), *past.factors])
        new = range(len(rows))
        replayed = range(len(rows), len(earlier[0]))
        stack, turn = self._start(earlier, steps, random)
        entries = min(self.rank * len(stack.matrix), len(steps.values) or math.inf)
        sampler = Sampler(steps, int(max(SAMPLES_PER_ENTRY * entries, LEAST_SAMPLES)), self.loss.to_mean, random)

        def draw(stack: Stack) -> Sample:
            strata = [sampler.new(stack, new)] if new else []
            if replayed:
                strata.append(sampler.replayed(stack, earlier, replayed, weights))
            return Sample(strata)

        share = len(rows) / (len(rows) + weights.sum()) if new else 1.0
        fewest, most = updates.sweeps
        sweeps = max(fewest, int(most * share)) if turn.any() else most
        last_sweeps = sweeps // 3
        # A spare component lets a new pattern in. Before the last sweeps, the least useful one leaves.
        stack = Stack(list(map(np.hstack, zip(stack.factors, updates.spare(stack, random), strict=True))))
        sample = self._sweep(stack, draw, sweeps - last_sweeps, share)
        kept = np.arange(self.rank + 1) != self._least_useful(stack, sample.cells)
        stack = Stack([factor[:, kept] for factor in stack.factors])
        turn = widened(turn, 1)[:, kept]
        sample = self._sweep(stack, draw, last_sweeps, share)
        updates.update(stack, sample, 0, share)
        if replayed:
            self._hold_sure_steps(stack, earlier, sample.strata[-1])
            turn = self._turn_between(replayed_rows, stack[0][len(rows) :], turn)
        return _in_standard_form(past, stack[0][: len(rows)], stack.factors[1:], turn)

    def _sweep(self, stack: Stack, draw: Callable[[Stack], Sample], count: int, share: float) -> Sample:
        """Update every mode `count` times, in place, and return the last sample."""
        updates = self._updates
        before = stack.matrix.copy()
        for sweep in range(count):
            if sweep % updates.sweeps_per_sample == 0:
                sample = draw(stack)
            now = stack.matrix.copy()
            if sweep > 1:
                stack.matrix[:] = updates.extrapolated(now, before, sweep)
            before = now
            for mode in range(len(stack.factors)):
                updates.update(stack, sample, mode, share)
        return sample

    def _least_useful(self, stack: Stack, cells: Listed) -> int:
        """Return the component without which the loss of the `cells` is lowest."""
        model = cells.model(stack)
        losses = []
        for component in range(stack.matrix.shape[1]):
            own = cells.model(Stack([factor[:, [component]] for factor in stack.factors]))
            losses.append(self.loss_of(cells, np.maximum(model - own, self.loss.bounds[0])))
        return int(np.argmin(losses))

    def _some_of(self, earlier_rows: Matrix, later: int, random: np.random.Generator) -> tuple[Matrix, Matrix]:
        """Return rows that stand for all the earlier ones, and the weight that each has after `later` more steps.

        Half are drawn by leverage. A component that only a few steps use could otherwise be moved without regard to
        them, and their rows would then be sure of a pattern that they never had.
        """
        weights = self.options.forget ** (later + np.arange(len(earlier_rows), dtype=float)[::-1])
        count = REPLAYED_PER_COMPONENT * self.rank
        if len(earlier_rows) <= count:
            return earlier_rows, weights
        shares = self.options.forget ** np.arange(len(earlier_rows), dtype=float)[::-1]
        shares /= shares.sum()
        chances = shares + _leverages(earlier_rows * np.sqrt(shares)[:, None])
        chances /= chances.sum()
        evenly = (np.arange(count) + random.random()) / count
        drawn = np.searchsorted(chances.cumsum(), evenly).clip(max=len(chances) - 1)
        drawn_weights = shares[drawn] / chances[drawn]
        return earlier_rows[drawn], drawn_weights * (weights.sum() / drawn_weights.sum())

    def _start(self, earlier: Stack, steps: Listed, random: np.random.Generator) -> tuple[Stack, Matrix]:
        """Return the model to start from, and the turn from the `earlier` model's step rows to its own."""
        lengths = list(map(len, earlier.factors))
        width = earlier.matrix.shape[1]
        if width == self.rank:
            stack = Stack(earlier.factors)
            turn = np.eye(width)
        else:  # there is no model yet, or a wide one from a state of version 1
            level = self.loss.link((steps.values.sum() + 1) / (math.prod(lengths) + 2))
            stack = Stack(self._updates.drawn(lengths, self.rank, level, random))
            turn = np.zeros((width, self.rank))
        if self._is_nonneg:
            np.maximum(stack.matrix, 0, out=stack.matrix)
        return stack, turn

    def _hold_sure_steps(self, stack: Stack, earlier: Stack, replayed: Stratum) -> None:
        """Shrink each replayed row that has grown to its `earlier` size, in place, unless that raises its loss.

        The loss is flat where the model is sure. Such rows would grow whenever the factors do, and never come back.
        """
        steps, cells = replayed.steps, replayed.cells
        before, after = (_slice_norms(each) for each in (earlier, stack))
        ratios = np.divide(before, after, out=np.ones(len(after)), where=after > before)
        model = cells.model(stack)
        own_steps = cells.coords[:, 0]
        own, shrunk = (self.array_loss.value(cells.values, m) for m in (model, model * ratios[own_steps]))
        rises = np.bincount(own_steps, cells.weights * (shrunk - own), len(ratios))
        is_no_worse = rises <= ROUNDING * cells.weights.sum()
        stack[0][steps] *= np.where(is_no_worse, ratios, 1)[steps, None]

    def _turn_between(self, old: Matrix, new: Matrix, turn: Matrix) -> Matrix:
        """Regress the replayed steps' `new` rows on their `old` ones. What those leave open stays as in `turn`."""
        gram = old.T @ old
        ridge = np.diag(TURN_RIDGE * gram.diagonal())
        return solved(new.T @ old + turn.T @ ridge, gram + ridge, turn.T, LAST_PASSES if self._is_nonneg else 0).T


def _slice_norms(stack: Stack) -> Matrix:
    """Return the norm of the model's slice for each step."""
    gram = grams_of(stack.factors[1:]).prod(axis=0)
    return np.asarray(np.sqrt(np.abs(np.einsum("ir,ir->i", stack[0] @ gram, stack[0]))))


def _leverages(rows: Matrix) -> Matrix:
    """Return each row's share of the space that the `rows` span. The shares add up to 1, unless all rows are zero."""
    leverages = np.einsum("ir,ir->i", rows @ np.linalg.pinv(rows.T @ rows, hermitian=True), rows).clip(0)
    return np.asarray(leverages / (leverages.sum() or 1))


def _in_standard_form(past: Summary, rows: Matrix, factors: Sequence[Matrix], turn: Matrix) -> Folded:
    """Give the factors' columns a mean square of 1, so that their sizes cannot drift apart over many folds."""
    norms = np.sqrt([np.mean(factor**2, axis=0) for factor in factors])
    unit_factors = [factor / np.where(norm > 0, norm, 1) for factor, norm in zip(factors, norms, strict=True)]
    rows = rows * norms.prod(axis=0)
    turn = turn * norms.prod(axis=0)
    return Folded(Summary(unit_factors, turn.T @ past.gram @ turn + rows.T @ rows, np.zeros(0)), rows, turn, 0.0)
