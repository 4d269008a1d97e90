"""This module is the solver of the method newton: it finds a start, and goes on from that to a minimum."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.newton.descent import Descent
from shmbridge.solvers.methods.newton.method import NewtonOptions
from shmbridge.solvers.methods.newton.problem import Problem
from shmbridge.solvers.methods.newton.sampling import SampleOutgrownError
from shmbridge.solvers.methods.newton.starts import Starts
from shmbridge.solvers.methods.newton.workspace import NewtonWorkspace
from shmbridge.tensor import Matrix, Model


class Newton(Solver):
    """Newton fits CP under any loss to all cells, or to a sample of the zeros that grows, and so ends at a minimum."""

    def __init__(self, task: Task[NewtonOptions]) -> None:
        task.options.check_guess(task.has_guess)
        self._task = task
        self._problem = Problem(task)
        self._starts = Starts(task, self._problem)
        self._descent: Descent | None = None
        self.plan = [self._problem.cells.words + (", with a growing sample" if self._problem.samples_zeros else "")]

    def iterations(self) -> Iterator[Figures | None]:
        yield from self._starts.search()
        self._descent = self._descent_in(self._starts.best.work, self._starts.best.rows)
        while not self._descent.is_finished:
            self._descent, entry = self._stepped(self._descent)
            yield entry

    def objective(self) -> float | None:
        return self._descent.objective() if self._descent else None

    def undetermined(self) -> NDArray[np.bool_] | None:
        return self._descent.undetermined() if self._descent else None

    def model(self) -> Model:
        """Return the current model. During the search, take one step from the best start, to meet any constraints."""
        descent = self._descent
        if not descent:
            descent, _ = self._stepped(self._descent_in(self._new_workspace(), self._starts.best.rows))
        return descent.model()

    def _stepped(self, descent: Descent) -> tuple[Descent, Figures]:
        """Take a step, and return the descent that goes on and the entry for the history."""
        try:
            entry = descent.step()
        except SampleOutgrownError:
            self._problem.stop_sampling()
            self.plan = [self._problem.cells.words]
            descent = self._descent_in(self._new_workspace(), descent.rows)
            entry = descent.step()
        self.figures = descent.figures
        return descent, entry

    def _new_workspace(self) -> NewtonWorkspace:
        return NewtonWorkspace(self._problem, self._task.options.rank)

    def _descent_in(self, work: NewtonWorkspace, rows: Sequence[Matrix]) -> Descent:
        """Return the descent from these owned `rows`, and report the best start so far."""
        starts = self._starts
        entries: Figures = {"start": starts.name, "momentum": True}
        if any(combination_in(text).has_penalty for text in (work.options.constraints or {}).values()):
            entries["data_size"] = self._problem.size.as_data(1.0)  # for `transform` to give the same strengths
        self.report_entries = entries
        return Descent(work, rows, begins_weak=starts.name in ("wide", "random"))
