"""The least-squares model of the rank that was asked for, fitted to a stream's wide one without any data."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.solvers.core.factors.balance import all_but, column_lengths
from shmbridge.solvers.methods.recipes.narrowing import by_dropping
from shmbridge.solvers.methods.stream.folding import Summary, grams_of
from shmbridge.tensor import Matrix

STARTS, TRIAL_SWEEPS, MOST_SWEEPS = 6, 12, 300
SETTLED = 1e-4  # the share of its error that a sweep must take away
MOMENTUM = 0.8
BRAKE = 1e-10  # of a system's diagonal: what holds an entry in place when nothing else decides it
GUARD = 1e-3  # times the share that is unexplained: the ridge against components that cancel
NONNEG_PASSES, LAST_PASSES = 2, 200
DEAD = 1e-290
WORTHWHILE = 0.1  # the share of an error that a further sweep, or a further lone component, must take away
ROUNDING = 1e-15  # of a sum of squares: an error that is computed from it is known no better


def solved(sums: Matrix, gram: Matrix, rows: Matrix, nonneg_passes: int = 0) -> Matrix:
    """The rows whose product with `gram` is nearest to `sums`, from the `rows` as they are."""
    is_alive = gram.diagonal() > DEAD
    if nonneg_passes:
        rows = np.array(rows.clip(0), order="F")
        for r in np.flatnonzero(is_alive).tolist() * nonneg_passes:
            np.maximum(rows[:, r] + (sums[:, r] - rows @ gram[r]) / gram[r, r], 0, out=rows[:, r])
        return rows
    scales = np.sqrt(np.where(is_alive, gram.diagonal(), 1))
    areas = scales * scales[:, None]
    system = gram / areas
    system.flat[:: len(gram) + 1] = 1 + BRAKE
    return np.asarray(rows + (sums - rows @ gram) @ (np.linalg.inv(system) / areas))


def narrowed(
    past: Summary, rows: Matrix, rank: int, nonneg: bool, forget: float, random: np.random.Generator
) -> tuple[list[Matrix], float]:
    """The factors, the step's first, and their squared distance from the wide model.

    Free factors are fitted within the span of the wide ones, so that a sweep costs no more for long modes.
    """
    if nonneg:
        fading = forget ** (np.arange(len(rows))[::-1, None] / 2)
        bases = None
        wide = [rows * fading, *past.factors]
    else:
        bases = [np.linalg.qr(factor)[0] for factor in past.factors]
        wide = [_root_of(past.gram), *(basis.T @ factor for basis, factor in zip(bases, past.factors, strict=True))]
    fit = min((start.run(TRIAL_SWEEPS) for start in _starts(wide, rank, nonneg, random)), key=lambda fit: fit.error)
    _, *factors = fit.run(MOST_SWEEPS).factors
    sums, gram = rows @ fit.crosses[1:].prod(axis=0), fit.grams[1:].prod(axis=0)
    first = fit.factors[0] / np.maximum(fading, 1e-8) if nonneg else np.zeros((len(rows), rank))
    factors = list(map(np.matmul, bases, factors)) if bases else factors
    return [solved(sums, gram + fit.ridge(gram), first, LAST_PASSES * nonneg), *factors], fit.error


def _root_of(gram: Matrix) -> Matrix:
    """Return a matrix with this Gram matrix. Each column is exact to its own rounding, however they differ in size."""
    lengths = column_lengths(gram)
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    return np.asarray((vectors * np.sqrt(values.clip(0))).T * lengths)


def _starts(wide: Sequence[Matrix], rank: int, nonneg: bool, random: np.random.Generator) -> Iterator["_Fit"]:
    """Yield fits to try. The wide components need not be the true ones, so dropping some is not always enough.

    The random starts get the dominant components ready made. Otherwise all of their components would turn towards
    those, and be too nearly parallel to find the others.
    """
    empty = _Fit(wide, [factor[:, :0] for factor in wide], nonneg)
    yield empty.with_more(list(map(np.matmul, wide, by_dropping(grams_of(wide), rank))))

    def drawn(count: int) -> list[Matrix]:
        return [factor @ random.normal(size=(factor.shape[1], count)) for factor in wide]

    dominant = empty
    while dominant.rank < rank:
        grown = dominant.with_more(drawn(1)).run(TRIAL_SWEEPS)
        if grown.error >= (1 - WORTHWHILE) * dominant.error:
            break
        dominant = grown
    for _ in range(STARTS - 1):
        yield dominant.with_more(drawn(rank - dominant.rank))


class _Fit:
    """ALS with momentum, which begins anew whenever a sweep loses."""

    def __init__(self, wide: Sequence[Matrix], factors: list[Matrix], nonneg: bool) -> None:
        self._wide = wide
        self._passes = NONNEG_PASSES if nonneg else 0
        self._size = float(grams_of(wide).prod(axis=0).sum())
        self._take(factors)
        self._before = self.factors
        self._age = 0
        self.rank = factors[0].shape[1]
        self.error = self._distance()

    def with_more(self, columns: list[Matrix]) -> "_Fit":
        """Begin a new fit with further components. They start small beside the error, so that bounds cut none off."""
        first, *others = map(np.abs, columns) if self._passes else columns
        size = grams_of([first, *others]).prod(axis=0).sum()
        small = first * math.sqrt(self.error) / math.sqrt(abs(size) + DEAD) / 10
        factors = [np.hstack(pair) for pair in zip(self.factors, [small, *others], strict=True)]
        return _Fit(self._wide, factors, bool(self._passes))

    def _take(self, factors: list[Matrix]) -> None:
        self.factors, self.grams = list(factors), grams_of(factors)
        self.crosses = np.array([old.T @ new for old, new in zip(self._wide, factors, strict=True)])

    def ridge(self, gram: Matrix) -> Matrix:
        return np.diag(gram.diagonal() * GUARD * min(self.error / (self._size + DEAD), 1))

    def run(self, sweeps: int) -> "_Fit":
        for _ in range(sweeps):
            now, push = self.factors, min(self._age / (self._age + 3), MOMENTUM)
            self._take([new + push * (new - old) for new, old in zip(now, self._before, strict=True)])
            if (error := self._sweep()) > self.error and push:
                self._take(now)
                self._age = 0
                continue
            gain, self.error, self._before, self._age = self.error - error, error, now, self._age + 1
            if gain <= SETTLED * error + ROUNDING * self._size:
                break
        return self

    def _sweep(self) -> float:
        for mode, old in enumerate(self._wide):
            sums, gram = old @ all_but(mode, self.crosses), all_but(mode, self.grams)
            self.factors[mode] = new = solved(sums, gram + self.ridge(gram), self.factors[mode], self._passes)
            self.grams[mode], self.crosses[mode] = new.T @ new, old.T @ new
        return self._distance()

    def _distance(self) -> float:
        """Return the squared distance from the wide model."""
        return max(float(self._size - 2 * self.crosses.prod(axis=0).sum() + self.grams.prod(axis=0).sum()), 0)
