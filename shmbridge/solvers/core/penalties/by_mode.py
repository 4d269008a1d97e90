"""This module turns the constraints of one mode into a `Penalty` on the whole model.

The penalty is on each component as a whole, so that no column can escape it by handing its size to another mode. For a
component of norm w whose unit column in the mode is a, a constraint of some degree d charges

    strength w^d measure(a)
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.constraints import ColumnRules, Combination
from shmbridge.solvers.core.penalties.penalty import Iterate, Penalty, Quadratic, RowTerms
from shmbridge.tensor import Matrix


class SharedFactor(NamedTuple):
    """A SharedFactor is one mode's factor, whose rows the procs of a team own between them."""

    team: Team
    indices: Indices  # of this proc's rows
    rows: Callable[[], Matrix]  # returns those rows as they are now
    units: Matrix  # of all rows, as in a `Column`


class DataSize(NamedTuple):
    """A DataSize is what makes the strengths of constraints independent of the data's units and of missing cells."""

    observed_share: float  # of all cells
    sum_of_squares: float  # over the observed cells

    def as_data(self, scale: float) -> dict[str, float]:
        """Return this for a report, in the user's units, given that it is of the data times `scale`."""
        return {"observed_share": self.observed_share, "norm": math.sqrt(self.sum_of_squares) / scale}

    @classmethod
    def from_data(cls, data: Mapping[str, float], scale: float) -> "DataSize":
        """Return the size of the data times `scale`, from what `as_data` gave."""
        return cls(data["observed_share"], (data["norm"] * scale) ** 2)


class ModeConstraints(Penalty):
    """ModeConstraints are the constraints on one mode. Call `note_change` for that mode before anything else."""

    def __init__(self, mode: int, asked: Combination, factor: SharedFactor, size: DataSize) -> None:
        self._mode = mode
        self._factor = factor
        self._constraints = [constraint for constraint, _ in asked.members]
        self._degrees = np.array([[constraint.degree] for constraint in self._constraints])
        slice_squares = size.sum_of_squares / size.observed_share / len(factor.units)  # of a typical whole slice
        as_asked = np.array([[strength] for _, strength in asked.members])
        self._strengths = size.observed_share * as_asked * slice_squares ** (1 - self._degrees / 2)
        self._unit_penalties = np.zeros((len(self._constraints), 1))  # by constraint and component, for a norm of 1
        self.prunes = bool((self._degrees < 2).any())

    def value(self, at: Iterate) -> float:
        return float(self._penalties(at).sum())

    def terms(self, mode: int, at: Iterate) -> RowTerms:
        if mode == self._mode:
            return RowTerms(columns=self._rules(at))
        # In another mode, this ridge is exact for a degree of 2, and otherwise a bound that touches the penalty.
        by_squares = (self._degrees / 2 * self._penalties(at)).sum(axis=0)
        return RowTerms(Quadratic.ridge(by_squares / (at.grams[mode].diagonal() + ZERO_GUARD)))

    def note_change(self, mode: int) -> None:
        if mode != self._mode or not self._strengths.any():
            return
        team = self._factor.team
        rows = self._factor.rows()
        squares = team.broadcast(team.sum(np.square(rows).sum(axis=0)))
        measures = team.broadcast(self._measures(rows))
        self._unit_penalties = self._strengths * measures / np.where(squares > 0, squares, 1) ** (self._degrees / 2)

    def _penalties(self, at: Iterate) -> Matrix:
        """Return the penalties by constraint and component."""
        norms = np.sqrt(at.squared_lengths.prod(axis=0))
        return np.asarray(self._unit_penalties * norms**self._degrees)

    def _rules(self, at: Iterate) -> ColumnRules:
        other_lengths = np.sqrt(all_but(self._mode, at.squared_lengths))
        strengths = self._strengths * other_lengths**self._degrees
        combinations = [Combination(list(zip(self._constraints, own, strict=True))) for own in strengths.T.tolist()]
        return ColumnRules(combinations, other_lengths > 0, self._factor.units)

    def _measures(self, rows: Matrix) -> Matrix:
        """Return each constraint's measures of the whole columns, of which this proc owns the `rows`."""
        team, indices, _, units = self._factor
        if not any(each.spans_rows for each in self._constraints):
            return team.sum(np.array([each.measure(rows) for each in self._constraints]))
        whole = np.zeros((len(units), rows.shape[1]))
        whole[indices] = rows
        whole = team.sum(whole)
        in_units = whole * units[:, None]
        return np.array([each.measure(in_units if each.spans_rows else whole) for each in self._constraints])
