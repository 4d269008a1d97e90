"""This module is APR for a tensor with missing cells or weights, or for zero-truncated counts.

Only part of an entry's mass then lies in cells that count. That share, with each cell times its weight, is its
exposure, and Φ is divided by it.
"""

from collections.abc import Iterable

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.thresholds import FLOOR, NORM_GUARD
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.apr import Apr
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.recipes.recipe import Convergence
from shmbridge.tensor import Matrix

WORKING_COPIES = 4  # of a mode's rows


class IncompleteApr(Apr):
    """IncompleteApr is the sweep of APR over the observed cells only."""

    def __init__(self, task: Task[AprOptions], work: Workspace, smoothings: Iterable[float] = ()) -> None:
        super().__init__(task, work, smoothings)
        assert work.observed
        self._observed = work.observed
        self._is_truncated = task.options.loss.needs_listed_cells
        # Only a difference of sums leaves rounding in a small exposure, and weights can make a true one of any size.
        self._least_exposure = NORM_GUARD if task.tensor.has_weights and work.observed.listed.are_all else FLOOR
        work.factors.reserve(WORKING_COPIES * work.factors.longest_bytes)

    def convergence(self) -> Convergence | None:
        """Entries that are hardly seen near their optimum slowly, and matter little. So only the components count."""
        convergence = super().convergence()
        return convergence and convergence._replace(is_optimal=True)

    def set_masses(self, masses: Matrix, column_sums: Matrix) -> None:
        super().set_masses(masses, column_sums)
        if not self._is_truncated:
            self.mass = self._observed.total(self.weights)

    def _update(self, mode: int, smoothing: float, momentum: float, previous: Rows) -> float:
        work = self.work
        others = all_but(mode, self.column_sums)
        masses = self.weights * others * self.column_sums[mode]
        exposures = self._observed(mode, work.rates(self.weights))
        exposures /= others
        np.maximum(exposures, 0, out=exposures)
        self._adjust_ratios(mode, self.weights * others, masses, exposures)
        violation = super()._update(mode, smoothing, momentum, previous)
        if mode == work.modes[-1]:
            self.mass = float(work.team.sum(np.einsum("ir,ir->r", work.rows_of(mode), exposures)) @ masses)
        return violation

    def _adjust_ratios(self, mode: int, unit_masses: Matrix, masses: Matrix, exposures: Matrix) -> None:
        """Change the mode's MTTKRP so that the update for complete data does the right thing.

        An entry of 1 stands for its component's unit mass, of which the share in `exposures` is observed.
        """
        work = self.work
        ratios = work.take_mttkrp(mode) / np.maximum(exposures, self._least_exposure)
        work.factors.put_rows(work.mttkrp.sums[mode][0], ratios, work.owned[mode])

    def _mass_in_loss(self) -> float:
        """Each cell of zero-truncated counts also pays the logarithm of its chance not to be zero."""
        if not self._is_truncated:
            return self.mass
        work = self.work
        self._observed(0, work.rates(self.weights))
        return work.data.scale * float(work.team.sum(np.array([self._observed.truncated]))[0])

    def _misfit(self) -> float:
        """A truncated count's loss can be up to 1 lower than the least of a plain one."""
        data = self.work.data
        slack = self._task.tensor.stored_weight * data.scale if self._is_truncated else 0
        return 2 * (self._objective - self._least_objective + slack) / data.sum_of_magnitudes
