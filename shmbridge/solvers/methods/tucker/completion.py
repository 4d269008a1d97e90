"""This module fits a Tucker form to a dense tensor with missing cells, by imputation.

A private copy of the tensor gets a guess in each missing cell. A step fits a model to that whole copy, and takes the
model's values as the next guesses. This is the EM algorithm (Kiers 1997).

A model with many parameters would reproduce the first guesses, and never change them. So the fit follows a path from
coarse models to fine ones. Each may lose some sum of squares, its *allowance*, which is lowered only once the guesses
have settled.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shmbridge.solvers.core.missing.imputed import Imputed
from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.options import LEAST_TOL, SETTLED_GAIN, TruncationOptions
from shmbridge.tensor import Fitted

# A step moves the guesses by about the observed share p of what they lack, so these two are multiplied by p.
SETTLED_MOVE = 0.03  # of the allowance: a squared move of the guesses at which they have settled
LEAST_GAIN = 4e-3  # of the squared error, times the missing share: a smaller gain ends a fit with ranks

FALL = 0.25  # the ratio of each allowance to the one before, at most
MOST_STEPS = 300  # at one allowance, in case the ranks keep changing back and forth


class _Step(NamedTuple):
    """A _Step is one fit to the imputed tensor. Its sums of squares are shares of that of the observed cells."""

    solver: Solver
    model: Fitted  # on proc 0
    error: float  # in the observed cells
    move: float  # from the guesses to the model, in the missing cells


class Completion(Solver):
    """Completion drives a solver for complete tensors. Its `error` is over the observed cells alone."""

    def __init__(self, task: Task[TruncationOptions], complete_solver: Callable[[Task[Any]], Solver]) -> None:
        self._task = task
        self._options = task.options
        self._complete_solver = complete_solver
        self._imputed = Imputed(task.tensor, task.engine.threads)
        self._observed_share = task.tensor.observed_share
        self._guess = None if task.options.tol else task.guess  # for the next step's factors, if the solver takes one
        self._latest: _Step | None = None  # with the ranks or the error that were asked for
        self.report_entries = {"start": "given" if self._guess else "coarse", "observed": task.tensor.cells}

    def iterations(self) -> Iterator[Figures]:
        options = self._options
        if self._guess:
            self._imputed.move_to(self._guess)
        else:
            yield from self._follow_path()
        least_gain = max(SETTLED_GAIN, LEAST_GAIN * self._observed_share * (1 - self._observed_share))
        error_before = math.inf
        while True:
            self._latest = step = self._step_as_asked(keeps_guesses=False)
            yield {"fit": self.figures["fit"]}
            is_settled = error_before - step.error <= least_gain * step.error
            if options.tol or (is_settled and options.tol is None):
                return
            error_before = step.error
            self._guess = step.model

    def model(self) -> Fitted:
        """Return the current model. On the path, fit one as it was asked for to the present guesses."""
        return (self._latest or self._step_as_asked(keeps_guesses=True)).model

    def _follow_path(self) -> Iterator[Figures]:
        """Lower the allowance until it is that of `tol`, or until the ranks that were asked for cannot meet it."""
        options = self._options
        least = (options.tol or LEAST_TOL[options.dtype]) ** 2
        settled_move = SETTLED_MOVE * self._observed_share
        # The guesses' errors are about the missing share of an allowance. Where that is tiny, the next can be too.
        fall = min(FALL, (1 - self._observed_share) / settled_move)
        allowance = max(self._imputed.variation, least)
        while True:
            for _ in range(min(MOST_STEPS, options.max_iters)):
                step = self._step(self._within(allowance), None, keeps_guesses=False)
                yield {}
                if step.move <= settled_move * allowance:
                    break
            if allowance == least or step.error > allowance:
                return
            allowance = max(fall * allowance, least)

    def _step_as_asked(self, keeps_guesses: bool) -> _Step:
        """Take a step with the ranks or the error that were asked for, and set the figures from it."""
        options = self._within(self._options.tol**2) if self._options.tol else self._options
        step = self._step(options, self._guess, keeps_guesses)
        error = math.sqrt(step.error)
        self.figures = step.solver.figures | {"fit": 1 - error, "error": error}
        self.plan = step.solver.plan
        return step

    def _within(self, allowance: float) -> TruncationOptions:
        """Return the options for the smallest model that keeps to the `allowance`, within any ranks that were asked."""
        tol = math.sqrt(allowance / self._imputed.sum_of_squares)
        return replace(self._options, tol=tol, caps_ranks=not self._options.tol)

    def _step(self, options: TruncationOptions, guess: Fitted | None, keeps_guesses: bool) -> _Step:
        imputed = self._imputed
        solver = self._complete_solver(Task(imputed.tensor, options, self._task.engine, guess))
        next(filter(None, solver.iterations()))
        model = solver.model()
        lost = solver.figures["error"] ** 2 * imputed.sum_of_squares
        move = imputed.distance_to(model) if keeps_guesses else imputed.move_to(model)
        return _Step(solver, model, imputed.tensor.team.broadcast(max(lost - move, 0.0)), move)
