"""This module says what a penalty is: a value that joins the loss, and the terms that it adds to the rows' systems.

With the other modes fixed, least squares lets each row a of a mode minimise a E aᵀ - 2 a·b. A penalty changes E and b,
or else limits the columns that the rows make up. Other losses add the same terms to their quadratic approximation.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.penalties.constraints import ColumnRules, RowScales
from shmbridge.tensor import Matrix


class Iterate(NamedTuple):
    """An Iterate is what a penalty knows of the present factors, whose components have weights of 1."""

    grams: Matrix  # one for each mode
    residual: float = np.inf  # the squared error, or at least that of a zero model while it is not known

    @property
    def squared_lengths(self) -> Matrix:
        """Return the squared length of every column, as modes x components."""
        return np.asarray(np.einsum("krr->kr", self.grams))


class Quadratic(NamedTuple):
    """A Quadratic adds a `matrix` aᵀ - 2 a·`side` to the objective of a row a."""

    matrix: Matrix
    side: Matrix

    @classmethod
    def ridge(cls, diagonal: Matrix) -> "Quadratic":
        """Return the term Σ `diagonal` a²."""
        return cls(np.diag(diagonal), np.zeros(diagonal.size))

    def plus(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(self.matrix + other.matrix, self.side + other.side)


class RowRidge(NamedTuple):
    """A RowRidge adds s Σ `diagonal` a² to the objective of a row a, where s is its own one of the `shares`."""

    diagonal: Matrix
    shares: Matrix  # for each index of the mode

    def at(self, indices: NDArray[np.integer[Any]] | slice) -> Matrix:
        """Return what it adds to the diagonal of the system of each row with these `indices`."""
        return np.outer(self.shares[indices], self.diagonal)

    def plus(self, other: "RowRidge") -> "RowRidge":
        return RowRidge(self.diagonal + other.diagonal, self.shares)


class Proximal(NamedTuple):
    """A Proximal adds 2 a₀ `slopes` aᵀ + Σ `weights` (a - a₀)² to the objective of a row a that is now a₀.

    It stands for a penalty that is not convex: the first term has its gradient, and the second keeps the step short.
    With missing cells, it acts on a row in proportion to the share of the row's system that is observed.
    """

    slopes: Matrix
    weights: Matrix

    @property
    def to_side(self) -> Matrix:
        """Return the matrix whose product with a₀ joins the row's right side."""
        return np.diag(self.weights) - self.slopes

    def plus(self, other: "Proximal") -> "Proximal":
        return Proximal(self.slopes + other.slopes, self.weights + other.weights)


class RowPrior(NamedTuple):
    """A RowPrior adds its `quadratic` to each row with that row's own strength. Least squares gives variances too."""

    quadratic: Quadratic
    strengths: Matrix  # from 0 to 1, for each row of this proc's window
    noise: float  # the variance of a cell about the model


class RowTerms(NamedTuple):
    """RowTerms are what penalties add to the systems of one mode's rows."""

    quadratic: Quadratic | None = None
    proximal: Proximal | None = None
    prior: RowPrior | None = None
    columns: ColumnRules | None = None
    ridge: RowRidge | None = None

    def plus(self, other: "RowTerms") -> "RowTerms":
        """Return both sets of terms together. A mode has at most one prior, and one set of rules for its columns."""
        return RowTerms(
            _sum_of(self.quadratic, other.quadratic),
            _sum_of(self.proximal, other.proximal),
            self.prior or other.prior,
            self.columns or other.columns,
            _sum_of(self.ridge, other.ridge),
        )

    def with_scales(self, scales: RowScales) -> "RowTerms":
        """Return the terms for other rows of the same mode, which have these `scales`."""
        columns = self.columns and self.columns._replace(scales=scales)
        return self._replace(columns=columns, ridge=self.ridge and self.ridge._replace(shares=scales.shares))


Term = TypeVar("Term", Quadratic, Proximal, RowRidge)


def _sum_of(first: Term | None, second: Term | None) -> Term | None:
    return first.plus(second) if first and second else first or second


NO_TERMS = RowTerms()


class Penalty:
    """A Penalty is a function of the factors that a fit adds to its loss. Every call is collective."""

    prunes = False  # it is meant to drive weak components to zero, so the solves must not revive them

    def value(self, at: Iterate) -> float:
        """Return the penalty, in the units of the squared error."""
        raise NotImplementedError

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        """Return what the penalty adds to the mode's systems. At the present rows, those terms have its gradient."""
        raise NotImplementedError

    def note_change(self, mode: int) -> None:
        """Take note that the mode's factor has changed. Only a penalty that needs more than Gram matrices does so."""


def total_terms(penalties: Iterable[Penalty], mode: int, at: Iterate) -> RowTerms:
    """Return what all of the `penalties` add to the mode's systems."""
    total = NO_TERMS
    for penalty in penalties:
        total = total.plus(penalty.terms(mode, at))
    return total
