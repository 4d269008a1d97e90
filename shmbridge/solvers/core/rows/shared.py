"""This module is the fast path of the row solve without bounds or missing cells: A = MTTKRP G⁺, in one fused pass."""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import CACHED_BYTES, zeros
from shmbridge.kernels.cpu.basics.tiles import tile_width
from shmbridge.kernels.cpu.updates.least_squares import add_proximal_terms
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.rows.algebra import pseudo_inverse
from shmbridge.solvers.core.rows.update import SINGULAR, Update
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

WORKING_GRAMS = 8  # R x R matrices that a pseudo-inverse takes


class SharedSystem:
    """A SharedSystem solves all rows of a mode with one inverse. Every call is collective."""

    def __init__(self, work: Workspace, engine: Engine) -> None:
        factors = work.factors
        factors.reserve(WORKING_GRAMS * factors.gram_bytes)
        self._work = work
        self._threads = engine.threads
        self._multiply_rows = engine.row_solver(factors, work.mttkrp.sums, work.owned)
        self._is_upper = np.tri(factors.rank, dtype=bool).T
        self._last_additions = np.empty((0, factors.columns), factors.dtype)  # to the last mode's right sides

    def __call__(self, mode: int, others: Matrix, terms: RowTerms) -> Update:
        """Solve as `RowSolve` does. Only the last mode's update has the right inner product."""
        factors = self._work.factors
        system = others
        if terms.quadratic:
            assert not terms.quadratic.side.any()  # only the penalties for missing cells have one
            system = system + terms.quadratic.matrix
        if terms.proximal:
            self._add_to_sides(mode, terms.proximal.to_side)
            system = system + np.diag(terms.proximal.weights)
        totals = self._multiply_rows(mode, pseudo_inverse(system, SINGULAR[factors.dtype.name]))
        if terms.proximal and mode == self._work.modes[-1]:
            totals[-1] -= self._inner_with_additions(mode)
        totals = factors.team.sum(totals)
        upper = totals[:-1].reshape(others.shape)
        gram = np.where(self._is_upper, upper, upper.T)
        return Update(gram, float(totals[-1]), float(np.vdot(gram, others)))

    def _add_to_sides(self, mode: int, matrix: Matrix) -> None:
        """Add each owned row's product with the `matrix` to its MTTKRP. The last mode's products are kept."""
        work = self._work
        factor = work.factors.of(mode)
        columns = work.factors.columns
        owned = work.owned[mode]
        is_last = mode == work.modes[-1]
        if is_last and not self._last_additions.size:
            self._last_additions = zeros((owned.size, columns), factor.dtype)
        kept = self._last_additions if is_last else self._last_additions[:0]
        padded = np.pad(matrix, (0, columns - len(matrix)))
        nonzero_rows = np.flatnonzero(matrix.any(axis=1))
        sides = work.mttkrp.sums[mode][0]
        add = partial(add_proximal_terms, sides, factor, padded, nonzero_rows, WIDTH=tile_width(columns))
        spans = self._threads.spans(0, owned.size, columns * (2 + nonzero_rows.size))
        self._threads.run([partial(add, kept[slice(*span)], owned[slice(*span)]) for span in spans])

    def _inner_with_additions(self, mode: int) -> float:
        """Return the part of the new rows' inner product with their sides that is not from the data."""
        factor = self._work.factors.of(mode)
        owned = self._work.owned[mode]
        step = max(CACHED_BYTES // factor.strides[0], 1)
        total = 0.0
        for first in range(0, owned.size, step):
            some = slice(first, first + step)
            total += float(np.vdot(factor.take(owned[some], axis=0), self._last_additions[some]))
        return total
