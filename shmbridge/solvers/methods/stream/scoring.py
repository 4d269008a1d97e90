"""A step's score: how far its misfit and its row lie from those of the steps before it."""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.core.scores import (
    departures,
    distances_to_familiar,
    median,
    score_of,
    spread_of,
    squared_distances,
)
from shmbridge.tensor import Matrix

RECENT = 100  # the steps whose rows are familiar, and whose departures give the spread
LATEST = 7  # the steps that say what is usual. They are few, since a model's misfit drifts as it learns


class Measures(NamedTuple):
    """What the model before a step made of it. A table of them has one row for each step."""

    misfit: float  # the root of the loss that its row leaves, above the least that its values allow
    distance: float  # of that row from the familiar ones
    misfit_departure: float  # from what was usual
    distance_departure: float
    is_empty: float  # 1 if all of its values are zero, and otherwise 0


class Projection(NamedTuple):
    """A step's best row under the model before it."""

    row: Matrix
    excess: float  # of the loss that it leaves, above the least that the step's values allow
    resolution: float  # of the root of that, as a share of the step's norm
    gram: Matrix  # the product of the other modes' Gram matrices, which is the metric of the rows


def scored(step: Projection, is_empty: bool, recent_rows: Matrix, table: Matrix) -> tuple[Measures, float | None]:
    """Measure a step, and score it against the `table` of earlier measures. Both that and the `recent_rows` end now.

    An empty step is fitted exactly, so it says nothing of how well a step with data should be, and is left out.
    A step has no score until one with data has been measured.
    """
    row, excess, resolution, gram = step
    has_data = _column(table, "is_empty") == 0
    earlier = table[has_data]
    unmeasured = len(recent_rows) - len(table)
    earlier_rows = recent_rows[unmeasured:][has_data]
    known = np.vstack([recent_rows[:unmeasured], earlier_rows])
    misfit = math.sqrt(max(excess, 0))
    distance = float(distances_to_familiar(row, known if len(known) else recent_rows, gram)[0])
    if not len(earlier):
        return Measures(misfit, distance, 0.0, 0.0, is_empty), None
    size = math.sqrt(abs(np.vdot(row @ gram, row))) + misfit + distance
    # The latest steps follow a drift or a lasting change. But the end of a lull is no surprise, so a measure may also
    # be as large as it was both for steps like this one and for all.
    alike = np.argsort(squared_distances(row, earlier_rows, gram)[0])[:LATEST]
    usual = np.maximum(_medians_of(earlier[-LATEST:]), np.minimum(_medians_of(earlier[alike]), _medians_of(earlier)))
    own = departures(np.array([misfit, distance]), usual, resolution * size)
    peers = table if is_empty else earlier  # so that empty steps are no surprise where they are common
    spreads = [spread_of(_column(peers, name)) for name in ("misfit_departure", "distance_departure")]
    maturity = len(earlier) / (len(earlier) + LATEST)  # a young model has too few steps to know what is usual
    misfit_departure, distance_departure = own.tolist()
    measures = Measures(misfit, distance, misfit_departure, distance_departure, is_empty)
    return measures, maturity * float(score_of(*own / spreads))


def _medians_of(table: Matrix) -> Matrix:
    return np.array([median(_column(table, "misfit")), median(_column(table, "distance"))])


def _column(table: Matrix, name: str) -> Matrix:
    return table[:, Measures._fields.index(name)]


def misfits_in(table: Matrix) -> Matrix:
    return _column(table, "misfit")


def rescaled(table: Matrix, by: float) -> Matrix:
    """Return the measures that steps would have had under least squares, if their values were multiplied `by` this."""
    return np.asarray(table * Measures(by, by, 1, 1, 1))
