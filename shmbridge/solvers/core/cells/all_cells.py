"""Sum powers of a CP model over all cells that count, in closed form and without visiting any zero."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.listed import cells_taken_back
from shmbridge.solvers.core.cells.observed import Observed
from shmbridge.solvers.core.cells.stack import StackView
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.tensor import Matrix


class Polynomial(NamedTuple):
    """A Polynomial is the function ``constant + linear * m + square * m²`` of the model's value m at a cell."""

    constant: float = 0.0
    linear: float = 0.0
    square: float = 0.0

    @classmethod
    def power(cls, degree: int | None) -> "Polynomial":
        """Return m to the `degree`, which is a loss's f(0, m). For a loss without a degree, return zero."""
        return cls(linear=float(degree == 1), square=float(degree == 2))

    def derivative(self) -> "Polynomial":
        return Polynomial(self.linear, 2 * self.square)

    def __call__(self, m: Matrix) -> Matrix | float:
        values: Matrix | float = self.constant
        if self.linear:
            values = values + self.linear * m
        if self.square:
            values = values + self.square * m * m
        return values


class PowerSums(NamedTuple):
    """PowerSums are this proc's share of Σ mᵏ, for the model's values m = Σ m_r and one exponent k."""

    by_row: Matrix  # over the slice of each row of the stack
    by_component: Matrix  # Σ mᵏ⁻¹ m_r for each component r


class AllCells:
    """AllCells takes every cell that the mask leaves, whether it is stored or not. Every call is collective.

    Each cell counts as many times as its weight says. Sums are of the factors as they stand at the call.
    """

    def __init__(self, tensor: DistributedTensor, factors: Factors, threads: Threads) -> None:
        self._tensor = tensor
        self._factors = factors
        self._threads = threads
        self._for_totals: dict[int, Observed] = {}  # by exponent, since a fit asks for its total again and again

    def total(self, exponent: int) -> float:
        """Return Σ m or Σ m², over all procs."""
        if exponent not in self._for_totals:
            if exponent == 2:
                self._factors.reserve(2 * len(self._factors.shape) * self._factors.gram_bytes)
            self._for_totals[exponent] = self._observed(self._factors, exponent)
        self._for_totals[exponent].note_all()
        return self._for_totals[exponent].total()

    @cached_property
    def counts(self) -> Matrix:
        """Return this proc's share of the number of cells in the slice of each row of the stack."""
        ones = Factors(self._tensor, self._factors.window, 1)
        with ones.editing() as stretches:
            for stretch in stretches:
                ones.stack[stretch.rows, 0] = 1
        return self._power_sums(ones, 1).by_row

    def power_sums(self, exponent: int) -> PowerSums:
        """Return the sums of m or of m²."""
        return self._power_sums(self._factors, exponent)

    def products(self, mode: int) -> Matrix:
        """Return Σ p for each of the mode's rows, where p is the product of a cell's other rows. For one proc only."""
        return self._observed(self._factors, 1)(mode)

    def outer_products(self, mode: int) -> Matrix:
        """Return Σ p pᵀ for each of the mode's rows, or just one such matrix if all count alike. For one proc only."""
        stack = StackView.of(self._factors)
        if not self._tensor.is_uneven:  # then it is the elementwise product of the other modes' Gram matrices
            modes = range(len(self._factors.shape))
            others = [np.asarray(self._factors.of(k)[:, : stack.rank], float) for k in modes if k != mode]
            return np.asarray(grams_of(others).prod(axis=0, keepdims=True))
        observed = self._observed(self._factors, 2)
        systems = observed.over_boxes(mode)[:, :-1][observed.kinds[mode].of_rows]
        first = self._factors.window[mode][0]
        for cells in cells_taken_back(self._tensor):
            cells.add_outer_products(systems, stack, -cells.weights, mode, first)
        return systems

    def _power_sums(self, factors: Factors, exponent: int) -> PowerSums:
        observed = self._observed(factors, exponent)
        by_row = np.zeros(len(factors.stack))
        for mode, owned in enumerate(observed.owned):
            by_row_and_component = observed.rows(mode) * observed(mode)
            by_row[factors.offsets[mode] + owned] = np.einsum("ir->i", by_row_and_component)
        return PowerSums(by_row, np.einsum("ir->r", by_row_and_component))

    def _observed(self, factors: Factors, exponent: int) -> Observed:
        every_row = np.ones(len(factors.stack), bool)
        return Observed(self._tensor, factors, every_row, exponent == 2, self._threads)
