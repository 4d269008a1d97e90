"""This module is the general row solve of least squares: it writes out the rows' systems, and descends by columns."""

from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.thresholds import LEAST_SQUARE, ZERO_GUARD
from shmbridge.solvers.core.penalties.constraints import ColumnRules
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.rows.algebra import descend_by_columns
from shmbridge.solvers.core.rows.turns import Turns
from shmbridge.solvers.core.rows.update import Uncertainty, Update
from shmbridge.solvers.core.rows.whole_columns import solved_by_columns
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

PASSES = 4  # over the columns, in one update
REMNANT = 1e-6  # of its last size: what a column that falls to zero keeps, so that another mode can turn its sign
WORKING_ROWS = 8  # copies of each row
WORKING_SYSTEMS = 4  # copies of each row's matrix, with missing cells


class Moments(NamedTuple):
    """Moments are sums over a row's observed cells, for each owned row. On complete data, one entry serves all rows."""

    products: Matrix  # Σ p pᵀ, where p is the product of a cell's rows in the other modes
    expected_squares: Matrix  # Σ p², with the variances of those rows

    @property
    def from_variances(self) -> Matrix:
        """Return what the variances add to the diagonal of the `products`."""
        return np.asarray(self.expected_squares - np.einsum("irr->ir", self.products))


class ByColumns:
    """ByColumns solves for the modes that have constraints. Every call is collective."""

    def __init__(self, task: Task[Options], work: Workspace, revives: bool) -> None:
        self._work = work
        self._revives = revives
        factors = work.factors
        observed = work.observed
        self._turns: dict[int, Turns] = {}
        most_rows = 0
        for mode, text in (task.options.constraints or {}).items():
            if observed:
                self._turns[mode] = Turns(factors, observed, mode, task.engine.threads)
            spans_rows = combination_in(text).spans_rows
            most_rows = max(most_rows, factors.shape[mode] if spans_rows else work.owned[mode].size)
        if task.options.constraints:
            copies = WORKING_ROWS + (WORKING_SYSTEMS * factors.columns if observed else 0)
            factors.reserve(8 * most_rows * factors.columns * copies)

    def __call__(self, mode: int, grams: Matrix, others: Matrix, terms: RowTerms) -> Update:
        """Solve as `RowSolve` does."""
        assert terms.columns
        work = self._work
        factors = work.factors
        old = work.rows_of(mode)
        from_data = work.take_mttkrp(mode)
        moments = self._moments(mode, others)
        matrices, sides = self._systems(mode, moments, from_data, old, others, terms)
        rows = self._descend(mode, matrices, sides, old, terms.columns)
        if self._revives:
            self._keep_remnants(mode, rows, grams[mode], terms.columns.scales.units)
        rows = rows.astype(factors.dtype).astype(float)  # the sums below are of the rows as they are stored
        factors.put_rows(factors.of(mode), rows, work.owned[mode])

        products = moments.products
        from_model = np.einsum("ir,irs->is", rows, products) if work.observed else rows @ products[0]
        totals = work.team.sum(np.append(rows.T @ rows, [np.vdot(rows, from_data), np.vdot(rows, from_model)]))
        inner, squares = totals[-2:].tolist()
        uncertainty = self._set_variances(mode, rows, moments, terms) if terms.prior else None
        return Update(totals[:-2].reshape(others.shape), inner, squares, uncertainty)

    def _moments(self, mode: int, others: Matrix) -> Moments:
        """Return the sums over the observed cells: those over whole boxes, and those over the listed cells."""
        observed = self._work.observed
        if not observed:
            return Moments(others[None], others.diagonal()[None])
        rank = len(others)
        sign = observed.listed.sign
        listed = self._over_listed(mode)
        upper = np.triu(listed[:, :rank, :rank])
        boxes = observed.over_boxes(mode)[observed.kinds[mode].of_rows if sign < 0 else [0]]
        products = boxes[:, :rank] + sign * (upper + np.triu(upper, 1).transpose(0, 2, 1))
        return Moments(products, (boxes[:, rank] + sign * listed[:, -1, :rank]).clip(0))

    def _over_listed(self, mode: int) -> Matrix:
        """Return each owned row's moments over the listed cells of all procs, as `sum_moments` lays them out."""
        work = self._work
        assert work.observed
        factors = work.factors
        columns = factors.columns
        owned = work.owned[mode]
        cells = work.observed.listed(mode)
        variances = np.empty((0, columns)) if work.variances is None else work.variances
        constants = factors.constants | {
            "OTHERS": len(work.modes) - 1,
            "SPREADS": work.variances is not None,
            "WEIGHTED": work.observed.listed.are_weighted,
        }
        sums = np.empty((owned.size, (columns + 1) * columns))
        sum_moments(sums, factors.stack, variances, *cells, owned, **constants)
        for plan, received in self._turns[mode](factors.stack, variances, cells, constants):
            rows, _, starts, stops = plan[plan[:, 0].argsort()].T
            np.add.at(sums, np.repeat(np.searchsorted(owned, rows), stops - starts), received)
        return sums.reshape(owned.size, columns + 1, columns)

    def _systems(
        self, mode: int, moments: Moments, from_data: Matrix, old: Matrix, others: Matrix, terms: RowTerms
    ) -> tuple[Matrix, Matrix]:
        """Return the matrices and the right sides of the owned rows, with all `terms` but the rules for columns."""
        matrices = moments.products.copy()
        sides = from_data.copy()
        diagonals = np.einsum("irr->ir", matrices)
        if terms.quadratic:
            matrices += terms.quadratic.matrix
            sides += terms.quadratic.side
        if terms.ridge:
            diagonals += terms.ridge.at(self._work.indices_of(mode))
        diagonals += LEAST_SQUARE
        if terms.prior:
            strengths = terms.prior.strengths[self._work.owned[mode], None]
            matrices += strengths[..., None] * terms.prior.quadratic.matrix
            sides += strengths * terms.prior.quadratic.side
            diagonals += strengths * moments.from_variances
        if terms.proximal:
            observed_shares = np.einsum("irr->i", moments.products)[:, None] / (others.trace() + ZERO_GUARD)
            sides += observed_shares * (old @ terms.proximal.to_side)
            diagonals += observed_shares * terms.proximal.weights
        return matrices, sides

    def _descend(self, mode: int, matrices: Matrix, sides: Matrix, old: Matrix, rules: ColumnRules) -> Matrix:
        """Return the new owned rows."""
        work = self._work

        def descend(rules: ColumnRules, sides: Matrix, old: Matrix, matrices: Matrix = matrices) -> Matrix:
            return _descended(matrices, sides, old, rules)

        by_row = (sides, old, matrices) if work.observed else (sides, old)  # on complete data, one matrix serves all
        return solved_by_columns(work.team, work.indices_of(mode), rules, descend, *by_row)

    def _keep_remnants(self, mode: int, rows: Matrix, old_gram: Matrix, units: Matrix) -> None:
        """Set each column of the `rows` that is zero on all procs to a small constant, in the data's units."""
        team = self._work.team
        is_zero = team.broadcast(team.sum(np.square(rows).sum(axis=0))) == 0
        if is_zero.any():
            levels = units.min() / units[self._work.indices_of(mode), None]
            rows += is_zero * REMNANT * np.sqrt(old_gram.diagonal() / len(units)) * levels

    def _set_variances(self, mode: int, rows: Matrix, moments: Moments, terms: RowTerms) -> Uncertainty:
        """Give each new entry the noise over its curvature as its variance, as `solve_each` does."""
        assert terms.prior
        work = self._work
        quadratic = terms.quadratic.plus(terms.prior.quadratic) if terms.quadratic else terms.prior.quadratic
        ridges = terms.ridge.at(work.indices_of(mode)) if terms.ridge else 0
        variances = terms.prior.noise / (moments.expected_squares + quadratic.matrix.diagonal() + ridges)
        work.factors.put_rows(work.variances[work.factors.span(mode)], variances, work.owned[mode])
        own_error = np.sum(moments.expected_squares * variances + moments.from_variances * rows**2)
        own = np.concatenate([rows.sum(axis=0), variances.sum(axis=0), [own_error, np.log(variances).sum()]])
        totals = work.team.sum(own)
        column_sums, variance_sums = totals[:-2].reshape(2, -1)
        return Uncertainty(column_sums, variance_sums, *totals[-2:].tolist())


def _descended(matrices: Matrix, sides: Matrix, rows: Matrix, rules: ColumnRules) -> Matrix:
    """Return the `rows` after the passes of one update. A stack of one matrix serves all rows."""
    systems = matrices[0] if len(matrices) == 1 else matrices
    return np.ascontiguousarray(descend_by_columns(systems, sides, rows, PASSES, rules.is_alive, rules.best))
