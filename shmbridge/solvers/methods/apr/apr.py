"""This module fits CP to counts by multiplicative updates (CP-APR; Chi and Kolda 2012).

It minimises the Poisson loss Σ m - x log m. A sweep updates each mode n in turn, given the others:

    Φ = MTTKRP(X / M, n) / MTTKRP(1, n)
    Aₙ = Aₙ Φ, entry by entry

The columns sum to about 1, and the weights hold the rest of each component's mass, which is its sum over all cells.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.thresholds import LIFT, ZERO_GUARD
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.recipes.recipe import Beginning, Convergence, MethodStep
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.losses.definitions import PoissonForm

LEAST_MISFIT = 1e-11  # of the data's sum: the least deviance that the floor under the entries allows


class Apr(MethodStep):
    """Apr is the sweep of multiplicative updates. Call `multiply` first, and then `sweep` and `evaluate` in turn."""

    weights: Matrix
    column_sums: Matrix  # by mode
    _least_growing = LIFT  # the least share of its row that an entry has if its Φ is above 1

    def __init__(self, task: Task[AprOptions], work: Workspace, smoothings: Iterable[float] = ()) -> None:
        """Each of the first sweeps also deals out one of the `smoothings`, of every row's counts, to all components."""
        self.work = work
        self._task = task
        self._smoothings = iter(smoothings)
        self._smoothing = 0.0  # of the last sweep
        self._violation = math.inf
        self._objective = math.inf  # what the updates minimise: the loss of the scaled data, without ε
        self.mass = 0.0  # of the model, in the cells that count
        self.loss_fell = True  # in the last iteration
        self.has_gained = True  # in the last iteration, by the measure of any prior

    def begin(self, beginning: Beginning) -> None:
        self.column_sums = beginning.moments
        self.weights = np.ones(self.work.factors.rank) if beginning.weights is None else beginning.weights

    def multiply(self) -> Matrix:
        """Take the MTTKRP of mode 0 for the next sweep. Return this proc's Σ x log m and Σ x log(m + ε)."""
        return self.work.multiply(0, self.weights)

    def sweep(self, momentum: float = 0.0, previous: Rows | None = None) -> None:
        """Update every mode once. With `previous`, which is like the stack, each update goes on by `momentum`."""
        work = self.work
        smoothing = self._smoothing = next(self._smoothings, 0.0)
        previous = work.factors.stack[:0] if previous is None else previous
        self._violation = 0.0
        for mode in work.modes:
            if mode:
                work.multiply(mode, self.weights)
            violation = self._update(mode, smoothing, momentum, previous[work.factors.span(mode)])
            self._violation = max(self._violation, violation)
            work.share(mode)

    def evaluate(self) -> Figures:
        """Find the loss, by the first product of the next sweep, and return the entry for the history."""
        work = self.work
        logs, padded_logs = work.team.sum(self.multiply()).tolist()
        mass = self._mass_in_loss()
        own = mass - logs, work.poisson_loss(mass - padded_logs), self._violation
        objective, loss, self._violation = work.team.broadcast(own)
        self.loss_fell = self.has_gained = objective <= self._objective
        self._objective = objective
        self.figures = {"loss": loss, "loss_is_exact": True, "kkt_violation": self._violation}
        return {"loss": loss, "kkt_violation": self._violation}

    def convergence(self) -> Convergence | None:
        if self._smoothing:
            return None
        return Convergence(self._misfit(), LEAST_MISFIT, self.weights, self._violation < self._task.options.tol)

    def set_masses(self, masses: Matrix, column_sums: Matrix) -> None:
        """Give the components these `masses`, after their columns were moved to have these sums."""
        self.column_sums = column_sums
        self.weights = masses / column_sums.prod(axis=0)
        self.mass = float(masses.sum())

    def rows(self) -> list[Matrix]:
        rows = self.work.rows()
        rows[0] *= self.weights
        return rows

    def model(self) -> Model:
        return self.work.model(self.weights)

    def _update(self, mode: int, smoothing: float, momentum: float, previous: Rows) -> float:
        """Multiply the mode's owned rows by Φ, and return how far they were from the conditions for a minimum.

        That violation is the mean of |min(an entry's share of its row, 1 - Φ)|, with the rows weighted by their mass.
        """
        work = self.work
        rank = work.factors.rank
        others = all_but(mode, self.column_sums)
        masses = self.weights * others * self.column_sums[mode]
        old_unit_masses = self.weights * others  # the mass that an entry of 1 stands for
        self.weights = masses / others

        scales = np.zeros((5, work.factors.columns))  # as the kernel `update_rows` takes them
        scales[0, :rank] = 1 / old_unit_masses
        scales[1, :rank] = 1 / (self.weights * others)
        scales[2, :rank] = 1
        scales[3, :rank] = smoothing * masses / masses.sum()
        scales[4, :rank] = self._least_growing
        matrices = work.factors.of(mode), work.mttkrp.sums[mode], previous, scales
        totals = work.team.sum(self._task.engine.update_rows(*matrices, work.owned[mode], momentum, rank))

        self.column_sums[mode] = totals[:rank]
        self.mass = float(self.weights @ self.column_sums.prod(axis=0))
        return float(totals[-1]) / (rank * self.mass)

    def _mass_in_loss(self) -> float:
        """Return the terms of the loss that do not depend on the counts."""
        return self.mass

    def _misfit(self) -> float:
        """Return the deviance over the data's sum."""
        return 2 * (self._objective - self._least_objective) / self.work.data.sum_of_magnitudes

    @cached_property
    def _least_objective(self) -> float:
        """Return Σ x - x log x, which is the objective of a model that equals the data."""
        work = self.work
        own_sum = 0.0
        for run in self._task.tensor.runs():
            values = np.multiply(run.values, work.data.scale, dtype=float)
            own_sum += run.weighted(PoissonForm().least(values, ZERO_GUARD)).sum()
        return work.team.broadcast(float(work.team.sum(np.array([own_sum]))[0]))
