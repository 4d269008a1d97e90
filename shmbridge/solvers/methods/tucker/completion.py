"""This module fits a Tucker form to a dense tensor with missing cells, by imputation.

A private copy of the tensor gets a guess in each missing cell. A step fits a model to that whole copy, and takes the
model's values as the next guesses. This is the EM algorithm (Kiers 1997).

A model with many parameters would reproduce the first guesses, and never change them. So the fit follows a path from
coarse models to fine ones. Each may lose some sum of squares, its *allowance*, which is lowered only once the guesses
have settled.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shmbridge.solvers.core.missing.imputed import Imputed
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.options import LEAST_TOL, SETTLED_GAIN, TruncationOptions
from shmbridge.tensor import Fitted

# A step moves the guesses by about p times what they lack, where p is the observed share of the cells.
SETTLED_MOVE = 0.03  # The guesses have settled when their squared move is under this times p times the allowance.
LEAST_GAIN = 4e-3  # A fit with ranks ends when it gains under this times p (1 - p) times its squared error.

FALL = 0.25  # the ratio of each allowance to the one before, at most
MOST_STEPS = 300  # at one allowance, in case the ranks keep changing back and forth


class _Step(NamedTuple):
    """A _Step is one fit to the imputed tensor. Its sums of squares are shares of that of the observed cells."""

    model: Fitted  # on proc 0
    error: float  # in the observed cells
    move: float  # from the guesses to the model, in the missing cells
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
        self._best: _Step | None = None  # with the ranks or the error that were asked for
        self.report_entries = {"start": "coarse", "observed": task.tensor.cells}

    def iterations(self) -> Iterator[Figures]:
        options = self._options
        step = yield from self._first_step()
        runs_every_iteration = options.tol == 0 and "max_iters" in options.method.settings
        least_gain = max(SETTLED_GAIN, LEAST_GAIN * self._observed_share * (1 - self._observed_share))
        error_before = math.inf
        while True:
            self._take(step)
            yield {"fit": step.figures["fit"]}
            is_settled = error_before - step.error <= least_gain * step.error
            if options.error_bound or (is_settled and not runs_every_iteration):
                return
            error_before = step.error
            step = self._step(options, step.model)

    def model(self) -> Fitted:
        """Return the current model. On the path, fit one as it was asked for to the present guesses."""
        step = self._best or self._step(self._as_asked(), keeps_guesses=True)
        self._report(step)
        return step.model

    def _first_step(self) -> Generator[Figures, None, _Step]:
        """Return the first step as it was asked for, from the path's end or the caller's guess, by their errors.

        That guess cannot simply be trusted. It may come from early on a path, or through the bridge without its core.
        """
        guess = None if self._options.error_bound else self._task.guess
        if guess:
            self._imputed.move_to(guess)
            self._take(self._step(self._options, guess))
            self._imputed.begin_at_mean()
        yield from self._follow_path()
        step = self._step(self._as_asked())
        if self._best and self._best.error <= step.error:
            self._imputed.move_to(self._best.model)
            self.report_entries = {**self.report_entries, "start": "given"}
            return self._best
        return step

    def _follow_path(self) -> Iterator[Figures]:
        """Lower the allowance until it is that of `tol`, or until the ranks that were asked for cannot meet it."""
        least = (self._options.error_bound or LEAST_TOL[self._options.dtype]) ** 2
        settled_move = SETTLED_MOVE * self._observed_share
        # The guesses' errors are about the missing share of an allowance. Where that is tiny, the next can be too.
        fall = min(FALL, (1 - self._observed_share) / settled_move)
        allowance = max(self._imputed.variation, least)
        while True:
            for _ in range(MOST_STEPS):
                step = self._step(self._within(allowance))
                yield {}
                if step.move <= settled_move * allowance + self._imputed.rounding:
                    break
            if allowance == least or step.error > allowance:
                return
            allowance = max(fall * allowance, least)

    def _take(self, step: _Step) -> None:
        self._best = step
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

    def _step(self, options: TruncationOptions, guess: Fitted | None = None, keeps_guesses: bool = False) -> _Step:
        """Fit the imputed tensor once, from the factors of a `guess` if the solver takes one, and renew the guesses."""
        imputed = self._imputed
        solver = self._complete_solver(Task(imputed.tensor, options, self._task.engine, guess))
        next(filter(None, solver.iterations()))
        model = solver.model()
        lost = solver.figures["error"] ** 2 * imputed.sum_of_squares
        move = imputed.distance_to(model) if keeps_guesses else imputed.move_to(model)
        squared_error = imputed.tensor.team.broadcast(max(lost - move, 0.0))
        error = math.sqrt(squared_error)
        return _Step(model, squared_error, move, solver.figures | {"fit": 1 - error, "error": error}, solver.plan)
