"""This module is ALS with the learned prior: variational Bayes, which updates the prior with each sweep."""

from collections.abc import Sequence

from shmbridge.solvers.core.factors.balance import even_scales
from shmbridge.solvers.core.penalties.penalty import Penalty
from shmbridge.solvers.core.rows.update import Update
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.als import Als
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.als.prior.posterior import Posterior
from shmbridge.solvers.methods.recipes.momentum import Momentum
from shmbridge.solvers.methods.recipes.recipe import Beginning, Convergence
from shmbridge.tensor import Matrix, Model


class VariationalAls(Als):
    """VariationalAls is the sweep of ALS with a `Posterior` among its penalties, which it keeps in step."""

    def __init__(self, task: Task[AlsOptions], work: Workspace) -> None:
        self._posterior = Posterior(work, task.tensor, task.options.seed)
        super().__init__(task, work, [self._posterior])

    def begin(self, beginning: Beginning) -> None:
        super().begin(beginning)
        residual = max(self.work.squared_error(), 0)
        self._posterior.begin(self.grams, residual)
        self.residual = min(residual, self.work.data.sum_of_squares)

    def sweep(self, more_penalties: Sequence[Penalty] = ()) -> Figures:
        self._posterior.before_sweep(self.grams)
        entry = super().sweep(more_penalties)
        self.figures = entry | self._posterior.figures()
        return entry

    def convergence(self) -> Convergence | None:
        """The evidences of two starts can be compared only once both have looked at their residuals."""
        return super().convergence() if self._posterior.has_looked else None

    def cost(self, more_penalty: float) -> float:
        """Return minus the log evidence, blended with the plain likelihood as far as the prior has faded."""
        return self._posterior.cost(self._stated_penalty() + more_penalty)

    def model(self) -> Model:
        return self.work.model(~self._posterior.has_faded(self.grams), self.work.own_variances())

    def sort_components(self) -> None:
        """Leave the components in their order, since the posterior knows them by it."""

    def between_sweeps(self) -> bool:
        if not self._posterior.between_sweeps(self.grams):
            return False
        self.grams = self.work.moments(self.work.rows())
        self.work.refresh()
        return True

    def extrapolate(self, momentum: Momentum, has_gained: bool) -> None:
        scales = even_scales(self._expected_grams())
        self._posterior.rescale(scales)
        self.grams = momentum.push(scales, has_gained)
        self._posterior.extrapolate(momentum.strength)

    def _note_update(self, mode: int, update: Update) -> None:
        super()._note_update(mode, update)
        self._posterior.note_update(mode, update)

    def _note_residual(self, estimate: float) -> None:
        super()._note_residual(estimate)
        self._posterior.after_sweep(self.grams, self.residual)

    def _rescale(self, scales: Matrix) -> None:
        self._posterior.rescale(scales)
        super()._rescale(scales)

    def _expected_grams(self) -> Matrix:
        """A component that has faded keeps its variances, and so a size to scale it by."""
        return self._posterior.expected(self.grams)
