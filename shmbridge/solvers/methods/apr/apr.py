"""Poisson CP by multiplicative updates (CP-APR; Chi and Kolda 2012), sped up by momentum with restarts."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shmbridge.kernels.thresholds import FLOOR, LIFT
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.count_posterior import CountPosterior
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.recipes.settling import Plateau, Settling
from shmbridge.tensor import Matrix, Model

EXACT = 1e-11  # of the data's sum: the least deviance that the floor under the entries allows
WORKING_COPIES = 4  # of a mode's rows, with missing cells
MAX_MOMENTUM = 0.9
WEAK_SWEEPS = 60  # in which the components of a guess can part, before the prior learns how alike they are


class Apr(Solver):
    """Columns sum to about 1, and the weights hold the rest of each component's mass."""

    # A prior may raise the loss. But momentum within each mode can swing ever wider, and only the loss shows that.
    LOSS_MAY_RISE = False

    def __init__(self, task: Task[AprOptions], work: "Workspace | None" = None) -> None:
        """Whoever gives the `work` also gives it the guess, and any momentum."""

        self._task, self.work = task, work or Workspace(task)
        factors = self.work.factors
        self._previous = factors.stack[:0] if work else factors.zeros()  # each entry before its extrapolation
        self._settling = Settling(factors, task.options.tol, EXACT)
        self._prior = CountPosterior(self.work, task.tensor, task.engine.threads) if task.learns_prior else None
        factors.reserve(WORKING_COPIES * factors.longest_bytes * bool(task.tensor.mask))
        if not work:
            self._weights = guess.for_counts(self.work, task)
        self._column_sums = np.ones((len(self.work.modes), factors.rank))
        self._smoothing = 0.0
        self._weak_sweeps = min(WEAK_SWEEPS, task.options.max_iters // 2) if self._prior else 0  # that are left
        self._mass = 0.0  # of the model, in the cells that count
        self.plan = self.work.mttkrp.words

    def iterations(self) -> Iterator[Figures | None]:
        """Ends when the components have settled, and the conditions for a minimum hold to within `tol`."""
        work, objective, age, plateau = self.work, math.inf, 0, Plateau(self._task.options.tol)
        work.multiply(0, self._weights)
        while True:
            violation = self._sweep(age)
            logs = work.multiply(0, self._weights)  # the next iteration's first step also evaluates the model
            previous, (objective, loss, violation) = objective, work.team.broadcast((*self._losses(logs), violation))
            self.figures = {"loss": loss, "loss_is_exact": True, "kkt_violation": violation}
            has_gained = objective <= previous
            if self._prior:
                goes_onward = self._prior.has_gained(self._misfit(objective) * work.data.sum_of_magnitudes)
                has_gained = goes_onward and (has_gained or self.LOSS_MAY_RISE)
                self.figures |= self._prior.figures()
            age = age + 1 if has_gained else 0
            yield {"loss": loss, "kkt_violation": violation}
            self._weak_sweeps = max(self._weak_sweeps - 1, 0)
            if self._prior and self._prior.is_strengthening:
                continue
            tol = self._task.options.tol
            has_settled = tol and self._settling.is_finished(self._misfit(objective), work.rows, self._weights)
            is_optimal = violation < tol or work.observed  # entries that are hardly seen are slow, and matter little
            if (has_settled and is_optimal) or plateau.is_reached(self.figures):
                return

    def _sweep(self, age: int) -> float:
        """`age` counts the iterations since the loss last rose. Returns the worst mode's violation."""
        work, momentum, violation = self.work, min(age / (age + 3), MAX_MOMENTUM), 0.0
        for mode in work.modes:
            if mode:
                work.multiply(mode, self._weights)
            violation = max(violation, self._update(mode, momentum))
            work.share(mode)
        return violation

    def model(self) -> Model:
        return self._prior.model(self._weights) if self._prior else self.work.model(self._weights)

    def _update(self, mode: int, momentum: float) -> float:
        """Of the owned rows. Returns how far they were from optimal, as a mean over entries weighted by the data."""
        work, factors, rank, sums = self.work, self.work.factors, self.work.factors.rank, self._column_sums
        others = all_but(mode, sums)
        masses = self._weights * others * sums[mode]
        exposures = work.observed(mode, work.rates(self._weights)) if work.observed else None
        if exposures is not None:
            exposures /= others
            np.maximum(exposures, 0, out=exposures)  # now each entry's share that lies in observed cells
            if self._prior:
                self._prior(mode, self._weights * others, masses, exposures, learns_shapes=not self._weak_sweeps)
            else:
                ratios = factors.rows_on_host(work.mttkrp.sums[mode], work.owned[mode], drain=True)
                factors.put_rows(work.mttkrp.sums[mode][0], ratios / np.maximum(exposures, FLOOR), work.owned[mode])
        self._weights, before = masses / others, self._weights * others
        scales = np.zeros((5, factors.columns))
        scales[:3, :rank] = 1 / before, 1 / (self._weights * others), np.ones(rank)
        scales[3, :rank] = self._smoothing * masses / masses.sum()
        scales[4, :rank] = FLOOR if self._prior else LIFT  # a prior keeps the entries from zero by itself
        matrices = factors.of(mode), work.mttkrp.sums[mode], self._previous[factors.span(mode)], scales
        totals = work.team.sum(self._task.engine.update_rows(*matrices, work.owned[mode], momentum, rank))
        sums[mode] = totals[:rank]
        self._mass = whole = float(self._weights @ sums.prod(axis=0))
        if work.observed:
            work.observed.note(mode)
        if exposures is not None and mode == work.modes[-1]:
            self._mass = float(work.team.sum(np.einsum("ir,ir->r", work.rows_of(mode), exposures)) @ masses)
        return float(totals[-1]) / (rank * whole)

    def _losses(self, own_logs: Matrix) -> tuple[float, float]:
        """What the updates minimise, and the loss as reported: with its ε, and in the data's units."""
        work, data, mass = self.work, self.work.data, self._mass
        if work.observed and (rates := work.rates(self._weights)).size:
            work.observed(0, rates)
            mass = data.scale * float(work.team.sum(np.array([work.observed.truncated]))[0])
        logs, padded_logs = work.team.sum(own_logs).tolist()
        return mass - logs, work.poisson_loss(mass - padded_logs)

    def _misfit(self, objective: float) -> float:
        """The deviance over the data's sum. A truncated count's loss can be up to 1 lower than a plain one's."""
        slack = self._task.tensor.nnz * self.work.data.scale * self._task.options.loss.needs_listed_cells
        return 2 * (objective - self._least_objective + slack) / self.work.data.sum_of_magnitudes

    @cached_property
    def _least_objective(self) -> float:
        """Of a model that equals the data."""
        work, logs = self.work, 0.0
        for run in self._task.tensor.runs():
            values = np.multiply(run.values, work.data.scale, dtype=float)
            logs += values @ np.log(np.maximum(values, 1e-300))
        return work.team.broadcast(work.data.sum_of_magnitudes - float(work.team.sum(np.array([logs]))[0]))
