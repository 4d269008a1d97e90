"""Learn the normal prior under any loss. The loss's curvature h at each cell stands in for that of least squares."""

import numpy as np

from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.priors.normal import normal_for
from shmbridge.solvers.core.rows.algebra import diagonal_matrices
from shmbridge.solvers.methods.any_loss.priors.posterior import FitState, SampledPosterior
from shmbridge.tensor import Matrix

# This share of a random guess's error is taken for noise. If all of it were, the components would fade.
WARM_NOISE = 0.1


class NormalPosterior(SampledPosterior):
    """A NormalPosterior takes each mode's rows for draws from one normal distribution.

    Below, p is the product of a cell's entries in the other modes, and E is the expectation under their variances.
    """

    def __init__(self, work: FitState, samples: int) -> None:
        super().__init__(work, samples)
        factors = work.factors
        self._squares = factors.zeros()  # of the entries
        self._expected_squares = factors.zeros()
        self._curvatures = factors.own_zeros()  # Σ h E[p²] for each owned entry
        self._ridges = factors.own_zeros()  # Σ h (E[p²] - p²), the part of that which the variances add
        self._precisions: list[Matrix] = []  # of each mode's prior, times the noise

    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        if not self._precisions:  # the entries have no variances yet, and a guess says nothing of how columns vary
            self._update(deviance, is_warming_up)
        return self._update(deviance, is_warming_up)

    def _update(self, deviance: float, is_warming_up: bool) -> float:
        """Learn once, and return minus the log evidence."""
        self._sum_curvatures()
        from_variances = self._deviance_from_variances()
        noise = self._noise_for(deviance + from_variances)
        if is_warming_up:
            noise *= WARM_NOISE
        cost = self._minus_log_likelihood(deviance + from_variances, noise)
        precisions = []
        for mode in range(len(self._factors.shape)):
            precision, cost_of_mode = self._learn_mode(mode, noise)
            precisions.append(noise * precision)
            cost += cost_of_mode
        self._work.fetch(self.variances)
        self._precisions = precisions
        self._noise = noise
        self.figures["parameters"] = from_variances / noise
        return cost

    def _deviance_from_variances(self) -> float:
        """Return what the entries' variances add to the expected deviance. Any one mode's sums give it."""
        rows = self._owned_in_stack[0]
        terms = self._curvatures[rows] * self.variances[rows] + self._ridges[rows] * self._factors.stack[rows] ** 2
        return max(float(self._factors.team.sum(np.array([terms.sum(dtype=float)]))[0]), 0)

    def _learn_mode(self, mode: int, noise: float) -> tuple[Matrix, float]:
        """Learn one mode's prior and set its variances. Return the prior's precision, and the mode's cost."""
        factors = self._factors
        entries = self._take_owned(factors.stack, mode)
        variances = self._take_owned(self.variances, mode)
        own = np.vstack([entries.T @ entries, entries.sum(0), variances.sum(0), np.log(variances + MASS_GUARD).sum(0)])
        totals = factors.team.sum(own)
        gram = totals[: factors.rank]
        column_sums, variance_sums, log_variance_sums = totals[factors.rank :]
        if not self._precisions:  # at first, each entry is taken to be as uncertain as it is large
            variance_sums = gram.diagonal()
        normal = normal_for(factors.shape[mode], gram, column_sums, variance_sums)
        inverse_variances = self._take_owned(self._curvatures, mode) / noise + normal.precision.diagonal()
        self.variances[self._owned_in_stack[mode], : factors.rank] = 1 / inverse_variances
        return normal.precision, normal.cost - log_variance_sums.sum() / 2

    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        centre = column_sums / self._factors.shape[mode]
        ridges = self._take_owned(self._ridges, mode)
        return np.asarray((entries - centre) @ self._precisions[mode] + ridges * entries)

    def _mean_slopes(self, mode: int, old: Matrix, new: Matrix, column_sums: Matrix) -> Matrix:
        return self._slopes(mode, (old + new) / 2, column_sums)

    def _hessians(self, mode: int, entries: Matrix) -> Matrix:
        return self._precisions[mode] + diagonal_matrices(self._take_owned(self._ridges, mode))

    def _sum_curvatures(self) -> None:
        """Compute the curvatures and the ridges of the owned rows."""
        factors = self._factors
        self._clear(self._curvatures, self._ridges)
        with factors.editing() as stretches:
            for rows in (stretch.rows for stretch in stretches):
                np.square(factors.stack[rows], out=self._squares[rows])
                np.add(self._squares[rows], self.variances[rows], out=self._expected_squares[rows])
        for cells, model in self._cells_with_model():
            curvatures = self._loss.smoothed_curvature(cells.values, model)
            fused.add_mttkrps(self._curvatures, self._expected_squares, cells, curvatures, factors)
            fused.add_mttkrps(self._ridges, self._squares, cells, curvatures, factors)
        for span in map(factors.span, range(len(factors.shape))):  # so far, the ridges hold Σ h p²
            np.subtract(self._curvatures[span], self._ridges[span], out=self._ridges[span])
        for sums in self._curvatures, self._ridges:
            self._work.sum_at_owners(sums)
