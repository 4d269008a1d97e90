"""Where a CP model's deviance lies: in which slices, and how much of a constant's each component takes away."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, summed_in_stripes
from shmbridge.solvers.core.cells.batches import Batch, batches_of, in_pieces, shared_out
from shmbridge.solvers.core.cells.cells import SomeZeros
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.cells.sampler import Magnitudes
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.survey import sums_of
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import Loss

SAMPLES = 1_000_000  # of the zeros, for a loss whose sum over them has no closed form
ROUNDING = 1e-14  # of the sums that an excess is the difference of


class Account(NamedTuple):
    """Of the excess: the loss above the least that each value allows. It is in units of its own."""

    by_slice: list[Matrix]  # for each mode, this proc's stripe, as are the `cells`
    cells: list[Matrix]
    excess: float
    of_constant: float
    rounding: float  # an excess that may be none
    gains: Matrix  # of the components, which add up to the difference between those two
    loss: float  # in the data's units
    fit: float  # for least squares
    scatter: float  # the noise level, as the residuals show it
    is_whole: bool | None  # every count

    @property
    def explained(self) -> float:
        """Constant data leave nothing to explain."""
        return 1 - self.excess / self.of_constant if min(self.excess, self.of_constant) > self.rounding else 1.0


class _Tally:
    def __init__(self, factors: Factors) -> None:
        self.by_row = np.zeros((2, len(factors.stack)))  # the excess, and the cells
        self.by_component = np.zeros((2, factors.rank))  # their sums, times the loss's fall and alone
        self.sums = np.zeros(6)  # the least loss, the constant's excess, the fall, two for the noise, and fractions
        self.shortfall = np.zeros(1)  # of the terms' loss, under the one that reports give


class Accountant:
    """A `model` on a tensor. Every call is collective."""

    def __init__(self, tensor: DistributedTensor, model: Striped, loss: Loss, threads: Threads) -> None:
        self.tensor, self.loss, self.threads, self._data = tensor, loss, threads, sums_of(tensor, loss, threads)
        self._regions, window = regions_of(tensor)
        self.factors = Factors(tensor, window, model.rank)
        self.factors.reserve(16 * sum(window.lengths) * threads.count)
        self._terms = ArrayLoss.for_data(loss, self._data, tensor.cells)
        self.scale = self._terms.scale
        guess.fill_with_weights(self.factors, model, scale=self.scale)
        self._noise = loss.noise
        self._skips_zeros = tensor.zeros > 0  # a dense tensor has them between its boxes
        self._has_closed_form = self._skips_zeros and loss.closed_form is not None
        self.is_exact = self._has_closed_form or not self._skips_zeros  # or the zeros are sampled

    def account(self, seed: int) -> Account:
        tensor, factors, team = self.tensor, self.factors, self.tensor.team
        batches = list(batches_of(tensor, factors))
        if not self.is_exact:
            for zeros in SomeZeros(tensor, Magnitudes(factors), self._regions, SAMPLES, seed):
                batches += in_pieces(zeros, factors)
        tally, *others = self.threads.map(self._over, shared_out(batches, self.threads))
        for other in others:
            for name, sums in vars(other).items():
                vars(tally)[name] += sums
        if self._has_closed_form:
            self._add_as_if_all_zero(tally)
        own_excess = tally.by_row[0, factors.span(0)].sum()
        own = np.concatenate([[own_excess], tally.sums, tally.shortfall, *tally.by_component])
        totals = team.broadcast(team.sum(own))
        excess, least, of_constant, fall, scatter, weight, fractions, shortfall = totals[:8].tolist()
        excess, (falls, sums) = max(excess, 0), totals[8:].reshape(2, -1)
        # The constant is shared out, so that a component gains only by how it varies.
        levels = sums / tensor.cells + (self._terms.constant - sums.sum() / tensor.cells) / factors.rank
        by_slice, cells = ([self._in_stripes(row, mode) for mode in range(len(tensor.shape))] for row in tally.by_row)
        if self.loss.is_least_squares:
            scatter, weight = excess, tensor.cells
        loss = self._terms.unscaled(excess + least + shortfall, self._data.sum)
        fit = 1 - math.sqrt(excess / self._data.sum_of_squares)
        noise = math.sqrt(max(scatter, 0) / (weight or 1)) / self.scale ** ((self.loss.degree or 2) / 2)
        rounding = self._rounding(least, of_constant)
        gains = (falls - fall * levels) * (of_constant > rounding)
        excesses = excess, max(of_constant, rounding), rounding, gains
        return Account(by_slice, cells, *excesses, loss, fit, noise, not fractions if self._noise.of_counts else None)

    def _rounding(self, least: float, of_constant: float) -> float:
        """Return an excess that may be none."""
        if not self.loss.is_least_squares:
            return ROUNDING * (abs(least) + abs(self._data.sum))
        if self._has_closed_form:
            return ROUNDING * self._data.sum_of_squares
        # Each cell's error was squared by itself, so a baseline costs only the rounding of the values.
        return ROUNDING * of_constant + ROUNDING**2 * self._data.sum_of_squares

    def _over(self, batches: Sequence[Callable[[], Batch]]) -> _Tally:
        tally, terms = _Tally(self.factors), self._terms
        for batch in (make() for make in batches):
            x, m, weights = batch.values * self.scale, batch.model, batch.weights
            with np.errstate(all="ignore"):  # hidden cells may lie outside the loss's domain
                least, own, constant = terms.least(x), terms.value(x, m), terms.value(x, np.array(terms.constant))
                each = [
                    own - least,
                    least,
                    constant - least,
                    -terms.secant_slope(x, m, own - constant),
                    *self._scatter(x, m),
                ]
            excess, *sums = each if (weights == 1).all() else [np.where(weights, term, 0) * weights for term in each]
            if self._has_closed_form:  # which counts these cells as zeros
                excess -= weights * (m * m if terms.degree == 2 else m)
                sums[1] -= weights * (terms.constant**2 if terms.degree == 2 else terms.constant)
                sums[2] += weights * (m + terms.constant if terms.degree == 2 else 1)
            else:
                batch.add_by_slice(tally.by_row[1], weights)
                tally.by_component[1] += batch.by_component(weights)
            batch.add_by_slice(tally.by_row[0], excess)
            tally.shortfall += terms.shortfall(x, m)
            tally.by_component[0] += batch.by_component(sums[2])
            tally.sums[: len(sums)] += [term.sum() for term in sums]
            tally.sums[-1] += self._noise.of_counts and (batch.values != np.rint(batch.values)).any()
        return tally

    def _scatter(self, x: Matrix, m: Matrix) -> tuple[Matrix, ...]:
        """Terms of two sums, whose ratio is the square of the noise level."""
        if self.loss.is_least_squares:
            return ()
        mean = self.loss.to_mean(m)
        variance = self._noise.shape(mean) ** 2 + 1e-300
        typical = self._data.sum * self.scale / self._data.scale / self.tensor.nnz
        # Without the offset, one rare count would outweigh all others.
        weights = 1 / (variance + self._noise.shape(np.array(typical)) ** 2 / 20 * self._noise.of_counts)
        if not self._skips_zeros or self._noise.lowest < 0:
            return weights * (x - mean) ** 2, weights * variance
        # x (x - mean) has the variance as its mean too, and zeros add nothing to it. It is noisier, though.
        may_be_zero = (mean < 5 * min(typical, self.scale)) | (x == 0)
        stands_for = np.where(may_be_zero, x / (mean + 1e-300), 1)
        return weights * (x - mean) * (x - mean * ~may_be_zero), weights * variance * stands_for

    def _add_as_if_all_zero(self, tally: _Tally) -> None:
        """Sums over every cell that counts, which factorise."""
        tensor, factors, terms = self.tensor, self.factors, self._terms
        sums_by = partial(_sums_by_row, tensor, threads=self.threads)
        ones = Factors(tensor, factors.window, 1)
        with ones.editing() as stretches:
            for stretch in stretches:
                ones.stack[stretch.rows, 0] = 1
        tally.by_row[1] = sums_by(ones, False)[0]
        plain, tally.by_component[1] = sums_by(factors, False)
        own_cells, own_sums = tally.by_row[1, factors.span(0)].sum(), tally.by_component[1]
        if terms.degree == 2:
            squares, by_component = sums_by(factors, True)
            tally.by_row[0] += squares
            tally.by_component[0] -= by_component + terms.constant * own_sums
            tally.sums[1:3] += terms.constant**2 * own_cells, -own_sums.sum() - terms.constant * own_cells
        else:
            tally.by_row[0] += plain
            tally.by_component[0] -= own_sums
            tally.sums[1:3] += terms.constant * own_cells, -own_cells

    def _in_stripes(self, by_row: Matrix, mode: int) -> Matrix:
        factors = self.factors
        indices = np.arange(*factors.window[mode])
        return summed_in_stripes(factors.team, factors.shape[mode], indices, by_row[factors.span(mode)])


def _sums_by_row(
    tensor: DistributedTensor, factors: Factors, of_squares: bool, threads: Threads
) -> tuple[Matrix, Matrix]:
    """This proc's share of the sum of the model or its squares, over the cells that count: by row and by component."""
    observed = Observed(tensor, factors, np.ones(len(factors.stack), bool), of_squares, threads)
    observed.note_all()
    by_row = np.zeros(len(factors.stack))
    for mode, owned in enumerate(observed.owned):
        terms = observed.rows(mode) * observed(mode)
        by_row[factors.offsets[mode] + owned] = np.einsum("ir->i", terms)
    return by_row, np.einsum("ir->r", terms)
