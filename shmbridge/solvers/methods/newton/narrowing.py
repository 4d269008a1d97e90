"""This module drops components from a wide model under any loss, by the Hessians of its rows.

Let the other components make up for component r in one mode. For a row a with the Hessian H, that raises the loss by
about a_r² / (2 H⁻¹[r, r]), as in the pruning of neural networks (Hassibi and Stork 1993).
"""

import numpy as np

from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.thresholds import NORM_GUARD
from shmbridge.solvers.core.rows.algebra import damped_inverse
from shmbridge.solvers.core.rows.approximation import Approximation
from shmbridge.solvers.methods.newton.update import lowest_after
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.tensor import Matrix

DAMPING = 1e-6  # of a unit diagonal, so that components that repeat each other have an inverse
LEAST_SHARE = 1e-3  # of its row's mean: a non-negative entry is raised to this, since it may have new cells to explain


@np.errstate(all="ignore")
def narrowed(work: NewtonWorkspace, count: int) -> list[Matrix]:
    """Return the workspace's rows without the `count` components that cost least to drop.

    This is collective, and leaves other rows in the workspace.
    """
    tries = [_dropped_in(work, mode, count) for mode in work.modes]
    mode = int(np.argmin([cost for cost, _, _ in tries]))
    _, kept, made_up = tries[mode]
    rows = [own[:, kept] for own in work.rows]
    # Where the loss is nearly straight, a Hessian can send its row far astray.
    is_better = _slice_losses(work, mode, kept, made_up) < _slice_losses(work, mode, kept, rows[mode])
    rows[mode][is_better] = made_up[is_better]
    return [
        np.maximum(own, LEAST_SHARE * own.mean(axis=1, keepdims=True)) if lower >= 0 else own
        for own, (lower, _) in zip(rows, work.problem.bounds, strict=True)
    ]


def _slice_losses(work: NewtonWorkspace, mode: int, kept: Indices, rows: Matrix) -> Matrix:
    """Return the losses of the mode's slices if only the `kept` components are left, with these `rows`."""
    wide = np.zeros_like(work.rows[mode])
    wide[:, kept] = rows
    work.set_mode(mode, wide)
    return work.measure(None).by_slice[mode]


def _dropped_in(work: NewtonWorkspace, mode: int, count: int) -> tuple[float, Indices, Matrix]:
    """Drop one component after another. Return the cost, those that are kept, and the mode's rows that make up."""
    problem = work.problem
    lower, upper = problem.bounds[mode]
    rows = work.rows[mode]
    hessians = work.measure(mode).hessians
    kept = np.arange(work.factors.rank)
    total = 0.0
    for _ in range(count):
        lengths = np.sqrt(np.einsum("irr->ir", hessians)) + NORM_GUARD
        inverse_diagonals = np.einsum("irr->ir", damped_inverse(hessians, lengths, DAMPING))
        costs = work.totals((rows**2 / inverse_diagonals).sum(axis=0))
        dropped = int(costs.argmin())
        total += costs[dropped]
        others = np.arange(kept.size) != dropped
        gradients = -hessians[:, others, dropped] * rows[:, [dropped]]
        hessians = hessians[:, others][:, :, others]
        rows = rows[:, others]
        approximation = Approximation(rows, gradients, hessians, problem.typical_entry)
        rows = approximation.least_within(lowest_after(rows, lower, problem.typical_entry), upper)
        kept = kept[others]
    return total, kept, rows
