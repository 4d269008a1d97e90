"""The learned prior for any loss. Between epochs, the loss's curvature stands in for that of least squares."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.adam import add_gradient
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.sparse import predict
from shmbridge.kernels.losses import BINARY, REAL
from shmbridge.kernels.runtime.compiler import Inlined
from shmbridge.kernels.thresholds import TINY
from shmbridge.solvers.gcp.cells import Cells, SomeZeros
from shmbridge.solvers.gcp.deviance import evaluate, least
from shmbridge.solvers.gcp.workspace import GcpWorkspace
from shmbridge.solvers.method import Figures
from shmbridge.solvers.missing.normal_prior import Restraint, normal_for
from shmbridge.tensor import Matrix
from shmbridge.tensor.models.means import Mean
from shmbridge.tensor.models.noise import noise_under
from shmbridge.tensor.part import read_only

STEP = 0.1  # of the model's value, or of the typical residual: over which the curvature is taken
_ONE = Inlined(lambda x, m: 1.0, "one")


class SampledPosterior:
    """Every call is collective. The noise is in units of the loss, which it turns into minus a log likelihood."""

    def __init__(self, work: GcpWorkspace, samples: int) -> None:
        self._work, self._factors, self._loss = work, (factors := work.factors), work.options.loss
        self._zeros = SomeZeros(work.tensor, work.magnitudes, work.regions, samples, work.options.seed)
        self.variances = factors.variances(factors.dtype)
        self._squares, self._expected = factors.zeros(), factors.zeros()
        self._curvatures, self._ridges = factors.own_zeros(), factors.own_zeros()
        factors.reserve(3 * factors.longest_bytes)
        self._owned = [rows + first for rows, first in zip(work.owned, factors.offsets, strict=False)]
        self._noise, models_the_mean = 0.0, self._loss.to_mean == Mean() and not self._loss.hides_its_mean
        self._restraint = Restraint(work.tensor, work.data, work.data.scale) if models_the_mean else None
        self._precisions: list[Matrix] = []
        own = sum(least(self._loss, cells.values) @ cells.weights for cells in self._entries())
        self._least = float(factors.team.sum(np.array([own], float))[0])
        self._least += work.tensor.zeros * float(least(self._loss, np.zeros(1))[0]) if work.tensor.zeros > 0 else 0
        # Beside a positive mean, a zero tells little of how large the noise is.
        self._count = float(work.tensor.cells if self._loss.domain is REAL else work.tensor.count_nonzeros())
        self.figures: Figures = {}

    def learn(self, loss: float, strength: float = 1.0) -> float:
        """From the present factors, whose `loss` that is. Returns minus the logarithm of their evidence.

        Only the share `strength` of what they leave unexplained is taken for noise.
        """
        if not self._precisions:  # the entries have no variances yet, and a guess says nothing of how columns vary
            self._learn(loss, strength)
        cost = self._learn(loss, strength)
        self.figures["evidence"] = -cost
        return cost

    def _learn(self, loss: float, strength: float) -> float:
        factors, team, rank, rows = self._factors, self._factors.team, self._factors.rank, self._owned[0]
        self._sum_curvatures()
        terms = self._curvatures[rows] * self.variances[rows] + self._ridges[rows] * factors.stack[rows] ** 2
        doubt = max(float(team.sum(np.array([terms.sum(dtype=float)]))[0]), 0)
        noise = strength * self._noise_for(deviance := 2 * max(loss - self._least, 0) + doubt)
        cost, precisions = (self._count * math.log(noise) + deviance / noise) / 2, []
        for length, rows in zip(factors.shape, self._owned, strict=True):
            means, variances = self._take(factors.stack, rows), self._take(self.variances, rows)
            sums = team.sum(
                np.vstack([means.T @ means, means.sum(0), variances.sum(0), np.log(variances + TINY).sum(0)])
            )
            normal = normal_for(length, sums[:rank], sums[rank], sums[-2] if self._precisions else sums.diagonal())
            self.variances[rows, :rank] = 1 / (self._take(self._curvatures, rows) / noise + normal.precision.diagonal())
            precisions.append(noise * normal.precision)
            cost += normal.cost - sums[-1].sum() / 2
        self._work.exchange.fetch(self.variances)
        self._precisions, self._noise, self.figures["parameters"] = precisions, noise, doubt / noise
        return team.broadcast(float(cost))

    def pull(self, gradient: Rows, slots: Indices, steps: int) -> None:
        """Add the prior's `gradient` for so many steps, at the owned rows' `slots`. Those must be up to date."""
        factors = self._factors
        means = [self._take(factors.stack, rows) for rows in self._owned]
        moments = factors.team.sum(np.array([np.vstack([own.T @ own, own.sum(axis=0)]) for own in means]))
        grams, sums = moments[:, :-1], moments[:, -1]
        by_mode = np.split(slots, np.cumsum([rows.size for rows in self._owned[:-1]], dtype=int))
        for mode, (rows, own, precision) in enumerate(zip(self._owned, means, self._precisions, strict=True)):
            pull = np.vstack([precision, sums[mode] / factors.shape[mode] @ precision])
            if self._restraint:
                pull += self._noise * self._restraint.pull(mode, grams, sums, self._restraint.excess(grams, sums))
            slopes = own @ pull[:-1] - pull[-1] + self._take(self._ridges, rows) * own
            gradient[by_mode[mode], : factors.rank] += steps * slopes

    def _noise_for(self, deviance: float) -> float:
        data, noise = self._work.data, max(deviance / self._count, 1e-150)
        if self._loss.domain is BINARY:
            return 1.0
        is_of_counts = self._loss.built_in and noise_under(self._loss.name).of_counts
        return min(noise, data.sum_of_magnitudes / data.scale / self._count) if is_of_counts else noise

    def _sum_curvatures(self) -> None:
        """The loss's second derivative by each owned entry, and the ridges: what the others' variances add to that."""
        factors = self._factors
        spans, everywhere = (
            list(map(factors.span, range(len(factors.shape)))),
            np.zeros((len(factors.shape), 2), np.int64),
        )
        for span in spans:
            self._curvatures[span] = self._ridges[span] = 0
        with factors.editing() as stretches:
            for _, _, rows in stretches:
                np.square(factors.stack[rows], out=self._squares[rows])
                np.add(self._squares[rows], self.variances[rows], out=self._expected[rows])
        add = partial(add_gradient, **factors.constants, ORDER=len(factors.shape), FILTERED=False, DERIVATIVE=_ONE)
        for source in self._entries(), self._zeros:
            for cells in source:
                weights, some = cells.weights * self._curvature(cells), (0, cells.values.size)
                for out, squares in (self._curvatures, self._expected), (self._ridges, self._squares):
                    add(out, read_only(squares), cells.rows, cells.rows, cells.values, weights, 0, some, everywhere)
        for span in spans:
            np.subtract(self._curvatures[span], self._ridges[span], out=self._ridges[span])
        for sums in self._curvatures, self._ridges:
            self._work.exchange.sum_at_owners(sums[None])

    def _curvature(self, cells: Cells) -> Matrix:
        """By differences that are wide enough to see a kink, and keep within the loss's bounds."""
        factors, model = self._factors, np.empty(cells.values.size)
        predict(model, factors.stack, cells.rows, (0,) * len(cells.rows), 0, **factors.constants)
        step = STEP * np.minimum(np.abs(model), np.abs(cells.values - model).mean()) + 1e-9 * np.abs(model)
        above, below = (evaluate(self._loss, "derivative", cells.values, model + side * step) for side in (1, -1))
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num((above - below) / (2 * step), posinf=0).clip(0))

    def _entries(self) -> Iterator[Cells]:
        return (Cells.of(run, self._factors, self._work.tensor.mask) for run in self._work.tensor.runs())

    def _take(self, stack: Rows, rows: Indices) -> Matrix:
        return np.asarray(stack.take(rows, axis=0)[:, : self._factors.rank], float)
