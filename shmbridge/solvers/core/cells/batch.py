"""This module declares the sums that can be taken over a few cells, whether they are listed or form a dense tile."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from shmbridge.solvers.core.cells.stack import AnyStack
from shmbridge.tensor import Coords, Matrix


class Batch(ABC):
    """A Batch is some cells of a tensor, with their values and weights. Each method takes the CP model as a stack.

    `terms` are one number t for each cell, in the shape of the `values`. The sums take them as they are, so pass them
    through `weighted` first. At a cell, m_r is the value of component r, m = Σ m_r is the model's value, and p is the
    elementwise product of the cell's factor rows in all modes but the given one.
    """

    values: Matrix
    # A weight is how many times a cell counts: 0 if it is hidden, many if it was sampled, or as the user says.
    weights: Matrix
    is_weighted: bool  # otherwise every weight is 1

    def weighted(self, terms: Matrix) -> Matrix:
        """Return the terms times the weights. A cell without weight gives 0, even if its term is not finite."""
        if not self.is_weighted:
            return terms
        return np.asarray(np.where(self.weights, terms, 0) * self.weights)

    @abstractmethod
    def coords_at(self, positions: Coords) -> Coords:
        """Return the 0-based indices of the cells at these `positions` of the flattened values, as modes x count."""

    @abstractmethod
    def model(self, stack: AnyStack) -> Matrix:
        """Return the model's value m at each cell."""

    @abstractmethod
    def add_by_slice(self, sums: Matrix, stack: AnyStack, terms: Matrix, modes: Sequence[int]) -> None:
        """Add Σ t over each slice of the `modes` to `sums`, which has one number for each row of the stack."""

    @abstractmethod
    def by_component(self, stack: AnyStack, terms: Matrix) -> Matrix:
        """Return Σ t m_r for each component r."""

    @abstractmethod
    def add_products(self, sums: Matrix, stack: AnyStack, terms: Matrix, mode: int) -> None:
        """Add the MTTKRP, Σ t p over each slice of `mode`, to `sums`, whose rows are those of the stack."""

    @abstractmethod
    def add_outer_products(self, systems: Matrix, stack: AnyStack, terms: Matrix, mode: int, first: int = 0) -> None:
        """Add Σ t p pᵀ over each slice of `mode` to `systems`, which has a matrix for each index from `first` on."""

    @abstractmethod
    def core(self, stack: AnyStack, terms: Matrix) -> Matrix:
        """Return the tensor of the terms times every mode's transposed factor: a Tucker core, flattened."""
