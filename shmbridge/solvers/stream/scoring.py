"""A step's score: how far its misfit and its row lie from those of the steps before it."""

import math
from typing import NamedTuple

import numpy as np

from shmbridge.solvers.selection.scores import (
    RESOLUTION,
    departures,
    distances_to_familiar,
    median,
    score_of,
    spread_of,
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


def scored(
    excess: float, row: Matrix, recent_rows: Matrix, gram: Matrix, earlier: Matrix
) -> tuple[Measures, float | None]:
    """Measure a step whose `row` leaves an `excess` loss, and score it against the table of `earlier` measures.

    `gram` is the product of the other modes' Gram matrices. The first step to be measured has no score.
    """
    misfit = math.sqrt(max(excess, 0))
    distance = float(distances_to_familiar(row, recent_rows, gram)[0])
    if not len(earlier):
        return Measures(misfit, distance, 0.0, 0.0), None
    misfits, distances, misfit_departures, distance_departures = earlier.T
    usual = np.array([median(misfits[-LATEST:]), median(distances[-LATEST:])])
    size = math.sqrt(abs(np.vdot(row @ gram, row))) + misfit + distance
    own = departures(np.array([misfit, distance]), usual, RESOLUTION * size)
    score = score_of(own[0] / spread_of(misfit_departures), own[1] / spread_of(distance_departures))
    maturity = len(earlier) / (len(earlier) + LATEST)  # a young model has too few steps to know what is usual
    return Measures(misfit, distance, *own.tolist()), maturity * float(score)


def misfits_in(table: Matrix) -> Matrix:
    return table[:, Measures._fields.index("misfit")]


def rescaled(table: Matrix, by: float) -> Matrix:
    """Return the measures that steps would have had under least squares, if their values were multiplied `by` this."""
    return np.asarray(table * Measures(by, by, 1, 1))
