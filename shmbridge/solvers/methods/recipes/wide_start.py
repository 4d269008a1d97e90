"""This module starts a fit from a wide model: one with spare components, which is fitted briefly and then narrowed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.recipes.recipe import Beginning, OptionsT, Recipe, RecipeSolver, StepT, as_filled
from shmbridge.tensor import Fitted, Matrix

FEWEST_SPARE = 4
MOST_SPARE = 32

Narrowing = Callable[[Workspace, Sequence[Matrix]], list[Matrix]]  # from a wide model's owned rows to the narrow ones


def wide_rank(rank: int) -> int:
    """Return the rank of the wide model, which has as many components again, within limits."""
    return rank + int(np.clip(rank, FEWEST_SPARE, MOST_SPARE))


class FromWideStart(Solver, Generic[OptionsT, StepT]):
    """FromWideStart runs a wide solver to its end, and then follows a recipe from its narrowed model."""

    def __init__(
        self, wide: RecipeSolver, narrowing: Narrowing, recipe: Recipe[OptionsT, StepT], task: Task[OptionsT]
    ) -> None:
        wide.work.factors.reserve(2 * wide.work.factors.float64_bytes)  # to narrow it, as a checkpoint does too
        self._solver = wide
        self._is_wide = True
        self._narrowing = narrowing
        self._recipe = recipe
        self._task = task

    @property
    def work(self) -> Workspace:
        return self._solver.work

    def iterations(self) -> Iterator[Figures | None]:
        for _ in self._solver.iterations():
            yield {}  # which marks a step in the search for a start
        self._leave_wide_model()
        for entry in self._solver.iterations():
            self.figures = self._solver.figures
            yield entry

    def objective(self) -> float | None:
        return self._solver.objective()

    def undetermined(self) -> NDArray[np.bool_] | None:
        return self._solver.undetermined()

    def model(self) -> Fitted:
        """Return the current model. During the wide start, narrow a copy and take one step from it."""
        if not self._is_wide:
            return self._solver.model()
        solver = self._solver_from(self._narrowed_rows())
        next(solver.iterations())
        self.figures = solver.figures
        return solver.model()

    def _leave_wide_model(self) -> None:
        rows = self._narrowed_rows()
        del self._solver  # so that its memory is free for the next
        self._solver = self._solver_from(rows)
        self._is_wide = False

    def _narrowed_rows(self) -> list[Matrix]:
        return self._narrowing(self.work, self._solver.step.rows())

    def _solver_from(self, rows: Sequence[Matrix]) -> RecipeSolver:
        """Return the solver of the asked rank that starts at these owned `rows`, and report its plan."""

        def start(_task: Task[OptionsT], work: Workspace) -> Beginning:
            work.set_rows(rows)
            return as_filled(work)

        solver = RecipeSolver(replace(self._recipe, start=start), self._task)
        self.plan = solver.plan
        self.report_entries = {**solver.report_entries, "start": "wide"}
        return solver
