"""The search for a model: the choice of its rank, the best of several starts, and its diagnostics."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shmbridge.errors import NoRoomError
from shmbridge.parallel.shares import balance_of
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.method import Figures, Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.judge.diagnostics.diagnosis import LastPass
from shmbridge.solvers.judge.diagnostics.worst_slices import worst_slices
from shmbridge.solvers.judge.report import REPORT_VERSION, Report
from shmbridge.solvers.judge.search.fit import Outcome, Pause
from shmbridge.solvers.judge.search.prepared import Prepared
from shmbridge.solvers.judge.search.starts import StartPool
from shmbridge.solvers.judge.search.sweep import RankSweep
from shmbridge.tensor import Fitted
from shmbridge.tensor.models.compressed import Compressed

MOST_SLICES = 1000  # of each mode, in a report
FREE_WORK, WORK_PER_PASS = 2**31, 8  # multiplications for the core: in any case, and for each that the fit made


class Search:
    """Every call is collective. With one rank and one start, this is one fit."""

    def __init__(self, task: Task[Options], seconds: Mapping[str, float]) -> None:
        """`seconds` are those spent before, by phase."""
        self._earlier, self._began, self._solving = seconds, time.perf_counter(), 0.0
        self._task, self._options, self._team = task, task.options, task.tensor.team
        self._prepared = prepared = Prepared(task)
        self._starts = StartPool(observed := replace(task, tensor=prepared.tensor, guess=prepared.guess))
        self._sweep = RankSweep(observed, prepared.mask, self._starts) if task.options.ranks else None
        self._measured: Figures = {}  # by the last pass
        self._balance = balance_of(task.tensor)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `model` may be called."""
        for pause in self._stages():
            self._solving += pause.seconds
            yield pause

    def _stages(self) -> Iterator[Pause]:
        heir = (yield from self._sweep.choose()) if self._sweep else None
        rank = heir.rank if heir else self._options.rank
        best = yield from self._starts.best(self._prepared.tensor, rank, heir, [f"rank {rank}"] * bool(heir))
        while best.stop_reason == "converged" and self._prepared.has_moved(best.model, best.history):
            best = yield from self._starts.continued(self._prepared.tensor)
        with suppress(NoRoomError):  # the model matters more
            self._measured = self._last_pass(best)

    def _last_pass(self, best: Outcome) -> Figures:
        """Return the figures that a pass over the data gives of the finished model. They overrule the solver's."""
        tensor, model, threads = self._prepared.tensor, best.model, self._task.engine.threads
        options = self._options
        if not isinstance(model, Striped):
            tol = options.error_bound
            return worst_slices(tensor, model, tol, threads) if tol and options.diagnostics else {}
        if not (options.diagnostics or model.variance_stripes):  # new data weigh the prior against the noise
            return {}
        last_pass = LastPass(tensor, model, options.loss, threads)
        figures = last_pass.figure(options.figure) | last_pass.noise(best.figures.get("parameters"))
        if options.diagnostics:
            passes = len(best.history) * len(tensor.shape) * tensor.nnz * model.rank
            figures |= last_pass.diagnostics(MOST_SLICES, max(FREE_WORK, WORK_PER_PASS * passes))
        return figures

    def model(self, stop_reason: str | None = None) -> Fitted:
        """The best so far, with its report."""
        best = self._starts.best_so_far()
        model = copy.copy(best.model)
        figures = {**best.figures, **self._measured, **self._starts.agreement()}
        model.report = {**self._report(best, stop_reason or best.stop_reason), **best.ran, **figures}
        _repeat_figure(model.report, self._options.figure, best.figure)
        if isinstance(model, Compressed):
            model.report |= self._sizes(model)
        return self._prepared.restored(model)

    def _sizes(self, model: Compressed) -> Figures:
        tensor, team = self._task.tensor, self._team
        data = sum(team.gather_all(sum(s.nbytes for s in tensor.shares) + sum(b.values.nbytes for b in tensor.blocks)))
        return team.on_first(
            lambda: {"compression": model.compression, "bytes": {"data": data, "model": 8 * model.numbers}}
        )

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
            balance=self._balance,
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
            report["sweep"] = self._sweep.report
        return report


def _repeat_figure(report: dict[str, Any], name: str, solvers: float) -> None:
    """Put the report's fit or loss where its last iteration and its best start have the `solvers` own."""

    def mended(entry: Figures) -> Figures:
        return entry | {name: report[name]} if entry[name] == solvers else entry

    report["history"] = [*report["history"][:-1], *map(mended, report["history"][-1:])]
    if "starts" in report:
        report["starts"] = list(map(mended, report["starts"]))
