"""This module fits a Tucker form to a dense tensor with missing cells, by imputation.

A private copy of the tensor gets an imputed value in each missing cell. A step fits a model to that whole copy, and
imputes the model's values. This is the EM algorithm (Kiers 1997).

A model with many parameters would reproduce the first imputed values, and never change them. So the fit follows a path
from coarse models to fine ones. Each may lose some sum of squares, its *allowance*, which is lowered only once the
imputed values have settled.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shmbridge.solvers.core.missing.imputed import Imputed
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.options import LEAST_TOL, SETTLED_GAIN, TruncationOptions
from shmbridge.tensor import Fitted

# A step moves the imputed values by about p times what they lack, where p is the observed share of the cells.
SETTLED_MOVE = 0.03  # They have settled when their squared move is under this times p times the allowance.
LEAST_GAIN = 4e-3  # A fit with ranks ends when it gains under this times p (1 - p) times its squared error.

ALLOWANCE_RATIO = 0.25  # of each allowance to the one before, at most
MOST_STEPS = 300  # at one allowance, in case the ranks keep changing back and forth


class _Step(NamedTuple):
    """A _Step is one fit to the imputed tensor. Its sums of squares are shares of that of the observed cells."""

    model: Fitted  # on proc 0
    squared_error: float  # in the observed cells
    move: float  # from the imputed values to the model, in the missing cells
    figures: Figures  # of the model, as a fit of the observed cells
    plan: Sequence[str]


class Completion(Solver):
    """Completion drives a solver for complete tensors. Its `error` is over the observed cells alone."""

    def __init__(self, task: Task[TruncationOptions], complete_solver: Callable[[Task[Any]], Solver]) -> None:
        self._task = task
        self._options = task.options
        self._complete_solver = complete_solver
        self._imputed = Imputed(task.tensor, task.engine.threads)
        self._observed_share = task.tensor.observed_share
        self._current: _Step | None = None  # with the ranks or the error that were asked for
        self._note_start("coarse")

    def iterations(self) -> Iterator[Figures]:
        options = self._options
        step = yield from self._first_step()
        has_limit = "max_iters" in options.method.settings  # which ht lacks
        runs_every_iteration = options.tol == 0 and has_limit
        least_gain = max(SETTLED_GAIN, LEAST_GAIN * self._observed_share * (1 - self._observed_share))
        error_before = math.inf
        while True:
            self._take(step)
            yield {"fit": step.figures["fit"]}
            is_settled = error_before - step.squared_error <= least_gain * step.squared_error
            if options.error_bound or (is_settled and not runs_every_iteration):
                return
            error_before = step.squared_error
            step = self._step(options, step.model)

    def model(self) -> Fitted:
        """Return the current model.

        On the path, that is one step from the caller's guess. Without one, it is a fit as asked to the imputed tensor.
        """
        step = self._current or self._step(self._as_asked(), keeps_imputed=True)
        self._report(step)
        return step.model

    def _first_step(self) -> Generator[Figures, None, _Step]:
        """Return the first step as it was asked for, from the path's end or the caller's guess, by their errors.

        That guess cannot simply be trusted. It may come from early on a path, or through the bridge with a zero core.
        """
        guess = None if self._options.error_bound else self._task.guess
        if guess:
            self._imputed.move_to(guess)
            self._take(self._step(self._options, guess))
            self._note_start("given")
            self._imputed.begin_at_mean()
        yield from self._follow_path()
        step = self._step(self._as_asked())
        if self._current and self._current.squared_error <= step.squared_error:
            self._imputed.move_to(self._current.model)
            return self._current
        self._note_start("coarse")
        return step

    def _follow_path(self) -> Iterator[Figures]:
        """Lower the allowance until it is that of `tol`, or until the ranks that were asked for cannot meet it."""
        least = (self._options.error_bound or LEAST_TOL[self._options.dtype]) ** 2
        settled_move = SETTLED_MOVE * self._observed_share
        # The imputed values' squared error is about 1 - p of the allowance. If so few cells are missing that this would
        # count as settled under a far lower allowance, that is the next.
        ratio = min(ALLOWANCE_RATIO, (1 - self._observed_share) / settled_move)
        allowance = max(self._imputed.variation, least)
        while True:
            for _ in range(MOST_STEPS):
                step = self._step(self._within(allowance))
                yield {}
                if step.move <= settled_move * allowance + self._imputed.rounding:
                    break
            if allowance == least or step.squared_error > allowance:
                return
            allowance = max(ratio * allowance, least)

    def _note_start(self, start: str) -> None:
        self.report_entries = {"start": start, "observed": self._task.tensor.cells}

    def _take(self, step: _Step) -> None:
        self._current = step
        self._report(step)

    def _report(self, step: _Step) -> None:
        self.figures = step.figures
        self.plan = step.plan

    def _as_asked(self) -> TruncationOptions:
        """Return the options for the ranks that were asked for, or for the error in the observed cells."""
        tol = self._options.error_bound
        return self._within(tol**2) if tol else self._options

    def _within(self, allowance: float) -> TruncationOptions:
        """Return the options for the smallest model that keeps to the `allowance`, within any ranks that were asked."""
        tol = math.sqrt(allowance / self._imputed.sum_of_squares)
        return replace(self._options, tol=tol, caps_ranks=not self._options.error_bound)

    def _step(self, options: TruncationOptions, guess: Fitted | None = None, keeps_imputed: bool = False) -> _Step:
        """Fit the imputed tensor once, from the factors of a `guess` if the solver takes one, and impute anew.

        What the model loses of the whole copy is its squared error in the observed cells plus the move.
        """
        imputed = self._imputed
        solver = self._complete_solver(Task(imputed.tensor, options, self._task.engine, guess))
        next(filter(None, solver.iterations()))  # one iteration, without its pauses
        model = solver.model()
        lost = solver.figures["error"] ** 2 * imputed.sum_of_squares
        move = imputed.distance_to(model) if keeps_imputed else imputed.move_to(model)
        squared_error = imputed.tensor.team.broadcast(max(lost - move, 0.0))
        error = math.sqrt(squared_error)
        return _Step(model, squared_error, move, solver.figures | {"fit": 1 - error, "error": error}, solver.plan)
