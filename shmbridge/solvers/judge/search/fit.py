"""This module runs one fit of any method, and keeps the history of its iterations."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Figures, Task, objective_in, solver_for
from shmbridge.solvers.methods.recipes.symmetry import untangled
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)

# A fit has diverged if its objective ends above that of its first iteration by more than the sum of these two.
TOLERATED_RISE = 1e-3  # of that first objective: a smaller rise is within what a fit settles to
TOLERATED_ROUNDINGS = 100  # machine epsilons of the factors' type, by which an objective near zero may be off


class Pause(NamedTuple):
    """A Pause is a point in a fit at which its model may be read, and at which it may be stopped."""

    seconds: float  # of solving, since the pause before
    ends_iteration: bool


class Outcome(NamedTuple):
    """An Outcome is the state of one fit, finished or not."""

    model: Fitted  # without a report yet
    options: Options
    figures: Figures  # the solver's, of that model
    history: list[Figures]  # an entry for each iteration
    stop_reason: str
    resolved: Mapping[str, Any]  # the settings whose defaults depended on the data
    plan: Sequence[str]  # how the products were computed, in words
    report_entries: Mapping[str, Any]  # what the report says about the start and the steps that were used
    seconds_communicating: float

    @property
    def figure(self) -> float:
        """Return the fit or the loss, whichever the method reports."""
        return float(self.figures[self.options.figure])


class Fit:
    """A Fit drives one solver, at one rank and from one start. Every call is collective."""

    def __init__(
        self, task: Task[Options], stage: Sequence[str] = (), earlier: Outcome | None = None, *, is_quiet: bool = False
    ) -> None:
        """Make the task's solver. The words of `stage`, such as "rank 3", begin this fit's lines of progress.

        If this fit continues an `earlier` one, it takes over that one's history and times. One that `is_quiet`
        logs no progress.
        """
        options = task.options
        self._team = task.tensor.team
        self._options = options
        self._stage = stage
        self._is_quiet = is_quiet
        self._stop_reason = "max_iters"
        self._first_objective: float | None = None
        if earlier:
            self._history = list(earlier.history)
            self._seconds_solving: float = earlier.history[-1]["seconds"]
            self._seconds_communicating = earlier.seconds_communicating
            self._start = earlier.report_entries["start"]
        else:
            self._history = []
            self._seconds_solving = 0.0
            self._seconds_communicating = 0.0
            self._start = "given" if task.has_guess else "random"
            if task.cp_guess and options.max_iters:
                task = replace(task, guess=untangled(task.cp_guess, options.seed, options.fixed_modes))
        self._task = task
        self._solver = solver_for(task)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `outcome` may be called. A fit that diverges ends at its best iteration."""
        inherited = len(self._history)
        yield from self._iterate(self._options.max_iters)
        if not (self._options.stops_when_settled and self._team.broadcast(self._has_diverged())):
            return
        objectives = [objective_in(entry) for entry in self._history[inherited:]]
        best = self._team.broadcast(int(np.argmin(objectives)))
        # A fit takes the same steps every time. Running it again in this rare case spares a copy of the factors.
        del self._history[inherited:]
        self._solver = solver_for(self._task)
        yield from self._iterate(inherited + best + 1)
        self._stop_reason = "diverged"

    def outcome(self) -> Outcome:
        """Return the fit as it stands."""
        solver = self._solver
        model = solver.model()  # first, since making the model may add to the figures
        return Outcome(
            model=model,
            options=self._options,
            figures=dict(solver.figures),
            history=list(self._history),
            stop_reason=self._stop_reason,
            resolved=solver.resolved,
            plan=solver.plan,
            report_entries={"start": self._start, **solver.report_entries, **self._determined_in(model)},
            seconds_communicating=self._seconds_communicating,
        )

    def _determined_in(self, model: Fitted) -> Figures:
        """Return the report's entry that says which components the data determine, unless that is all of them."""
        undetermined = self._solver.undetermined()
        if undetermined is None or not isinstance(model, Striped):
            return {}
        determined = ~undetermined[model.origins] | (model.weights == 0)  # one that has faded is known to be absent
        return {} if determined.all() else {"component_determined": determined.tolist()}

    def _has_diverged(self) -> bool:
        """Return whether the last iteration is worse than the first."""
        first = self._first_objective
        if first is None:
            return False
        last = self._solver.objective()
        if last is None:
            return False
        rounding = TOLERATED_ROUNDINGS * float(np.finfo(self._options.dtype).eps)
        return last > first + TOLERATED_RISE * abs(first) + rounding

    def _iterate(self, limit: int) -> Iterator[Pause]:
        """Go on until the history has `limit` entries, or the solver ends.

        The solver yields the figures of an iteration, an empty entry while it looks for a start, or None at a pause
        inside an iteration.
        """
        first_iteration = len(self._history) + 1
        iterations = self._solver.iterations()
        was_starting = False
        self._stop_reason = "max_iters"
        while len(self._history) < limit:
            began = clock_without_compiling()
            communicated_before = self._team.seconds_communicating
            try:
                entry = next(iterations)
            except StopIteration:
                self._stop_reason = "converged"
                return
            seconds = max(clock_without_compiling() - began, 0)  # another thread's compiling is taken off too
            self._seconds_solving += seconds
            self._seconds_communicating += self._team.seconds_communicating - communicated_before
            if entry:
                self._history.append(entry | {"seconds": self._seconds_solving})
                if len(self._history) == first_iteration:
                    self._first_objective = self._solver.objective()
            yield Pause(seconds, ends_iteration=entry is not None)

            if self._is_quiet:
                continue
            is_starting = entry == {}
            if entry:  # after the pause, so that an iteration that is shown can be saved
                self.log_iteration()
            elif is_starting and not was_starting:
                log.info("%s", ", ".join([*self._stage, "looking for a start"]), extra={"transient": True})
            was_starting = is_starting

    def log_iteration(self) -> None:
        """Log the last entry of the history as progress, if there is one and the method iterates at all."""
        options = self._options
        unit = options.method.unit
        if not (unit and self._history):
            return
        number = len(self._history)
        entry = self._history[-1]
        label = ", ".join([*self._stage, unit])
        note = ", rolled back" if entry.get("rolled_back") else ""
        total = None if options.stops_when_settled else options.max_iters
        extra = {"transient": True, "done": number, "total": total}
        name = options.figure
        log.info("%s %d: %s %.8g (%.2f s%s)", label, number, name, entry[name], entry["seconds"], note, extra=extra)


def clock_without_compiling() -> float:
    """Return the seconds on a clock that stands still while kernels are compiled."""
    return time.perf_counter() - Kernel.seconds_compiling
