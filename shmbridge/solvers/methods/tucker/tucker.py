"""This module fits a Tucker model by HOOI (De Lathauwer, De Moor and Vandewalle 2000).

The model is X ≈ G x_1 U_1 ... x_N U_N, where x_n is the product along mode n and each factor U_n has orthonormal
columns. The best core for given factors is G = X x_1 U_1ᵀ ... x_N U_Nᵀ. The model then keeps ‖G‖² of the data's sum of
squares, and loses the rest. Higher-order orthogonal iteration raises ‖G‖² by improving one factor at a time.
"""

import math
from collections.abc import Iterator
from typing import Protocol

from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.completion import Completion
from shmbridge.solvers.methods.tucker.dense.sweeps import DenseSweeps
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.solvers.methods.tucker.options import SETTLED_GAIN
from shmbridge.solvers.methods.tucker.sparse.sweeps import SparseSweeps
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.models.tucker import in_standard_form

ROUNDING_GAIN = 1e-14  # of the sum of squares that is kept, which is known no better, so that a smaller gain is none


class Sweeps(Protocol):
    """Sweeps are the arithmetic of HOOI for one kind of tensor, dense or sparse. Every call is collective."""

    scale: float  # the core is that of the data times this
    start: str  # where the first factors come from, for the report
    plan: list[str]  # how the products are computed, for the report
    is_exact: bool  # the error is so near rounding that no sweep could measure a gain

    def sweep(self) -> tuple[float, float]:
        """Improve each factor once. Return the sums of squares that the model keeps and loses, alike on all procs."""

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        """Return the core and the orthonormal factors. Only proc 0's are valid."""


def solver(task: Task[TuckerOptions]) -> Solver:
    """Return the solver of the method tucker."""
    return Completion(task, Tucker) if task.tensor.mask else Tucker(task)


class Tucker(Solver):
    """Tucker is the solver for a complete tensor. With `tol` it makes one sweep, which chooses the ranks."""

    def __init__(self, task: Task[TuckerOptions]) -> None:
        self._team = task.tensor.team
        self._options = task.options
        self._sweeps: Sweeps = DenseSweeps(task) if task.tensor.is_dense else SparseSweeps(task)
        self.plan = self._sweeps.plan
        self.report_entries = {"start": self._sweeps.start}

    def iterations(self) -> Iterator[Figures]:
        kept_before = -math.inf
        lost_before = math.inf
        while True:
            kept, lost = self._sweeps.sweep()
            error = math.sqrt(lost / (kept + lost))
            self.figures = {"fit": 1 - error, "error": error}
            yield {"fit": 1 - error}
            if self._options.tol or self._sweeps.is_exact:
                return
            # Both differences are the gain. That of the smaller sums has more correct digits.
            gain = kept - kept_before if kept < lost else lost_before - lost
            is_settled = gain <= max(SETTLED_GAIN * min(kept, lost), ROUNDING_GAIN * kept)
            if is_settled and self._options.stops_when_settled:
                return
            kept_before = kept
            lost_before = lost

    def model(self) -> TuckerModel:
        core, factors = self._sweeps.arrays()
        self.figures["rank"] = self._team.broadcast(list(core.shape))
        if self._team.proc != 0:
            return TuckerModel(None)
        if not self._options.tol:  # with `tol`, the vectors are in order already, and the core can be large
            core, factors = in_standard_form(core, factors)
        core /= self._sweeps.scale
        return TuckerModel(core, factors)
