"""Score a step by how far its misfit and its row lie from those of the steps before it.

`core.scores` has the formulas that streams share with `transform`, and docs/streams.md has them all.
"""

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

RECENT_STEPS = 100  # are remembered. Their rows are the familiar ones, and their departures give the spread
LATEST_STEPS = 7  # say what is usual. They are few, since a model's misfit drifts as it learns


class Measures(NamedTuple):
    """Measures say how one step looked to the model before it.

    The state keeps a table of them, with one row for each step. Saved streams rely on the order of the fields.
    """

    misfit: float  # the root of the projection's excess loss
    distance: float  # of the projected row from the familiar rows
    misfit_departure: float  # from the usual misfit
    distance_departure: float  # from the usual distance
    is_empty: float  # 1 if all of the step's values are zero, and otherwise 0


class ProjectedStep(NamedTuple):
    """A ProjectedStep is a step's best row with the factors of the model before it fixed."""

    row: Matrix
    excess: float  # the loss that the row leaves, above the least that the step's values allow
    resolution: float  # how exactly the root of the excess is known, as a share of the step's norm
    gram: Matrix  # the elementwise product of the other modes' Gram matrices, which is the metric of the rows


def scored(step: ProjectedStep, is_empty: bool, recent_rows: Matrix, table: Matrix) -> tuple[Measures, float | None]:
    """Return a step's measures, and its score against a `table` of earlier measures.

    The `table` and the `recent_rows` both end with the step before this one. An empty step is fitted exactly, so it
    says nothing of how well a step with data should be, and is left out of both.
    The score is None until a step with data has been measured.
    """
    row, excess, resolution, gram = step
    has_data = _column(table, "is_empty") == 0
    earlier = table[has_data]
    unmeasured = len(recent_rows) - len(table)  # the first steps of a stream met no model
    earlier_rows = recent_rows[unmeasured:][has_data]
    familiar_rows = np.vstack([recent_rows[:unmeasured], earlier_rows])

    misfit = math.sqrt(max(excess, 0))
    distance = float(distances_to_familiar(row, familiar_rows if len(familiar_rows) else recent_rows, gram)[0])
    if not len(earlier):
        return Measures(misfit, distance, 0.0, 0.0, is_empty), None

    size = math.sqrt(abs(np.vdot(row @ gram, row))) + misfit + distance
    usual = _usual(earlier, squared_distances(row, earlier_rows, gram)[0])
    own_departures = departures(np.array([misfit, distance]), usual, resolution * size)
    misfit_departure, distance_departure = own_departures.tolist()
    peers = table if is_empty else earlier  # so that empty steps are no surprise where they are common
    spreads = [spread_of(_column(peers, name)) for name in ("misfit_departure", "distance_departure")]
    maturity = len(earlier) / (len(earlier) + LATEST_STEPS)  # a young model has too few steps to know what is usual
    score = maturity * float(score_of(*own_departures / spreads))
    return Measures(misfit, distance, misfit_departure, distance_departure, is_empty), score


def _usual(table: Matrix, row_distances: Matrix) -> Matrix:
    """Return the usual misfit and distance for a step whose row has these distances from the rows of the `table`.

    The medians over the latest steps follow a drift or a lasting change. But the end of a lull is no surprise, so a
    measure may also be as large as it was both over all steps and over those that are most like this one.
    """
    most_alike = np.argsort(row_distances)[:LATEST_STEPS]
    in_the_long_run = np.minimum(_medians_of(table[most_alike]), _medians_of(table))
    return np.asarray(np.maximum(_medians_of(table[-LATEST_STEPS:]), in_the_long_run))


def _medians_of(table: Matrix) -> Matrix:
    return np.array([median(_column(table, "misfit")), median(_column(table, "distance"))])


def _column(table: Matrix, name: str) -> Matrix:
    return table[:, Measures._fields.index(name)]


def misfits_in(table: Matrix) -> Matrix:
    return _column(table, "misfit")


def rescaled(table: Matrix, ratio: float) -> Matrix:
    """Return the measures that the steps would have had under least squares, with their values times `ratio`."""
    return np.asarray(table * Measures(ratio, ratio, misfit_departure=1, distance_departure=1, is_empty=1))
