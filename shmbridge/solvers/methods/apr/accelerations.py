"""This module drives the sweeps of APR with momentum, which begins anew after an iteration that did not gain."""

from collections.abc import Iterator

import numpy as np

from shmbridge.kernels.cpu.updates.momentum import LEAST_KEPT
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.methods.apr.apr import Apr
from shmbridge.solvers.methods.apr.method import AprOptions
from shmbridge.solvers.methods.recipes.momentum import Momentum, momentum_after
from shmbridge.solvers.methods.recipes.recipe import Acceleration

MOST_MOMENTUM = 0.9  # within modes


class WithinModes(Acceleration):
    """WithinModes lets each mode's update go on in the direction of its last change, in the same kernel."""

    def __init__(self, _task: Task[AprOptions], apr: Apr) -> None:
        self._apr = apr
        self._previous = apr.work.factors.zeros()  # each entry before its extrapolation

    def iterations(self) -> Iterator[Figures]:
        apr = self._apr
        gains = 0  # in a row
        apr.multiply()
        while True:
            apr.sweep(min(momentum_after(gains), MOST_MOMENTUM), self._previous)
            yield apr.evaluate()
            # A prior may raise the loss. But this momentum can swing ever wider, and only the loss shows that.
            gains = gains + 1 if apr.has_gained and apr.loss_fell else 0


class OverSweeps(Acceleration):
    """OverSweeps extrapolates after each whole sweep: the columns as shares of their sums, and the masses apart."""

    def __init__(self, task: Task[AprOptions], apr: Apr) -> None:
        self._apr = apr
        self._momentum = Momentum(apr.work, task.engine.threads, in_roots=True)
        self._last_roots = np.zeros(apr.work.factors.rank)  # of the masses, before the last extrapolation
        self.report_entries = {"momentum": True}

    def iterations(self) -> Iterator[Figures]:
        apr = self._apr
        has_gained = False
        self._extrapolate(has_gained)
        apr.multiply()
        while True:
            apr.sweep()
            self._extrapolate(has_gained)
            yield apr.evaluate()
            has_gained = apr.has_gained

    def _extrapolate(self, has_gained: bool) -> None:
        apr = self._apr
        roots = np.sqrt(apr.weights * apr.column_sums.prod(axis=0))
        column_sums = self._momentum.push(1 / apr.column_sums, has_gained)
        further = roots + self._momentum.strength * (roots - self._last_roots)
        self._last_roots = roots
        apr.set_masses(np.maximum(further, LEAST_KEPT * roots) ** 2, column_sums)
