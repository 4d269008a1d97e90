"""ALS and APR with momentum over whole sweeps. Their workspace gets its guess before the first iteration."""

from collections.abc import Collection, Iterator

import numpy as np

from shmbridge.kernels.cpu.momentum import LEAST_KEPT
from shmbridge.solvers.core.penalties.guard import guard_of, penalty_of
from shmbridge.solvers.core.rows.row_updates import Brake
from shmbridge.solvers.core.task.method import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.apr.apr import Apr
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.recipes.momentum import Momentum
from shmbridge.tensor import Matrix


class ExtrapolatedAls(Als):
    def __init__(self, task: Task[AlsOptions], work: Workspace, is_guarded: bool = True) -> None:
        super().__init__(task, work)
        bounds = task.options.bounds(len(work.modes))
        self._momentum = Momentum(work, task.engine.threads, bounds=bounds)
        self._is_guarded = is_guarded and not all(bounds)
        work.factors.reserve(2 * work.factors.longest_bytes * self._is_guarded)
        self.ran = {"momentum": True}

    def iterations(self) -> Iterator[Figures | None]:
        work, last = self.work, np.inf
        self._grams = work.moments(work.rows())
        self._begin()
        while True:
            weighing = self._residual * self._is_guarded  # for the guard, on both sides of the comparison
            yield self._sweep()
            if self._is_finished():
                return
            has_gained = work.team.broadcast(self._objective(weighing) < last)
            has_gained &= not self._reconsider()
            last, scales = self._objective(self._residual * self._is_guarded), self._evenly()
            if self._posterior:
                self._posterior.rescale(scales)
            self._grams = self._momentum.push(scales, has_gained)
            if self._posterior:
                self._posterior.push(self._momentum.strength)

    def objective(self) -> float | None:
        if self._posterior:
            return None
        return self._objective(self._residual * self._is_guarded) / self._total

    def _objective(self, weighing: float) -> float:
        penalty = self._total * self.figures.get("penalty", 0.0) + penalty_of(self._grams, weighing)
        return self._posterior.cost(penalty) if self._posterior else float(self._residual + penalty)

    def _brake(self, others: Matrix) -> Brake | None:
        """The guard's gradient joins the MTTKRP, and a ridge towards the present rows stands in for its curvature."""
        if not (self._is_guarded and self._residual < self._total):  # at first, the residual is not known
            return None
        if not (guard := self.work.team.broadcast(guard_of(self._grams, self._residual))):
            return None
        holding = guard.stiffness * others.diagonal()
        return Brake(np.diag(holding) - guard.slopes * others, holding)

    def _evenly(self) -> Matrix:
        """Scales that spread each component's size over the modes. One that is zero stays as it is."""
        lengths = np.sqrt(np.einsum("krr->kr", self._expected_grams()))
        lengths[:, ~lengths.all(axis=0)] = 1
        return np.asarray((lengths ** (1 / len(lengths))).prod(axis=0) / lengths)

    def rows(self) -> list[Matrix]:
        return self.work.rows()


class ExtrapolatedApr(Apr):
    LOSS_MAY_RISE = True

    def __init__(self, task: Task[AprOptions], work: Workspace, smoothings: Collection[float] = ()) -> None:
        """Each of the first sweeps also deals out one of the `smoothings`, of every row's counts, to all components."""
        super().__init__(task, work)
        self._smoothings = iter(smoothings)
        if self._prior and len(smoothings):  # they part the components, and would hide how they vary
            self._weak_sweeps = len(smoothings)
        self._momentum = Momentum(work, task.engine.threads, in_roots=True)
        self._roots = np.zeros(work.factors.rank)  # of the components' masses, before the last push
        self.ran = {"momentum": True}

    def iterations(self) -> Iterator[Figures | None]:
        self._weights, self._column_sums = np.ones(self.work.factors.rank), self.work.moments(self.work.rows())
        self._push(False)
        yield from super().iterations()

    def _sweep(self, age: int) -> float:
        self._smoothing = next(self._smoothings, 0.0)
        violation = super()._sweep(0)
        self._push(age > 0)
        return violation

    def _push(self, has_gained: bool) -> None:
        """The columns move as shares of their sums, and the masses by themselves."""
        work, roots = self.work, np.sqrt(self._weights * self._column_sums.prod(axis=0))
        self._column_sums = self._momentum.push(1 / self._column_sums, has_gained)
        masses = np.maximum(roots + self._momentum.strength * (roots - self._roots), LEAST_KEPT * roots) ** 2
        self._roots, self._weights, self._mass = roots, masses / self._column_sums.prod(axis=0), float(masses.sum())
        if work.observed and not work.rates(self._weights).size:
            self._mass = work.observed.total(self._weights)
            if self._prior:  # whose centres follow the masses, so that they would swing about the data's sum
                self._weights *= work.data.sum_of_magnitudes / self._mass
                self._mass = work.data.sum_of_magnitudes

    def rows(self) -> list[Matrix]:
        """With the weights in mode 0."""
        rows = self.work.rows()
        rows[0] *= self._weights
        return rows
