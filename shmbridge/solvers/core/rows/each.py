"""This module is the fast path of the row solve with missing cells, weights or a bound at zero."""

from functools import partial, reduce
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row.systems import LANES, solve_each
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.cells.listed import CELLS_PER_ROW, Listed
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.rows.turns import Turns
from shmbridge.solvers.core.rows.update import SINGULAR, Uncertainty, Update
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

PLAN_BYTES = 32  # for each row
SCALAR_SUMS = 4  # that `solve_each` returns
PEAKEDNESS = 8  # the power of uniform draws in a column that is drawn anew


class EachRow:
    """EachRow builds and solves the rows' systems in the kernel `solve_each`. Every call is collective."""

    def __init__(self, task: Task[Options], work: Workspace, nonneg: bool, revives: bool) -> None:
        factors = work.factors
        self._work = work
        self._threads = task.engine.threads
        self._nonneg = nonneg
        self._redraws_dead = nonneg and revives
        self._last_seed = task.options.seed
        self._listed = work.observed.listed if work.observed else Listed(task.tensor, factors)
        self._variances = np.empty((0, factors.columns)) if work.variances is None else work.variances
        self._constants = factors.constants | {
            "OTHERS": len(work.modes) - 1,
            "SPREADS": work.variances is not None,
            "WEIGHTED": self._listed.are_weighted,
        }
        observed = work.observed
        self._turns = [Turns(factors, observed, mode, self._threads) for mode in work.modes] if observed else []
        # Otherwise all rows are of the first kind, and receive nothing.
        self._plans = [] if observed else [np.pad(owned[:, None], ((0, 0), (0, 3))) for owned in work.owned]
        self._is_lower = np.tri(factors.rank, dtype=bool)
        self._no_quadratic = np.zeros((factors.rank + 1, factors.rank))
        self._spans: dict[tuple[int, int], list[slice]] = {}  # of the plan of each mode and turn, for the threads
        systems_in_flight = (2 * LANES + 2) * self._threads.count
        factors.reserve(systems_in_flight * factors.gram_bytes + PLAN_BYTES * sum(factors.window.lengths))

    def __call__(self, mode: int, others: Matrix, terms: RowTerms) -> Update:
        """Solve as `RowSolve` does."""
        rank = len(others)
        if self._redraws_dead and not others.diagonal().all():
            self._redraw(mode, np.flatnonzero(others.diagonal() == 0))
        sums = self._work.team.sum(self._solve(mode, others, terms))
        totals = sums[:-SCALAR_SUMS].reshape(-1, rank)
        inner, squares, expected_error, log_variances = sums[-SCALAR_SUMS:].tolist()
        lower = totals[:rank]
        column_sums, variance_sums = totals[rank:]
        uncertainty = Uncertainty(column_sums, variance_sums, expected_error, log_variances) if terms.prior else None
        return Update(np.where(self._is_lower, lower, lower.T), inner, squares, uncertainty)

    def _solve(self, mode: int, others: Matrix, terms: RowTerms) -> Matrix:
        """Return this proc's share of the totals of `solve_each`, flat, and after them of its scalar sums."""
        work = self._work
        factors = work.factors
        rank = factors.rank
        cells = self._listed(mode)
        arrays = factors.stack, self._variances, factors.offsets[mode], work.mttkrp.sums[mode], *cells
        sign = self._listed.sign
        by_kind = self._moments_by_kind(mode, others)
        penalties = self._as_kernel_arguments(terms, others, factors.window[mode])
        limits = SINGULAR[factors.dtype.name], self._nonneg

        def solve(plan: Indices, received: Matrix) -> Matrix:
            result = np.zeros((rank + 2) * rank + SCALAR_SUMS)
            totals = result[:-SCALAR_SUMS].reshape(-1, rank)
            arguments = *arrays, sign, plan, by_kind, received, *penalties, *limits, totals
            result[-SCALAR_SUMS:] = solve_each(*arguments, **self._constants)
            return result

        if self._turns:
            turns = self._turns[mode](factors.stack, self._variances, cells, self._constants)
        else:
            turns = iter([(self._plans[mode], np.empty((0, 0)))])
        results = []
        for turn, (plan, received) in enumerate(turns):
            if (mode, turn) not in self._spans:
                cells_per_row = max(CELLS_PER_ROW, factors.columns)
                pieces = cells.pieces(plan[:, 0], self._threads, factors.columns**2 // 2, cells_per_row)
                self._spans[mode, turn] = [slice(*piece) for piece in pieces]
            by_thread = self._threads.run([partial(solve, plan[span], received) for span in self._spans[mode, turn]])
            results.append(reduce(np.add, by_thread))
        return reduce(np.add, results)

    def _moments_by_kind(self, mode: int, others: Matrix) -> Matrix:
        """Return the moments of each kind of row without its listed cells, padded and signed for the kernel."""
        observed = self._work.observed
        columns = self._work.factors.columns
        rank = len(others)
        moments = observed.over_boxes(mode) if observed else np.concatenate([others, [others.diagonal()]])[None]
        if self._listed.sign < 0:
            moments = -moments
        padded = np.zeros((len(moments), columns + 1, columns))
        padded[:, :rank, :rank] = moments[:, :rank]
        padded[:, -1, :rank] = moments[:, rank]
        return padded

    def _redraw(self, mode: int, dead: Indices) -> None:
        """Give each component that is zero in another mode a new, peaked column here, from which it may come back."""
        factors = self._work.factors
        owned = self._work.owned[mode]
        for component in dead:
            self._last_seed += 1
            draws = guess.random_column(self._last_seed, mode, factors.window[mode])
            factors.of(mode)[owned, component] = draws[owned] ** PEAKEDNESS

    def _as_kernel_arguments(self, terms: RowTerms, others: Matrix, window: tuple[int, int]) -> tuple[Any, ...]:
        """Return the arguments of `solve_each` from `shared` to `noise`, for a mode with this `window` of indices."""
        rank = len(others)
        proximal = np.empty((0, rank))
        if terms.proximal:  # for each unit of the trace of a row's own system
            proximal = _stacked(terms.proximal.to_side, terms.proximal.weights) / (others.trace() + LEAST_SQUARE)
        prior, strengths, noise = terms.prior or (None, np.empty(0), 0.0)
        ridge, shares = terms.ridge or (np.zeros(rank), np.empty(0))
        shared, of_prior = (_stacked(*each) if each else self._no_quadratic for each in (terms.quadratic, prior))
        return shared, ridge, shares[slice(*window)], of_prior, strengths, proximal, noise


def _stacked(matrix: Matrix, last_row: Matrix) -> Matrix:
    return np.concatenate([matrix, last_row[None]])
