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
from shmbridge.solvers.core.priors.normal import Normal, Normals, VarianceLimit
from shmbridge.solvers.core.priors.strength import prior_strengths
from shmbridge.solvers.core.rows.update import Update
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.prior.neighbours import cells_per_observation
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
        self._lengths = np.array(work.lengths(), float)
        self._strengths = prior_strengths(tensor, factors.window)
        self._limit = VarianceLimit(tensor, work.data)
        rounding = float(np.finfo(factors.dtype).eps) ** 2 * work.data.sum_of_squares
        self._least_noises: list[float] = (max(LEAST_NOISE * self._limit.variation, rounding) / self._lengths).tolist()
        self._redrawing = Redrawing(work, seed)
        self._cooling = min(2 * (factors.rank - 1) * sum(tensor.shape) / self._cells, SLOWEST_COOLING)
        self._is_owned = np.zeros(len(factors.stack))
        for mode, owned in enumerate(work.owned):
            self._is_owned[factors.span(mode)][owned] = 1

        by_column = len(work.modes), factors.rank
        self._column_sums = np.zeros(by_column)
        self._variance_sums = np.zeros(by_column)
        self._last_variance_sums = np.zeros(by_column)  # before the last extrapolation
        self._normals: list[Normal] = []  # of each mode's rows, as they were before this sweep
        self._log_variances = np.zeros(len(work.modes))  # summed over each mode
        self._cost_of_rows = 0.0  # what they take from the log evidence
        self._sweeps = 0
        self._residual = 0.0
        self._from_variances = 0.0  # what they add to the residual
        self._error = 0.0
        self._gain = math.inf  # what the last sweep took from the error
        self._excess = 0.0  # of the model's variance over the data's
        self._lagging_excess = 0.0
        self._cells_per_observation = 1.0

    @property
    def has_looked(self) -> bool:
        """Say whether the last sweep took account of how alike the residuals of neighbours are."""
        return self._sweeps > SWEEPS_BETWEEN_LOOKS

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
        self._learn_normals(grams)

    def value(self, at: Iterate | None = None) -> float:
        """Return what the priors at full strength take from the log evidence, as of the last sweep."""
        return 2 * self._noise(self._work.modes[-1]) * self._cost_of_rows

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        """Only hidden cells can call up the limit on the model's variance, so that always has its full strength."""
        noise = self._noise(mode)
        if self._redrawing.is_spared.any():  # their room depends on the other modes, which have changed
            self._learn_normals(at.grams)
        limit = None
        if self._lagging_excess:
            cell_error = self._error / self._cells
            limit = self._limit.quadratic(mode, at.grams, self._column_sums, self._lagging_excess, cell_error)
        limit, prior = self._work.team.broadcast((limit, self._normals[mode].quadratic(noise)))
        return RowTerms(limit, prior=RowPrior(prior, self._strengths.by_row[mode], noise))

    def note_update(self, mode: int, update: Update) -> None:
        """Take up the rows and the variances that a solve has given the mode."""
        assert update.uncertainty
        column_sums, variance_sums, expected_error, log_variances = update.uncertainty
        self._work.share_variances(mode)
        self._column_sums[mode] = column_sums
        self._variance_sums[mode] = variance_sums
        self._from_variances = max(expected_error, 0)
        self._log_variances[mode] = log_variances
        self._redrawing.clear_variances(mode)

    def after_sweep(self, grams: Matrix, residual: float) -> None:
        """Learn the noise from the sweep's `residual`."""
        normals = Normals(self._lengths, grams, self._column_sums, self._variance_sums)
        self._cost_of_rows = float(normals.costs().sum() - self._log_variances.sum() / 2)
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
            self._cells_per_observation = cells_per_observation(self._tensor, work.factors, work.data.scale)
        if not work.team.broadcast(self._redrawing.is_due(self._sweeps, self._error, self._gain)):
            return False
        is_idle = self._smaller_than(IDLE * self._lengths.sum() * self._error / self._cells, grams)
        if is_idle.any():
            self._redrawing.draw(is_idle, self._sweeps, self._error, self._tensor.total_weight)
        return bool(is_idle.any())

    def has_faded(self, grams: Matrix) -> NDArray[np.bool_]:
        return self._smaller_than(FADED * self._error, grams)

    def expected(self, grams: Matrix) -> Matrix:
        """Return the Gram matrices that are expected under the entries' variances."""
        return grams + self._variance_sums[:, None] * np.eye(grams.shape[1])

    def rescale(self, scales: Matrix) -> None:
        """Follow a multiplication of each mode's columns by their `scales`."""
        squares = scales**2
        self._variance_sums *= squares
        self._work.factors.rescale(squares, self._work.variances)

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

    def _learn_normals(self, grams: Matrix) -> None:
        """Find all modes' priors in one go, since each depends only on its own mode as it was before its update."""
        normals = Normals(self._lengths, grams, self._column_sums, self._variances_with_room(grams))
        self._normals = list(map(Normal, normals.centres, normals.precisions()))

    def _noise(self, mode: int) -> float:
        """Return the variance of a cell about the model, raised so that the cells can count as independent."""
        return max(self._cells_per_observation * self._error / self._cells, self._least_noises[mode])

    def _variances_with_room(self, grams: Matrix) -> Matrix:
        """Return the modes' sums of variances, with room for the spared components to explain all that is left."""
        is_spared = self._redrawing.is_spared
        if not is_spared.any():
            return self._variance_sums
        room = self._error / self._tensor.observed_share / is_spared.sum()
        squares = grams.diagonal(0, 1, 2) + 1e-3 * self._variance_sums  # since some lengths may be zero
        others = np.array([all_but(mode, squares) for mode in self._work.modes])
        return np.asarray(np.where(is_spared, room / (others + NORM_GUARD), self._variance_sums))

    def _smaller_than(self, limit: float, grams: Matrix) -> NDArray[np.bool_]:
        """Mark the components whose sum of squares over the observed cells is under `limit`, by the Gram matrices."""
        squares = np.einsum("krr->kr", grams).prod(axis=0) * self._tensor.observed_share
        return self._work.team.broadcast(np.asarray(squares < limit))
