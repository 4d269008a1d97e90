"""One fit of any method: its iterations, and their history."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.solvers.method import Figures, Task
from shmbridge.solvers.options import Options
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)


class Pause(NamedTuple):
    seconds: float  # of solving, since the last one
    ends_iteration: bool


class Outcome(NamedTuple):
    """A fit so far. Its model has no report yet."""

    model: Fitted
    options: Options
    figures: Figures
    history: list[Figures]
    stop_reason: str
    resolved: Mapping[str, Any]
    plan: Sequence[str]
    seconds_talking: float

    @property
    def figure(self) -> float:
        return float(self.figures[self.options.figure])


class Fit:
    """Every call is collective."""

    def __init__(self, task: Task[Options], stage: Sequence[str] = ()) -> None:
        """`stage` tells this fit from others in its progress."""
        self._team, self._options, self._stage = task.tensor.team, task.options, stage
        self._history: list[Figures] = []
        self._solving = self._talking = 0.0
        self._stop_reason = "max_iters"
        self._solver = task.options.method.solver(task)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `outcome` may be called."""
        iterations = self._solver.iterations()
        while len(self._history) < self._options.max_iters:
            began, talked = time.perf_counter() - Kernel.seconds_compiling, self._team.seconds_talking
            try:
                entry = next(iterations)
            except StopIteration:
                self._stop_reason = "converged"
                return
            seconds = max(time.perf_counter() - Kernel.seconds_compiling - began, 0)  # another thread may compile too
            self._solving += seconds
            self._talking += self._team.seconds_talking - talked
            if entry is not None:
                self._history.append(entry | {"seconds": self._solving})
            yield Pause(seconds, entry is not None)
            if entry is not None:  # after the pause, so that an iteration that is shown can be saved
                self._announce(len(self._history), self._history[-1])

    def outcome(self) -> Outcome:
        solver, model = self._solver, self._solver.model()
        progress = dict(solver.figures), list(self._history), self._stop_reason
        return Outcome(model, self._options, *progress, solver.resolved, solver.plan, self._talking)

    def _announce(self, number: int, entry: Figures) -> None:
        if (method := self._options.method).unit:
            stage, note = ", ".join([*self._stage, method.unit]), ", rolled back" if entry.get("rolled_back") else ""
            figures = self._options.figure, entry[self._options.figure], entry["seconds"]
            extra = {"transient": True, "done": number, "total": self._options.max_iters}
            log.info("%s %d: %s %.8g (%.2f s%s)", stage, number, *figures, note, extra=extra)
