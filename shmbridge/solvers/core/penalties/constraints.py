"""This module holds the table of what users can ask of a mode's columns, and finds a column's best value under it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge import on_demand
from shmbridge.on_demand import library
from shmbridge.tensor import Matrix


class RowScales(NamedTuple):
    """RowScales say how the rows of a mode differ, for the constraints on its columns."""

    units: Matrix  # The model has a column times these, whose shape is what counts. They are 1 but in a scaled mode
    shares: Matrix  # how much each row's slice counts in the loss, over the mean slice. They are 1 for complete data

    def of(self, rows: NDArray[np.integer[Any]] | slice) -> "RowScales":
        return RowScales(self.units[rows], self.shares[rows])


class Column(NamedTuple):
    """A Column is the problem of finding the a that minimises Σ `weights` (a - `target`)²."""

    target: Matrix
    weights: Matrix
    old: Matrix  # the value of a so far
    is_bounded: bool  # by zero, through one of the mode's constraints
    scales: RowScales


class Constraint:
    """A Constraint limits each column of a mode, or charges a penalty of its strength times the column's `measure`."""

    default_strength: float | None = None  # None if it is a hard limit, which takes no strength
    degree = 2  # the measure of c times a column is |c| ** degree times that of the column
    is_bounded = False  # it keeps the entries at zero or above
    spans_rows = False  # it is on the shape of the column in its `units`, which one proc has to see whole

    def measure(self, columns: Matrix) -> Matrix:
        """Return the measure of each of the `columns`. Unless it `spans_rows`, it is a sum over their entries."""
        return np.zeros(columns.shape[1:])

    def multipliers(self, scales: RowScales) -> Matrix:
        """Return what a column is multiplied by before it is measured. A sum over entries takes each by its share."""
        return scales.units if self.spans_rows else scales.shares ** (1 / self.degree)

    def best(self, column: Column, strength: Any, rest: "Combination") -> Matrix:
        """Solve the `column` problem with this constraint and the `rest`, or at least improve on the old column.

        Unless the constraint `spans_rows`, its `strength` is an array, which has each row's share in it.
        """
        raise NotImplementedError


class Combination(NamedTuple):
    """A Combination is some constraints with their strengths: first the penalties, and then the hard limits."""

    members: Sequence[tuple[Constraint, float]]

    @property
    def has_penalty(self) -> bool:
        return any(each.default_strength is not None for each, _ in self.members)

    @property
    def is_bounded(self) -> bool:
        return any(each.is_bounded for each, _ in self.members)

    @property
    def spans_rows(self) -> bool:
        return any(each.spans_rows for each, _ in self.members)

    def best(self, column: Column) -> Matrix:
        """Solve the `column` problem under all of the constraints. Each hands a simpler problem on to the next."""
        if not self.members:
            return column.target
        first, strength = self.members[0]
        by_row = strength if first.spans_rows else strength * column.scales.shares
        return first.best(column, by_row, Combination(self.members[1:]))

    def penalty(self, column: Matrix, scales: RowScales) -> float:
        """Return what the constraints charge for the `column`."""
        return sum(strength * float(each.measure(each.multipliers(scales) * column)) for each, strength in self.members)


class Fixed(Constraint):
    """A Fixed column stays as it is."""

    def best(self, column: Column, strength: Matrix, rest: Combination) -> Matrix:
        return column.old


class NonNegative(Constraint):
    """A NonNegative column has no entry under zero."""

    is_bounded = True

    def best(self, column: Column, strength: Matrix, rest: Combination) -> Matrix:
        return np.maximum(column.target, 0)


class Unimodal(Constraint):
    """A Unimodal column rises to one peak and then falls, and has no entry under zero."""

    is_bounded = True
    spans_rows = True

    def best(self, column: Column, strength: float, rest: Combination) -> Matrix:
        result = np.empty(column.old.size)
        units = column.scales.units
        on_demand.unimodal.one_peak(result, column.target * units, column.weights / units**2)
        return result / units


class L1(Constraint):
    """L1 charges 2 Σ |a|, which moves each target towards zero by the strength over its weight."""

    default_strength = 0.05
    degree = 1

    def measure(self, columns: Matrix) -> Matrix:
        return np.asarray(2 * np.abs(columns).sum(axis=0))

    def best(self, column: Column, strength: Matrix, rest: Combination) -> Matrix:
        threshold = strength / column.weights
        # Above a bound at zero the penalty is linear, so the rest may see the targets that it takes below zero.
        shrinkage = threshold if column.is_bounded else column.target.clip(-threshold, threshold)
        return rest.best(column._replace(target=column.target - shrinkage))


class Smooth(Constraint):
    """Smooth charges ‖D a‖², where D takes the second differences of the column in its units."""

    default_strength = 1.0
    spans_rows = True

    STENCIL = np.array([1.0, -2.0, 1.0])  # a row of D
    BANDS = [1, 4, 1], [-2, -2, 0], [1, 0, 0]  # what a row of D adds to DᵀD: on its diagonal, and on the two below
    LARGEST_EIGENVALUE = 16  # of DᵀD, at most
    REGULARISATION = 1e-13  # of the strength, so that rows without weight leave the banded system definite
    PINNING = 1e8  # times a row's own terms, added to its diagonal to hold it at zero

    def measure(self, columns: Matrix) -> Matrix:
        return np.asarray(np.square(_second_differences(columns)).sum(axis=0))

    def best(self, column: Column, strength: float, rest: Combination) -> Matrix:
        """Take the better of two tries. A proximal gradient step always gains, and a banded solve usually far more."""
        if column.old.size < self.STENCIL.size:
            return rest.best(column)

        def objective(a: Matrix) -> float:
            misfit = column.weights @ (a - column.target) ** 2
            return float(misfit + strength * self.measure(column.scales.units * a) + rest.penalty(a, column.scales))

        safe = self._gradient_step(column.old, column, strength, rest)
        solved = self._banded_solve(column, strength, is_pinned=safe == 0)
        return min(safe, self._gradient_step(solved, column, strength, rest), key=objective)

    def _gradient_step(self, a: Matrix, column: Column, strength: float, rest: Combination) -> Matrix:
        """Minimise a bound on the objective that touches it at `a`, under the `rest` of the constraints."""
        units = column.scales.units
        curvatures = column.weights + self.LARGEST_EIGENVALUE * (strength * units**2)
        of_roughness = strength * units * np.convolve(_second_differences(units * a), self.STENCIL)
        half_gradient = column.weights * (a - column.target) + of_roughness
        return rest.best(column._replace(target=a - half_gradient / curvatures, weights=curvatures))

    def _banded_solve(self, column: Column, strength: float, is_pinned: NDArray[np.bool_]) -> Matrix:
        """Solve (W + strength DᵀD) a = W target, with the pinned entries held at zero. W has the weights."""
        length = column.old.size
        weights, units = column.weights, column.scales.units
        bands = strength * np.array([np.convolve(np.ones(length - 2), band) for band in self.BANDS])
        for distance, band in enumerate(bands):
            band[: length - distance] *= units[: length - distance] * units[distance:]
        strengths = strength * units**2
        bands[0] += weights + self.REGULARISATION * strengths + self.PINNING * (weights + strengths) * is_pinned
        solve = library("scipy.linalg").solveh_banded
        return np.asarray(solve(bands, weights * column.target, lower=True, check_finite=False))


def _second_differences(columns: Matrix) -> Matrix:
    steps = columns[1:] - columns[:-1]
    return steps[1:] - steps[:-1]


# The penalties apply in this order, and then the hard limits. The last two hand nothing on, so new ones go before them.
CONSTRAINTS = {"fixed": Fixed(), "smooth": Smooth(), "l1": L1(), "unimodal": Unimodal(), "nonneg": NonNegative()}


class ColumnRules(NamedTuple):
    """ColumnRules are a mode's constraints, with the strengths that they have for each component at present."""

    combinations: Sequence[Combination]  # one for each component
    is_alive: NDArray[np.bool_]  # whether the component's columns in the other modes are all nonzero
    scales: RowScales

    @property
    def spans_rows(self) -> bool:
        return self.combinations[0].spans_rows

    def best(self, component: int, target: Matrix, weights: Matrix, old: Matrix) -> Matrix:
        """Solve the `Column` problem of one component. A single weight stands for all rows."""
        combination = self.combinations[component]
        return combination.best(Column(target, np.full(old.shape, weights), old, combination.is_bounded, self.scales))

    def penalty(self, factor: Matrix) -> float:
        """Return what the constraints charge for all columns of the `factor`."""
        return sum(each.penalty(column, self.scales) for each, column in zip(self.combinations, factor.T, strict=True))
