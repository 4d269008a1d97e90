"""The normal prior for any loss. The loss's curvature at each cell stands in for the constant one of least squares."""

import numpy as np

from shmbridge.kernels.thresholds import TINY
from shmbridge.solvers.core.cells import fused
from shmbridge.solvers.core.priors.normal import normal_for
from shmbridge.solvers.methods.gcp.priors.posterior import SampledPosterior
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace
from shmbridge.tensor import Matrix

WARM_NOISE = 0.1  # of what a random guess leaves. If all of that were taken for noise, the components would fade


class NormalPosterior(SampledPosterior):
    def __init__(self, work: GcpWorkspace, samples: int) -> None:
        super().__init__(work, samples)
        factors = work.factors
        self._squares = factors.zeros()
        self._expected_squares = factors.zeros()
        self._curvatures = factors.own_zeros()  # the loss's second derivative by each owned entry
        self._ridges = factors.own_zeros()  # what the other modes' variances add to that
        self._precisions: list[Matrix] = []

    def _learn(self, deviance: float, is_warming_up: bool) -> float:
        if not self._precisions:  # the entries have no variances yet, and a guess says nothing of how columns vary
            self._update(deviance, is_warming_up)
        return self._update(deviance, is_warming_up)

    def _update(self, deviance: float, is_warming_up: bool) -> float:
        factors = self._factors
        team = factors.team
        rank = factors.rank
        self._sum_curvatures()
        rows = self._owned[0]
        terms = self._curvatures[rows] * self.variances[rows] + self._ridges[rows] * factors.stack[rows] ** 2
        from_variances = max(float(team.sum(np.array([terms.sum(dtype=float)]))[0]), 0)
        noise = self._noise_for(deviance + from_variances) * (WARM_NOISE if is_warming_up else 1)
        cost = self._misfit(deviance + from_variances, noise)
        precisions = []
        for length, rows in zip(factors.shape, self._owned, strict=True):
            means, variances = self._take(factors.stack, rows), self._take(self.variances, rows)
            own = np.vstack([means.T @ means, means.sum(0), variances.sum(0), np.log(variances + TINY).sum(0)])
            sums = team.sum(own)
            normal = normal_for(length, sums[:rank], sums[rank], sums[-2] if self._precisions else sums.diagonal())
            self.variances[rows, :rank] = 1 / (self._take(self._curvatures, rows) / noise + normal.precision.diagonal())
            precisions.append(noise * normal.precision)
            cost += normal.cost - sums[-1].sum() / 2
        self._work.exchange.fetch(self.variances)
        self._precisions = precisions
        self._noise = noise
        self.figures["parameters"] = from_variances / noise
        return cost

    def _slopes(self, mode: int, entries: Matrix, column_sums: Matrix) -> Matrix:
        centre = column_sums / self._factors.shape[mode]
        ridges = self._take(self._ridges, self._owned[mode])
        return np.asarray((entries - centre) @ self._precisions[mode] + ridges * entries)

    def _sum_curvatures(self) -> None:
        factors = self._factors
        spans = [factors.span(mode) for mode in range(len(factors.shape))]
        for span in spans:
            self._curvatures[span] = self._ridges[span] = 0
        with factors.editing() as stretches:
            for _, _, rows in stretches:
                np.square(factors.stack[rows], out=self._squares[rows])
                np.add(self._squares[rows], self.variances[rows], out=self._expected_squares[rows])
        for cells, model in self._lists():
            curvatures = self._array_loss.smoothed_curvature(cells.values, model)
            fused.add_mttkrps(self._curvatures, self._expected_squares, cells, curvatures, factors)
            fused.add_mttkrps(self._ridges, self._squares, cells, curvatures, factors)
        for span in spans:
            np.subtract(self._curvatures[span], self._ridges[span], out=self._ridges[span])
        for sums in self._curvatures, self._ridges:
            self._work.exchange.sum_at_owners(sums[None])
