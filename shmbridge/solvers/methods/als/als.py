"""This module fits CP by alternating least squares (Kolda and Bader 2009, figure 3.3).

A sweep updates each mode n in turn, given the others:

    V = the elementwise product of the other modes' Gram matrices
    Aₙ = MTTKRP(X, n) V⁺

Penalties add their terms to that system. The columns are normalised only in the model: each solve absorbs the other
modes' scales, so they seldom drift.
"""

import math
from collections.abc import Sequence

import numpy as np

from shmbridge.solvers.core.factors.balance import all_but, balancing_scales, even_scales
from shmbridge.solvers.core.penalties.by_mode import DataSize
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, total_terms
from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.penalties.stated import Stated
from shmbridge.solvers.core.residual import Residual
from shmbridge.solvers.core.rows.solve import RowSolve
from shmbridge.solvers.core.rows.update import Update
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.recipes.momentum import Momentum
from shmbridge.solvers.methods.recipes.recipe import Beginning, Convergence, MethodStep
from shmbridge.solvers.methods.recipes.signs import flipped_towards_bounds
from shmbridge.tensor import Matrix, Model


class Als(MethodStep):
    """Als is the sweep of alternating least squares."""

    grams: Matrix  # of each mode's factor

    def __init__(self, task: Task[AlsOptions], work: Workspace, priors: Sequence[Penalty] = ()) -> None:
        self.work = work
        self._options = task.options
        self._mean_weight = task.tensor.mean_weight
        size = DataSize(task.tensor.observed_share, work.data.sum_of_squares)
        self._stated = _penalties_of(task, work, size)
        if any(combination_in(text).has_penalty for text in (task.options.constraints or {}).values()):
            # With this, `transform` gives new data the same strengths.
            self.report_entries = {"data_size": size.as_data(work.data.scale)}
        self._penalties = [*priors, *self._stated]
        revives = not any(penalty.prunes for penalty in self._penalties)
        self._solve = RowSolve(task, work, task.options.nonneg, revives)
        self.errors = Residual(task, work)
        self.residual = work.data.sum_of_squares  # the squared error, which is not known until after a sweep
        self.has_moved = True  # in the last iteration
        work.factors.reserve(2 * len(work.modes) * work.factors.gram_bytes)  # this proc's, and the team's

    def begin(self, beginning: Beginning) -> None:
        """The penalties of a guess count from the first update, as they do in a fit that was never stopped."""
        self.grams = beginning.moments
        if self._options.constraints:
            self.work.set_rows(flipped_towards_bounds(self.work.team, self.work.rows(), self._options.constraints))
            self.grams = self.work.moments(self.work.rows())
            self._note_all_changed()

    def sweep(self, more_penalties: Sequence[Penalty] = ()) -> Figures:
        """Update every mode once, and return the entry for the history."""
        work = self.work
        penalties = [*self._penalties, *more_penalties]
        for mode in work.modes:
            work.multiply(mode)
            others = all_but(mode, self.grams)
            terms = total_terms(penalties, mode, Iterate(self.grams, self.residual))
            update = self._solve(mode, self.grams, others, terms)
            self._note_update(mode, update)
            work.share(mode)
        self._note_residual(work.data.sum_of_squares - 2 * update.inner + update.squares)
        self._normalise()
        return self.record()

    def record(self) -> Figures:
        """Set the `figures` from the present `grams` and `residual`, and return the entry for the history."""
        total = self.work.data.sum_of_squares
        self.figures = {"fit": 1 - math.sqrt(self.residual / total)}
        penalty = sum(each.value(Iterate(self.grams)) for each in self._stated)
        if penalty or self._options.ridge:
            self.figures["penalty"] = penalty / total
        return self.figures

    def cost(self, more_penalty: float) -> float:
        """Return what the sweeps lower, with so much more of a penalty."""
        return self.residual + self._stated_penalty() + more_penalty

    def convergence(self) -> Convergence | None:
        if not self.has_moved:
            return None
        return Convergence(self.residual / self.work.data.sum_of_squares, self.errors.exact_share)

    def model(self) -> Model:
        return self.work.model()

    def sort_components(self) -> None:
        """Put the largest component first, where the solves take one column after another.

        A saved model has its components sorted, so only then does a resumed fit take the same steps.
        """
        if not (self._options.nonneg or self._options.constraints):
            return
        squared_norms = np.einsum("krr->kr", self.grams).prod(axis=0)
        order = self.work.team.broadcast(np.argsort(-squared_norms, kind="stable"))
        if (np.diff(order) > 0).all():
            return
        self.work.set_rows([own[:, order] for own in self.work.rows()])
        self.grams = self.grams[:, order][:, :, order]
        self._note_all_changed()

    def between_sweeps(self) -> bool:
        """Let any prior renew its estimates and draw idle components anew, and return whether it drew any."""
        return False

    def extrapolate(self, momentum: Momentum, has_gained: bool) -> None:
        """Move the factors on in the direction that they came from."""
        self.grams = momentum.push(even_scales(self._expected_grams()), has_gained)

    def _note_update(self, mode: int, update: Update) -> None:
        self.grams[mode] = update.gram
        for penalty in self._stated:
            penalty.note_change(mode)

    def _note_all_changed(self) -> None:
        for mode in self.work.modes:
            for penalty in self._stated:
                penalty.note_change(mode)

    def _note_residual(self, estimate: float) -> None:
        self.residual = self.errors.refined(estimate, self.grams)

    def _stated_penalty(self) -> float:
        return float(self.work.data.sum_of_squares * self.figures.get("penalty", 0.0))

    def _normalise(self) -> None:
        """Bring columns that have drifted back into the range of floats."""
        has_ridge = bool(self._options.ridge)
        scales = balancing_scales(self._expected_grams(), self.work.data.sum_of_squares / self._mean_weight, has_ridge)
        scales = self.work.team.broadcast(scales)
        if scales is not None:
            self._rescale(scales)

    def _rescale(self, scales: Matrix) -> None:
        self.work.factors.rescale(scales)
        self.grams[:] = self.grams * scales[:, None] * scales[..., None]
        self.work.refresh()

    def _expected_grams(self) -> Matrix:
        """Return the Gram matrices by which the columns' sizes are judged."""
        return self.grams


def _penalties_of(task: Task[AlsOptions], work: Workspace, size: DataSize) -> list[Penalty]:
    """Return the penalties that the task's settings state."""
    stated = Stated.among(vars(task.options))
    return stated.penalties_of_fit(task.tensor, work.indices_of, work.rows_of, size, work.data.scale)
