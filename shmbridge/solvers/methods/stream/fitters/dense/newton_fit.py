"""Fit a CP model to weighted cells under any loss, by one damped Newton step for each row of each mode in turn."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.thresholds import MODEL_GUARD, NEAR, ZERO_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.rows.algebra import damped_inverse
from shmbridge.solvers.core.rows.approximation import Approximation
from shmbridge.solvers.methods.stream.fitters.momentum import capped_momentum
from shmbridge.tensor import Matrix

DAMPING = 1e-3  # of a Hessian's diagonal. A wide model leaves some directions all but undecided
SWEEPS_PER_HESSIAN = 2  # Hessians take most of the time, and the trials make up for one that is a sweep old
TRIALS = 4  # of a row's step. A row that gains by none of them stays as it was
BACKTRACKING = 4  # divides a step that did not gain
LOSS_ROUNDING = 1e-12  # of a slice's loss. A smaller rise does not count against a step
LEAST_DISCOUNTED_STIFFNESS = 1e-6  # less would lose a step's residuals to rounding, and leave its row undecided
KEPT_SHARE = 0.25  # of a non-negative entry, in a move that no trial checks. A model value of 0 can cost without limit


class Targets(NamedTuple):
    """Targets are weighted cells, with the model value b at which each one's loss is least.

    A cell with the stiffness q has the loss f(x, b + q (m - b)) / q. That has q times the curvature of f near b, and
    the slope of f far from it.
    """

    cells: CellList
    best: Matrix
    stiffness: Matrix

    @classmethod
    def of(cls, cells: CellList, best: Matrix) -> "Targets":
        """Return targets that have the loss itself."""
        return cls(cells, best, np.ones(best.size))

    def discounted(self, by_step: Matrix) -> "Targets":
        """Return the targets in which each step counts as if its data and its row were scaled by its discount."""
        cells = self.cells
        discounts = by_step[cells.coords[:, 0]]
        cells = CellList(cells.coords, cells.values, discounts * cells.weights)
        return Targets(cells, self.best, np.maximum(discounts, LEAST_DISCOUNTED_STIFFNESS) * self.stiffness)

    def followed_by(self, others: "Targets") -> "Targets":
        cells = CellList.joined([self.cells, others.cells])
        return Targets(cells, np.append(self.best, others.best), np.append(self.stiffness, others.stiffness))


class NewtonFit:
    """A NewtonFit is a model of some `targets`, whose factors' entries are at least `lowest`. Mode 0 has the steps."""

    def __init__(self, loss: ArrayLoss, targets: Targets, factors: Sequence[Matrix], lowest: float) -> None:
        self.stack = Stack(factors)
        self._loss = loss
        self._targets = targets
        self._lowest = lowest
        self._is_softened = bool((targets.stiffness < 1).any())
        self._weights = targets.cells.weights / targets.stiffness
        self._least_losses = loss.value(targets.cells.values, targets.best)
        self._evaluate()

    @property
    def excess(self) -> float:
        """Return the weighted loss above its least, which is infinite for a model outside the loss's domain."""
        total = float(self._excesses.sum())
        return math.inf if math.isnan(total) else total

    def with_factors(self, factors: Sequence[Matrix]) -> "NewtonFit":
        """Begin another fit to the same targets."""
        return NewtonFit(self._loss, self._targets, factors, self._lowest)

    def run(self, sweeps: int, tolerance: float = -math.inf) -> "NewtonFit":
        """Take so many `sweeps` with momentum, or stop at one that gains under a share of the excess. Return self."""
        matrix = self.stack.matrix
        previous = matrix.copy()
        gains = 0  # in a row
        hessians: dict[int, Matrix] = {}
        for sweep in range(sweeps):
            current = matrix.copy()
            excess = self.excess
            if gains:
                matrix[:] = self._within_bounds(current + capped_momentum(gains + 1) * (current - previous), current)
                self._evaluate()
            for mode in [*range(1, len(self.stack.factors)), 0]:
                if sweep % SWEEPS_PER_HESSIAN == 0:
                    hessians[mode] = self.hessians(mode)
                self.update(mode, hessians[mode])
            previous = current
            gains += 1
            if self.excess > excess:
                matrix[:] = current
                self._evaluate()
                gains = 0
            elif excess - self.excess < tolerance * excess:
                break
        return self

    @np.errstate(all="ignore")  # a step that overflows is not taken
    def update(self, mode: int, hessians: Matrix | None = None) -> None:
        """Lower the loss by changing one mode's factor. Each row keeps, shortens or rejects its step by itself.

        The rows' `hessians` may be those of an earlier model.
        """
        start = self.stack[mode].copy()
        indices = self._targets.cells.coords[:, mode]
        typical_entry = float(np.abs(start).mean()) or 1 / MODEL_GUARD  # rows of zeros set no limit to a step
        cells = self._targets.cells
        gradients = cells.weighted_products(self.stack, self._loss.slope(cells.values, self._model), mode)
        if hessians is None:
            hessians = self.hessians(mode)
        approximation = Approximation(start, gradients, hessians, typical_entry)
        steps = approximation.least_within(self._lowest, math.inf, DAMPING) - start
        limits = np.bincount(indices, self._excesses + LOSS_ROUNDING * np.abs(self._excesses), len(start))
        for _ in range(TRIALS):
            self.stack[mode] = start + steps
            self._evaluate()
            is_worse = ~(np.bincount(indices, self._excesses, len(start)) <= limits)  # which includes NaN
            if not is_worse.any():
                return
            steps[is_worse] /= BACKTRACKING
        self.stack[mode][is_worse] = start[is_worse]
        self._evaluate()

    def drop_least_useful(self) -> int:
        """Drop the component for which the others can best make up in the steps' rows, and return its number.

        With H as the Hessian of a step's row a, setting a_r to 0 raises the loss by about a_r² / 2 H⁻¹[r, r].
        """
        rows, *factors = self.stack.factors
        hessians = self.hessians(0)
        inverses = damped_inverse(hessians, np.sqrt(np.einsum("irr->ir", hessians)) + MODEL_GUARD, DAMPING)
        ratios = rows / np.einsum("irr->ir", inverses)
        dropped = int(np.einsum("ir,ir->r", rows, ratios).argmin())
        rows = self._within_bounds(rows - ratios[:, [dropped]] * inverses[:, dropped], rows)
        self.stack = Stack([np.delete(factor, dropped, axis=1) for factor in (rows, *factors)])
        self._evaluate()
        self.update(0)
        return dropped

    def _within_bounds(self, moved: Matrix, start: Matrix) -> Matrix:
        return np.maximum(moved, KEPT_SHARE * start) if self._lowest == 0 else moved

    @np.errstate(all="ignore")
    def _evaluate(self) -> None:
        cells, best, stiffness = self._targets
        self._model = cells.model(self.stack)
        if self._is_softened:
            self._model = best + stiffness * (self._model - best)
        self._excesses = self._weights * (self._loss.value(cells.values, self._model) - self._least_losses)

    @np.errstate(all="ignore")
    def hessians(self, mode: int) -> Matrix:
        """Return the Hessian of each row of a mode.

        A cell's curvature is the secant f'(m) / (m - b), as in reweighted least squares. The cell alone would then
        reach its best value b in one step, however far away that is. Above b, it is at least the loss's own.
        """
        cells, best, stiffness = self._targets
        slopes, curvatures = self._loss.slope_and_curvature(cells.values, self._model)
        distances = self._model - best
        secants = np.where(np.abs(distances) > NEAR * np.abs(best) + ZERO_GUARD, np.abs(slopes / distances), curvatures)
        curvatures = np.where(distances < 0, secants, np.maximum(secants, curvatures))
        hessians = np.zeros((len(self.stack[mode]), self.stack.rank, self.stack.rank))
        cells.add_outer_products(hessians, self.stack, cells.weights * stiffness * curvatures, mode)
        return hessians
