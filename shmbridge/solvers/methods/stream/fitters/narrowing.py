"""Fit a least-squares model of the rank that was asked for to a stream's summary, without any data.

Both are CP models. With W_k as the summary's wide factors and A_k as the narrow ones, the problem is to minimise
‖[[W]] - [[A]]‖², which needs only the small matrices A_kᵀ A_k and W_kᵀ A_k.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.thresholds import MASS_GUARD
from shmbridge.solvers.core.factors.balance import all_but, column_lengths, grams_of
from shmbridge.solvers.methods.recipes.narrowing import by_dropping
from shmbridge.solvers.methods.stream.fitters.momentum import capped_momentum
from shmbridge.solvers.methods.stream.fitters.row_solve import (
    CONVERGED_PASSES,
    DEGENERACY_RIDGE,
    ROUNDING,
    WORTHWHILE_GAIN,
    solve_nonnegative_rows,
    solve_rows,
)
from shmbridge.solvers.methods.stream.state.summary import Summary
from shmbridge.tensor import Matrix

# Several starts get a few sweeps each, and only the best of them is run to its end.
STARTS = 6
TRIAL_SWEEPS = 12
MOST_SWEEPS = 300
TOLERANCE = 1e-4  # a fit ends once a sweep takes away less than this share of its error
PASSES_PER_SWEEP = 2  # of coordinate descent. More are wasted, since the other modes are about to change
LEAST_ROW_WEIGHT = 1e-8  # to divide by. The row of a step that is all but forgotten starts near zero instead


def narrowed(
    past: Summary, rows: Matrix, rank: int, nonneg: bool, forget: float, random: np.random.Generator
) -> tuple[list[Matrix], float]:
    """Return the narrow factors, with the steps' first, and their squared distance from the summary.

    `rows` are the summary's own for the steps.
    """
    if nonneg:
        return _nonnegative(past, rows, rank, forget, random)
    return _unconstrained(past, rows, rank, random)


def _unconstrained(past: Summary, rows: Matrix, rank: int, random: np.random.Generator) -> tuple[list[Matrix], float]:
    """Fit within the span of each wide factor, so that a sweep costs no more for long modes."""
    bases = [np.linalg.qr(factor)[0] for factor in past.factors]
    compressed = [basis.T @ factor for basis, factor in zip(bases, past.factors, strict=True)]
    fit = _best_fit([_root_of(past.step_gram), *compressed], rank, False, random)
    sides, gram = fit.system_for_steps(rows)
    step_rows = solve_rows(sides, gram, np.zeros((len(rows), rank)))
    return [step_rows, *map(np.matmul, bases, fit.factors[1:])], fit.error


def _nonnegative(
    past: Summary, rows: Matrix, rank: int, forget: float, random: np.random.Generator
) -> tuple[list[Matrix], float]:
    """Fit the whole factors, since bounds do not carry over to another basis. Steps count as they are remembered."""
    ages = np.arange(len(rows))[::-1, None]
    row_weights = forget ** (ages / 2)
    fit = _best_fit([rows * row_weights, *past.factors], rank, True, random)
    sides, gram = fit.system_for_steps(rows)
    start = fit.factors[0] / np.maximum(row_weights, LEAST_ROW_WEIGHT)
    return [solve_nonnegative_rows(sides, gram, start, CONVERGED_PASSES), *fit.factors[1:]], fit.error


def _root_of(gram: Matrix) -> Matrix:
    """Return a matrix with this Gram matrix. Each column is exact to its own rounding, however they differ in size."""
    lengths = column_lengths(gram)
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    return np.asarray((vectors * np.sqrt(values.clip(0))).T * lengths)


def _best_fit(wide: Sequence[Matrix], rank: int, nonneg: bool, random: np.random.Generator) -> "_NarrowFit":
    trials = (start.run(TRIAL_SWEEPS) for start in _starts(wide, rank, nonneg, random))
    return min(trials, key=lambda fit: fit.error).run(MOST_SWEEPS)


def _starts(wide: Sequence[Matrix], rank: int, nonneg: bool, random: np.random.Generator) -> Iterator["_NarrowFit"]:
    """Yield fits to try: one that drops some of the wide components, and then random ones.

    The wide components need not be the true ones, so dropping is not always enough.
    The random starts get the dominant components ready made. Otherwise all of their components would turn towards
    those, and be too nearly parallel to find the others.
    """
    empty = _NarrowFit(wide, [factor[:, :0] for factor in wide], nonneg)
    yield empty.with_more(list(map(np.matmul, wide, by_dropping(grams_of(wide), rank))))

    def random_components(count: int) -> list[Matrix]:
        return [factor @ random.normal(size=(factor.shape[1], count)) for factor in wide]

    dominant = empty
    while dominant.rank < rank:
        grown = dominant.with_more(random_components(1)).run(TRIAL_SWEEPS)
        if grown.error >= (1 - WORTHWHILE_GAIN) * dominant.error:
            break
        dominant = grown
    for _ in range(STARTS - 1):
        yield dominant.with_more(random_components(rank - dominant.rank))


class _NarrowFit:
    """A _NarrowFit is ALS against a wide CP model, with momentum that restarts whenever a sweep raises the error."""

    def __init__(self, wide: Sequence[Matrix], factors: list[Matrix], nonneg: bool) -> None:
        self._wide = wide
        self._nonneg = nonneg
        self._wide_squares = float(grams_of(wide).prod(axis=0).sum())  # ‖[[W]]‖²
        self._set_factors(factors)
        self._previous = self.factors
        self._sweeps_since_restart = 0
        self.rank = factors[0].shape[1]
        self.error = self._squared_distance()

    def with_more(self, columns: list[Matrix]) -> "_NarrowFit":
        """Begin a new fit with further components, which have these `columns` in each mode.

        Together they get a tenth of the residual's norm, so that the bounds cut none of them off at once.
        """
        if self._nonneg:
            columns = [np.abs(each) for each in columns]
        squares = grams_of(columns).prod(axis=0).sum()
        first = columns[0] * math.sqrt(self.error) / math.sqrt(abs(squares) + MASS_GUARD) / 10
        factors = [np.hstack(pair) for pair in zip(self.factors, [first, *columns[1:]], strict=True)]
        return _NarrowFit(self._wide, factors, self._nonneg)

    def run(self, sweeps: int) -> "_NarrowFit":
        """Take up to so many `sweeps`, and return this fit."""
        for _ in range(sweeps):
            current = self.factors
            momentum = capped_momentum(self._sweeps_since_restart)
            self._set_factors([new + momentum * (new - old) for new, old in zip(current, self._previous, strict=True)])
            self._sweep()
            error = self._squared_distance()
            if error > self.error and momentum:
                self._set_factors(current)
                self._sweeps_since_restart = 0
                continue
            gain = self.error - error
            self.error = error
            self._previous = current
            self._sweeps_since_restart += 1
            if gain <= TOLERANCE * error + ROUNDING * self._wide_squares:
                break
        return self

    def system_for_steps(self, wide_rows: Matrix) -> tuple[Matrix, Matrix]:
        """Return the right sides and the Gram matrix that give the narrow rows of steps with these `wide_rows`."""
        gram = self._grams[1:].prod(axis=0)
        return wide_rows @ self._cross_grams[1:].prod(axis=0), gram + self._ridge(gram)

    def _set_factors(self, factors: list[Matrix]) -> None:
        self.factors = list(factors)
        self._grams = grams_of(factors)
        self._cross_grams = np.array([wide.T @ own for wide, own in zip(self._wide, factors, strict=True)])

    def _ridge(self, gram: Matrix) -> Matrix:
        unexplained = min(self.error / (self._wide_squares + MASS_GUARD), 1)
        return np.diag(gram.diagonal() * DEGENERACY_RIDGE * unexplained)

    def _sweep(self) -> None:
        """Solve A_k (∏ A_jᵀ A_j + ridge) = W_k ∏ W_jᵀ A_j for each mode k, with elementwise products over j ≠ k."""
        for mode, wide in enumerate(self._wide):
            sides = wide @ all_but(mode, self._cross_grams)
            gram = all_but(mode, self._grams)
            gram = gram + self._ridge(gram)
            if self._nonneg:
                factor = solve_nonnegative_rows(sides, gram, self.factors[mode], PASSES_PER_SWEEP)
            else:
                factor = solve_rows(sides, gram, self.factors[mode])
            self.factors[mode] = factor
            self._grams[mode] = factor.T @ factor
            self._cross_grams[mode] = wide.T @ factor

    def _squared_distance(self) -> float:
        inner_product = self._cross_grams.prod(axis=0).sum()
        own_squares = self._grams.prod(axis=0).sum()
        return max(float(self._wide_squares - 2 * inner_product + own_squares), 0)
