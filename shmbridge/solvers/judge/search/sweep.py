"""The choice among ranks: the one that predicts best, and the highest whose components are reliable."""

import logging
import math
from collections.abc import Generator
from dataclasses import replace
from typing import cast

import numpy as np

from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.solvers.core.survey import check_contents
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.judge.diagnostics.account import Account, Accountant
from shmbridge.solvers.judge.diagnostics.spare_components import SpareSigns, spare_signs
from shmbridge.solvers.judge.report import RankScore, Sweep
from shmbridge.solvers.judge.search.fit import Outcome, Pause
from shmbridge.solvers.judge.search.starts import StartPool, merit
from shmbridge.tensor import Mask, Model
from shmbridge.tensor.losses import FREE
from shmbridge.tensor.missing import HALVES, HELD_OUT, TRAINING, Fold
from shmbridge.tensor.models.agreement import component_scores
from shmbridge.tensor.models.diagnostics import has_spare_component

log = logging.getLogger(__name__)

STANDARD_ERRORS = 2  # of its difference from the best score, within which a smaller rank predicts as well
RESOLUTION = 1e-6  # of a constant's deviance: what fits that are only scored can tell apart
ROUNDINGS = 100  # that a fit of exact data may leave in the held-out cells
LEAST_SLICES = 8  # of a mode, to show how much a score varies
RELIABLE_HALVES = 0.8  # the least match of any component


class RankSweep:
    """Every call is collective. Its `report` is complete only at the end."""

    def __init__(self, task: Task[Options], mask: Mask, starts: StartPool) -> None:
        """The task's tensor is already without the cells that the `mask` hides."""
        self._task, self._mask, self._starts, self._team = task, mask, starts, task.tensor.team
        self._scores: list[RankScore] = []
        self._winners: list[Striped] = []
        self.report = Sweep(ranks=self._scores, best=None, reliable=None, saved=None, still_improving=None)

    def choose(self) -> Generator[Pause, None, Striped]:
        """Returns the model of the chosen rank, as fitted without the held-out cells."""
        best = yield from self._predict()
        if not self._can_rotate():
            yield from self._compare_halves()
        reliable_ranks = [entry["rank"] for entry in self._scores if _is_reliable(entry)]
        reliable = max((rank for rank in reliable_ranks if rank <= best), default=None)
        saves_best, ranks = self._mask.only_listed or reliable is None, self._task.options.ranks
        self.report["best"], self.report["reliable"], self.report["still_improving"] = best, reliable, best == ranks[-1]
        self.report["saved"] = "best" if saves_best else "reliable"
        return self._winners[ranks.index(best if saves_best or not reliable else reliable)]

    def _predict(self) -> Generator[Pause, None, int]:
        """From the largest rank down, since a model with too many components is a good guess for one with fewer."""
        options, threads = self._task.options, self._task.engine.threads
        training, testing = self._fold(TRAINING), self._fold(HELD_OUT)
        check_contents(testing, options.loss, threads)
        accounts: list[Account] = []
        for rank in reversed(options.ranks):
            heir = self._winners[0].first(rank) if self._winners else None
            best = yield from self._starts.best(training, rank, heir, [f"rank {rank}"])
            self._winners.insert(0, model := cast(Striped, best.model))
            accounts.insert(0, account := Accountant(testing, model, options.loss, threads, options.seed).account())
            if not math.isfinite(score := account.fit if options.figure == "fit" else account.loss):
                raise InputError(f"the {options.loss.name} loss of the held-out cells is {score}; rescale the data")
            entry = RankScore(
                rank=rank,
                held_out=score,
                held_out_explained=account.explained,
                margin=None,
                training=best.figure,
                agreement=self._starts.agreement().get("agreement"),
                halves=None,
                **self._spare_signs(model),
            )
            self._scores.insert(0, entry)
            log.info("rank %d: held-out %s %.8g", rank, options.figure, score)
        top = min(accounts, key=lambda account: account.excess)
        margins = self._team.broadcast([_margin(account, top, testing) for account in accounts])
        for entry, margin in zip(self._scores, margins, strict=True):
            entry["margin"] = margin / top.of_constant
        return next(
            r for r, a, margin in zip(options.ranks, accounts, margins, strict=True) if a.excess - top.excess <= margin
        )

    def _can_rotate(self) -> bool:
        """Any rotation of a matrix's free factors fits as well, so halves could only agree by chance, or at rank 1."""
        options = self._task.options
        return len(self._task.tensor.shape) == 2 and options.loss.bounds == FREE and not options.plain().get("nonneg")

    def _compare_halves(self) -> Generator[Pause, None, None]:
        """A poor start can only make them differ, so more are tried until they agree."""
        try:
            halves = [self._fold(totals) for totals in HALVES]
        except NoRoomError:
            raise
        except InputError:  # one has no entry
            return
        for entry in self._scores if all(half.count_nonzeros() for half in halves) else ():
            tried: list[list[Outcome]] = [[] for _ in halves]
            for start in range(self._task.options.start_count):
                for number, (half, outcomes) in enumerate(zip(halves, tried, strict=True)):
                    stage = [f"rank {entry['rank']}", f"half {number + 1}"]
                    outcomes.append((yield from self._starts.one(half, entry["rank"], 2 * start + number, stage)))
                models = [cast(Striped, max(outcomes, key=merit).model) for outcomes in tried]
                entry["halves"] = match = _least_match(*models)
                if match >= RELIABLE_HALVES:
                    break
            log.info("rank %d: the halves match by %.2f", entry["rank"], entry["halves"])

    def _spare_signs(self, model: Striped) -> SpareSigns:
        """Judge the model against all cells. The signs say nothing under another loss, or of a matrix."""
        tensor, options = self._task.tensor, self._task.options
        if not options.loss.is_least_squares or len(tensor.shape) == 2:
            return SpareSigns(core_consistency=None, weakest=None)
        accountant = Accountant(tensor, model, options.loss, self._task.engine.threads)
        return spare_signs(model, accountant, accountant.account())

    def _fold(self, totals: range) -> DistributedTensor:
        return masked(self._task.tensor, replace(self._mask, fold=Fold(self._task.options.seed, totals)))


def _margin(account: Account, top: Account, tensor: DistributedTensor) -> float:
    """How far its excess may lie above the `top` one by chance. Slices count as independent trials.

    That they also differ in truth only widens the margin, so the mode that shows the least is the one to go by.
    """
    differences = [ours - theirs for ours, theirs in zip(account.by_slice, top.by_slice, strict=True)]
    means = tensor.team.sum(np.array([each.sum() for each in differences])) / tensor.shape
    squares = tensor.team.sum(
        np.array([((each - mean) ** 2).sum() for each, mean in zip(differences, means, strict=True)])
    )
    error = math.sqrt(squares[np.array(tensor.shape) >= min(LEAST_SLICES, max(tensor.shape))].min())
    return float(STANDARD_ERRORS * error + RESOLUTION * top.of_constant + ROUNDINGS * top.rounding)


def _least_match(a: Model, b: Model) -> float:
    """A component that has faded in both is no evidence of anything."""
    return float(component_scores(a, b).min()) if a.weights.all() and b.weights.all() else 0.0


def _is_reliable(entry: RankScore) -> bool:
    """A rank is judged by its own figures alone, so the answer does not depend on which others were tried."""
    halves_agree = (entry["halves"] or 0) >= RELIABLE_HALVES
    return halves_agree and not has_spare_component(entry["core_consistency"], entry["weakest"])
