"""This module holds what least squares with the learned prior knows beside the factors: variances, priors and noise.

Each mode's rows are draws from a normal distribution, and each entry has a variance. The *error* is the squared error
that is expected under those variances, and the noise is that error for each cell. docs/missing.md has the formulas.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.thresholds import NORM_GUARD
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, RowPrior, RowTerms
from shmbridge.solvers.core.priors.normal import VarianceLimit, normal_for
from shmbridge.solvers.core.priors.strength import prior_strengths
from shmbridge.solvers.core.rows.update import Update
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.prior.neighbours import Neighbours
from shmbridge.solvers.methods.als.prior.redrawing import Redrawing
from shmbridge.tensor import Matrix

FIRST_NOISE = 0.1  # of the data's variance, after a guess that explains nothing. More would kill the components
LEAST_NOISE = 1e-12  # of a slice's variation, so that the prior outweighs rounding in a row with no cell
# The share of the noise that outlasts a sweep, where there are few cells for each parameter. If it fell at once,
# spare components would stay, and exact data would be interpolated in one of many wrong ways.
SLOWEST_COOLING = 0.95
SWEEPS_BETWEEN_LOOKS = 10  # at the residuals of neighbours
EXCESS_LAG = 4  # sweeps, in which the variance limit follows the model's excess. All at once, it would overshoot
FADED = 1e-8  # of the error: the squared norm of a component that has faded
IDLE = 0.1  # of what a component could take from pure noise: one that is smaller has found no pattern


class Posterior(Penalty):
    """A Posterior is the penalty of a prior that it learns. Calls are collective, and give all procs one answer."""

    prunes = True

    def __init__(self, work: Workspace, tensor: DistributedTensor, seed: int) -> None:
        assert work.variances is not None
        factors = work.factors
        self._work = work
        self._tensor = tensor
        self._cells = float(tensor.cells)
        self._lengths = work.lengths()
        self._strengths = prior_strengths(tensor, factors.window)
        self._limit = VarianceLimit(tensor, work.data)
        self._redrawing = Redrawing(work, seed)
        self._neighbours: Neighbours | None = None
        self._cooling = min(2 * (factors.rank - 1) * sum(tensor.shape) / self._cells, SLOWEST_COOLING)
        self._is_owned = np.zeros(len(factors.stack))
        for mode, owned in enumerate(work.owned):
            self._is_owned[factors.span(mode)][owned] = 1

        by_column = len(work.modes), factors.rank
        self._column_sums = np.zeros(by_column)
        self._variance_sums = np.zeros(by_column)
        self._last_variance_sums = np.zeros(by_column)  # before the last extrapolation
        self._mode_costs = np.zeros(len(work.modes))  # what each mode's rows take from the log evidence
        self._sweeps = 0
        self._residual = 0.0
        self._from_variances = 0.0  # what they add to the residual
        self._error = 0.0
        self._gain = math.inf  # what the last sweep took from the error
        self._excess = 0.0  # of the model's variance over the data's
        self._lagging_excess = 0.0
        self._cells_per_observation = 1.0

    def begin(self, grams: Matrix, residual: float) -> None:
        """Start from a guess. Its columns may turn out to vary as much as it leaves unexplained."""
        variation = self._limit.variation
        self._error = residual if residual < variation else FIRST_NOISE * variation
        unexplained = min(residual, variation) / self._work.data.sum_of_squares
        self._variance_sums[:] = np.einsum("krr->kr", grams) * unexplained

    def before_sweep(self, grams: Matrix) -> None:
        """Take up the factors as they are, since they may have moved after the last sweep."""
        work = self._work
        own_sums = [self._is_owned[work.factors.span(mode)] @ work.factors.of(mode) for mode in work.modes]
        self._column_sums[:] = work.team.sum(np.array(own_sums))[:, : work.factors.rank]
        excess = self._limit.excess(grams, self._column_sums)
        self._lagging_excess += (excess - self._lagging_excess) / EXCESS_LAG

    def value(self, at: Iterate | None = None) -> float:
        """Return what the priors at full strength take from the log evidence, as of the modes' last updates."""
        return 2 * self._noise(self._work.modes[-1]) * float(self._mode_costs.sum())

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        """Only hidden cells can call up the limit on the model's variance, so that always has its full strength."""
        noise = self._noise(mode)
        cell_error = self._error / self._cells
        limit = self._limit.quadratic(mode, at.grams, self._column_sums, self._lagging_excess, cell_error)
        variance_sums = self._variances_with_room(mode, at)
        normal = normal_for(self._lengths[mode], at.grams[mode], self._column_sums[mode], variance_sums)
        limit, prior = self._work.team.broadcast((limit, normal.quadratic(noise)))
        return RowTerms(limit, prior=RowPrior(prior, self._strengths.by_row[mode], noise))

    def note_update(self, mode: int, update: Update) -> None:
        """Take up the rows and the variances that a solve has given the mode."""
        assert update.uncertainty
        column_sums, variance_sums, expected_error, log_variances = update.uncertainty
        self._work.share_variances(mode)
        self._column_sums[mode] = column_sums
        self._variance_sums[mode] = variance_sums
        self._from_variances = max(expected_error, 0)
        normal = normal_for(self._lengths[mode], update.gram, column_sums, variance_sums)
        self._mode_costs[mode] = normal.cost - log_variances / 2
        self._redrawing.clear_variances(mode)

    def after_sweep(self, grams: Matrix, residual: float) -> None:
        """Learn the noise from the sweep's `residual`."""
        error = residual + self._from_variances
        if self._sweeps:
            error = max(error, self._cooling * self._error)
        self._gain = self._error - error
        self._error = error
        self._residual = residual
        self._excess = self._limit.excess(grams, self._column_sums)
        self._sweeps += 1
        self._redrawing.note_sweeps(self._sweeps)

    def between_sweeps(self, grams: Matrix) -> bool:
        """Now and then look at the residuals, and draw idle components anew. Return whether the factors changed."""
        work = self._work
        if self._sweeps % SWEEPS_BETWEEN_LOOKS == 0:
            self._neighbours = self._neighbours or Neighbours(self._tensor, work.factors, work.data.scale)
            self._cells_per_observation = self._neighbours.cells_per_observation()
        is_idle = self._smaller_than(IDLE * sum(self._lengths) * self._error / self._cells, grams)
        is_due = work.team.broadcast(self._redrawing.is_due(self._sweeps, self._error, self._gain) and is_idle.any())
        if is_due:
            self._redrawing.draw(is_idle, self._sweeps, self._error, self._tensor.total_weight)
        return bool(is_due)

    def has_faded(self, grams: Matrix) -> NDArray[np.bool_]:
        return self._smaller_than(FADED * self._error, grams)

    def expected(self, grams: Matrix) -> Matrix:
        """Return the Gram matrices that are expected under the entries' variances."""
        return grams + self._variance_sums[:, None] * np.eye(grams.shape[1])

    def rescale(self, scales: Matrix) -> None:
        """Follow a multiplication of each mode's columns by their `scales`."""
        factors = self._work.factors
        self._variance_sums *= scales**2
        with factors.editing() as stretches:
            for mode, _, rows in stretches:
                self._work.variances[rows, : factors.rank] *= scales[mode] ** 2

    def extrapolate(self, momentum: float) -> None:
        """Carry the columns' variances on, as the factors are. A spread that fades would otherwise do so as 1 / t."""
        now = self._variance_sums
        before = self._last_variance_sums
        growth = np.divide(now, before, out=np.ones_like(now), where=before > 0).clip(0.5, 2)
        self._variance_sums = now * growth**momentum
        self._last_variance_sums = now

    def cost(self, penalty: float = 0.0) -> float:
        """Return minus the log evidence, which the sweeps lower. The `penalty` joins the squared error.

        Where the prior is weak, this is blended with minus the log likelihood of a fit without one.
        """
        noise = self._noise(self._work.modes[-1]) / self._cells_per_observation
        with_prior = self._cells * math.log(noise) + (self._error + self.value()) / noise
        least_residual = LEAST_NOISE * self._limit.variation
        without = self._cells * (math.log(max(self._residual, least_residual) / self._cells) + 1)
        strength = self._strengths.mean
        blend = strength * with_prior + (1 - strength) * without
        return float(blend + self._cells * self._excess**2 + penalty / noise) / 2

    def figures(self) -> Figures:
        """Return the log evidence, and how many parameters the data decide."""
        parameters = self._from_variances / self._noise(self._work.modes[-1])
        return self._work.team.broadcast({"evidence": -self.cost(), "parameters": parameters})

    def _noise(self, mode: int) -> float:
        """Return the variance of a cell about the model, raised so that the cells can count as independent."""
        rounding = float(np.finfo(self._work.factors.dtype).eps) ** 2 * self._work.data.sum_of_squares
        least = max(LEAST_NOISE * self._limit.variation, rounding) / self._lengths[mode]
        return max(self._cells_per_observation * self._error / self._cells, least)

    def _variances_with_room(self, mode: int, at: Iterate) -> Matrix:
        """Return the mode's sums of variances, with room for the spared components to explain all that is left."""
        is_spared = self._redrawing.is_spared
        if not is_spared.any():
            return np.asarray(self._variance_sums[mode])
        room = self._error / self._tensor.observed_share / is_spared.sum()
        others = all_but(mode, at.squared_lengths + 1e-3 * self._variance_sums)  # since some lengths may be zero
        return np.asarray(np.where(is_spared, room / (others + NORM_GUARD), self._variance_sums[mode]))

    def _smaller_than(self, limit: float, grams: Matrix) -> NDArray[np.bool_]:
        """Mark the components whose sum of squares over the observed cells is under `limit`, by the Gram matrices."""
        squares = np.einsum("krr->kr", grams).prod(axis=0) * self._tensor.observed_share
        return self._work.team.broadcast(np.asarray(squares < limit))
