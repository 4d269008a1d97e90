"""Folding for losses that keep the factors non-negative, by multiplicative updates. docs/streams.md has the formulas.

What a component was given of earlier steps stays its own. New components join for each fold, and then some merge.
"""

import math
from collections.abc import Sequence

import numpy as np

from shmbridge.solvers.methods.recipes.narrowing import by_merging
from shmbridge.solvers.methods.stream.batch import Batch
from shmbridge.solvers.methods.stream.folding import Background, Folded, Folding, Summary, grams_of, widened
from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.tensor import Matrix

SWEEPS, PROJECTIONS, NARROWING_SWEEPS = 8, 8, 30
MOMENTUM = 0.8
WIDTH_PER_DRAW = 32  # more new components would force merges that blur the old ones
LIFT = 0.03  # of the data's own profile, added to each column: multiplying never brings an entry back from zero
SAMPLES_PER_ENTRY, SAMPLES = 20, (30_000, 2_000_000)  # of the wide model, to narrow it: and the least and the most
FLATTENING = 0.7  # the power of its entries by which those are drawn, so that rare rows are met too
LEAST_EXPLAINED = 1e-6
TINY = 1e-300


class Counts(Folding):
    def project(self, stack: Stack, gram: Matrix, batch: Batch, total: float) -> float:
        previous = np.full((1, self.width), total / self.width)
        stack[0] = previous
        for age in range(PROJECTIONS * (2 if batch.sample else 1)):
            counts, loss = self._allocation(stack, batch, 1)
            counts = _halfway(stack[0], counts) if batch.sample else counts
            stack[0], previous = _as_large(_pushed(counts, previous, age), counts), counts
        return loss

    def fold(self, past: Summary, batch: Batch, rows: Matrix, background: Background) -> Folded:
        width = len(past.gram)
        draws = self.width - width + -(-self.width // WIDTH_PER_DRAW)
        stack = self._start(past, batch, rows, draws, background.random)
        held = widened(np.concatenate([0 * rows, *(factor * past.masses for factor in past.factors)]), draws)
        previous = stack.matrix.copy()
        sweeps = background.effort * SWEEPS * (2 if batch.sample else 1)
        for age in [*range(sweeps - 1), 0]:  # the last step is a plain one, since it is what the summary keeps
            counts, loss = self._allocation(stack, batch, len(past.factors) + 1)
            counts += held
            _normalise(stack.split(counts))
            counts = _halfway(stack.matrix, counts) if batch.sample else counts
            stack.matrix[:], previous = _pushed(counts, previous, age), counts
            stack[0] = _as_large(stack[0], counts[: len(rows)])
            _normalise(stack.factors)
        turn, (rows, *factors) = np.eye(width, width + draws), stack.factors
        gram = turn.T @ past.gram @ turn + rows.T @ _shares(rows.T).T
        summary, merging = _merged(Summary(factors, gram, past.masses @ turn + rows.sum(axis=0)), self.width)
        return Folded(summary, rows @ merging, turn @ merging, loss)

    def _start(self, past: Summary, batch: Batch, rows: Matrix, draws: int, random: np.random.Generator) -> Stack:
        flat = Stack([np.ones((len(factor), 1)) for factor in (rows, *past.factors)])
        totals, *profiles = flat.split(batch.allocation(flat, len(past.factors) + 1)[0])
        explained = rows.sum(axis=1, keepdims=True)  # nothing, if a step shares no index with the model
        totals = np.where(explained > LEAST_EXPLAINED * totals, explained, totals)
        lifts = totals / self.width * (LIFT if rows.size else 1)
        factors = [np.hstack([rows + lifts, lifts * random.gamma(4, 1 / 4, (len(rows), draws))])]
        for factor, profile in zip(past.factors, map(_shares, profiles), strict=True):
            drawn = profile * random.gamma(0.5, size=(len(profile), draws))
            factors.append(_shares(np.hstack([factor + LIFT * profile, drawn])))
        return Stack(factors)

    def _allocation(self, stack: Stack, batch: Batch, modes: int) -> tuple[Matrix, float]:
        """Each component's sums over the slices of the first `modes`, as the data would have them; and the loss.

        The loss's slope is split into a pull down and a pull up. For Poisson's, those are 1 and x / m.
        """
        if not (sample := batch.sample):
            counts, logs = batch.allocation(stack, modes)
            return counts, float(stack[0].sum()) - logs
        model = sample.model(stack)
        slopes = self.slopes(sample.values, model)
        downs = np.maximum(self.slopes(np.zeros_like(model), model), slopes).clip(TINY)
        up, down, plain = (sample.shared(stack, sample.weights * pull, modes) for pull in (downs - slopes, downs, 1))
        if self.loss.needs_listed_cells:  # then the cells say nothing of how large a slice is
            plain = np.concatenate([stack[0], *(factor * stack[0].sum(axis=0) for factor in stack.factors[1:modes])])
        counts = np.where(down > 0, plain * (up / (down + TINY)), plain)
        return counts, self.loss_of(sample, model)

    def narrowed(self, past: Summary, rows: Matrix, random: np.random.Generator) -> tuple[list[Matrix], float]:
        """Merge, and fit what is left to cells of the wide model, in which steps count as they are remembered."""
        merged, turn = _merged(past, self.rank)
        if not rows.any():
            return [rows @ turn, *merged.factors], 0.0
        steps = _shares(rows) * past.masses
        wide = Stack([steps, *past.factors])
        count = np.clip(SAMPLES_PER_ENTRY * self.rank * sum(map(len, past.factors)), *SAMPLES)
        is_small = math.prod(map(len, wide.factors)) <= count  # a sample's noise can exceed that of large counts
        cells = _all_cells_of(wide) if is_small else _drawn_from(wide, count // self.width + 1, random)
        held = [LIFT * factor * merged.masses for factor in merged.factors]  # for the rows that the sample misses
        lifted = (factor + LIFT * factor.mean(axis=1, keepdims=True) for factor in merged.factors)
        current = previous = [_shares(turn.T + LIFT), *map(_shares, lifted)]
        for age in [*range(NARROWING_SWEEPS - 1), 0]:
            stack = Stack([steps @ current[0].T, *current[1:]])
            by_step, *counts = stack.split(Batch([cells]).allocation(stack, len(current))[0])
            plain = [current[0] * ((by_step / (stack[0] + TINY)).T @ steps), *map(np.add, counts, held)]
            plain = list(map(_shares, plain))
            current, previous = [_shares(_pushed(*pair, age)) for pair in zip(plain, previous, strict=True)], plain
        narrow = Stack([steps @ current[0].T, *current[1:]])
        loss = cells.values @ np.log((cells.model(wide) + TINY) / (cells.model(narrow) + TINY))
        return [rows @ current[0].T, *current[1:]], float(loss)


def _all_cells_of(model: Stack) -> Listed:
    """Return every cell, with the model's value."""
    lengths = list(map(len, model.factors))
    cells = Listed(np.indices(lengths).reshape(len(lengths), -1).T, np.empty(math.prod(lengths)))
    cells.values[:] = cells.model(model)
    return cells


def _drawn_from(model: Stack, each: int, random: np.random.Generator) -> Listed:
    """So many cells for each component. Their values add up, on average, to the model's in every cell."""
    chances = Stack([_shares(factor**FLATTENING) for factor in model.factors])
    coords = []
    for factor in chances.factors:
        columns = factor.cumsum(axis=0).T
        drawn = [np.searchsorted(column, (np.arange(each) + random.random()) / each) for column in columns]
        coords.append(random.permuted(drawn, axis=1).ravel().clip(0, len(factor) - 1))
    cells = Listed(np.stack(coords, axis=1), np.empty(coords[0].size))
    cells.values[:] = cells.model(model) / (each * cells.model(chances) + TINY)
    return cells


def _merged(summary: Summary, width: int) -> tuple[Summary, Matrix]:
    """And the matrix of ones that adds up the components of each group."""
    masses = summary.masses + 1e-100
    sizes = np.sqrt(summary.gram.diagonal() / masses) + 1e-150
    overlaps = np.array([summary.gram / sizes / sizes[:, None], *grams_of(list(map(np.sqrt, summary.factors)))])
    diagonals = np.einsum("krr->kr", overlaps)
    diagonals[0], diagonals[1:] = masses, 1
    merging = (by_merging(overlaps, width)[1] > 0).astype(float)
    factors = [_shares(factor * masses @ merging) for factor in summary.factors]
    return Summary(factors, merging.T @ summary.gram @ merging, masses @ merging), merging


def _pushed(now: Matrix, before: Matrix, age: int) -> Matrix:
    """With momentum, in the logarithms."""
    return np.asarray(now * ((now + TINY) / (before + TINY)).clip(0.1, 10) ** min(age / (age + 2), MOMENTUM))


def _halfway(now: Matrix, target: Matrix) -> Matrix:
    """Under a loss that is steeper than Poisson's, a whole step would overshoot."""
    return np.asarray(np.sqrt(now * target))


def _as_large(rows: Matrix, others: Matrix) -> Matrix:
    return np.asarray(_shares(rows.T).T * others.sum(axis=1, keepdims=True))


def _normalise(factors: Sequence[Matrix]) -> None:
    for factor in factors[1:]:
        factor /= np.einsum("ir->r", factor) + TINY


def _shares(columns: Matrix) -> Matrix:
    return np.asarray(columns / (np.einsum("ir->r", columns) + TINY))
