"""CP by alternating least squares (Kolda and Bader 2009, figure 3.3)."""

import math
from collections.abc import Iterator

import numpy as np

from shmbridge.errors import InputError
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import all_but, balancing_scales
from shmbridge.solvers.core.penalties.ridge import penalty, ridge_of
from shmbridge.solvers.core.residual import EXACT, Residual
from shmbridge.solvers.core.rows.row_updates import Brake, OwnSystems, SharedSystem
from shmbridge.solvers.core.rows.updates import Constrained
from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.als.posterior import Posterior
from shmbridge.solvers.methods.recipes.settling import Plateau, Settling
from shmbridge.tensor import Matrix, Model


class Als(Solver):
    """Columns are normalised only in the model: each solve absorbs the other modes' scales, so they seldom drift."""

    def __init__(self, task: Task[AlsOptions], work: "Workspace | None" = None) -> None:
        """Whoever gives the `work` also gives it the guess."""

        self._options = options = task.options
        if options.fixed_modes and not task.has_guess:
            raise InputError("a fixed mode keeps its factor from a guess, so give one as `init`")
        self.work = work or Workspace(task)
        is_plain = not (options.nonneg or task.tensor.mask)
        self._posterior = Posterior(self.work, task.tensor, options.seed) if task.learns_prior else None
        self._solve = (
            SharedSystem(self.work, task.engine)
            if is_plain
            else OwnSystems(self.work, task, options.nonneg, bool(options.ridge), self._posterior)
        )
        self._constrained = None
        if options.constraints:
            self._constrained = Constrained(self.work, task, options.constraints, bool(options.ridge), self._posterior)
        self._settling, self._plateau = Settling(self.work.factors, options.tol, EXACT), Plateau(options.tol)
        self.work.factors.reserve(2 * len(self.work.modes) * self.work.factors.gram_bytes)  # its own, and the team's
        if not work:
            with_sizes = bool(options.ridge or options.constraints) or not is_plain
            self._grams = guess.for_least_squares(self.work, task, options.nonneg, with_sizes)
        self._total = self._residual = self.work.data.sum_of_squares
        self._residuals = Residual(task, self.work)
        self._has_guess = task.has_guess
        self.plan = self.work.mttkrp.words

    def iterations(self) -> Iterator[Figures | None]:
        self._begin()
        if self._has_guess:  # the components of a random one are of one size
            self._sort_components()
        while True:
            yield self._sweep()
            if self._is_finished():
                return
            self._reconsider()
            self._sort_components()

    def _is_finished(self) -> bool:
        return self._has_settled(self._residual) or self._plateau.is_reached(self.figures)

    def _has_settled(self, residual: float) -> bool:
        self._settling.exact = self._residuals.exact_share
        return self._settling.is_finished(residual / self._total, self.work.rows)

    def _sort_components(self) -> None:
        """Put the largest first, where the updates take one column after another.

        A saved model has its components sorted, so only then does a resumed fit take the same steps.
        """
        if self._posterior or not (self._options.nonneg or self._constrained):
            return
        squares = np.einsum("krr->kr", self._grams).prod(axis=0)
        order = self.work.team.broadcast(np.argsort(-squares, kind="stable"))
        if (np.diff(order) > 0).all():
            return
        self.work.set_rows([own[:, order] for own in self.work.rows()])
        self._grams = self._grams[:, order][:, :, order]
        if self._constrained:
            self._constrained.reorder(order)

    def _reconsider(self) -> bool:
        """Returns whether that has changed the factors."""
        if has_changed := bool(self._posterior and self._posterior.reconsider(self._grams)):
            self._grams = self.work.moments(self.work.rows())
            self.work.refresh()
        return has_changed

    def _begin(self) -> None:
        if self._constrained:
            self._constrained.begin()
            self._grams = self.work.moments(self.work.rows())
        if self._posterior:
            self._posterior.begin(self._grams, residual := max(self.work.squared_error(), 0))
            self._residual = min(residual, self._total)

    def _sweep(self) -> Figures:
        work, grams, strength, constrained = self.work, self._grams, self._options.ridge, self._constrained
        if self._posterior:
            self._posterior.before_sweep(grams)
        for mode in work.modes:
            work.multiply(mode)
            ridge = ridge_of(mode, grams, strength, work.data)
            if constrained:
                ridge = constrained.ridge(mode, grams) + (0 if ridge is None else ridge)
            others = all_but(mode, grams)
            solve = constrained if constrained and mode in constrained.definitions else self._solve
            grams[mode], inner, squares = solve(mode, grams, others, ridge, self._brake(others))
            work.share(mode)
        self._residual = self._residuals.refined(self._total - 2 * inner + squares, grams)
        scales = work.team.broadcast(balancing_scales(self._expected_grams(), self._total, bool(strength)))
        if self._posterior:
            self._posterior.after_sweep(grams, self._residual)
        if scales is not None:
            self._rescale(scales)
        entry = {"fit": 1 - math.sqrt(self._residual / self._total)}
        entry |= {"penalty": penalty(grams, strength, work.data)} if strength else {}
        if constrained and (more := constrained.penalty(grams) / self._total):
            entry["penalty"] = entry.get("penalty", 0.0) + more
        self.figures = entry | (self._posterior.figures() if self._posterior else {})
        return entry

    def _expected_grams(self) -> Matrix:
        """A component that has faded keeps its variances, and so a size to scale it by."""
        return self._posterior.expected(self._grams) if self._posterior else self._grams

    def _brake(self, others: Matrix) -> "Brake | None":
        return None

    def model(self) -> Model:
        return self.work.model(
            ~self._posterior.has_faded(self._grams) if self._posterior else 1.0, self.work.own_variances()
        )

    def _rescale(self, scales: Matrix) -> None:
        self.work.factors.rescale(scales)
        for mode, gram in enumerate(self._grams):
            gram[:] = gram * scales[mode] * scales[mode, :, np.newaxis]
        if self._posterior:
            self._posterior.rescale(scales)
        self.work.refresh()
