"""This module turns the constraints of one mode into a `Penalty` on the whole model.

The penalty is on each component as a whole, so that no column can escape it by handing its size to another mode. For a
component of norm w whose unit column in the mode is a, a constraint of some degree d charges

    strength w^d measure(a)

Where some slices have fewer cells or less weight than others, each row counts in w by its slice's share. Otherwise the
penalty would outweigh the few cells of such a slice, and draw its row to zero.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.constraints import ColumnRules, Combination, RowScales
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, Quadratic, RowRidge, RowTerms
from shmbridge.tensor import Matrix


class SharedFactor(NamedTuple):
    """A SharedFactor is one mode's factor, whose rows the procs of a team own between them."""

    team: Team
    indices: Indices  # of this proc's rows
    rows: Callable[[], Matrix]  # returns those rows as they are now
    scales: RowScales  # of all rows


class DataSize(NamedTuple):
    """A DataSize is what makes the strengths of constraints independent of the data's units and of missing cells."""

    observed_share: float  # of all cells
    sum_of_squares: float  # over the observed cells
    curvature: float = 1.0  # the loss is about so many times a squared error

    def as_data(self, scale: float) -> dict[str, float]:
        """Return this for a report, in the user's units, given that it is of the data times `scale`."""
        return {
            "observed_share": self.observed_share,
            "norm": math.sqrt(self.sum_of_squares) / scale,
            "curvature": self.curvature,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, float], scale: float) -> "DataSize":
        """Return the size of the data times `scale`, from what `as_data` gave."""
        return cls(data["observed_share"], (data["norm"] * scale) ** 2, data.get("curvature", 1.0))


class ModeConstraints(Penalty):
    """ModeConstraints are the constraints on one mode. Call `note_change` for every mode before anything else."""

    def __init__(
        self, mode: int, asked: Combination, factor: SharedFactor, size: DataSize, uneven: Mapping[int, SharedFactor]
    ) -> None:
        """`uneven` has the factors of the other modes whose rows' shares may differ."""
        self._mode = mode
        self._factor = factor
        self._uneven = uneven
        self._mean_shares: dict[int, Matrix] = {}  # of their columns, Σ s a² / Σ a², which no rescaling changes
        self._constraints = [constraint for constraint, _ in asked.members]
        self._degrees = np.array([[constraint.degree] for constraint in self._constraints])
        slice_squares = size.sum_of_squares / size.observed_share / len(factor.scales.units)  # of a typical whole slice
        as_asked = np.array([[strength] for _, strength in asked.members])
        self._strengths = size.curvature * size.observed_share * as_asked * slice_squares ** (1 - self._degrees / 2)
        self._unit_penalties = np.zeros((len(self._constraints), 1))  # by constraint and component, for a norm of 1
        self.prunes = bool((self._degrees < 2).any())

    def value(self, at: Iterate) -> float:
        return float(self._penalties(at).sum())

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        if mode == self._mode:
            return RowTerms(columns=self._rules(at))
        # In another mode, this ridge is exact for a degree of 2, and otherwise a bound that touches the penalty.
        by_squares = (self._degrees / 2 * self._penalties(at)).sum(axis=0)
        diagonal = by_squares / (self._squared_lengths(at)[mode] + ZERO_GUARD)
        if mode in self._uneven:
            return RowTerms(ridge=RowRidge(diagonal, self._uneven[mode].scales.shares))
        return RowTerms(Quadratic.ridge(diagonal))

    def note_change(self, mode: int) -> None:
        if mode in self._uneven:
            self._mean_shares[mode] = mean_shares(self._uneven[mode])
        if mode != self._mode or not self._strengths.any():
            return
        team = self._factor.team
        rows = self._factor.rows()
        squares = team.broadcast(team.sum(np.square(rows).sum(axis=0)))
        measures = team.broadcast(self._measures(rows))
        self._unit_penalties = self._strengths * measures / np.where(squares > 0, squares, 1) ** (self._degrees / 2)

    def assume_shares(self, by_component: Matrix) -> None:
        """Take each component's `mean_shares` in every mode as given, where the data are no longer at hand."""
        self._mean_shares = {mode: shares for mode, shares in enumerate(by_component.T) if mode != self._mode}

    def _squared_lengths(self, at: Iterate) -> Matrix:
        """Return Σ s a² for every column of the other modes, and Σ a² for this one's, as modes x components."""
        squares = at.squared_lengths.copy()
        for mode, shares in self._mean_shares.items():
            squares[mode] *= shares
        return squares

    def _penalties(self, at: Iterate) -> Matrix:
        """Return the penalties by constraint and component."""
        norms = np.sqrt(self._squared_lengths(at).prod(axis=0))
        return np.asarray(self._unit_penalties * norms**self._degrees)

    def _rules(self, at: Iterate) -> ColumnRules:
        other_lengths = np.sqrt(all_but(self._mode, self._squared_lengths(at)))
        strengths = self._strengths * other_lengths**self._degrees
        combinations = [Combination(list(zip(self._constraints, own, strict=True))) for own in strengths.T.tolist()]
        return ColumnRules(combinations, all_but(self._mode, at.squared_lengths) > 0, self._factor.scales)

    def _measures(self, rows: Matrix) -> Matrix:
        """Return each constraint's measures of the whole columns, of which this proc owns the `rows`."""
        team, indices, _, scales = self._factor

        def measures(columns: Matrix, scales: RowScales) -> Matrix:
            return np.array([each.measure(each.multipliers(scales)[:, None] * columns) for each in self._constraints])

        if not any(each.spans_rows for each in self._constraints):
            return team.sum(measures(rows, scales.of(indices)))
        whole = np.zeros((len(scales.units), rows.shape[1]))
        whole[indices] = rows
        return measures(team.sum(whole), scales)


def mean_shares(factor: SharedFactor) -> Matrix:
    """Return Σ s a² / Σ a² for each column a, or 1 for a column of zeros. Collective."""
    squares = np.square(factor.rows())
    own = np.array([factor.scales.shares[factor.indices] @ squares, squares.sum(axis=0)])
    by_shares, plain = factor.team.broadcast(factor.team.sum(own))
    return np.asarray(np.divide(by_shares, plain, out=np.ones_like(plain), where=plain > 0))
