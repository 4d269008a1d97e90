"""Model selection: the best of several starts, at the rank that best predicts held-out cells."""

import copy
import logging
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.fit import Fit, Pause
from shmbridge.solvers.missing.holes import holes_in
from shmbridge.solvers.missing.visible import visible
from shmbridge.solvers.options import Options
from shmbridge.solvers.selection import held_out
from shmbridge.tensor.missing import Fold, Mask, all_missing
from shmbridge.tensor.models.agreement import component_scores
from shmbridge.tensor.models.cp import Model

log = logging.getLogger(__name__)

# A smaller rank wins if its score is this close to the best: as a fit, and as a share of the losses' range.
FIT_MARGIN, LOSS_MARGIN = 1e-3, 1e-5


class Selection:
    """Every call is collective. With one rank and one start, this is one fit."""

    def __init__(self, tensor: DistributedTensor, options: Options, init: Model | None, threads: Threads) -> None:
        self._began, self._solving = time.perf_counter(), 0.0
        self._whole, self._options, self._init, self._threads = tensor, options, init, threads
        missing = all_missing(options.missing, tensor.missing_cells)
        self._mask = Mask(holes_in(tensor, missing), missing.unlisted or options.needs_listed_cells)
        if tensor.is_dense and self._mask.only_listed:
            raise InputError(
                "a dense tensor lists every cell; for unknown ones, write NaN and use missing nan (--missing nan)"
            )
        self._tensor = visible(tensor, self._mask) if self._mask.has_unknowns else replace(tensor, uploaded={})
        self._fit: Fit | None = None  # the one that is running
        self._finished: list[Model] = []  # the starts at the current rank
        self._sweep: dict[str, Any] = {}

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `model` may be called."""
        options = self._options
        rank, heir = (yield from self._choose_rank()) if options.ranks else (options.rank, None)
        yield from self._starts(self._tensor, rank, heir)

    def model(self, stop_reason: str | None = None) -> Model:
        """The best so far."""
        running = [self._fit.model(stop_reason)] if self._fit else []
        best = self._best(running)
        solving = self._solving + sum(model.report["seconds"]["solve"] for model in running)
        model = copy.copy(best)
        model.report = best.report | {
            "nnz": self._whole.nnz,
            "stop_reason": stop_reason or best.stop_reason,
            "seconds": {"prepare": time.perf_counter() - self._began - solving, "solve": solving},
            "settings": best.report["settings"] | {"starts": self._options.start_count, "seed": self._options.seed},
        }
        model.report |= ({"sweep": self._sweep} if self._sweep else {}) | ({} if running else self._agreement(best))
        return model

    def _starts(self, tensor: DistributedTensor, rank: int, heir: Model | None) -> Iterator[Pause]:
        """The `heir` of an earlier stage is one more start. Not being independent, it has no say in the agreement."""
        options, count, self._finished = self._options, self._options.start_count, []
        for start, init in enumerate([self._init, *[None] * (count - 1), *[heir] * bool(heir)]):
            name = f"start {start + 1} of {count}" if start < count else "warm start"
            stage = [f"rank {rank}"] * bool(options.ranks) + [name] * (count > 1 or start > 0)
            self._fit = Fit(tensor, replace(options, rank=rank, seed=options.seed + start), init, self._threads, stage)
            yield from self._fit.pauses()
            self._finished.append(self._fit.model())
            self._fit, self._solving = None, self._solving + self._finished[-1].report["seconds"]["solve"]

    def _choose_rank(self) -> Generator[Pause, None, tuple[int, Model]]:
        """From the largest rank down, since a model with too many components is a good guess for one with fewer."""
        options, team = self._options, self._tensor.team
        entries: list[dict[str, Any]] = []
        winners: list[Model] = []
        self._sweep = {"ranks": entries, "best": None, "still_improving": None}
        sides = (replace(self._mask, fold=Fold(options.seed, is_held_out)) for is_held_out in (False, True))
        training, testing = (visible(self._tensor, mask) for mask in sides)
        for rank in reversed(options.ranks):
            yield from self._starts(training, rank, _truncated(winners[0], rank, team) if winners else None)
            winners.insert(0, best := self._best([]))
            score = held_out.score(testing, best, replace(options, rank=rank), self._threads)
            agreement = self._agreement(best).get("agreement")
            entries.insert(0, {"rank": rank, "held_out": score, "training": _figure(best), "agreement": agreement})
            log.info("rank %d: held-out %s %.8g", rank, "loss" if best.fit is None else "fit", score)
        merits = np.array([entry["held_out"] for entry in entries]) * (1 if options.method == "als" else -1)
        margin = FIT_MARGIN if options.method == "als" else LOSS_MARGIN * np.ptp(merits)
        best = winners[np.argmax(merits >= merits.max() - margin)]
        self._sweep = {"ranks": entries, "best": best.rank, "still_improving": best.rank == options.ranks[-1]}
        return best.rank, best

    def _best(self, running: list[Model]) -> Model:
        return max(self._finished + running, key=_merit)

    def _agreement(self, best: Model) -> dict[str, Any]:
        starts = self._finished[: self._options.start_count]
        return self._tensor.team.on_first(lambda: _agreement(best, starts)) if len(starts) > 1 else {}


def _truncated(model: Model, rank: int, team: Team) -> Model:
    return Model(model.weights[:rank], [factor[:, :rank] for factor in model.factors] if team.proc == 0 else None)


def _figure(model: Model) -> float:
    return float(model.report["loss"] if model.fit is None else model.fit)


def _merit(model: Model) -> float:
    """Higher is better. With a ridge, what ALS minimises is the squared error and the penalty together."""
    if model.fit is None:
        return -_figure(model)
    return -((1 - model.fit) ** 2) - float(model.report.get("penalty", 0))


def _agreement(best: Model, models: list[Model]) -> dict[str, Any]:
    """How closely the other starts found `best` again: each as a whole, and each of its components on average."""
    scores = np.array([np.ones(best.rank) if model is best else component_scores(best, model) for model in models])
    figure, others = "loss" if best.fit is None else "fit", scores[[model is not best for model in models]]
    starts = [
        {name: model.report[name] for name in ("seed", figure, "iterations", "stop_reason")}
        | {"match": float(row.mean())}
        for model, row in zip(models, scores, strict=True)
    ]
    return {"starts": starts, "agreement": float(others.mean()), "component_agreement": others.mean(axis=0).tolist()}
