"""What least squares with the learned prior knows beside the factors: their entries' variances, and the noise."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.normal_prior import Restraint, normal_for
from shmbridge.solvers.core.penalties.strength import prior_strengths
from shmbridge.solvers.core.task.method import Figures
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.neighbours import Neighbours
from shmbridge.tensor import Box, Matrix

FIRST_NOISE = 0.1  # of the data's variance, after a guess that explains nothing. More would kill the components
LEAST_NOISE = 1e-12  # of a slice's variation, so that the prior outweighs rounding in a row with no cell
# The share of the noise that outlasts a sweep, where there are few cells for each parameter. If it fell at once,
# spare components would stay, and exact data would be interpolated in one of many wrong ways.
SLOWEST_COOLING = 0.95
SWEEPS_BETWEEN_LOOKS = 10  # at the residuals of neighbours
SLOW, FADED = 1e-3, 1e-8  # of the squared error: a sweep's gain, and a component's squared norm
IDLE = 0.1  # of what a component could take from pure noise: one that is smaller has found no pattern
SPARED_SWEEPS = 10  # in which a component that was drawn anew can find one before it is judged
HELPED = 0.99  # of the error before it, under which a draw has found one


class Posterior:
    """Every call is collective, and leaves the same numbers on every proc."""

    def __init__(self, work: Workspace, tensor: DistributedTensor, seed: int) -> None:
        assert work.variances is not None
        self._work, self._variances, self._tensor, self._seed = work, work.variances, tensor, seed
        self._cells, self._restraint = float(tensor.cells), Restraint(tensor, work.data)
        self._sums, self._variance_sums, self._last_variance_sums = np.zeros((3, len(work.modes), work.factors.rank))
        self._costs, self._lengths = np.zeros(len(work.modes)), work.lengths()
        self._is_owned = np.zeros(len(work.factors.stack))
        for mode, owned in enumerate(work.owned):
            self._is_owned[work.factors.span(mode)][owned] = 1
        self._observed_share = tensor.cells / Box.whole(tensor.shape).cells
        self._cooling = min(2 * (work.factors.rank - 1) * sum(tensor.shape) / self._cells, SLOWEST_COOLING)
        self._neighbours: Neighbours | None = None
        self.strengths = prior_strengths(tensor, work.factors.window)
        self._residual = 0.0
        self._error = self._doubt = self._excess = self._held_excess = 0.0
        self._cells_per_observation, self._sweeps, self._draws = 1.0, 0, 0
        self._gain, self._error_at_draw = math.inf, math.inf
        self._is_spared, self._spared_until = np.zeros(work.factors.rank, bool), 0

    def begin(self, grams: Matrix, residual: float) -> None:
        """At a guess. Its columns may turn out to vary as much as it leaves unexplained."""
        self._error = residual if residual < self._restraint.variation else FIRST_NOISE * self._restraint.variation
        unexplained = min(residual, self._restraint.variation) / self._work.data.sum_of_squares
        self._variance_sums[:] = np.einsum("krr->kr", grams) * unexplained

    def before_sweep(self, grams: Matrix) -> None:
        work, factors = self._work, self._work.factors
        sums = [self._is_owned[factors.span(mode)] @ factors.of(mode) for mode in work.modes]
        self._sums[:] = work.team.sum(np.array(sums))[:, : factors.rank]
        excess = self._restraint.excess(grams, self._sums)
        self._held_excess += (excess - self._held_excess) / 4  # all at once, it would overshoot

    def noise(self, mode: int) -> float:
        """The variance of a cell about the model, as if the cells were independent."""
        rounding = float(np.finfo(self._work.factors.dtype).eps) ** 2 * self._work.data.sum_of_squares
        least = max(LEAST_NOISE * self._restraint.variation, rounding) / self._lengths[mode]
        return max(self._cells_per_observation * self._error / self._cells, least)

    def prior(self, mode: int, grams: Matrix) -> Matrix:
        """Return what the prior at full strength adds to a row's system, and below that to its right side."""
        length, variance_sums = self._lengths[mode], self._variance_sums[mode]
        if self._is_spared.any():  # with room to explain all that is left
            room = self._error / self._observed_share / self._is_spared.sum()
            others = all_but(mode, np.einsum("krr->kr", grams) + 1e-3 * self._variance_sums)  # some may be zero
            variance_sums = np.where(self._is_spared, room / (others + 1e-150), variance_sums)
        centre, precision, _ = normal_for(length, grams[mode], self._sums[mode], variance_sums)
        terms: Matrix = self.noise(mode) * np.vstack([precision, centre @ precision])
        return self._work.team.broadcast(terms)

    def restraint(self, mode: int, grams: Matrix) -> Matrix:
        """Return the same of the restraint. Only hidden cells can call it up, so it always has its full strength."""
        terms = self._restraint.pull(mode, grams, self._sums, self._held_excess)
        return self._work.team.broadcast(np.asarray(self._error / self._cells * terms))

    def note(self, mode: int, totals: Matrix, doubt: float, logs: float) -> None:
        """After the mode's rows were solved. The arguments are as `solve_each` gives them."""
        self._sums[mode], self._variance_sums[mode], self._doubt = totals[-2], totals[-1], max(doubt, 0)
        self._costs[mode] = normal_for(self._lengths[mode], totals[:-2], *totals[-2:]).cost - logs / 2
        if self._is_spared.any():
            with self._work.factors.editing() as stretches:
                for rows in (stretch.rows for stretch in stretches if stretch.mode == mode):
                    self._variances[rows, np.flatnonzero(self._is_spared)] = 0

    def after_sweep(self, grams: Matrix, residual: float) -> None:
        error = max(residual + self._doubt, self._cooling * self._error * bool(self._sweeps))
        self._gain, self._error = self._error - error, error
        self._residual = residual
        self._excess, self._sweeps = self._restraint.excess(grams, self._sums), self._sweeps + 1
        self._is_spared &= self._sweeps < self._spared_until

    def reconsider(self, grams: Matrix) -> bool:
        """Between sweeps. Returns whether it has changed the factors.

        A weak component fades while the strong ones still leave much unexplained. So idle ones are drawn anew when the
        fit has slowed down, and again as long as that helps.
        """
        work, factors = self._work, self._work.factors
        if self._sweeps % SWEEPS_BETWEEN_LOOKS == 0:
            self._neighbours = self._neighbours or Neighbours(self._tensor, factors, work.data.scale)
            self._cells_per_observation = self._neighbours.cells_per_observation()
        is_idle = self._smaller_than(IDLE * sum(self._lengths) * self._error / self._cells, grams)
        is_slow = (
            abs(self._gain) < SLOW * self._error and self._sweeps > self._spared_until + SPARED_SWEEPS * self._draws
        )
        if not work.team.broadcast(is_slow and self._error < HELPED * self._error_at_draw and is_idle.any()):
            return False
        self._is_spared, self._spared_until = is_idle, self._sweeps + SPARED_SWEEPS
        self._error_at_draw, self._draws = self._error, self._draws + 1
        entry = (self._error / self._cells / is_idle.sum()) ** (0.5 / len(grams))
        with factors.editing() as stretches:
            for column, (mode, indices, rows) in product(np.flatnonzero(self._is_spared).tolist(), stretches):
                draws = guess.random_column((self._seed + self._sweeps) * factors.rank + column, mode, indices)
                factors.stack[rows, column], self._variances[rows, column] = entry * (2 * draws - 1), 0
        return True

    def has_faded(self, grams: Matrix) -> NDArray[np.bool_]:
        return self._smaller_than(FADED * self._error, grams)

    def _smaller_than(self, limit: float, grams: Matrix) -> NDArray[np.bool_]:
        """The components whose sum of squares over the observed cells is, about."""
        squares = np.einsum("krr->kr", grams).prod(axis=0) * self._observed_share
        return self._work.team.broadcast(np.asarray(squares < limit))

    def expected(self, grams: Matrix) -> Matrix:
        """The Gram matrices, with the variances."""
        return grams + self._variance_sums[:, None] * np.eye(grams.shape[1])

    def rescale(self, scales: Matrix) -> None:
        """As each mode's columns are."""
        factors = self._work.factors
        self._variance_sums *= scales**2
        with factors.editing() as stretches:
            for mode, _, rows in stretches:
                self._variances[rows, : factors.rank] *= scales[mode] ** 2

    def push(self, momentum: float) -> None:
        """Carry the columns' variances on, as the factors are. A spread that fades would otherwise do so as 1 / t."""
        now, before = self._variance_sums.copy(), self._last_variance_sums
        growth = np.divide(now, before, out=np.ones_like(now), where=before > 0).clip(0.5, 2)
        self._variance_sums, self._last_variance_sums = now * growth**momentum, now

    def cost(self, penalty: float = 0.0) -> float:
        """What the sweeps minimise. `penalty` joins the squared error."""
        noise = self.noise(self._work.modes[-1]) / self._cells_per_observation
        with_prior = self._cells * math.log(noise) + self._error / noise
        with_prior += 2 * self._cells_per_observation * self._costs.sum()
        least_residual = LEAST_NOISE * self._restraint.variation
        without = self._cells * (math.log(max(self._residual, least_residual) / self._cells) + 1)
        strength = self.strengths.mean
        blend = strength * with_prior + (1 - strength) * without
        return float(blend + self._cells * self._excess**2 + penalty / noise) / 2

    def figures(self) -> Figures:
        figures = {"evidence": -self.cost(), "parameters": self._doubt / self.noise(self._work.modes[-1])}
        return self._work.team.broadcast(figures)
