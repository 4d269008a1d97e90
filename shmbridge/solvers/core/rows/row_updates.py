"""The second half of an ALS step: from a mode's MTTKRP to the new values of the rows that this proc owns."""

from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.by_row.systems import LANES, solve_each
from shmbridge.kernels.cpu.least_squares import add_pulls
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, zeros
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.tiles import tile_width
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.listed import Listed
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.rows.algebra import pseudo_inverse
from shmbridge.solvers.core.rows.turns import Turns
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.posterior import Posterior
from shmbridge.tensor import Box, Matrix

# Eigenvalues below this share of the largest would only magnify the rounding of the MTTKRP.
SINGULAR = {"float64": 1e-12, "float32": 1e-7}
HELD = 1000  # times that share: how firmly a row keeps to its values, where nothing else holds it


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

    def __call__(self, mode: int, _grams: Matrix, others: Matrix, ridge: Matrix | None, brake: Brake | None) -> Updated:
        """`others` is the product of the other modes' Gram matrices, and `ridge` is added to its diagonal."""
        work, factors, rank = self._work, self._factors, self._factors.rank
        if brake:
            self._pull(mode, brake.pull)
            ridge = brake.holding + (0 if ridge is None else ridge)
        inverse = pseudo_inverse(others if ridge is None else others + np.diag(ridge), SINGULAR[factors.dtype.name])
        totals = self._solve(mode, inverse)
        if brake and mode == work.modes[-1]:  # only the last one's inner product counts
            owned, step = work.owned[mode], max(CACHED_BYTES // factors.of(mode).strides[0], 1)
            for some in (slice(first, first + step) for first in range(0, owned.size, step)):
                totals[-1] -= np.vdot(factors.of(mode).take(owned[some], axis=0), self._last_pulls[some])
        totals = factors.team.sum(totals)
        upper = totals[:-1].reshape(rank, rank)
        gram = np.where(self._is_upper, upper, upper.T)
        return Updated(gram, float(totals[-1]), float(np.vdot(gram, others)))

    def _pull(self, mode: int, pull: Matrix) -> None:
        work, factor, columns = self._work, self._factors.of(mode), self._factors.columns
        if (is_last := mode == work.modes[-1]) and not self._last_pulls.size:
            self._last_pulls = zeros((work.owned[mode].size, columns), factor.dtype)
        padded, pulling = np.pad(pull, (0, columns - len(pull))), np.flatnonzero(pull.any(axis=1))
        task = partial(
            add_pulls, work.mttkrp.sums[mode][0], factor, padded, pulling, COLUMNS=columns, WIDTH=tile_width(columns)
        )
        kept, owned = self._last_pulls[: None if is_last else 0], work.owned[mode]
        spans = self._threads.spans(0, owned.size, columns * (2 + pulling.size))
        self._threads.run([partial(task, kept[slice(*span)], owned[slice(*span)]) for span in spans])


class OwnSystems:
    """Each row is solved by itself: within its bounds, over the cells that are observed in it, and with the prior."""

    def __init__(
        self, work: Workspace, task: Task[Options], nonneg: bool, has_ridge: bool, posterior: Posterior | None
    ) -> None:
        self._work, self._factors, self._threads = work, (factors := work.factors), task.engine.threads
        self._nonneg, self._posterior = nonneg, posterior
        self._tensor = task.tensor
        self._seed = task.options.seed
        self._redraws_dead, self._redraws = nonneg and not (has_ridge or posterior), 0
        self._listed = work.observed.listed if work.observed else Listed(task.tensor, factors)
        self._variances = np.empty((0, factors.columns)) if work.variances is None else work.variances
        self._constants = factors.constants | {
            "WIDTH": tile_width(factors.columns),
            "OTHERS": len(work.modes) - 1,
            "SPREADS": bool(posterior),
        }
        observed = work.observed
        self._turns = [Turns(factors, observed, mode, self._threads) for mode in work.modes] if observed else []
        factors.reserve((2 * LANES + 2) * self._threads.count * factors.gram_bytes + 32 * sum(factors.window.lengths))

    def __call__(self, mode: int, grams: Matrix, others: Matrix, ridge: Matrix | None, brake: Brake | None) -> Updated:
        """As `SharedSystem`."""
        work, factors, rank, posterior = self._work, self._factors, self._factors.rank, self._posterior
        shared = posterior.restraint(mode, grams) if posterior else np.zeros((rank + 1, rank))
        prior = posterior.prior(mode, grams) if posterior else np.zeros((rank + 1, rank))
        shared[range(rank), range(rank)] += 0 if ridge is None else ridge
        if work.observed and not posterior:
            least_ridge, brake = steadying(work, self._tensor, others, brake)
            shared[range(rank), range(rank)] += least_ridge
        # A row is braked as far as it is seen, or nothing would oppose the brake.
        braking = np.vstack(brake) / (others.trace() + LEAST_SQUARE) if brake else np.empty((0, rank))
        if self._redraws_dead:
            self._redraw(mode, np.flatnonzero(others.diagonal() == 0))
        sums = factors.team.sum(self._solve(mode, others, shared, prior, braking))
        totals, (inner, squares, doubt, logs) = sums[:-4].reshape(-1, rank), sums[-4:].tolist()
        totals[:rank] += np.tril(totals[:rank], -1).T
        if posterior:
            work.share_variances(mode)
            posterior.note(mode, totals, doubt, logs)
        if work.observed:
            work.observed.note(mode)
        return Updated(totals[:rank], inner, squares)

    def _solve(self, mode: int, others: Matrix, shared: Matrix, prior: Matrix, brake: Matrix) -> Matrix:
        """Returns this proc's share of the totals of `solve_each`, flat, and after them of its sums."""
        work, factors, rank, sign = self._work, self._factors, self._factors.rank, self._listed.sign
        moments = work.observed.over_boxes(mode) if work.observed else np.vstack([others, others.diagonal()])[None]
        by_kind = np.zeros((len(moments), factors.columns + 1, factors.columns))
        by_kind[:, :rank, :rank], by_kind[:, -1, :rank] = sign * moments[:, :rank], sign * moments[:, rank]
        cells, noise = self._listed(mode), self._posterior.noise(mode) if self._posterior else 0.0
        arrays = factors.stack, self._variances, factors.offsets[mode], work.mttkrp.sums[mode], *cells, sign
        strengths = self._posterior.strengths.by_row[mode] if self._posterior else np.empty(0)
        terms = shared, prior, strengths, brake, noise, SINGULAR[factors.dtype.name], self._nonneg

        def solve(plan: Indices, received: Matrix) -> Matrix:
            totals = np.zeros((rank + 2, rank))
            sums = solve_each(*arrays, plan, by_kind, received, *terms, totals, **self._constants)
            return np.append(totals, sums)

        alone = [(np.pad(work.owned[mode][:, None], ((0, 0), (0, 3))), np.empty((0, 0)))] if not self._turns else []
        result = np.zeros((rank + 2) * rank + 4)
        for plan, received in alone or self._turns[mode](*arrays[:2], cells, self._constants):
            spans = cells.pieces(plan[:, 0], self._threads, factors.columns**2 // 2)
            result += sum(self._threads.run([partial(solve, plan[slice(*span)], received) for span in spans]))
        return result

    def _redraw(self, mode: int, dead: Indices) -> None:
        """A component that is zero in another mode gets a new, peaked column here, from which it may come back."""
        owned = self._work.owned[mode]
        for component in dead:
            self._redraws += 1
            draws = guess.random_column(self._seed + self._redraws, mode, self._factors.window[mode])
            self._factors.of(mode)[owned, component] = draws[owned] ** 8


def steadying(work: Workspace, tensor: DistributedTensor, others: Matrix, brake: Brake | None) -> tuple[Matrix, Brake]:
    """Return a ridge and a brake that decide what a row's observed cells leave open, where no prior does.

    The brake gains a proximal term, which keeps such a row near its values. The far weaker ridge makes a row without
    any cell zero. Its system may be the one over all cells less the one over the missing cells. That leaves rounding of
    either sign, on which a descent would have no end.
    """
    assert work.observed
    singular = SINGULAR[work.factors.dtype.name] * others.diagonal()
    holding = HELD * singular
    if work.observed.listed.sign > 0:  # the systems are sums over the listed cells, which may be a tiny share of all
        singular = singular * min(HELD * tensor.cells / Box.whole(tensor.shape).cells, 1)
    if not brake:
        return singular, Brake(np.diag(holding), holding)
    return singular, Brake(brake.pull + np.diag(holding), brake.holding + holding)
