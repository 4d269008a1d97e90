"""Tucker models by HOOI (De Lathauwer, De Moor and Vandewalle 2000), which improves one factor at a time."""

import math
from collections.abc import Iterator
from typing import Protocol

from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.dense.sweeps import DenseSweeps
from shmbridge.solvers.methods.tucker.method import TuckerOptions
from shmbridge.solvers.methods.tucker.sparse.sweeps import SparseSweeps
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.models.tucker import in_standard_form

SETTLED = 1e-5  # an iteration's gain, over the smaller of the sums of squares that are kept and lost
ROUNDING = 1e-14  # of what is kept


class Sweeps(Protocol):
    """The arithmetic for one kind of tensor, whose values count `scale` times. All is collective."""

    scale: float
    start: str
    plan: list[str]
    is_exact: bool  # so that no sweep could tell a gain

    def sweep(self) -> tuple[float, float]:
        """Improve each factor. Returns the sums of squares that the model keeps and loses, alike on all procs."""

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        """The core and the orthonormal factors, on proc 0."""


class Tucker(Solver):
    def __init__(self, task: Task[TuckerOptions]) -> None:

        self._team, self._options = task.tensor.team, task.options
        self._sweeps: Sweeps = DenseSweeps(task) if task.tensor.is_dense else SparseSweeps(task)
        self.plan, self.ran = self._sweeps.plan, {"start": self._sweeps.start}

    def iterations(self) -> Iterator[Figures]:
        options, before = self._options, (-math.inf, math.inf)
        while True:
            kept, lost = self._sweeps.sweep()
            error = math.sqrt(lost / (kept + lost))
            self.figures = {"fit": 1 - error, "error": error}
            yield {"fit": 1 - error}
            gain, before = kept - before[0] if kept < lost else before[1] - lost, (kept, lost)
            is_settled = gain <= max(SETTLED * min(kept, lost), ROUNDING * kept)
            if options.tol or self._sweeps.is_exact or (is_settled and options.stops_when_settled):
                return

    def model(self) -> TuckerModel:
        core, factors = self._sweeps.arrays()
        self.figures["rank"] = self._team.broadcast(list(core.shape))
        if self._team.proc:
            return TuckerModel(None)
        if not self._options.tol:  # whose vectors are in order already, and whose core can be large
            core, factors = in_standard_form(core, factors)
        core /= self._sweeps.scale
        return TuckerModel(core, factors)
