"""Fitting a model to weighted cells whose values are 0, 1 or a chance between, one mode at a time.

A few steps of 0 and 1 can be fitted exactly, at infinite odds, so each loss has a weak prior. Its strength is
multiplied by `share`, the new steps' share of all, since the model of the earlier ones has had the rest.
"""

import numpy as np

from shmbridge.kernels.cpu import listed
from shmbridge.solvers.methods.stream.binary_cells import Sample, Stratum
from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS

TINY = 1e-100


class Updates:
    """The way in which one loss is fitted."""

    sweeps: tuple[int, int]  # in a fold whose new steps add little, and in one where they are all
    sweeps_per_sample: int

    def drawn(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        """Return random factors whose model is near `level` everywhere."""
        raise NotImplementedError

    def spare(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        """Return the columns of one random component, which is small beside those in `stack`."""
        raise NotImplementedError

    def update(self, stack: Stack, sample: Sample, mode: int, share: float) -> None:
        """Lower the loss by changing one mode's factor, in place."""
        raise NotImplementedError

    def extrapolated(self, now: Matrix, before: Matrix, age: int) -> Matrix:
        """Return where the next sweep starts, after `age` sweeps of which the last led from `before` to `now`."""
        return now


class OddsUpdates(Updates):
    """Multiplicative updates for the loss log(1 + m) - x log m. Each minimises a bound that touches the loss."""

    sweeps = 12, 40
    sweeps_per_sample = 4
    PRIOR_ONES = 0.05  # that each entry of a factor is credited with, at its column's typical rate
    MOMENTUM = 0.8
    SPARE = 0.1  # the size of a new component, beside the average one

    def drawn(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        rows = np.full((lengths[0], rank), level / rank)
        return [rows, *(random.exponential(size=(length, rank)) for length in lengths[1:])]

    def spare(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        rows, *others = stack.factors
        levels = rows @ np.prod([factor.mean(axis=0) for factor in others], axis=0)
        own_rows = levels[:, None] / rows.shape[1] * self.SPARE
        return [own_rows, *(random.exponential(size=(len(factor), 1)) for factor in others)]

    def update(self, stack: Stack, sample: Sample, mode: int, share: float) -> None:
        ones, exposures = np.sum([self._sums(stack, stratum, mode) for stratum in sample.strata], axis=0)
        typical = (ones.sum(axis=0) + TINY) / (exposures.sum(axis=0) + TINY)
        prior = self.PRIOR_ONES * share
        stack[mode] = (ones + prior) / (exposures + prior / typical + TINY)

    def _sums(self, stack: Stack, stratum: Stratum, mode: int) -> tuple[Matrix, Matrix]:
        """Return each entry's share of the ones, and its exposure: the sum of its partners' products over 1 + m.

        A rare index meets few cells of a sample, or none, and would take its odds for infinite. The sum of those
        products over all cells is known exactly, so the sample is made up to it, with cells like the average one.
        """
        cells = stratum.cells
        model = cells.model(stack)
        ones = stack[mode] * _products(cells, stack, cells.values / (model + EPS), mode)
        exposures = _products(cells, stack, 1 / (1 + model), mode)
        if mode == 0:  # a step meets many cells
            return ones, exposures
        sums = [factor.sum(axis=0) for other, factor in enumerate(stack.factors) if other not in (0, mode)]
        exact = stratum.weights @ stack[0][stratum.steps] * np.prod(sums, axis=0)
        sampled = _products(cells, stack, np.ones(model.size), mode) + TINY
        kept = np.minimum(exact / sampled, 1)
        added = np.maximum(exact - sampled, 0) * exposures.sum(axis=0) / sampled.sum(axis=0)
        if stratum.is_replayed:  # where the sample did not look, the past is taken to agree with the model
            ones = kept * ones + added * stack[mode]
        return ones, kept * exposures + added

    def extrapolated(self, now: Matrix, before: Matrix, age: int) -> Matrix:
        ratios = ((now + TINY) / (before + TINY)).clip(0.1, 10)
        return np.asarray(now * ratios ** min(age / (age + 3), self.MOMENTUM))


class LogitUpdates(Updates):
    """A damped Newton step for each row, under the loss log(1 + exp m) - x m."""

    sweeps = 6, 16
    sweeps_per_sample = 2
    START = 0.3  # the size of a new component's entries
    POOLING = 0.2  # of the mean Hessian, added to each row's own. A row's few cells leave some directions unseen
    SHORTER = 4  # what a step that did not gain is divided by

    def __init__(self, nonneg: bool) -> None:
        self._lowest = 0.0 if nonneg else -np.inf

    def drawn(self, lengths: list[int], rank: int, level: float, random: np.random.Generator) -> list[Matrix]:
        factors = [self._entries((length, rank), random) for length in lengths]
        for factor in factors:
            factor[:, 0] = 1
        factors[0][:, 0] = level
        return factors

    def spare(self, stack: Stack, random: np.random.Generator) -> list[Matrix]:
        return [self._entries((len(factor), 1), random) for factor in stack.factors]

    def update(self, stack: Stack, sample: Sample, mode: int, share: float) -> None:
        cells = sample.cells
        rows = stack[mode].copy()
        ridge = _ridge(stack, sample, mode, share)

        def losses_at(model: Matrix) -> Matrix:
            terms = np.maximum(model, 0) + np.log1p(np.exp(-np.abs(model))) - cells.values * model
            by_row = np.bincount(cells.coords[:, mode], cells.weights * terms, len(rows))
            return np.asarray(by_row + np.sum(ridge * stack[mode] ** 2, axis=1) / 2)

        model = cells.model(stack)
        losses = losses_at(model)
        step = self._step(stack, cells, model, mode, ridge)
        for _ in range(2):
            stack[mode] = np.maximum(rows - step, self._lowest)
            is_worse = ~(losses_at(cells.model(stack)) <= losses)
            if not is_worse.any():
                return
            step[is_worse] /= self.SHORTER
        stack[mode][is_worse] = rows[is_worse]

    def _step(self, stack: Stack, cells: Listed, model: Matrix, mode: int, ridge: Matrix) -> Matrix:
        rows = stack[mode]
        chances = 1 / (1 + np.exp(-model.clip(-100, 100)))
        slopes = chances - cells.values
        # Where the model is sure and wrong, the loss is a straight line, and its own curvature would allow any step.
        curvatures = np.maximum(chances * (1 - chances), np.abs(slopes) / (2 + np.abs(model)))
        gradients = _products(cells, stack, slopes, mode) + ridge * rows
        hessians = np.zeros((stack.offsets[mode + 1], rows.shape[1], rows.shape[1]))
        listed.add_outer_products(hessians, *cells.arguments(stack), curvatures * cells.weights, mode)
        hessians = hessians[stack.offsets[mode] :]
        if len(rows) > 1:
            entries_per_cell = rows.size / cells.values.size  # the fewer cells a row meets, the less its own counts
            hessians += (self.POOLING + entries_per_cell) * hessians.mean(axis=0)
        diagonals = np.einsum("irr->ir", hessians) * (1 + 1e-9) + ridge + TINY
        if self._lowest == 0:
            is_free = (rows > 0) | (gradients < 0)
            hessians *= is_free[:, :, None] & is_free[:, None, :]
        np.einsum("irr->ir", hessians)[...] = diagonals
        return np.asarray(np.linalg.solve(hessians, gradients[..., None])[..., 0])

    def _entries(self, shape: tuple[int, int], random: np.random.Generator) -> Matrix:
        entries = random.normal(scale=self.START, size=shape)
        return np.abs(entries) if self._lowest == 0 else entries


def _ridge(stack: Stack, sample: Sample, mode: int, share: float) -> Matrix:
    """Return the prior's precision for each entry of a mode's factor.

    The prior is a unit normal one, for factors that are scaled to share each component's size equally among the modes.
    That would pull ever harder as a component shrinks, and none could grow back from zero.
    So a component whose mean square is under 1 is pulled only as hard as one of that size.
    """
    squares = np.array([np.mean(factor**2, axis=0) for factor in stack.factors])
    balanced = np.maximum(squares.prod(axis=0), 1) ** (1 / len(squares))
    precisions = np.delete(squares, mode, axis=0).prod(axis=0) / balanced ** (len(squares) - 1)
    shares = np.full(len(stack[mode]), share)
    for stratum in sample.strata:
        if mode == 0 and not stratum.is_replayed:
            shares[stratum.steps] = 1  # a new step's row has had none of its prior yet
    return np.outer(shares, precisions)


def _products(cells: Listed, stack: Stack, terms: Matrix, mode: int) -> Matrix:
    """Return the MTTKRP of the cells' weighted `terms`."""
    sums = np.zeros((stack.offsets[mode + 1], stack.matrix.shape[1]))
    cells.add_products(sums, stack, terms * cells.weights, mode)
    return sums[stack.offsets[mode] :]
