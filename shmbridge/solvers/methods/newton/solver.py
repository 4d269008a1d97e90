"""This module is the solver of the method newton: it finds a start, and goes on from that to a minimum."""

from collections.abc import Iterator

from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.newton.descent import Descent
from shmbridge.solvers.methods.newton.method import NewtonOptions
from shmbridge.solvers.methods.newton.problem import Problem
from shmbridge.solvers.methods.newton.starts import Starts
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.tensor import Model


class Newton(Solver):
    """Newton fits CP under any loss to all cells, and so ends at a minimum."""

    def __init__(self, task: Task[NewtonOptions]) -> None:
        task.options.check_guess(task.has_guess)
        self._task = task
        self._problem = Problem(task)
        self._starts = Starts(task, self._problem)
        self._descent: Descent | None = None
        self.plan = [self._problem.cells.words]

    def iterations(self) -> Iterator[Figures | None]:
        yield from self._starts.search()
        self._descent = descent = self._descent_in(self._starts.best.work)
        while not descent.is_finished:
            entry = descent.step()
            self.figures = descent.figures
            yield entry

    def objective(self) -> float | None:
        return self._descent.objective() if self._descent else None

    def model(self) -> Model:
        """Return the current model. During the search, take one step from the best start, to meet any constraints."""
        descent = self._descent
        if not descent:
            descent = self._descent_in(NewtonWorkspace(self._problem, self._task.options.rank))
            descent.step()
            self.figures = descent.figures
        return descent.model()

    def _descent_in(self, work: NewtonWorkspace) -> Descent:
        """Return the descent from the best start so far, and report that start."""
        starts = self._starts
        entries: Figures = {"start": starts.name, "momentum": True}
        if any(combination_in(text).has_penalty for text in (work.options.constraints or {}).values()):
            entries["data_size"] = self._problem.size.as_data(1.0)  # for `transform` to give the same strengths
        self.report_entries = entries
        return Descent(work, starts.best.rows, begins_weak=starts.name in ("wide", "random"))
