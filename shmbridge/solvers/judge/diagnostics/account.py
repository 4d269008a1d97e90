"""Find where a CP model's deviance lies: in which slices, and how much of a constant's each component takes away.

A cell's *excess* is its loss above the least that its value allows, which is half of its deviance. With cell weights,
every sum is weighted. Only an account without them says anything of the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, summed_in_stripes
from shmbridge.solvers.core.cells.all_cells import Polynomial
from shmbridge.solvers.core.cells.cells import Cells, Quantity, Sum, Zeros
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.survey import Sums, sums_of
from shmbridge.solvers.judge.diagnostics import squares as least_squares
from shmbridge.solvers.judge.diagnostics.owned_rows import OwnedRows
from shmbridge.solvers.judge.intervals import outliers
from shmbridge.solvers.judge.intervals.slice_noise import SliceResiduals
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import Loss

ROUNDING = 1e-14  # the relative error of the sums that an excess is the difference of
MOST_ROUNDING = 1e-7  # the share of an average slice's squares that may be lost in taking the suspects out
SMALL_COUNT = 5  # A count with a smaller mean is zero often enough to matter.
VARIANCE_OFFSET = 1 / 20  # of a typical count's variance. Without it, one rare count would outweigh all others.


class Account(NamedTuple):
    """An Account says where a model's excess lies. Excesses are in the units of the scaled data."""

    by_slice: list[Matrix]  # for each mode, the excess of each slice in this proc's stripe
    cells: list[Matrix]  # likewise, how many cells count
    excess: float
    of_constant: float  # the excess of the best constant
    rounding: float  # an excess that cannot be told from none
    gains: Matrix  # by component. They add up to `of_constant` - `excess`
    loss: float  # in the data's units
    fit: float  # 1 - ‖X - M‖ / ‖X‖, which has a meaning only for least squares
    noise: float  # the noise level that the residuals show, in the data's units
    residuals: list[SliceResiduals]  # for each mode, the sums from which the noise of each slice follows
    is_whole: bool | None  # whether every value is a whole number, for a loss of counts

    @property
    def explained(self) -> float:
        """Return the share of a constant's excess that the model takes away. Constant data leave nothing to explain."""
        if min(self.excess, self.of_constant) > self.rounding:
            return 1 - self.excess / self.of_constant
        return 1.0


class Accountant:
    """An Accountant sets a model beside a tensor. Every call is collective."""

    def __init__(
        self,
        tensor: DistributedTensor,
        model: Striped,
        loss: Loss,
        threads: Threads,
        seed: int = 0,
        like: "Accountant | None" = None,
    ) -> None:
        """The `seed` is for the sample of the zeros, if the loss has no closed form for them.

        An accountant `like` this one, of the same tensor and loss, spares the work that does not depend on the model.
        """
        assert like is None or (like.tensor is tensor and like.loss is loss)
        self.tensor: DistributedTensor = tensor
        self.loss: Loss = loss
        self._data: Sums = like._data if like else sums_of(tensor, loss, threads)
        regions, window = regions_of(tensor)
        self.factors = Factors(tensor, window, model.rank)
        sums_by_slice = 2 if loss.is_least_squares else 4
        self.factors.reserve(8 * sums_by_slice * sum(window.lengths) * threads.count)  # each thread has its own
        self._array_loss = ArrayLoss.for_data(loss, self._data, tensor.total_weight)
        self.scale = self._array_loss.scale
        guess.fill_with_weights(self.factors, model, scale=self.scale)
        self.cells = Cells(tensor, self.factors, self._array_loss, threads, regions=regions, seed=seed)
        if like:  # whose batches remember which cells a mask hides
            self.cells.stored = like.cells.stored
        self.threads = threads
        self.owned = OwnedRows(self.factors, threads)
        self._shortlist: outliers.Shortlist | None = None

    def account(self, seeks_outliers: bool = False) -> Account:
        """Pass over the data. If the pass `seeks_outliers`, it may spare `without_outliers` one of its own."""
        if least_squares.takes(self.cells):
            self._shortlist = outliers.Shortlist(self.tensor) if seeks_outliers else None
            sums = least_squares.SquareSums(self.cells, self._data, self.owned, self.threads)(self._shortlist)
        else:
            sums = self.cells.sums(self._quantities(), self._terms_at)
        excess = max(sums["excess"].total, 0)
        of_constant = sums["of_constant"].total
        least = sums["least"].total
        shortfall = sums["shortfall"].total if "shortfall" in sums else 0.0
        rounding = self._rounding(least, of_constant)
        gains = self._gains(sums["gain_rate"], sums["cells"].by_component)
        by_slice = self._in_stripes(sums["excess"].by_row)
        cells = self._in_stripes(sums["cells"].by_row)
        if self.loss.is_least_squares:
            squares = by_slice
            variances = cells
        else:
            squares = self._in_stripes(sums["squares"].by_row)
            variances = self._in_stripes(sums["variances"].by_row)
        return Account(
            by_slice=by_slice,
            cells=cells,
            excess=excess,
            of_constant=max(of_constant, rounding),
            rounding=rounding,
            gains=gains if of_constant > rounding else np.zeros_like(gains),
            loss=self._array_loss.unscaled(excess + least + shortfall, self._data.sum),
            fit=1 - math.sqrt(excess / self._data.sum_of_squares),
            noise=self._noise_level(sums),
            residuals=list(map(SliceResiduals, squares, variances)),
            is_whole=not sums["fractions"].total if "fractions" in sums else None,
        )

    def without_outliers(self, account: Account) -> Account | None:
        """Return the `account` with the `noise` and `residuals` of all cells but the outliers, if there are any."""
        tensor = self.tensor
        team = tensor.team
        shortlist = self._shortlist or outliers.shortlist_of(self.cells, self._noise_terms)
        suspects, threshold = shortlist.suspects()
        other_squares = team.sum(np.array([account.residuals[0].squares.sum()]))[0] - suspects.squares.sum()
        least_outlier = outliers.OUTLYING_SQUARE * max(other_squares, 0) / tensor.nnz
        if not team.broadcast(bool((suspects.sizes > least_outlier).any())):
            return None
        rounding = np.finfo(float).eps * np.abs(suspects.squares).sum()
        if team.broadcast(bool(rounding < MOST_ROUNDING * other_squares / max(tensor.shape))):
            others = outliers.with_cells(account.residuals, suspects.negated(), tensor.shape, team)
        else:
            others = self._residuals_up_to(threshold)
        is_outlier = outliers.are_outliers(suspects, others, tensor.shape, tensor.nnz, team)
        if not is_outlier.any():
            return None
        residuals = outliers.with_cells(others, suspects.only(~is_outlier), tensor.shape, team)
        squares, cells = team.broadcast(team.sum(np.array(residuals[0]).sum(axis=1)))
        return account._replace(noise=self._level_for(squares / cells), residuals=residuals)

    def _residuals_up_to(self, threshold: float) -> list[SliceResiduals]:
        """Return each mode's sums without the suspects, whose sizes are over the `threshold`.

        They are summed anew, for a huge outlier that has rounded the other cells out of the account's sums.
        """

        def terms_at(x: Matrix, m: Matrix) -> dict[str, Matrix]:
            squares, variances = self._noise_terms(x, m)
            is_suspect = (outliers.sizes_of(squares, variances) > threshold) & outliers.may_be_suspect(x, self.cells)
            return {"squares": np.where(is_suspect, 0, squares), "variances": np.where(is_suspect, 0, variances)}

        sums = self.cells.sums(self._noise_quantities(), terms_at)
        squares = self._in_stripes(sums["squares"].by_row)
        return list(map(SliceResiduals, squares, self._in_stripes(sums["variances"].by_row)))

    def _noise_quantities(self) -> dict[str, Quantity]:
        """Describe the two results of `_noise_terms`."""
        is_normal = self.loss.noise.lowest < 0  # otherwise a zero adds nothing to these two
        return {
            "squares": Quantity(Polynomial(square=1) if is_normal else Polynomial(), by_slice=True),
            "variances": Quantity(Polynomial(1) if is_normal else Polynomial(), by_slice=True),
        }

    def _quantities(self) -> dict[str, Quantity]:
        """Say what `_terms_at` returns, and what each of those terms is at a zero under a closed form."""
        degree = self.loss.degree
        constant = self._array_loss.constant
        gain_rate_at_zero = Polynomial(-constant, -1) if degree == 2 else Polynomial(-1)  # (cᵖ - mᵖ) / (m - c)
        quantities = {
            "cells": Quantity(Polynomial(1), by_slice=True, by_component=True, ignores_data=True),
            "least": Quantity(),
            "excess": Quantity(Polynomial.power(degree), by_slice=True),
            "of_constant": Quantity(Polynomial(constant ** (degree or 0))),
            "gain_rate": Quantity(gain_rate_at_zero, by_component=True),
        }
        if not self.loss.is_least_squares:
            quantities |= self._noise_quantities()
        if self._array_loss.has_shortfall:
            quantities["shortfall"] = Quantity()
        if self.loss.noise.of_counts:
            quantities["fractions"] = Quantity()
        return quantities

    def _terms_at(self, x: Matrix, m: Matrix) -> dict[str, Matrix]:
        """Return each cell's terms. Its gain rate is (f(x, c) - f(x, m)) / (m - c), where c is the best constant."""
        loss = self._array_loss
        least = loss.least(x)
        of_model = loss.value(x, m)
        of_constant = loss.value(x, np.array(loss.constant))
        terms = {
            "least": least,
            "excess": of_model - least,
            "of_constant": of_constant - least,
            "gain_rate": -loss.secant_slope(x, m, of_model - of_constant),
        }
        if not self.loss.is_least_squares:
            terms["squares"], terms["variances"] = self._noise_terms(x, m)
        if loss.has_shortfall:
            terms["shortfall"] = loss.shortfall(x, m)
        if self.loss.noise.of_counts:
            values = x / self.scale
            terms["fractions"] = values != np.rint(values)
        return terms

    def _noise_terms(self, x: Matrix, m: Matrix) -> tuple[Matrix, Matrix]:
        """Return weighted squared residuals, and their expected values at the noise level 1."""
        if self.loss.is_least_squares:
            return (x - m) ** 2, np.ones(m.shape)
        noise = self.loss.noise
        means = self.loss.to_mean(m)
        variances = noise.shape(means) ** 2 + ZERO_GUARD
        typical = self._data.sum * self.scale / self._data.scale / self.tensor.nnz
        offset = VARIANCE_OFFSET * noise.shape(np.array(typical)) ** 2 if noise.of_counts else 0
        weights = 1 / (variances + offset)
        if self.cells.zeros is Zeros.NONE or noise.lowest < 0:
            return weights * (x - means) ** 2, weights * variances
        # x (x - mean) has the variance as its expected value too, and zeros add nothing to it. It is noisier, though,
        # so it serves only where zeros are common. There, a stored cell stands for x / mean cells.
        may_be_zero = (means < SMALL_COUNT * min(typical, self.scale)) | (x == 0)
        stands_for = np.where(may_be_zero, x / (means + ZERO_GUARD), 1)
        return weights * (x - means) * np.where(may_be_zero, x, x - means), weights * variances * stands_for

    def _noise_level(self, sums: dict[str, Sum]) -> float:
        """Return the root of the ratio of the squared residuals to their expected values, in the data's units."""
        if self.loss.is_least_squares:
            ratio = sums["excess"].total / self.tensor.cells
        else:
            ratio = sums["squares"].total / (sums["variances"].total or 1)
        return self._level_for(ratio)

    def _level_for(self, ratio: float) -> float:
        """Return the noise level in the data's units, for a `ratio` of scaled squares to their expected values."""
        return float(math.sqrt(max(ratio, 0)) / self.scale ** ((self.loss.degree or 2) / 2))

    def _gains(self, gain_rates: Sum, component_sums: Matrix) -> Matrix:
        """Divide the model's gain over the constant c, which is Σ rate · (m - c), among the components.

        Each component takes its own mean as its part of c, and an equal share of the rest. So it gains only by varying.
        """
        cells = self.tensor.total_weight
        rest = self._array_loss.constant - component_sums.sum() / cells
        parts_of_constant = component_sums / cells + rest / self.factors.rank
        return np.asarray(gain_rates.by_component - gain_rates.total * parts_of_constant)

    def _rounding(self, least: float, of_constant: float) -> float:
        """Return an excess that cannot be told from none."""
        if not self.loss.is_least_squares:
            return ROUNDING * (abs(least) + abs(self._data.sum))
        if self.cells.zeros is Zeros.CLOSED_FORM:
            return ROUNDING * self._data.sum_of_squares
        # Each cell's error was squared by itself, so a baseline costs only the rounding of the values.
        return ROUNDING * of_constant + ROUNDING**2 * self._data.sum_of_squares

    def _in_stripes(self, by_row: Matrix) -> list[Matrix]:
        """Sum the procs' numbers for the rows of the stack, and return this proc's stripe of each mode."""
        factors = self.factors
        return [
            summed_in_stripes(factors.team, length, np.arange(*factors.window[mode]), by_row[factors.span(mode)])
            for mode, length in enumerate(factors.shape)
        ]
