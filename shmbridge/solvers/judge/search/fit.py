"""One fit of any method: its iterations, and their history."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.solvers.core.task.method import Figures, Task, objective_in, solver_for
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.methods.recipes.symmetry import untangled
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)

WORSE = 1e-3  # of the first iteration's objective: a smaller rise is within what a fit settles to
ROUNDINGS = 100  # in the factors' type, that an objective near zero may be off by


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
    ran: Mapping[str, Any]
    seconds_talking: float

    @property
    def figure(self) -> float:
        return float(self.figures[self.options.figure])


class Fit:
    """Every call is collective."""

    def __init__(self, task: Task[Options], stage: Sequence[str] = (), earlier: Outcome | None = None) -> None:
        """`stage` tells this fit from others in its progress. It goes on with the history of an `earlier` one."""
        self._team, self._options, self._stage = task.tensor.team, task.options, stage
        self._history: list[Figures] = list(earlier.history) if earlier else []
        self._solving: float = earlier.history[-1]["seconds"] if earlier else 0.0
        self._talking = earlier.seconds_talking if earlier else 0.0
        self._start = earlier.ran["start"] if earlier else "given" if task.has_guess else "random"
        self._stop_reason = "max_iters"
        if task.cp_guess and not earlier and task.options.max_iters:
            task = replace(task, guess=untangled(task.cp_guess, task.options.seed, task.options.fixed_modes))
        self._task = task
        self._first_objective: float | None = None
        self._solver = solver_for(task)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `outcome` may be called."""
        before = len(self._history)
        yield from self._iterate(self._options.max_iters)
        if not (self._options.stops_when_settled and self._team.broadcast(self._has_diverged())):
            return
        best = self._team.broadcast(int(np.argmin([objective_in(entry) for entry in self._history[before:]])))
        # A fit takes the same steps every time, so it need not keep a copy of the factors for this rare case.
        del self._history[before:]
        self._solver = solver_for(self._task)
        yield from self._iterate(before + best + 1)
        self._stop_reason = "diverged"

    def _has_diverged(self) -> bool:
        """Return whether the last iteration is worse than the first."""
        first = self._first_objective
        last = None if first is None else self._solver.objective()
        if first is None or last is None:
            return False
        return last > first + WORSE * abs(first) + ROUNDINGS * float(np.finfo(self._options.dtype).eps)

    def _iterate(self, limit: int) -> Iterator[Pause]:
        """Go on until the history has `limit` entries, or the solver ends."""
        first = len(self._history) + 1
        iterations, was_starting = self._solver.iterations(), False
        self._stop_reason = "max_iters"
        while len(self._history) < limit:
            began, talked = time.perf_counter() - Kernel.seconds_compiling, self._team.seconds_talking
            try:
                entry = next(iterations)
            except StopIteration:
                self._stop_reason = "converged"
                return
            seconds = max(time.perf_counter() - Kernel.seconds_compiling - began, 0)  # another thread may compile too
            self._solving += seconds
            self._talking += self._team.seconds_talking - talked
            if entry:
                self._history.append(entry | {"seconds": self._solving})
                if len(self._history) == first:
                    self._first_objective = self._solver.objective()
            yield Pause(seconds, entry is not None)
            if entry:  # after the pause, so that an iteration that is shown can be saved
                self._announce(len(self._history), self._history[-1])
            elif entry is not None and not was_starting:
                log.info("%s", ", ".join([*self._stage, "looking for a start"]), extra={"transient": True})
            was_starting = entry == {}

    def outcome(self) -> Outcome:
        solver, model = self._solver, self._solver.model()
        progress = dict(solver.figures), list(self._history), self._stop_reason
        ran = {"start": self._start, **solver.ran}
        return Outcome(model, self._options, *progress, solver.resolved, solver.plan, ran, self._talking)

    def _announce(self, number: int, entry: Figures) -> None:
        if (method := self._options.method).unit:
            stage, note = ", ".join([*self._stage, method.unit]), ", rolled back" if entry.get("rolled_back") else ""
            figures = self._options.figure, entry[self._options.figure], entry["seconds"]
            total = None if self._options.stops_when_settled else self._options.max_iters
            extra = {"transient": True, "done": number, "total": total}
            log.info("%s %d: %s %.8g (%.2f s%s)", stage, number, *figures, note, extra=extra)
