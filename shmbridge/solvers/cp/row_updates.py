"""The second half of an ALS step: from a mode's MTTKRP to the new values of the rows that this proc owns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.least_squares import CHUNK, new_panels, solve_rows
from shmbridge.kernels.cpu.matrices import Rows, zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.systems import LEAST_SQUARE, solve_each
from shmbridge.kernels.gpu import rows as gpu_rows
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.missing.observed import ByRow, Observed
from shmbridge.solvers.missing.priors import prior_for_squares
from shmbridge.tensor.models.fitted import Matrix

# Eigenvalues below this share of the largest would only magnify the rounding of the MTTKRP.
SINGULAR = {"float64": 1e-12, "float32": 1e-7}


class Updated(NamedTuple):
    gram: Matrix  # of the new factor
    inner: float  # the model's inner product with the data
    squares: float  # and with itself, over the observed cells


class SharedSystem:
    """With no bounds and no missing cells, one inverse serves every row, in one fused pass."""

    def __init__(self, factors: Factors, sums: Sequence[Rows], owned: Sequence[Indices], threads: Threads) -> None:
        self._factors, self._threads = factors, threads
        self._inverse = new_panels(factors.columns)
        self._partial_grams = zeros((threads.count, factors.columns, factors.columns))
        self._is_upper = np.tri(factors.rank, dtype=bool).T
        work = zeros((threads.count, 2, CHUNK, factors.columns))
        self._operands = list(zip(sums, owned, strict=True))
        self._solves = [
            self._bind(mode, *each, work) for mode, each in enumerate(self._operands) if not factors.device.is_gpu
        ]

    def __call__(self, mode: int, others: Matrix, ridge: Matrix | None) -> Updated:
        """`others` is the product of the other modes' Gram matrices, and `ridge` is added to its diagonal."""
        factors, rank = self._factors, self._factors.rank
        inverse = pseudo_inverse(others if ridge is None else others + np.diag(ridge), SINGULAR[factors.dtype.name])
        totals = factors.team.sum(self._solve(mode, inverse))
        upper = totals[:-1].reshape(rank, rank)
        gram = np.where(self._is_upper, upper, upper.T)
        return Updated(gram, float(totals[-1]), float(np.vdot(gram, others)))

    def _solve(self, mode: int, inverse: Matrix) -> Matrix:
        """This proc's share of the Gram matrix, flat, and after it of the inner product."""
        factors, (sums, owned), rank, width = self._factors, self._operands[mode], len(inverse), self._inverse.shape[2]
        if isinstance(factors.device, Gpu):
            return gpu_rows.solve_rows(factors.device, factors.of(mode), sums, inverse, owned)
        for panel, first in zip(self._inverse, range(0, rank, width), strict=False):
            panel[:rank, : rank - first] = inverse[:, first : first + width]
        inners = self._threads.run(self._solves[mode])
        return np.append(self._partial_grams[: len(inners), :rank, :rank].sum(axis=0), sum(inners))

    def _bind(self, mode: int, sums: Rows, owned: Indices, work: Matrix) -> list[Callable[[], float]]:
        factors = self._factors
        matrices = factors.of(mode), sums, self._inverse
        constants = {"COLUMNS": factors.columns, "WIDTH": self._inverse.shape[2]}
        return [
            solve_rows.bind(*matrices, self._partial_grams[i], work[i], owned[slice(*span)], factors.rank, **constants)
            for i, span in enumerate(self._threads.spans(0, owned.size, factors.columns**2 // 2))
        ]


class OwnSystems:
    """Each row is solved by itself: within its bounds, and over the cells that are `observed` in it."""

    def __init__(
        self,
        factors: Factors,
        sums: Sequence[Rows],
        owned: Sequence[Indices],
        observed: Observed | None,
        nonneg: bool,
        threads: Threads,
    ) -> None:
        self._factors, self._sums, self._observed, self._threads = factors, sums, observed, threads
        self._nonneg, self._redraws = nonneg, 0
        self._owned = observed.owned if observed else owned
        self.noise: tuple[float, float] | None = None  # per cell and as a share; if set, it weighs the prior
        self.refresh()

    def refresh(self) -> None:
        """After the factors were changed from outside."""
        if self._observed:
            for mode in range(len(self._sums)):
                self._observed.note(mode)

    def __call__(self, mode: int, others: Matrix, ridge: Matrix | None) -> Updated:
        factors, owned, observed, rank = self._factors, self._owned[mode], self._observed, self._factors.rank
        sides = self._sums[mode][:, owned, :rank].sum(axis=0, dtype=float)
        self._sums[mode][:, owned] = 0
        rows = np.ascontiguousarray(factors.of(mode)[owned, :rank], float)
        systems = observed(mode) if observed else ByRow(others[None], np.zeros(owned.size, np.int64))
        ridges, pulled = np.zeros(systems.sums.shape[:2]), sides
        if self.noise:
            ridges, pull = prior_for_squares(
                factors.team, factors.shape[mode], systems, others, rows, sides, *self.noise
            )
            pulled = sides + pull
        ridges += 0 if ridge is None else ridge
        if self._nonneg and ridge is None:
            self._redraw(mode, rows, np.flatnonzero(others.diagonal() == 0))
        self._solve(rows, np.ascontiguousarray(pulled), systems, ridges)
        factors.of(mode)[owned, :rank] = rows
        rows = rows.astype(factors.dtype, copy=False).astype(float, copy=False)
        totals = factors.team.sum(np.append(rows.T @ rows, np.vdot(rows, sides)))
        gram = totals[:-1].reshape(rank, rank)
        if observed:
            observed.note(mode)
        return Updated(
            gram, float(totals[-1]), observed.total(mode, systems) if observed else float(np.vdot(gram, others))
        )

    def _redraw(self, mode: int, rows: Matrix, dead: Indices) -> None:
        """A component that is zero in another mode gets a new, peaked column here, from which it may come back."""
        for component in dead:
            self._redraws += 1
            draws = guess.random_column(self._factors, self._redraws, mode)
            rows[:, component] = draws[self._owned[mode]] ** 8

    def _solve(self, rows: Matrix, sides: Matrix, systems: ByRow, ridges: Matrix) -> None:
        pieces = (slice(*span) for span in self._threads.spans(0, len(rows), 4 * self._factors.rank**2))
        options = SINGULAR[self._factors.dtype.name], self._nonneg
        self._threads.run(
            [partial(solve_each, rows[i], sides[i], systems.sums, ridges, systems.kinds[i], *options) for i in pieces]
        )


def pseudo_inverse(gram: Matrix, singular: float) -> Matrix:
    """Scaled to a unit diagonal first, so that a small component is not mistaken for a dependent one."""
    lengths = column_lengths(gram)
    scales = lengths * lengths[:, None]
    with suppress(np.linalg.LinAlgError):  # several times faster than the eigenvalues, where they would drop nothing
        if np.abs(inverse := np.linalg.inv(gram / scales)).max() * len(gram) ** 2 * singular < 1:
            return np.asarray(inverse / scales)
    values, vectors = np.linalg.eigh(gram / scales)
    kept = values > max(singular * values[-1], LEAST_SQUARE)
    vectors[gram.diagonal() <= LEAST_SQUARE] = 0  # or rounding would bring a dead component back
    return np.asarray(vectors[:, kept] / values[kept] @ vectors[:, kept].T / scales)


def column_lengths(gram: Matrix) -> Matrix:
    """With 1 for a zero column, so that it can divide."""
    squares = gram.diagonal()
    return np.sqrt(np.where(squares > LEAST_SQUARE, squares, 1))
