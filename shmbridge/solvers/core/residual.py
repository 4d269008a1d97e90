"""The squared error of a least-squares fit, to as many digits as its data need.

A sweep gets it for nothing as ‖X‖² - 2 ⟨X, M⟩ + ‖M‖², which is good to the rounding of those terms. That is too little
where one part of the model dwarfs the rest, as a large baseline does. The errors are then summed cell by cell.
"""

import numpy as np

from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import GAUSSIAN

EXACT = 1e-14  # of a sum of squares: the least share that a difference of such sums resolves
DWARFED = 1e-3  # of the largest term: a signal with a smaller sum of squares is lost in its rounding too soon
_EPSILON = float(np.finfo(np.float64).eps)


class Residual:
    """Every call is collective, and gives all procs the same answer."""

    def __init__(self, task: Task[Options], work: Workspace) -> None:
        self._tensor = tensor = task.tensor
        self._threads = task.engine.threads
        self._work = work
        self._total = work.data.sum_of_squares
        self._variation = self._total - work.data.sum * (work.data.sum / tensor.total_weight)
        # The zeros of a sparse tensor are too many to visit, and other devices and rank groups lack whole rows here.
        has_whole_rows = task.options.device == "cpu" and tensor.groups.column_runs == 1
        self._can_sum_cells = has_whole_rows and not tensor.unstored_count
        self._epsilon = float(np.finfo(work.factors.dtype).eps)
        arrays = [block.values for block in tensor.blocks] + [share.part.values for share in tensor.shares]
        has_float32 = tensor.team.any(any(array.dtype == np.float32 for array in arrays))
        data_rounding = float(np.finfo(np.float32).eps) ** 2 if has_float32 else 0.0
        self._least_share = max(self._epsilon**1.5, data_rounding)  # a quarter of the digits go in the solves
        self.exact_share = EXACT  # of ‖X‖²: a residual that leaves nothing to fit, as of the last call

    def refined(self, estimate: float, grams: Matrix) -> float:
        """Return the squared error of the present factors, from their `grams` and the `estimate` that those gave."""
        squares = (self._tensor.mean_weight * grams.diagonal(0, 1, 2).prod(axis=0)).tolist()
        largest_term = max(self._total, sum(squares))
        signal = min(self._variation, sum(squares) - max(squares))
        has_lost_digits = estimate < self._epsilon ** (2 / 3) * largest_term
        sums_cells = self._can_sum_cells and has_lost_digits and signal < DWARFED * largest_term
        # Huge components that cancel, or lie in missing cells, must not pass for an exact fit.
        residual = max(estimate, _EPSILON * largest_term)
        exact_share = max(EXACT * signal / self._total, self._least_share) if sums_cells else EXACT
        sums_cells, residual, self.exact_share = self._work.team.broadcast((sums_cells, residual, exact_share))
        return self._by_cells() if sums_cells else residual

    def _by_cells(self) -> float:
        work = self._work
        work.factors.node.barrier()
        return Cells(self._tensor, work.factors, ArrayLoss(GAUSSIAN, scale=work.data.scale), self._threads).total_loss()
