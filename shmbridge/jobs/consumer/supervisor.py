"""Run a fit on its share of the cores. At each pause, the procs decide together whether to save, stop or go on."""

import logging
import time
from typing import NamedTuple

from shmbridge import on_demand
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Checkpoints, Output
from shmbridge.jobs.consumer.work import Work
from shmbridge.jobs.job import Job
from shmbridge.jobs.processes.signals import defer_ctrl_c, pending_stop
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads, warn_of_binding
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import gathered
from shmbridge.parallel.team import Team
from shmbridge.solvers.judge.caveats import caveats
from shmbridge.tensor import Fitted
from shmbridge.tensor.missing import Unlisted
from shmbridge.tensor.passes import passes_on

log = logging.getLogger(__name__)


def supervise(tensor: DistributedTensor, job: Job, peer: Attachment | None = None) -> Fitted:
    """Carry out the `job` on `tensor`, save the model, and return it. Collective.

    `peer` is the attachment through which the tensor came, if any. With several procs, a CP model stays in stripes.
    """
    log.info("preparing to fit", extra={"transient": True})
    team = tensor.team
    cores = default_threads(team)
    job = job.completed(tensor)
    options = job.options
    if not options.threads:
        warn_of_binding(team)
    # This loads Numba, and so comes before OneBlasThread, which limits only the libraries that are loaded.
    open_work = on_demand.following.open_work if options.method.reads_steps else on_demand.searching.open_work
    with (
        Threads(options.threads or cores) as threads,
        passes_on(threads),
        OneBlasThread() as blas,
        open_work(tensor, job, peer, threads) as work,
    ):
        job = job._replace(labels=work.labels)
        checkpoints = _checkpoints_for(job, peer, team)
        return _Supervisor(tensor, job, work, checkpoints).run(blas)


def _checkpoints_for(job: Job, peer: Attachment | None, team: Team) -> list[Checkpoints]:
    """Return the checkpoints of each file that is to get the model: the job's output, and the producer's file."""
    outputs = [job.output] if job.output else []
    producers_path = peer.producers_path() if peer else None
    if producers_path and not any(output.path == producers_path for output in outputs):
        outputs.append(Output(producers_path, job.output.every if job.output else None))
    checkpoints = [Checkpoints(output, job.guess, job.labels, team) for output in outputs]
    if peer and producers_path:
        peer.checkpoints = checkpoints[-1]
    return checkpoints


class _News(NamedTuple):
    """A _News holds what one proc has found at a pause. If every field is empty on every proc, the fit goes on."""

    signal: BaseException | None  # the exception for a signal that asks this proc to stop
    failure: ShmBridgeError | None  # the death of the producer, or its withdrawal of the round
    is_checkpoint_due: bool  # Only proc 0 says so, since the procs' clocks differ.


class _Supervisor:
    """A _Supervisor runs one fit from pause to pause, and saves its models. Every call is collective."""

    def __init__(self, tensor: DistributedTensor, job: Job, work: Work, checkpoints: list[Checkpoints]) -> None:
        self._team = tensor.team
        self._unlisted = tensor.own_missing.unlisted
        self._job = job
        self._progress = work.progress
        self._peer = work.peer
        self._checkpoints = checkpoints
        self._iterates = job.options.method.unit is not None

    def run(self, blas: OneBlasThread) -> Fitted:
        """Solve to the end, save the model, warn of anything doubtful in it, and return it."""
        try:
            self._solve(blas)
            model = self._model(stop_reason=None)
            for checkpoints in self._checkpoints:
                checkpoints.finish(model)
        except BaseException:
            if self._checkpoints:
                self._checkpoints[0].tell_how_to_resume()
            raise
        if self._team.proc == 0:
            for caveat in caveats(model, self._job.options):
                log.warning("%s", caveat)
        return model

    def _solve(self, blas: OneBlasThread) -> None:
        has_unsaved_work = False
        for pause in self._progress.pauses():
            defer_ctrl_c()
            blas.renew()
            if pause.ends_iteration and not self._iterates:
                continue  # The fit is finished, so there is nothing left to stop.
            has_unsaved_work |= pause.ends_iteration
            is_due = has_unsaved_work and self._is_checkpoint_due(pause.seconds)
            own_news = _News(pending_stop(), self._producers_failure(), is_due)
            if not self._team.any(any(own_news)):
                continue
            news = self._team.gather_all(own_news)
            # A batch system signals the producer too, so a signal tells more than the producer's death.
            reasons = [each.signal for each in news if each.signal] + [each.failure for each in news if each.failure]
            if reasons:
                self._keep_before_stopping(reasons[0])
                raise reasons[0]
            if news[0].is_checkpoint_due:
                self._checkpoint("checkpoint")
                has_unsaved_work = False

    def _is_checkpoint_due(self, seconds_between_pauses: float) -> bool:
        return self._team.proc == 0 and any(each.is_due(seconds_between_pauses) for each in self._checkpoints)

    def _producers_failure(self) -> ShmBridgeError | None:
        try:
            if self._peer:
                self._peer.check_producer()
        except ShmBridgeError as error:
            return error
        return None

    def _keep_before_stopping(self, reason: BaseException) -> None:
        """Save a last checkpoint, and after Ctrl-C keep the model for the caller, as far as the job asks for those."""
        if not self._iterates:  # There is no model before the end.
            return
        if self._checkpoints:
            try:
                self._checkpoint("interrupted")
            except InputError as error:  # This must not hide why the fit stopped.
                if self._team.proc == 0:
                    log.warning("a checkpoint was not saved: %s", error)
        if self._job.keeps_partial_model and isinstance(reason, KeyboardInterrupt):
            interactive.kept.append(self._model("interrupted"))

    def _checkpoint(self, stop_reason: str) -> None:
        began = time.monotonic()
        model = self._model(stop_reason)
        for checkpoints in self._checkpoints:
            checkpoints.save(model, began)

    def _model(self, stop_reason: str | None) -> Fitted:
        """Return the current model with its labels, unless the producer has changed the data during the fit."""
        if self._peer:
            with self._team.together():
                self._peer.check_unchanged()
        model = self._progress.model(stop_reason)
        if self._team.size == 1:
            model = gathered(model)
        model.mean = self._job.options.loss.mean_for_model
        if self._unlisted != Unlisted.ZEROS:
            model.report["unlisted"] = str(self._unlisted)
        if self._job.labels:
            model.labels = self._job.labels
        return model
