"""This module is APR with the learned prior, which is updated with each sweep."""

from collections.abc import Collection

from shmbridge.kernels.thresholds import FLOOR
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.incomplete import IncompleteApr
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.apr.prior.posterior import CountPosterior
from shmbridge.solvers.methods.recipes.recipe import Convergence
from shmbridge.tensor import Matrix, Model

WEAK_SWEEPS = 60  # in which the components of a guess can part, before the prior learns how alike they are


class VariationalApr(IncompleteApr):
    """VariationalApr is the sweep of APR in which a `CountPosterior` takes each entry to its mean under the prior."""

    _least_growing = FLOOR  # since the prior keeps the entries from zero by itself

    def __init__(self, task: Task[AprOptions], work: Workspace, smoothings: Collection[float] = ()) -> None:
        super().__init__(task, work, smoothings)
        self._posterior = CountPosterior(work, task.tensor, task.engine.threads)
        # Smoothed sweeps part the components too, and would hide how much they vary.
        self._weak_sweeps_left = len(smoothings) or min(WEAK_SWEEPS, task.options.max_iters // 2)

    def evaluate(self) -> Figures:
        entry = super().evaluate()
        self.has_gained = self._posterior.has_gained(self._misfit() * self.work.data.sum_of_magnitudes)
        self.figures |= self._posterior.figures()
        self._weak_sweeps_left = max(self._weak_sweeps_left - 1, 0)
        return entry

    def convergence(self) -> Convergence | None:
        return None if self._posterior.is_strengthening else super().convergence()

    def set_masses(self, masses: Matrix, column_sums: Matrix) -> None:
        """The prior's centres follow the masses, which would swing about the data's sum unless they are held to it."""
        super().set_masses(masses, column_sums)
        if not self._is_truncated:
            self.weights *= self.work.data.sum_of_magnitudes / self.mass
            self.mass = self.work.data.sum_of_magnitudes

    def model(self) -> Model:
        return self._posterior.model(self.weights)

    def _adjust_ratios(self, mode: int, unit_masses: Matrix, masses: Matrix, exposures: Matrix) -> None:
        self._posterior.adjust_ratios(mode, unit_masses, masses, exposures, learns_shapes=not self._weak_sweeps_left)
