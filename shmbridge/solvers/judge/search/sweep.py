"""This module chooses among ranks: it finds the one that predicts best, and the highest whose components are reliable.

Prediction is scored on held-out cells. Components are reliable if two halves of the cells give the same ones, and if
the model shows no sign of a spare component. docs/diagnostics.md gives the rules for users.
"""

import logging
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.missing.masked import masked
from shmbridge.solvers.core.survey import check_contents
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Task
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

# A smaller rank predicts as well as the best one if its deviance is higher by no more than the sum of these three.
STANDARD_ERRORS = 2  # of the difference between the two
TRIAL_RESOLUTION = 1e-6  # of a constant model's deviance: trials stop too early to tell less apart
ROUNDING_ERRORS = 100  # which a fit of exact data may leave in the held-out cells

LEAST_SLICES = 8  # that a mode must have, to show how much a score varies
RELIABLE_MATCH = 0.8  # which every component must reach between the models of the two halves


class RankSweep:
    """A RankSweep tries each of the task's ranks. Its `report` is complete only at the end.

    Every call is collective.
    """

    def __init__(self, task: Task[Options], mask: Mask, starts: StartPool) -> None:
        """Prepare the sweep. The task's tensor must already be without the cells that the `mask` hides."""
        self._task = task
        self._mask = mask
        self._starts = starts
        self._team = task.tensor.team
        # Both lists are in the order of the ranks, and grow at the front.
        self._scores: list[RankScore] = []
        self._models: list[Striped] = []  # each rank's best, as fitted to the training cells
        self.report = Sweep(ranks=self._scores, best=None, reliable=None, saved=None, still_improving=None)

    def choose(self) -> Generator[Pause, None, Striped]:
        """Run the sweep, and return the model of the chosen rank, as fitted without the held-out cells."""
        best = yield from self._best_predicting_rank()
        reliable = yield from self._highest_reliable_rank(best)

        ranks = self._task.options.ranks
        self.report["best"] = best
        self.report["reliable"] = reliable
        self.report["still_improving"] = best == ranks[-1]
        if reliable is None or self._mask.only_listed:  # if unlisted cells are missing, the aim is to predict them
            self.report["saved"] = "best"
            return self._models[ranks.index(best)]
        self.report["saved"] = "reliable"
        return self._models[ranks.index(reliable)]

    def _best_predicting_rank(self) -> Generator[Pause, None, int]:
        """Fit and score each rank. Return the smallest whose held-out deviance is within its margin of the least.

        The ranks go from the largest down, since a model with too many components is a good start for one with fewer.
        """
        options = self._task.options
        threads = self._task.engine.threads
        training = self._fold(TRAINING)
        held_out = self._fold(HELD_OUT)
        check_contents(held_out, options.loss, threads)  # no solver ever sees these cells
        accounts: list[Account] = []
        accountant: Accountant | None = None
        yield from self._starts.fit_ahead(training, options.ranks)
        for rank in reversed(options.ranks):
            warm_start = self._models[0].first(rank) if self._models else None
            outcome = yield from self._starts.best(training, rank, warm_start, [f"rank {rank}"])
            model = cast(Striped, outcome.model)
            accountant = Accountant(held_out, model, options.loss, threads, options.seed, like=accountant)
            account = accountant.account()
            score = self._score_of(outcome, account)
            self._models.insert(0, model)
            self._scores.insert(0, score)
            accounts.insert(0, account)
            log.info("rank %d: held-out %s %.8g", rank, options.figure, score["held_out"])

        best = min(accounts, key=lambda account: account.excess)
        margins = self._team.broadcast([_margin(account, best, held_out) for account in accounts])
        good_ranks = []
        for score, account, margin in zip(self._scores, accounts, margins, strict=True):
            score["margin"] = margin / best.of_constant
            if account.excess - best.excess <= margin:
                good_ranks.append(score["rank"])
        return good_ranks[0]

    def _score_of(self, outcome: Outcome, account: Account) -> RankScore:
        """Return the figures of one rank that its best `outcome` and the `account` of the held-out cells give."""
        options = self._task.options
        figure = account.fit if options.figure == "fit" else account.loss
        if not math.isfinite(figure):
            raise InputError(f"the {options.loss.name} loss of the held-out cells is {figure}; rescale the data")
        return RankScore(
            rank=outcome.options.rank,
            held_out=figure,
            held_out_explained=account.explained,
            margin=None,
            training=outcome.figure,
            agreement=self._starts.agreement().get("agreement"),
            halves=None,
            **self._spare_signs(cast(Striped, outcome.model)),
        )

    def _can_rotate(self) -> bool:
        """Return whether the tensor is a matrix with unconstrained factors.

        Any rotation of those fits as well, so two halves could agree only by chance, or at rank 1.
        """
        options = self._task.options
        is_matrix = len(self._task.tensor.shape) == 2
        return is_matrix and options.loss.bounds == FREE and not options.plain().get("nonneg")

    def _highest_reliable_rank(self, best: int) -> Generator[Pause, None, int | None]:
        """Go down from the `best` rank, to the first that has no spare component and whose two halves match."""
        candidates = [score for score in reversed(self._scores) if score["rank"] <= best and not _has_spare(score)]
        if not candidates or self._can_rotate() or not (halves := self._halves()):
            return None
        for score in candidates:
            match, model = yield from self._match_of_halves(halves, score["rank"])
            score["halves"] = match
            log.info("rank %d: the halves match by %.2f", score["rank"], match)
            if match < RELIABLE_MATCH:
                continue
            # The scored fit may have ended while two components still shared one pattern, so that neither looked spare.
            signs = self._spare_signs(model)
            score["core_consistency"] = signs["core_consistency"]
            score["weakest"] = signs["weakest"]
            if not _has_spare(score):
                return score["rank"]
        return None

    def _halves(self) -> list[DistributedTensor]:
        """Return the two halves of the cells, or neither if one has nothing to fit."""
        try:
            halves = [self._fold(totals) for totals in HALVES]
        except NoRoomError:  # this is an InputError too, but not the one that is meant below
            raise
        except InputError:  # one half has no entry
            return []
        return halves if all(half.count_nonzeros() for half in halves) else []

    def _match_of_halves(
        self, halves: Sequence[DistributedTensor], rank: int
    ) -> Generator[Pause, None, tuple[float, Striped]]:
        """Return how well the best models of the two halves match at this `rank`, and the first of those models.

        A poor start can only make them differ, so more starts are tried until they agree.
        """
        outcomes_by_half: list[list[Outcome]] = [[] for _ in halves]
        for attempt in range(self._task.options.start_count):
            new = yield from self._starts.one_of_each(halves, rank, attempt)
            for outcomes, outcome in zip(outcomes_by_half, new, strict=True):
                outcomes.append(outcome)
            first, second = (cast(Striped, max(outcomes, key=merit).model) for outcomes in outcomes_by_half)
            match = _least_match(first, second)
            if match >= RELIABLE_MATCH:
                break
        return match, first

    def _spare_signs(self, model: Striped) -> SpareSigns:
        """Return the signs of a spare component, measured on all cells.

        They say nothing of a matrix, or under a loss other than least squares.
        """
        tensor = self._task.tensor
        options = self._task.options
        if not options.loss.is_least_squares or len(tensor.shape) == 2:
            return SpareSigns(core_consistency=None, weakest=None)
        accountant = Accountant(tensor, model, options.loss, self._task.engine.threads)
        return spare_signs(model, accountant, accountant.account())

    def _fold(self, totals: range) -> DistributedTensor:
        """Return the tensor with only the cells of one fold, such as `TRAINING`."""
        return masked(self._task.tensor, replace(self._mask, fold=Fold(self._task.options.seed, totals)))


def _margin(account: Account, best: Account, tensor: DistributedTensor) -> float:
    """Return how far one model's held-out deviance may lie above that of the `best` by chance. Collective.

    The slices of a mode count as independent trials. If d_i is the difference of the two deviances in slice i, the
    standard error of the total difference is √Σ (d_i - mean d)². Slices that differ in truth only widen that. So the
    mode with the least standard error is used, of those that have enough slices.
    """
    team = tensor.team
    differences = [ours - theirs for ours, theirs in zip(account.by_slice, best.by_slice, strict=True)]  # by mode
    means = team.sum(np.array([of_mode.sum() for of_mode in differences])) / tensor.shape
    own_squares = [((of_mode - mean) ** 2).sum() for of_mode, mean in zip(differences, means, strict=True)]
    squares = team.sum(np.array(own_squares))
    has_enough_slices = np.array(tensor.shape) >= min(LEAST_SLICES, max(tensor.shape))
    standard_error = math.sqrt(squares[has_enough_slices].min())
    by_chance = STANDARD_ERRORS * standard_error
    return float(by_chance + TRIAL_RESOLUTION * best.of_constant + ROUNDING_ERRORS * best.rounding)


def _least_match(a: Model, b: Model) -> float:
    """Return the score of the worst-matched component, or 0 if a component has vanished from either model.

    Two vanished components would match, which is no evidence of anything.
    """
    return float(component_scores(a, b).min()) if a.weights.all() and b.weights.all() else 0.0


def _has_spare(score: RankScore) -> bool:
    return has_spare_component(score["core_consistency"], score["weakest"])
