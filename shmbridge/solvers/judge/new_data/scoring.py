"""This module scores new slices: their rows against the model's own, and their misfits against those of others."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.thresholds import NORM_GUARD
from shmbridge.solvers.core.scores import (
    NEIGHBOURS,
    RESOLUTION,
    departures,
    distances_to_familiar,
    median,
    score_of,
    spread_of,
    squared_norms,
)
from shmbridge.tensor import Matrix

MOST_KNOWN = 1000  # of the model's rows, taken evenly
ROWS_AT_ONCE = 1000


class Transformed(NamedTuple):
    """Transformed has the rows that new slices have got, and the figures for the report, with the slices' scores."""

    rows: Matrix
    figures: dict[str, Any]


def scores_for(
    rows: Matrix,
    excesses: Matrix,
    cells: Matrix,
    own_rows: Matrix,
    gram: Matrix,
    fit_misfit: float | None,
    resolution: float = RESOLUTION,
) -> list[float | None]:
    """Score slices whose `rows` leave these `excesses` of loss in so many `cells`. A slice with no cells gets None.

    `gram` is the metric of the rows. `fit_misfit` is the root of the fit's own excess for each cell, if that is known.
    Differences under the `resolution`, as a share of a slice's norm, are taken for rounding.
    """
    is_seen = cells > 0
    if not is_seen.any():
        return [None] * len(rows)
    known = own_rows[:: math.ceil(len(own_rows) / MOST_KNOWN)]
    distances = np.concatenate(
        [
            distances_to_familiar(rows[start : start + ROWS_AT_ONCE], known, gram)
            for start in range(0, len(rows), ROWS_AT_ONCE)
        ]
    )
    sizes = np.sqrt(squared_norms(rows, gram) + np.abs(excesses)) + distances
    roots = np.sqrt(np.where(is_seen, cells, 1))
    misfits = np.sqrt(np.maximum(excesses, 0)) / roots
    scores = score_of(
        _misfit_deviations(misfits, is_seen, fit_misfit, resolution * sizes / roots),
        _distance_deviations(distances, known, gram, resolution * sizes),
    )
    return [score if seen else None for score, seen in zip(scores.tolist(), is_seen, strict=True)]


def misfit_of_squares(report: dict[str, Any], own_rows: Matrix, gram: Matrix, cells: float) -> float | None:
    """Return the rms error of a least-squares model in slices of so many `cells`, as its reported fit implies it.

    The residual is at right angles to the model, so with e = 1 - fit its norm is that of the model times e / √(1 - e²).
    """
    fit = report.get("fit")
    if fit is None or not 0 < fit <= 1:
        return None
    mean_square = abs(np.vdot(own_rows @ gram, own_rows)) / len(own_rows) / cells
    return float((1 - fit) * math.sqrt(mean_square / (fit * (2 - fit))))


def _misfit_deviations(
    misfits: Matrix, is_seen: NDArray[np.bool_], fit_misfit: float | None, rounding: Matrix
) -> Matrix:
    """Judge the new slices against each other, since a model does not keep the misfits of its own.

    One slice alone, or many that are all amiss, are judged by how many times they exceed the fit's misfit.
    """
    own = departures(misfits, median(misfits[is_seen]), rounding)
    deviations: Matrix = np.abs(own) / spread_of(own[is_seen])
    if fit_misfit is None:
        return deviations
    return np.asarray(np.maximum(deviations, (misfits - fit_misfit) / (fit_misfit + rounding + NORM_GUARD)))


def _distance_deviations(distances: Matrix, known: Matrix, gram: Matrix, rounding: Matrix) -> Matrix:
    if len(known) < 2:  # one row cannot say how much rows vary
        return np.zeros_like(distances)
    among_known = distances_to_familiar(known, known, gram, NEIGHBOURS + 1)  # the nearest is the row itself
    usual = median(among_known)
    spread = spread_of(departures(among_known, usual, float(np.median(rounding))))
    return departures(distances, usual, rounding) / spread
