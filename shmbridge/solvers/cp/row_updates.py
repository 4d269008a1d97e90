"""The second half of an ALS step: from a mode's MTTKRP to the new values of the rows that this proc owns."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.least_squares import add_pulls
from shmbridge.kernels.cpu.matrices import zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.systems import LANES, solve_each
from shmbridge.kernels.cpu.tiles import tile_width
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.cp.balance import column_lengths
from shmbridge.solvers.cp.starts import guess
from shmbridge.solvers.cp.workspace import Workspace
from shmbridge.solvers.engines.cpu import Engine
from shmbridge.solvers.method import Task
from shmbridge.solvers.missing.observed import ByRow
from shmbridge.solvers.missing.priors import prior_for_squares
from shmbridge.solvers.options import Options
from shmbridge.tensor import Matrix

# Eigenvalues below this share of the largest would only magnify the rounding of the MTTKRP.
SINGULAR = {"float64": 1e-12, "float32": 1e-7}


class Updated(NamedTuple):
    gram: Matrix  # of the new factor
    inner: float  # the model's inner product with the data
    squares: float  # and with itself, over the observed cells


class Brake(NamedTuple):
    """Adds ``row @ pull`` to a row's MTTKRP, and `holding` to the diagonal of its system."""

    pull: Matrix
    holding: Matrix


class SharedSystem:
    """With no bounds and no missing cells, one inverse serves every row, in one fused pass."""

    WORKING_GRAMS = 8  # that an inverse takes

    def __init__(self, work: Workspace, engine: Engine) -> None:
        self._work, self._factors = work, (factors := work.factors)
        factors.reserve(self.WORKING_GRAMS * factors.gram_bytes)
        self._solve = engine.row_solver(factors, work.mttkrp.sums, work.owned)
        self._threads, self._last_pulls = engine.threads, np.empty((0, factors.columns), factors.dtype)
        self._is_upper = np.tri(factors.rank, dtype=bool).T

    def __call__(
        self, mode: int, others: Matrix, ridge: Matrix | None, brake: Brake | None, _residual: float
    ) -> Updated:
        """`others` is the product of the other modes' Gram matrices, and `ridge` is added to its diagonal."""
        work, factors, rank = self._work, self._factors, self._factors.rank
        if brake:
            self._pull(mode, brake.pull)
            ridge = brake.holding + (0 if ridge is None else ridge)
        inverse = pseudo_inverse(others if ridge is None else others + np.diag(ridge), SINGULAR[factors.dtype.name])
        totals = self._solve(mode, inverse)
        if brake and mode == work.modes[-1]:  # only the last one's inner product counts
            totals[-1] -= np.vdot(factors.of(mode), self._last_pulls)
        totals = factors.team.sum(totals)
        upper = totals[:-1].reshape(rank, rank)
        gram = np.where(self._is_upper, upper, upper.T)
        return Updated(gram, float(totals[-1]), float(np.vdot(gram, others)))

    def _pull(self, mode: int, pull: Matrix) -> None:
        work, factor, columns = self._work, self._factors.of(mode), self._factors.columns
        if (is_last := mode == work.modes[-1]) and not self._last_pulls.size:
            self._last_pulls = zeros(factor.shape, factor.dtype)
        padded, pulling = np.pad(pull, (0, columns - len(pull))), np.flatnonzero(pull.any(axis=1))
        arguments = work.mttkrp.sums[mode][0], factor, padded, pulling, self._last_pulls[: None if is_last else 0]
        task = partial(add_pulls, *arguments, COLUMNS=columns, WIDTH=tile_width(columns))
        spans = self._threads.spans(0, work.owned[mode].size, columns * (2 + pulling.size))
        self._threads.map(task, [work.owned[mode][slice(*span)] for span in spans])


class OwnSystems:
    """Each row is solved by itself: within its bounds, and over the cells that are observed in it."""

    WORKING_COPIES = 2  # of the mode's rows: their sums, and their values
    PRIOR_COPIES = 3  # their ridges, and the prior's pull alone and with the sums

    def __init__(self, work: Workspace, task: Task[Options], nonneg: bool, has_ridge: bool) -> None:
        self._work, self._factors, self._tensor, self._threads = work, work.factors, task.tensor, task.engine.threads
        self._nonneg, self._redraws_dead, self._redraws = nonneg, nonneg and not has_ridge, 0
        self._owned = work.observed.owned if work.observed else work.owned
        systems = (LANES + 1) * self._threads.count * work.factors.gram_bytes  # of the kernel
        copies = self.WORKING_COPIES + self.PRIOR_COPIES * bool(work.observed)
        work.factors.reserve(copies * work.factors.longest_bytes + systems)

    def __call__(
        self, mode: int, others: Matrix, ridge: Matrix | None, brake: Brake | None, residual: float
    ) -> Updated:
        """As `SharedSystem`. The last iteration's `residual` weighs the prior for missing cells."""
        factors, owned, observed, rank = self._factors, self._owned[mode], self._work.observed, self._factors.rank
        sums = self._work.mttkrp.sums[mode]
        sides = sums[:, owned, :rank].sum(axis=0, dtype=float)
        sums[:, owned] = 0
        rows = np.ascontiguousarray(factors.of(mode)[owned, :rank], float)
        systems = observed(mode) if observed else ByRow(others[None], np.zeros(owned.size, np.int64))
        ridges, pulled = np.zeros(systems.sums.shape[:2]), sides
        if observed:
            noise = self._noise(residual)
            ridges, pull = prior_for_squares(factors.team, factors.shape[mode], systems, others, rows, sides, *noise)
            pulled = sides + pull
        ridges += 0 if ridge is None else ridge
        if brake:  # as far as a row is seen, or nothing would oppose it
            seen = np.einsum("krr->k", systems.sums)[:, None] / others.trace()
            ridges, pulled = ridges + seen * brake.holding, pulled + seen[systems.kinds] * (rows @ brake.pull)
        if self._redraws_dead:
            self._redraw(mode, rows, np.flatnonzero(others.diagonal() == 0))
        self._solve(rows, np.ascontiguousarray(pulled), systems, ridges)
        factors.of(mode)[owned, :rank] = rows
        rows = rows.astype(factors.dtype, copy=False).astype(float, copy=False)
        totals = factors.team.sum(np.append(rows.T @ rows, np.vdot(rows, sides)))
        gram, inner = totals[:-1].reshape(rank, rank), float(totals[-1])
        if not observed:
            return Updated(gram, inner, float(np.vdot(gram, others)))
        observed.note(mode)
        return Updated(gram, inner, observed.total(mode, systems))

    def _noise(self, residual: float) -> tuple[float, float]:
        """Per cell, and as a share. The residual understates it when the model has nearly as many entries as data."""
        cells = float(self._tensor.cells)
        spare = max(cells - self._factors.rank * sum(self._tensor.shape), cells / 4)
        return residual / spare, residual / self._work.data.sum_of_squares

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
