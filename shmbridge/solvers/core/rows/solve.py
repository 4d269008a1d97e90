"""This module is the second half of an ALS step: from a mode's MTTKRP to the new values of its rows."""

import numpy as np

from shmbridge.kernels.thresholds import NORM_GUARD
from shmbridge.solvers.core.penalties.penalty import Proximal, Quadratic, RowTerms
from shmbridge.solvers.core.rows.by_columns import ByColumns
from shmbridge.solvers.core.rows.conjugate import ConjugateRows, suits_conjugate_rows
from shmbridge.solvers.core.rows.each import EachRow
from shmbridge.solvers.core.rows.shared import SharedSystem
from shmbridge.solvers.core.rows.update import SINGULAR, Update
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

PROXIMAL_WEIGHT = 1000  # times SINGULAR: how firmly a row keeps to its values, where nothing else holds it


class RowSolve:
    """A RowSolve sets each row a of a mode to minimise a G aᵀ - 2 a·b plus the terms of the penalties.

    With p the product of a cell's rows in the other modes, G is Σ p pᵀ and b is Σ x p over the row's observed cells,
    each times its weight.
    `ByColumns` solves the general case. `SharedSystem`, `EachRow` and `ConjugateRows` are fused fast paths.
    Calls are collective.
    """

    def __init__(self, task: Task[Options], work: Workspace, nonneg: bool, revives: bool) -> None:
        """A solve that `revives` gives a component that a bound has driven to zero the chance to come back."""
        self._work = work
        # Sums over the listed cells alone may be a tiny share of those over all. With weights, they may have any size.
        self._listed_share = NORM_GUARD if task.tensor.has_weights else task.tensor.observed_share
        is_shared = not (nonneg or task.tensor.is_uneven)
        self._fused = SharedSystem(work, task.engine) if is_shared else EachRow(task, work, nonneg, revives)
        is_conjugate = not nonneg and suits_conjugate_rows(task.tensor, work.factors.rank)
        self._conjugate = ConjugateRows(task, work) if is_conjugate else None
        self._by_columns = ByColumns(task, work, revives)

    def __call__(self, mode: int, grams: Matrix, others: Matrix, terms: RowTerms) -> Update:
        """Solve for the owned rows, and drain the MTTKRP. `others` is the product of the other modes' `grams`."""
        if self._work.observed and not terms.prior:
            terms = terms.plus(self._regularisation(others))
        if terms.columns:
            return self._by_columns(mode, grams, others, terms)
        if self._conjugate and not terms.ridge:
            return self._conjugate(mode, others, terms)
        return self._fused(mode, others, terms)

    def _regularisation(self, others: Matrix) -> RowTerms:
        """Return terms that decide what a row's observed cells leave open, where no prior does.

        A proximal term keeps such a row near its values, and a far weaker ridge makes a row without any cell zero. Its
        system may be the one over all cells less the one over the missing cells. That leaves rounding of either sign,
        on which a descent would have no end.
        """
        observed = self._work.observed
        assert observed
        ridge = SINGULAR[self._work.factors.dtype.name] * others.diagonal()
        proximal = Proximal(np.zeros_like(others), PROXIMAL_WEIGHT * ridge)
        if observed.listed.are_all:
            ridge = ridge * min(PROXIMAL_WEIGHT * self._listed_share, 1)
        return RowTerms(Quadratic.ridge(ridge), proximal)
