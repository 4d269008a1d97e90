"""This module is the fast path of the row solve at a high rank, for entries with weights among zeros that count once.

That is the problem of implicit feedback. Most rows have few entries, so their systems differ little from that of a
row without any. Its inverse is then so good a preconditioner that a few steps from the old row do the work of a solve.
"""

from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.by_row.conjugate import STEPS, improve_rows
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.penalties.penalty import RowTerms
from shmbridge.solvers.core.rows.algebra import pseudo_inverse
from shmbridge.solvers.core.rows.update import SINGULAR, Update
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix

LEAST_RANK = 16  # Below it, exact solves are about as quick.


def suits_conjugate_rows(tensor: DistributedTensor, rank: int) -> bool:
    """Say whether all rows share one system but for their own entries, which must all be on this proc."""
    is_feedback = tensor.has_weights and tensor.unstored_count > tensor.nnz and not tensor.mask
    return is_feedback and rank >= LEAST_RANK and tensor.team.size == 1


class ConjugateRows:
    """ConjugateRows lower each row's objective as `RowSolve` states it, under a quadratic and a proximal term."""

    def __init__(self, task: Task[Options], work: Workspace) -> None:
        assert work.observed
        self._work = work
        self._listed = work.observed.listed
        self._threads = task.engine.threads
        self._mean_weight = task.tensor.mean_weight

    def __call__(self, mode: int, others: Matrix, terms: RowTerms) -> Update:
        assert terms.quadratic and terms.proximal  # which `RowSolve` adds wherever cells count unevenly
        factors = self._work.factors
        shared = others + terms.quadratic.matrix
        at_present = shared + self._mean_weight * terms.proximal.slopes
        system = shared + self._mean_weight * np.diag(terms.proximal.weights)
        inverse = pseudo_inverse(system, SINGULAR[factors.dtype.name])
        matrices = [factors.padded(matrix).astype(factors.dtype) for matrix in (at_present, inverse)]
        cells = self._listed(mode)
        constants = {name: factors.constants[name] for name in ("COLUMNS", "LOOKAHEAD")}
        constants["OTHERS"] = len(factors.shape) - 1
        arguments = factors.stack, factors.offsets[mode], self._work.mttkrp.sums[mode], *cells, *matrices

        def improve(rows: Indices) -> Matrix:
            """Return the Gram matrix of these rows once they are improved, and after it the kernel's two sums."""
            sums = improve_rows(*arguments, rows, **constants)
            new = np.asarray(factors.of(mode).take(rows, axis=0)[:, : factors.rank], float)
            return np.append(new.T @ new, sums)

        owned = self._work.owned[mode]
        spans = cells.pieces(owned, self._threads, 2 * STEPS * factors.columns, factors.columns // 2)
        totals = np.sum(self._threads.run([partial(improve, owned[slice(*span)]) for span in spans]), axis=0)
        gram = totals[:-2].reshape(others.shape)
        inner, taken_back = totals[-2:].tolist()
        return Update(gram, inner, float(np.vdot(gram, others)) - taken_back)
