"""Keep wild cells and wild steps out of the wide model of a stream under Huber's loss.

The loss bounds how hard a cell pulls, but not how much a component gains by fitting it. A spare component would take
up a wild cell, and replay would then defend it as a datum. So both kinds of outlier are limited before a fit.
"""

from collections.abc import Sequence

import numpy as np

from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.methods.stream.state.summary import KeptSteps
from shmbridge.tensor import Coords, Matrix

WILD_RESIDUAL = 15  # times the usual one in a cell's slices
WILD_STEP = 4  # times the usual distance from the median step, or the usual excess loss
LEAST_STEPS_FOR_MEDIAN = 3  # with fewer, the median step could be a wild one


def usual_sizes(cells: CellList, sizes: Matrix, coords: Coords, lengths: dict[int, int]) -> Matrix:
    """Fit a product with one term for each slice to the `cells`' positive `sizes`, and return it at the `coords`.

    The fit is in logarithms, where a few wild sizes count little. It covers the modes that have `lengths`.
    """
    logs = np.log(sizes)
    mean = np.average(logs, weights=cells.weights)
    fitted = np.full(len(coords), mean)
    for mode, length in lengths.items():
        sums = np.bincount(cells.coords[:, mode], cells.weights * (logs - mean), length)
        counts = np.bincount(cells.coords[:, mode], cells.weights, length)
        fitted += (sums / (counts + ZERO_GUARD))[coords[:, mode]]
    return np.asarray(np.exp(fitted))


def tamed(cells: CellList, model: Stack, threshold: float) -> CellList:
    """Return the `cells`, with each wild value moved towards the `model`.

    A residual that is k times its limit becomes 1 / k times it, so the wildest leave the least for a component to fit.
    None falls below the usual size or Huber's `threshold`, so each pulls as hard as before.
    """
    residuals = cells.values - cells.model(model)
    sizes = np.maximum(np.abs(residuals), threshold)
    usual = usual_sizes(cells, sizes, cells.coords, dict(enumerate(map(len, model.factors)))).clip(threshold)
    limits = np.maximum((WILD_RESIDUAL * usual) ** 2 / sizes, usual)
    values = cells.values - (residuals - residuals.clip(-limits, limits))
    return CellList(cells.coords, values, cells.weights)


def credibilities_of(misfits: Matrix, count: int) -> Matrix:
    """Return the credibility of each of the last `count` steps, given the recent steps' `misfits`.

    It is 1 unless the step's excess loss is wildly above that of one of the two steps before it. So the third step of
    a lasting change is believed. It is 0 for a step that lacks two measured steps before it.
    """
    excesses = np.append(np.zeros(count + 2), misfits**2)[-count - 2 :]
    limits = WILD_STEP * np.minimum(excesses[:-2], excesses[1:-1])
    return np.asarray(limits / (np.maximum(excesses[2:], limits) + ZERO_GUARD))


def step_discounts(steps: KeptSteps, factors: Sequence[Matrix]) -> Matrix:
    """Return the number by which each of the `steps` is to be scaled in a fit."""
    distances = _distances(steps.rows - _median_row(steps), factors)
    return _discounts(distances, steps.weights, steps.credibilities)


def joint_discounts(new: CellList, credibilities: Matrix, earlier: KeptSteps, factors: Sequence[Matrix]) -> Matrix:
    """Return the discounts of steps with `new` cells and these `credibilities`, and then those of `earlier` ones."""
    count = credibilities.size
    centre = _median_row(earlier)
    offsets = new.values - new.model(Stack([np.tile(centre, (count, 1)), *factors]))
    new_distances = np.sqrt(np.bincount(new.coords[:, 0], new.weights * offsets**2, count))
    return _discounts(
        np.append(new_distances, _distances(earlier.rows - centre, factors)),
        np.append(np.ones(count), earlier.weights),
        np.append(credibilities, earlier.credibilities),
    )


def _discounts(distances: Matrix, weights: Matrix, credibilities: Matrix) -> Matrix:
    """Return the discounts of steps at these `distances` from the median step.

    A step pulls at the factors in proportion to its row. So one at k times the limit is scaled by 1 / k if it is
    credible, and by 1 / k² if it is not.
    """
    limit = WILD_STEP * _median(distances, weights)
    if not limit:  # most steps are the same, which gives no measure for the others
        return np.ones(distances.size)
    ratios = limit / np.maximum(distances, limit)
    return np.asarray(ratios * np.maximum(ratios, credibilities))


def _distances(offsets: Matrix, factors: Sequence[Matrix]) -> Matrix:
    """Return the norm of the step that each row of `offsets` makes with the `factors`."""
    squares = np.einsum("ir,ir->i", offsets @ grams_of(factors).prod(axis=0), offsets)
    return np.asarray(np.sqrt(squares.clip(0)))


def _median_row(steps: KeptSteps) -> Matrix:
    """Return the median of each component's entries, or zeros if the steps are too few."""
    if len(steps.rows) < LEAST_STEPS_FOR_MEDIAN:
        return np.zeros(steps.rows.shape[1])
    return np.array([_median(column, steps.weights) for column in steps.rows.T])


def _median(values: Matrix, weights: Matrix) -> float:
    """Return the weighted median. A tie goes to the greater value, unless they are so few that it may be wild."""
    order = np.argsort(values)
    cumulative = weights[order].cumsum()
    is_few = values.size < LEAST_STEPS_FOR_MEDIAN
    return float(values[order[np.searchsorted(cumulative, cumulative[-1] / 2, "left" if is_few else "right")]])
