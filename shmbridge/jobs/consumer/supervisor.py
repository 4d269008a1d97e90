"""Running a fit on its share of the cores, and at each pause deciding together whether to save, stop or go on."""

import logging
import time

from shmbridge import on_demand
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Checkpoints, Output
from shmbridge.jobs.consumer.work import Peer, Progress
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

log = logging.getLogger(__name__)


def supervise(tensor: DistributedTensor, job: Job, peer: Attachment | None = None) -> Fitted:
    """Fit, and save the model. With several procs, a CP model stays in stripes."""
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
        OneBlasThread() as blas,
        open_work(tensor, job, peer, threads) as work,
    ):
        job = job._replace(labels=work.labels)
        return _Supervisor(tensor, job, work.peer, _checkpoints_for(job, peer, team)).run(work.progress, blas)


def _checkpoints_for(job: Job, peer: Attachment | None, team: Team) -> list[Checkpoints]:
    """Return those of the job's output, and of the file that the producer asked for if that is another."""
    guess = job.guess
    own = [Checkpoints(job.output, guess, job.labels, team)] if job.output else []
    if not (peer and (path := peer.producers_path())):
        return own
    if not (job.output and job.output.path == path):
        own.append(Checkpoints(Output(path, job.output.every if job.output else None), guess, job.labels, team))
    peer.checkpoints = own[-1]
    return own


class _Supervisor:
    def __init__(self, tensor: DistributedTensor, job: Job, peer: Peer | None, checkpoints: list[Checkpoints]) -> None:
        self._team, self._job, self._peer = tensor.team, job, peer
        self._unlisted = tensor.own_missing.unlisted
        self._checkpoints = checkpoints  # for each file that is to get the model

    def run(self, work: Progress, blas: OneBlasThread) -> Fitted:
        try:
            self._solve(work, blas)
            model = self._model(work, None)
            for checkpoints in self._checkpoints:
                checkpoints.finish(model)
        except BaseException:
            for checkpoints in self._checkpoints[:1]:
                checkpoints.tell_how_to_resume()
            raise
        for caveat in caveats(model, self._job.options) if self._team.proc == 0 else ():
            log.warning("%s", caveat)
        return model

    def _solve(self, work: Progress, blas: OneBlasThread) -> None:
        has_news, iterates = False, self._job.options.method.unit is not None
        for pause in work.pauses():
            defer_ctrl_c()
            blas.renew()
            if pause.ends_iteration and not iterates:
                continue  # it is finished
            has_news |= pause.ends_iteration
            is_due = has_news and not self._team.proc and any(each.is_due(pause.seconds) for each in self._checkpoints)
            if not self._team.any(any(own := (pending_stop(), self._failure(), bool(is_due)))):
                continue
            signals, failures, dues = zip(*self._team.gather_all(own), strict=True)
            if stop := next(filter(None, signals + failures), None):  # a batch system signals the producer too
                if self._checkpoints and iterates:
                    self._last_checkpoint(work)
                if self._job.keeps and iterates and isinstance(stop, KeyboardInterrupt):
                    interactive.kept.append(self._model(work, "interrupted"))
                raise stop
            if dues[0]:
                self._checkpoint(work, "checkpoint")
                has_news = False

    def _failure(self) -> ShmBridgeError | None:
        try:
            if self._peer:
                self._peer.check_producer()
        except ShmBridgeError as error:
            return error
        return None

    def _checkpoint(self, work: Progress, stop_reason: str) -> None:
        began = time.monotonic()
        model = self._model(work, stop_reason)
        for checkpoints in self._checkpoints:
            checkpoints.save(model, began)

    def _last_checkpoint(self, work: Progress) -> None:
        """A failure here must not hide why the fit stopped."""
        try:
            self._checkpoint(work, "interrupted")
        except InputError as error:
            if self._team.proc == 0:
                log.warning("a checkpoint was not saved: %s", error)

    def _model(self, work: Progress, stop_reason: str | None) -> Fitted:
        if self._peer:
            with self._team.together():
                self._peer.check_unchanged()
        model = work.model(stop_reason)
        model = gathered(model) if self._team.size == 1 else model
        model.mean = self._job.options.loss.mean_for_model
        if self._unlisted != Unlisted.ZEROS:
            model.report["unlisted"] = str(self._unlisted)
        if self._job.labels:
            model.labels = self._job.labels
        return model
