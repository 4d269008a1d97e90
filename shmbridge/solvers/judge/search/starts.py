"""Fits of one rank from several starts: the best of them, and how well the others agree with it."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import CpOptions, Options
from shmbridge.solvers.judge.report import Agreement
from shmbridge.solvers.judge.search.fit import Fit, Outcome, Pause
from shmbridge.tensor import Fitted
from shmbridge.tensor.models.agreement import component_scores

TRIAL_TOL = 1e-3  # for fits that are only scored: spare components drift for long, and change no prediction

Fitting = Generator[Pause, None, Outcome]


class StartPool:
    """Every call is collective. A fit to any tensor but the task's is a trial."""

    def __init__(self, task: Task[Options]) -> None:
        self._task = task
        self._fit: Fit | None = None  # the one that is running
        self._finished: list[Outcome] = []  # before it, at the same rank
        self._agreement = Agreement()  # of starts that are no longer held

    def best(self, tensor: DistributedTensor, rank: int, heir: Striped | None, stage: Sequence[str]) -> Fitting:
        """The `heir` of an earlier stage is one more start. Not being independent, it has no say in the agreement."""
        task, count, self._finished = self._task, self._task.options.start_count, []
        has_rank = not heir or (task.cp_guess and rank == task.cp_guess.rank)
        is_for_guess = tensor is task.tensor and has_rank  # never a trial
        guesses = [task.guess if is_for_guess else None, *[None] * (count - 1), *[heir] * bool(heir)]
        for start, guess in enumerate(guesses):
            name = [f"start {start + 1} of {count}" if start < count else "warm start"] * (len(guesses) > 1)
            yield from self._run(tensor, rank, start, [*stage, *name], guess)
        return self.best_so_far()

    def one(self, tensor: DistributedTensor, rank: int, start: int, stage: Sequence[str]) -> Fitting:
        self._finished = []
        yield from self._run(tensor, rank, start, stage, None)
        return self.best_so_far()

    def continued(self, tensor: DistributedTensor) -> Fitting:
        """The best so far goes on alone, on a tensor that has changed a little, within the iterations that are left."""
        best, self._agreement, self._finished = self.best_so_far(), self.agreement(), []
        self._fit = Fit(Task(tensor, best.options, self._task.engine, cast(Striped, best.model)), [], best)
        yield from self._fit.pauses()
        self._finished, self._fit = [self._fit.outcome()], None
        return self._finished[0]

    def best_so_far(self) -> Outcome:
        return max([*self._finished, *([self._fit.outcome()] if self._fit else [])], key=merit)

    def agreement(self) -> Agreement:
        starts = [] if self._fit else self._finished[: self._task.options.start_count]
        return _agreement(self.best_so_far(), starts) if len(starts) > 1 else self._agreement

    def _run(
        self, tensor: DistributedTensor, rank: int, start: int, stage: Sequence[str], guess: Fitted | None
    ) -> Generator[Pause, None, None]:
        options = replace(self._task.options, rank=rank, seed=self._task.options.seed + start)
        if tensor is not self._task.tensor and isinstance(options, CpOptions) and options.tol:
            options = replace(options, tol=max(options.tol, TRIAL_TOL))
        self._fit = Fit(Task(tensor, options, self._task.engine, guess), stage)
        yield from self._fit.pauses()
        self._finished.append(self._fit.outcome())
        self._fit = None


def merit(outcome: Outcome) -> float:
    """Higher is better: what the fit has maximised. With a prior, a closer fit to the data may only be overfitted."""
    if "evidence" in outcome.figures:
        return float(outcome.figures["evidence"])
    if outcome.options.figure == "loss":
        return -outcome.figure
    return -((1 - outcome.figure) ** 2) - float(outcome.figures.get("penalty", 0))


def _agreement(best: Outcome, outcomes: list[Outcome]) -> Agreement:
    """How closely the other starts found `best` again: each as a whole, and each of its components on average."""
    scores = [None if outcome is best else component_scores(best.model, outcome.model) for outcome in outcomes]
    others = np.array([row for row in scores if row is not None])
    starts = [
        {
            "seed": outcome.options.seed,
            outcome.options.figure: outcome.figure,
            "iterations": len(outcome.history),
            "stop_reason": outcome.stop_reason,
            "match": 1.0 if row is None else float(row.mean()),
        }
        for outcome, row in zip(outcomes, scores, strict=True)
    ]
    return Agreement(starts=starts, agreement=float(others.mean()), component_agreement=others.mean(axis=0).tolist())
