"""The search for a model: the best of several starts, at the rank that best predicts held-out cells."""

import copy
import logging
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.fit import Fit, Outcome, Pause
from shmbridge.solvers.method import Task
from shmbridge.solvers.missing.marked import marked_in
from shmbridge.solvers.missing.masked import masked
from shmbridge.solvers.options import CpOptions, Options
from shmbridge.solvers.report import REPORT_VERSION, Agreement, RankScore, Report, Sweep
from shmbridge.solvers.selection import held_out
from shmbridge.tensor import Fitted, Mask, Model
from shmbridge.tensor.missing import Fold, all_missing
from shmbridge.tensor.models.agreement import component_scores
from shmbridge.tensor.models.cancelling import cancelling

log = logging.getLogger(__name__)

# A smaller rank wins if its score is this close to the best: as a fit, and as a share of the losses' range.
FIT_MARGIN, LOSS_MARGIN = 1e-3, 1e-5
TRIAL_TOL = 1e-3  # for fits that are only scored: spare components drift for long, and change no prediction


class Search:
    """Every call is collective. With one rank and one start, this is one fit."""

    def __init__(self, task: Task[Options], seconds: Mapping[str, float]) -> None:
        """`seconds` are those spent before, by phase."""
        self._earlier, self._began, self._solving = seconds, time.perf_counter(), 0.0
        self._task, self._options, self._team, tensor = task, task.options, task.tensor.team, task.tensor
        missing = all_missing(task.options.missing, tensor.missing_cells)
        self._mask = Mask(marked_in(tensor, missing), missing.unlisted or task.options.loss.needs_listed_cells)
        if tensor.is_dense and self._mask.only_listed:
            raise InputError(
                "a dense tensor lists every cell; for unknown ones, write NaN and use missing nan (--missing nan)"
            )
        self._tensor = masked(tensor, self._mask) if self._mask.has_missing else tensor
        self._fit: Fit | None = None  # the one that is running
        self._finished: list[Outcome] = []  # the starts at the current rank
        self._sweep: Sweep | None = None

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `model` may be called."""
        rank, heir = (yield from self._choose_rank()) if self._options.ranks else (self._options.rank, None)
        yield from self._starts(self._tensor, rank, heir)

    def model(self, stop_reason: str | None = None) -> Fitted:
        """The best so far, with its report."""
        best = max([*self._finished, *([self._fit.outcome()] if self._fit else [])], key=_merit)
        model = copy.copy(best.model)
        agreement = Agreement() if self._fit else self._agreement(best)
        model.report = {**self._report(best, stop_reason or best.stop_reason), **best.ran, **best.figures, **agreement}
        if isinstance(model, Model) and (columns := self._team.on_first(lambda: cancelling(model))):
            model.report["cancelling"] = columns
        return model

    def _report(self, best: Outcome, stop_reason: str) -> Report:
        tensor, options, engine = self._task.tensor, self._options, self._task.engine
        resolved = {"threads": engine.threads.count, "starts": options.start_count, "seed": options.seed}
        preparing = time.perf_counter() - self._began - self._solving
        report = Report(
            shmbridge=REPORT_VERSION,
            kind="dense" if tensor.is_dense else "sparse",
            shape=list(tensor.shape),
            nnz=tensor.nnz,
            procs=self._team.size,
            device=engine.device.name,
            method=options.method.name,
            rank=best.options.plain_rank,
            seed=best.options.seed,
            iterations=len(best.history),
            stop_reason=stop_reason,
            plan=list(best.plan),
            history=best.history,
            seconds={**self._earlier, "prepare": preparing, "solve": self._solving},
            communication=best.seconds_talking,
            settings={**best.options.plain(), **best.resolved, **resolved},
        )
        if self._sweep:
            report["sweep"] = self._sweep
        return report

    def _starts(self, tensor: DistributedTensor, rank: int, heir: Model | None) -> Iterator[Pause]:
        """The `heir` of an earlier stage is one more start. Not being independent, it has no say in the agreement."""
        task, options, count, self._finished = self._task, self._options, self._options.start_count, []
        guesses = [(task.guess, task.has_guess), *[(None, False)] * (count - 1), *[(heir, True)] * bool(heir)]
        for start, (guess, has_guess) in enumerate(guesses):
            name = f"start {start + 1} of {count}" if start < count else "warm start"
            stage = [f"rank {rank}"] * bool(options.ranks) + [name] * (count > 1 or start > 0)
            own = replace(options, rank=rank, seed=options.seed + start)
            if tensor is not self._tensor and isinstance(own, CpOptions) and own.tol:
                own = replace(own, tol=max(own.tol, TRIAL_TOL))
            self._fit = Fit(Task(tensor, own, task.engine, None if self._team.proc else guess, has_guess), stage)
            for pause in self._fit.pauses():
                self._solving += pause.seconds
                yield pause
            self._finished.append(self._fit.outcome())
            self._fit = None

    def _choose_rank(self) -> Generator[Pause, None, tuple[int, Model]]:
        """From the largest rank down, since a model with too many components is a good guess for one with fewer."""
        options, figure = self._options, self._options.figure
        scores: list[RankScore] = []
        winners: list[Model] = []
        self._sweep = Sweep(ranks=scores, best=None, still_improving=None)
        sides = (replace(self._mask, fold=Fold(options.seed, is_held_out)) for is_held_out in (False, True))
        training, testing = (masked(self._tensor, mask) for mask in sides)
        for rank in reversed(options.ranks):
            yield from self._starts(training, rank, self._truncated(winners[0], rank) if winners else None)
            best = max(self._finished, key=_merit)
            winners.insert(0, cast(Model, best.model))
            score = held_out.score(testing, winners[0], options, self._task.engine.threads)
            agreement = self._agreement(best).get("agreement")
            scores.insert(0, RankScore(rank=rank, held_out=score, training=best.figure, agreement=agreement))
            log.info("rank %d: held-out %s %.8g", rank, figure, score)
        merits = np.array([entry["held_out"] for entry in scores]) * (1 if figure == "fit" else -1)
        margin = FIT_MARGIN if figure == "fit" else LOSS_MARGIN * np.ptp(merits)
        winner = winners[np.argmax(merits >= merits.max() - margin)]
        self._sweep = Sweep(ranks=scores, best=winner.rank, still_improving=winner.rank == options.ranks[-1])
        return winner.rank, winner

    def _truncated(self, model: Model, rank: int) -> Model:
        return Model(model.weights[:rank], None if self._team.proc else [factor[:, :rank] for factor in model.factors])

    def _agreement(self, best: Outcome) -> Agreement:
        starts = self._finished[: self._options.start_count]
        return self._team.on_first(lambda: _agreement(best, starts)) if len(starts) > 1 else Agreement()


def _merit(outcome: Outcome) -> float:
    """Higher is better. With a ridge, least squares minimises the squared error and the penalty together."""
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
