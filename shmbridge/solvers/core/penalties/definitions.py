"""What each constraint does to one column of a factor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shmbridge import on_demand
from shmbridge.on_demand import library
from shmbridge.tensor import Matrix

SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0])
ROUGHEST = 16  # bounds the squared second differences of a column, over its squared length


class Column(NamedTuple):
    """The column a is to minimise ``Σ weights (a - target)²``, and is `old` so far."""

    target: Matrix
    weights: Matrix
    old: Matrix
    is_bounded: bool  # by zero, through some constraint
    units: Matrix  # the model will have `units` times a, and its shape is what counts. They are 1 but in a scaled mode


class Rest(NamedTuple):
    """The mode's constraints that come after one in `CONSTRAINTS`."""

    best: Callable[[Column], Matrix]
    penalty: Callable[[Matrix], float]


class Constraint(NamedTuple):
    """A penalty is its strength times its `measure` of the column, which grows with the column's size to a `degree`."""

    best: Callable[[Column, float, Rest], Matrix]  # at this strength
    is_bounded: bool = False
    spans_rows: bool = False  # it is on the shape of the column in its `units`, which one proc has to see whole
    strength: float | None = None  # the default, for a penalty
    measure: Callable[[Matrix], Matrix] = lambda columns: np.zeros(columns.shape[1:])
    degree: int = 2


def _fixed(column: Column, _strength: float, _rest: Rest) -> Matrix:
    return column.old


def _nonneg(column: Column, _strength: float, _rest: Rest) -> Matrix:
    return np.maximum(column.target, 0)


def _unimodal(column: Column, _strength: float, _rest: Rest) -> Matrix:
    result = np.empty(column.old.size)
    on_demand.unimodal.one_peak(result, column.target * column.units, column.weights / column.units**2)
    return result / column.units


def _l1(column: Column, strength: float, rest: Rest) -> Matrix:
    pull = strength / column.weights
    return rest.best(
        column._replace(target=column.target - (pull if column.is_bounded else column.target.clip(-pull, pull)))
    )


def _bends(columns: Matrix) -> Matrix:
    """Return the second differences down each column."""
    steps = columns[1:] - columns[:-1]
    return steps[1:] - steps[:-1]


def _roughness(columns: Matrix) -> Matrix:
    return np.asarray(np.square(_bends(columns)).sum(axis=0))


def _smooth(column: Column, strength: float, rest: Rest) -> Matrix:
    """A gradient step always gains. A banded solve, with that step's zeros held, usually gains far more."""
    target, weights, old, _, units = column
    if old.size < 3:
        return rest.best(column)

    strengths = strength * units**2
    stiff = weights + ROUGHEST * strengths

    def step_from(a: Matrix) -> Matrix:
        slope = weights * (a - target) + strength * units * np.convolve(_bends(units * a), SECOND_DIFFERENCE)
        return rest.best(column._replace(target=a - slope / stiff, weights=stiff))

    def cost(a: Matrix) -> float:
        return float(weights @ (a - target) ** 2 + strength * _roughness(units * a) + rest.penalty(a))

    safe, ones = step_from(old), np.ones(old.size - 2)
    bands = strength * np.array([np.convolve(ones, band) for band in ([1, 4, 1], [-2, -2, 0], [1, 0, 0])])
    for distance, band in enumerate(bands):
        band[: old.size - distance] *= units[: old.size - distance] * units[distance:]
    bands[0] += weights + 1e-13 * strengths + 1e8 * (weights + strengths) * (safe == 0)
    solved = library("scipy.linalg").solveh_banded(bands, weights * target, lower=True, check_finite=False)
    return min(safe, step_from(solved), key=cost)


CONSTRAINTS = {
    "fixed": Constraint(_fixed),
    "smooth": Constraint(_smooth, spans_rows=True, strength=1.0, measure=_roughness),
    "l1": Constraint(_l1, strength=0.05, measure=lambda columns: 2 * np.abs(columns).sum(axis=0), degree=1),
    "unimodal": Constraint(_unimodal, is_bounded=True, spans_rows=True),
    "nonneg": Constraint(_nonneg, is_bounded=True),
}


def best_column(column: Column, strengths: list[tuple[Constraint, float]]) -> Matrix:
    """Under these constraints, which are in the order of the table."""
    if not strengths:
        return column.target
    (first, strength), *others = strengths
    rest = Rest(lambda c: best_column(c, others), lambda a: sum(s * float(each.measure(a)) for each, s in others))
    return first.best(column, strength, rest)
