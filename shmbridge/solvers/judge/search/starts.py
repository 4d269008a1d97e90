"""This module fits one rank from several starts, picks the best, and measures how well the others agree with it."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.options import CpOptions, Options
from shmbridge.solvers.core.task.solver import Task, objective_in
from shmbridge.solvers.judge.report import Agreement
from shmbridge.solvers.judge.search.fit import Outcome, Pause
from shmbridge.solvers.judge.search.runner import Runner, Start, fits_at_once
from shmbridge.solvers.methods.als.gauss_newton.steps import pays_for_gauss_newton
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.tensor import Fitted
from shmbridge.tensor.models.agreement import component_scores

# A trial that is scored ends sooner than other fits, since spare components drift for long and change no prediction.
TRIAL_TOL = 1e-3  # at least
TRIAL_PATIENCE = 16
COMPARED_TOL = 1e-4  # at least, for a trial whose components are compared with those of another
# Of a trial, with any warm start. With only one, a poor start at the right rank would make a larger rank look better.
TRIAL_STARTS = 2
AMPLE_CELLS = 10  # for each parameter of the highest rank

Fitting = Generator[Pause, None, Outcome]  # yields the pauses of some fits, and returns the outcome of the best


class StartPool:
    """A StartPool runs fits, and holds the outcomes of those at the current rank. Every call is collective.

    A fit to some of the task's cells is a trial. It serves only to judge a rank, so it takes no guess from the user.
    Any tensor but the task's own counts as such.
    """

    def __init__(self, task: Task[Options]) -> None:
        self._task = task
        self._runner = Runner()
        self._ahead: dict[int, list[Outcome]] = {}  # of the independent starts of trials, by rank
        self._finished: list[Outcome] = []  # the independent starts first, and then any warm start
        self._compared = 0  # how many of those count in the agreement
        self._earlier_agreement = Agreement()  # of starts whose outcomes are no longer held

    def fit_ahead(self, tensor: DistributedTensor, ranks: Sequence[int]) -> Generator[Pause, None, None]:
        """Run the independent trials of all these ascending `ranks` now, if they can run side by side.

        `best` then takes them up. Every rank but the highest is to get a warm start there.
        """
        by_rank = [self._independent(tensor, rank, rank < ranks[-1], [f"rank {rank}"]) for rank in reversed(ranks)]
        starts = list(chain.from_iterable(by_rank))
        if fits_at_once(starts) > 1:
            for outcome in (yield from self._runner.run(starts)):
                self._ahead.setdefault(outcome.options.rank, []).append(outcome)

    def best(self, tensor: DistributedTensor, rank: int, warm_start: Striped | None, stage: Sequence[str]) -> Fitting:
        """Fit from each start, and return the best outcome. The first start takes the user's guess, if that suits.

        A `warm_start`, which is a model from an earlier stage, is one more start. It counts in the agreement only
        in a trial, where it comes from another rank, and so is independent of the others.
        """
        starts = self._independent(tensor, rank, warm_start is not None, stage)
        count = len(starts)
        self._compared = count + 1 if self._is_trial(tensor) else count
        if warm_start is not None:
            starts.append(self._start(tensor, starts[0].task.options, count, [*stage, "warm start"], warm_start))
        self._finished = self._ahead.pop(rank, [])
        self._finished += yield from self._runner.run(starts[len(self._finished) :])
        return self.best_so_far()

    def one_of_each(
        self, halves: Sequence[DistributedTensor], rank: int, attempt: int
    ) -> Generator[Pause, None, list[Outcome]]:
        """Fit each of the `halves` once, well enough to compare their components. No two attempts share a seed."""
        options = _with_least_tol(replace(self._task.options, rank=rank), COMPARED_TOL)
        starts = [
            self._start(half, options, attempt * len(halves) + number, [f"rank {rank}", f"half {number + 1}"], None)
            for number, half in enumerate(halves)
        ]
        self._finished = []
        self._finished = yield from self._runner.run(starts)
        return self._finished

    def continued(self, tensor: DistributedTensor) -> Fitting:
        """Let the best fit go on alone, on a tensor that has changed a little, within the iterations that are left."""
        best = self.best_so_far()
        self._earlier_agreement = self.agreement()
        self._finished = []
        task = Task(tensor, best.options, self._task.engine, best.model)
        self._finished = yield from self._runner.run([Start(task, earlier=best)])
        return self.best_so_far()

    def best_so_far(self) -> Outcome:
        """Return the best outcome at the current rank, counting the fits that are running as they stand."""
        return max([*self._finished, *self._runner.outcomes_so_far()], key=merit)

    def agreement(self) -> Agreement:
        """Return how well the independent starts agree with the best. It is measured only when no fit is running."""
        independent = self._finished[: self._compared]
        if self._runner.is_busy or len(independent) < 2:
            return self._earlier_agreement
        return _agreement(self.best_so_far(), independent)

    def _independent(
        self, tensor: DistributedTensor, rank: int, has_warm_start: bool, stage: Sequence[str]
    ) -> list[Start]:
        """Return one rank's starts, apart from any warm one."""
        options = replace(self._task.options, rank=rank)
        count = options.start_count
        if self._is_trial(tensor):
            options = self._only_to_predict(options)
            count = options.starts or TRIAL_STARTS - has_warm_start
        starts = []
        for number in range(count):
            guess = self._guess_for(tensor, rank, rank_was_chosen=has_warm_start) if number == 0 else None
            words = [*stage, f"start {number + 1} of {count}"] if count > 1 or has_warm_start else stage
            starts.append(self._start(tensor, options, number, words, guess))
        return starts

    def _guess_for(self, tensor: DistributedTensor, rank: int, rank_was_chosen: bool) -> Fitted | None:
        """Return the user's guess, unless this is a trial, or a sweep has chosen another rank than the guess has."""
        task = self._task
        if self._is_trial(tensor):
            return None
        if rank_was_chosen and not (task.cp_guess and task.cp_guess.rank == rank):
            return None
        return task.guess

    def _is_trial(self, tensor: DistributedTensor) -> bool:
        return tensor is not self._task.tensor

    def _only_to_predict(self, options: Options) -> Options:
        """Return quicker options for a trial whose predictions matter, but not whether its components have settled."""
        assert isinstance(options, CpOptions)
        prior = options.prior if self._trials_need_prior() else "none"
        return _with_least_tol(replace(options, patience=TRIAL_PATIENCE, prior=prior), TRIAL_TOL)

    def _start(
        self, tensor: DistributedTensor, options: Options, number: int, stage: Sequence[str], guess: Fitted | None
    ) -> Start:
        """Return the start with this `number`, which is added to the seed."""
        return Start(Task(tensor, replace(options, seed=options.seed + number), self._task.engine, guess), stage)

    def _trials_need_prior(self) -> bool:
        """Say whether a fold may leave a model open. If not, trials are far quicker by Gauss-Newton, without a prior.

        The exact solves of ALS would let a component grow without bound in a held-out cell, and so do need it.
        """
        task = self._task
        tensor = task.tensor
        options = task.options
        if not isinstance(options, AlsOptions) or options.is_named or tensor.is_uneven or tensor.unstored_count:
            return True
        rank = max(options.ranks)
        has_ample_cells = tensor.cells >= AMPLE_CELLS * rank * sum(tensor.shape)
        return not (has_ample_cells and pays_for_gauss_newton(options, tensor, sum(tensor.shape), rank))


def _with_least_tol(options: Options, tol: float) -> Options:
    """Return the `options` with at least this tolerance, unless they ask for every iteration."""
    assert isinstance(options, CpOptions)
    return replace(options, tol=max(options.tol, tol)) if options.tol else options


def merit(outcome: Outcome) -> float:
    """Return what the fit has maximised, by which starts are compared.

    With a prior that is the evidence, since a closer fit to the data may only be overfitted.
    """
    if "evidence" in outcome.figures:
        return float(outcome.figures["evidence"])
    return -objective_in(outcome.figures)


def _agreement(best: Outcome, outcomes: list[Outcome]) -> Agreement:
    """Measure how closely the other starts found `best` again: each as a whole, and each component on average."""
    starts = []
    scores_of_others = []  # a row for each other start, with a score for each of the best one's components
    for outcome in outcomes:
        match = 1.0
        if outcome is not best:
            scores = component_scores(best.model, outcome.model)
            scores_of_others.append(scores)
            match = float(scores.mean())
        starts.append(
            {
                "seed": outcome.options.seed,
                outcome.options.figure: outcome.figure,
                "iterations": len(outcome.history),
                "stop_reason": outcome.stop_reason,
                "match": match,
            }
        )
    table = np.array(scores_of_others)
    return Agreement(starts=starts, agreement=float(table.mean()), component_agreement=table.mean(axis=0).tolist())
