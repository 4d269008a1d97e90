"""Running a fit on its share of the cores, and at each pause deciding together whether to save, stop or go on."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.jobs.consumer.output import Checkpoints, Output
from shmbridge.jobs.processes.signals import defer_ctrl_c, pending_stop
from shmbridge.kernels.runtime.blas import OneBlasThread
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.options import GAUSSIAN, AlsOptions, Options
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.missing import all_missing
from shmbridge.tensor.models.cp import Model

if TYPE_CHECKING:
    from shmbridge.solvers.selection.search import Selection

log = logging.getLogger(__name__)


class Peer(Protocol):
    """The producer of an attached tensor. Neither call is collective."""

    def check_producer(self) -> None: ...

    def check_unchanged(self) -> None: ...


def check_suits(options: Options, is_dense: bool, has_init: bool, output: Output | None) -> None:
    if options.device == "gpu" and (lacking := _lacking_on_gpu(options, is_dense)):
        raise InputError(f"device gpu (--device gpu) does not do {lacking}; the cpu does")
    if options.method == "ht" and not is_dense:
        raise InputError("the method ht needs a dense tensor, and this one is sparse; it is never densified")
    if options.method == "ht" and (has_init or (output and output.every)):
        raise InputError("the method ht does not iterate, so it takes neither a guess (--init) nor checkpoints")


def _lacking_on_gpu(options: Options, is_dense: bool) -> str | None:
    if options.ranks or options.needs_listed_cells or getattr(options.missing, "name", "none") != "none":
        return "missing cells or rank sweeps"
    if is_dense and options.method in ("apr", "gcp"):
        return f"{options.method} of dense tensors"
    return "non-negative als" if isinstance(options, AlsOptions) and options.nonneg else None


def check_device(name: str | None) -> None:
    """Find out before the data are read that there is no GPU."""
    if name == "gpu":
        from shmbridge.kernels.gpu.device import gpu_count  # loads Numba

        gpu_count()


def supervise(
    tensor: DistributedTensor,
    options: Options,
    init: Model | None = None,
    output: Output | None = None,
    labels: Labels | None = None,
    seconds: Mapping[str, float] | None = None,
    peer: Peer | None = None,
) -> Any:
    """Fit, and save the model. `init` and `labels` count on proc 0 only, and `seconds` are those spent before."""
    log.info("preparing to fit by %s", options.method, extra={"transient": True})
    from shmbridge.kernels.device import release_device  # these load Numba
    from shmbridge.solvers.selection.search import Selection

    team, cores = tensor.team, default_threads(tensor.team)
    check_suits(options, tensor.is_dense, team.broadcast(init is not None), output)
    if options.device == "gpu" and all_missing(options.missing, tensor.missing_cells).cells.size:
        raise InputError(
            "device gpu (--device gpu) does not do missing cells, and this tensor has some of its own; "
            "use the cpu, or take them as zeros with missing none (--missing none)"
        )
    with ExitStack() as held:
        held.callback(release_device, options.device)
        threads = held.enter_context(Threads(options.threads or cores))
        blas = held.enter_context(OneBlasThread())
        checkpoints = Checkpoints(output, init, labels) if output and team.proc == 0 else None
        supervisor = _Supervisor(tensor, options, output is not None, checkpoints, labels, seconds or {}, peer)
        try:
            return with_own_mean(supervisor.run(Selection(tensor, options, init, threads), blas), options)
        except BaseException:
            if checkpoints:
                checkpoints.tell_how_to_resume(bool(options.ranks))
            raise


def with_own_mean(model: Any, options: Options) -> Any:
    model.mean = getattr(options, "loss", GAUSSIAN).mean
    return model


class _Supervisor:
    def __init__(
        self,
        tensor: DistributedTensor,
        options: Options,
        saves: bool,
        checkpoints: Checkpoints | None,
        labels: Labels | None,
        seconds: Mapping[str, float],
        peer: Peer | None,
    ) -> None:
        self._team, self._labels, self._seconds, self._peer = tensor.team, labels, seconds, peer
        self._checkpoints, self._saves, self._iterates = checkpoints, saves, options.method != "ht"

    def run(self, fit: "Selection", blas: OneBlasThread) -> Any:
        has_news = False
        for pause in fit.pauses():
            defer_ctrl_c()
            blas.renew()
            if pause.ends_iteration and not self._iterates:
                continue  # it is finished
            has_news |= pause.ends_iteration
            is_due = bool(has_news and self._checkpoints and self._checkpoints.is_due(pause.seconds))
            signals, failures, dues = zip(
                *self._team.gather_all((pending_stop(), self._failure(), is_due)), strict=True
            )
            if stop := next(filter(None, signals + failures), None):  # a batch system signals the producer too
                if self._saves and self._iterates:
                    self._last_checkpoint(fit)
                raise stop
            if dues[0]:
                self._checkpoint(fit, "checkpoint")
                has_news = False
        model = self._model(fit, None)
        with self._team.together():
            if self._checkpoints:
                self._checkpoints.finish(model)
        return model

    def _failure(self) -> ShmBridgeError | None:
        try:
            if self._peer:
                self._peer.check_producer()
        except ShmBridgeError as error:
            return error
        return None

    def _checkpoint(self, fit: "Selection", stop_reason: str) -> None:
        began = time.monotonic()
        model = self._model(fit, stop_reason)
        with self._team.together():
            if self._checkpoints:
                self._checkpoints.save(model, began)

    def _last_checkpoint(self, fit: "Selection") -> None:
        """A failure here must not hide why the fit stopped."""
        try:
            self._checkpoint(fit, "interrupted")
        except InputError as error:
            if self._checkpoints:
                log.warning("a checkpoint was not saved: %s", error)

    def _model(self, fit: "Selection", stop_reason: str | None) -> Any:
        if self._peer:
            with self._team.together():
                self._peer.check_unchanged()
        model = fit.model(stop_reason)
        model.report["seconds"] = {**self._seconds, **model.report["seconds"]}
        if self._labels and self._team.proc == 0:
            model.labels = self._labels
        return model
