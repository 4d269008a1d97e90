"""This module runs the whole search for a model: the choice of rank, the best of several starts, and the report."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from shmbridge.errors import InputError, NoRoomError
from shmbridge.parallel.shares import balance_of
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.penalties.stated import component_shares
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.solvers.judge.diagnostics.diagnosis import LastPass
from shmbridge.solvers.judge.diagnostics.worst_slices import worst_slices
from shmbridge.solvers.judge.intervals.calibration import calibrate
from shmbridge.solvers.judge.report import REPORT_VERSION, Report
from shmbridge.solvers.judge.search.fit import Outcome, Pause
from shmbridge.solvers.judge.search.prepared import Prepared
from shmbridge.solvers.judge.search.starts import StartPool
from shmbridge.solvers.judge.search.sweep import RankSweep
from shmbridge.tensor import Fitted
from shmbridge.tensor.losses.noise import level_in
from shmbridge.tensor.models.compressed import Compressed

MOST_SLICES = 1000  # of each mode whose residuals a report lists, which keeps it small
# The core consistency may take the larger of these two amounts of work, so that it never dwarfs the fit.
FREE_MULTIPLICATIONS = 2**31
MULTIPLE_OF_FIT = 8  # times the multiplications of the fit's own MTTKRPs


class Search:
    """A Search finds the model that a task asks for. With one rank and one start, that is one fit.

    Every call is collective.
    """

    def __init__(self, task: Task[Options], seconds: Mapping[str, float]) -> None:
        """Prepare the tensor. `seconds` has the time of each earlier phase, such as reading, for the report."""
        self._began = time.perf_counter()
        self._seconds_before = seconds
        self._seconds_solving = 0.0
        self._task = task
        self._options = task.options
        self._team = task.tensor.team
        self._prepared = prepared = Prepared(task)
        prepared_task = replace(task, tensor=prepared.tensor, guess=prepared.guess)
        self._starts = StartPool(prepared_task)
        self._sweep = RankSweep(prepared_task, prepared.mask, self._starts) if task.options.ranks else None
        self._final_figures: Figures = {}  # from the last pass, once the search has ended
        self._balance = balance_of(task.tensor)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `model` may be called."""
        for pause in self._stages():
            self._seconds_solving += pause.seconds
            yield pause

    def model(self, stop_reason: str | None = None) -> Fitted:
        """Return the best model so far, with its report. A `stop_reason` replaces that of its fit."""
        best = self._starts.best_so_far()
        model = copy.copy(best.model)
        figures = {**best.figures, **self._final_figures, **self._starts.agreement()}
        model.report = {**self._report(best, stop_reason or best.stop_reason), **best.report_entries, **figures}
        _repeat_final_figure(model.report, self._options.figure, best.figure)
        tensor = self._prepared.tensor
        if "data_size" in model.report and tensor.is_uneven:  # `transform` needs both for the penalties' strengths
            model.report["component_shares"] = component_shares(tensor, cast(Striped, model)).tolist()
        if isinstance(model, Compressed):
            model.report |= self._compression_figures(model)
        return self._prepared.restored(model)

    def _stages(self) -> Iterator[Pause]:
        """Choose the rank, fit it to all cells, settle any offsets, and measure the model."""
        prepared = self._prepared
        if self._sweep:
            warm_start = yield from self._sweep.choose()
            rank = warm_start.rank
            best = yield from self._starts.best(prepared.tensor, rank, warm_start, stage=[f"rank {rank}"])
        else:
            best = yield from self._starts.best(prepared.tensor, self._options.rank, None, stage=[])
        while best.stop_reason == "converged" and prepared.recentre(best.model, best.history):
            best = yield from self._starts.continued(prepared.tensor)
        with suppress(NoRoomError):  # the model matters more than its diagnostics
            self._final_figures = self._last_pass(best)
        with suppress(InputError):  # There may be no room for a trial, or the placebos may leave it nothing to fit.
            yield from self._calibrate(best)

    def _last_pass(self, best: Outcome) -> Figures:
        """Return the figures that a pass over the data gives of the finished model. They overrule the solver's."""
        tensor = self._prepared.tensor
        model = best.model
        options = self._options
        threads = self._task.engine.threads
        if not isinstance(model, Striped):  # a Tucker form
            tol = options.error_bound
            return worst_slices(tensor, model, tol, threads) if tol and options.diagnostics else {}
        # A model with a prior needs the noise level in any case, since new data weigh the prior against it.
        if not (options.diagnostics or model.variance_stripes):
            return {}
        last_pass = LastPass(tensor, model, options.loss, threads)
        parameters = best.figures.get("parameters")
        figures = last_pass.figure(options.figure) | last_pass.noise(parameters)
        if figures["noise"]:
            model.noise_stripes = last_pass.slice_noise(parameters)
            figures |= last_pass.typical_noise(parameters)
        if options.diagnostics:
            work_of_fit = len(best.history) * len(tensor.shape) * tensor.nnz * model.rank
            figures |= last_pass.diagnostics(MOST_SLICES, max(FREE_MULTIPLICATIONS, MULTIPLE_OF_FIT * work_of_fit))
        return figures

    def _calibrate(self, best: Outcome) -> Iterator[Pause]:
        """Give the finished model its gaps and the widening of its intervals there, if those depend on the noise."""
        model = best.model
        level = level_in(self._final_figures)
        if not (isinstance(model, Striped) and level and model.noise_stripes):
            return
        if not (self._options.diagnostics and best.history):
            return
        task = replace(self._task, tensor=self._prepared.tensor)
        if calibration := (yield from calibrate(task, self._prepared.mask, best, level)):
            model.gaps = calibration.gaps
            self._final_figures["gap_widening"] = calibration.widening

    def _compression_figures(self, model: Compressed) -> Figures:
        """Return the figures that compare the size of a Tucker form with that of the data."""
        tensor = self._task.tensor
        own_bytes = sum(share.nbytes for share in tensor.shares) + sum(block.values.nbytes for block in tensor.blocks)
        observed_share = self._prepared.tensor.observed_share if tensor.is_dense else 1  # of what is stored
        data_bytes = round(sum(self._team.gather_all(own_bytes)) * observed_share)
        return self._team.on_first(  # only proc 0 holds the model's arrays
            lambda: {"compression": model.compression, "bytes": {"data": data_bytes, "model": 8 * model.numbers}}
        )

    def _report(self, best: Outcome, stop_reason: str) -> Report:
        """Return the part of the report that all methods share."""
        tensor = self._task.tensor
        engine = self._task.engine
        options = self._options
        # These are the search's own. The best fit has the seed of its start.
        search_settings = {"threads": engine.threads.count, "starts": options.start_count, "seed": options.seed}
        seconds_preparing = time.perf_counter() - self._began - self._seconds_solving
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
            seconds={**self._seconds_before, "prepare": seconds_preparing, "solve": self._seconds_solving},
            communication=best.seconds_communicating,
            settings={**best.options.plain(), **best.resolved, **search_settings},
        )
        if tensor.has_weights:
            report["mean_cell_weight"] = self._prepared.tensor.mean_weight
        if self._sweep:
            report["sweep"] = self._sweep.report
        return report


def _repeat_final_figure(report: dict[str, Any], name: str, solver_value: float) -> None:
    """Make a report give one value for its model's fit or loss, which is the figure called `name`.

    The last pass may have corrected that figure. The last iteration and the best start still have the `solver_value`,
    so they get the corrected one too.
    """

    def corrected(entry: Figures) -> Figures:
        return entry | {name: report[name]} if entry[name] == solver_value else entry

    history = list(report["history"])
    if history:
        history[-1] = corrected(history[-1])
    report["history"] = history
    if "starts" in report:
        report["starts"] = [corrected(start) for start in report["starts"]]
