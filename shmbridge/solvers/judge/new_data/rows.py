"""Each slice's own row, by damped Newton steps within the bounds. The slices of a group take them side by side."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.judge.new_data.cells import Group
from shmbridge.tensor import Matrix

MOST_STEPS = 300
SETTLED = 1e-11  # of a constant's excess loss: a gain that ends a row's steps
LEAST_DAMPING = 1e-12  # of the diagonal. It keeps a row that its cells do not decide near its start


class Prior(NamedTuple):
    """It adds (a - centre)ᵀ `precision` (a - centre) / 2 to the loss of a row a."""

    centre: Matrix
    precision: Matrix
    size: float  # of the model's own rows


class Rows:
    def __init__(
        self, group: Group, others: Sequence[Matrix], terms: ArrayLoss, prior: Prior, bounds: tuple[float, float]
    ) -> None:
        self._cells, self._terms, self._prior, self._bounds = group.cells, terms, prior, bounds
        self._stack = Stack([np.tile(prior.centre, (len(group.slices), 1)), *others])
        rank, x = prior.centre.size, group.cells.values
        self._gram, self._sums, self._is_closed = np.zeros((rank, rank)), np.zeros(rank), group.has_more_zeros
        self.cells = (
            np.full(len(group.slices), float(math.prod(map(len, others))))
            if self._is_closed
            else self._by_slice(np.ones(x.size))
        )
        self.least, constants = (
            self._by_slice(terms.least(x)),
            terms.best_for(self._by_slice(x) / (self.cells + 1e-300)),
        )
        self._of_constant = self._by_slice(self._losses(constants[group.cells.coords[:, 0]])) - self.least
        if self._is_closed:
            self._of_constant += self.cells * constants ** (2 if terms.degree == 2 else 1)
            if terms.degree == 2:
                self._gram = 2 * grams_of(others).prod(axis=0)
            else:
                self._sums = np.prod([factor.sum(axis=0) for factor in others], axis=0)
        self.steps, self.has_settled = 0, False

    def solve(self) -> tuple[Matrix, Matrix]:
        """The rows, and each one's loss."""
        rows = self._stack[0].copy()
        losses, damping = self._loss_at(rows), np.full(len(rows), LEAST_DAMPING)
        enough, is_moving = (
            SETTLED * np.abs(self._of_constant) + 1e-14 * np.abs([self.least, losses]).max(axis=0),
            np.ones(len(rows), bool),
        )
        while is_moving.any() and self.steps < MOST_STEPS:
            if not (self.steps and self._terms.degree == 2 and self._is_closed):
                slopes, systems = self._derivatives(rows)
            trial, promised = self._step(rows, slopes, systems, damping)
            gains = losses + self._penalty(rows) - (new := self._loss_at(trial)) - self._penalty(trial)
            is_better = is_moving & (gains > 0)
            is_moving &= (promised > enough) & (damping < 1e20)
            slopes = slopes + np.einsum(
                "irs,is->ir", systems, (trial - rows) * is_better[:, None]
            )  # if it is quadratic
            rows[is_better], losses[is_better] = trial[is_better], new[is_better]
            damping = np.where(is_better, np.maximum(damping / 5, LEAST_DAMPING), np.maximum(damping * 10, 1e-4))
            self.steps += 1
        self.has_settled = not is_moving.any()
        return rows, losses

    def shortfall(self, rows: Matrix) -> float:
        """Return what the losses of `solve` lack, in all, of those with the loss's stated ε."""
        self._stack[0] = rows
        return float(self._terms.shortfall(self._cells.values, self._cells.model(self._stack)).sum())

    def _step(self, rows: Matrix, slopes: Matrix, systems: Matrix, damping: Matrix) -> tuple[Matrix, Matrix]:
        """And the gain that its slope promises. An entry that is pressed against a bound stays there."""
        low, high = self._bounds
        is_free = ~(((rows <= low) & (slopes > 0)) | ((rows >= high) & (slopes < 0)))
        reach = np.abs(rows).max(axis=1, keepdims=True) + 1e-3 * self._prior.size + 1e-300  # a row may start at zero
        flat = np.abs(slopes) / reach  # where the loss is a straight line
        scales = is_free / np.sqrt(np.maximum(np.einsum("irr->ir", systems), 1e-3 * flat) + 1e-300)
        scaled = systems * scales[:, None] * scales[..., None]
        np.einsum("irr->ir", scaled)[...] = 1 + damping[:, None]
        step = -scales * np.linalg.solve(scaled, (scales * slopes)[..., None])[..., 0]
        return (rows + step).clip(low, high), -np.einsum("ir,ir->i", slopes, step)

    def _derivatives(self, rows: Matrix) -> tuple[Matrix, Matrix]:
        cells, stack, prior = self._cells, self._stack, self._prior
        stack[0] = rows
        slopes, bends = self._terms.slope_and_curvature(cells.values, m := cells.model(stack))
        if self._is_closed:
            slopes -= 2 * m if self._terms.degree == 2 else 1
        gradient = (rows - prior.centre) @ prior.precision + rows @ self._gram + self._sums
        cells.add_products(gradient, stack, slopes * cells.weights, 0)
        systems = np.tile(prior.precision + self._gram, (len(rows), 1, 1))
        if not (self._is_closed and self._terms.degree == 2):
            cells.add_outer_products(systems, stack, bends * cells.weights, 0)
        return gradient, systems

    def _loss_at(self, rows: Matrix) -> Matrix:
        self._stack[0] = rows
        of_zeros = np.einsum("ir,ir->i", rows, rows @ self._gram / 2 + self._sums)
        return np.asarray(self._by_slice(self._losses(self._cells.model(self._stack))) + of_zeros)

    def _losses(self, m: Matrix) -> Matrix:
        """A closed form takes the listed cells for zeros too, which is made up for here."""
        losses = self._terms.value(self._cells.values, m)
        return losses - (m * m if self._terms.degree == 2 else m) if self._is_closed else losses

    def _penalty(self, rows: Matrix) -> Matrix:
        return np.asarray(np.einsum("ir,ir->i", (away := rows - self._prior.centre) @ self._prior.precision, away) / 2)

    def _by_slice(self, terms: Matrix) -> Matrix:
        return np.bincount(self._cells.coords[:, 0], terms * self._cells.weights, len(self._stack[0])).astype(float)
