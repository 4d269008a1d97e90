"""Running a fit on its share of the cores, and at each pause deciding together whether to save, stop or go on."""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from shmbridge.errors import InputError, Terminated
from shmbridge.formats.atomic import PathLike, check_writable
from shmbridge.formats.model_file import save_model
from shmbridge.jobs.signals import sigterm_is_pending
from shmbridge.kernels.cpu.threads import Threads
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.options import AlsOptions, Options
from shmbridge.tensor.labels import Labels
from shmbridge.tensor.model import Model

log = logging.getLogger(__name__)

_blas = functools.cache(ThreadpoolController)  # finding the libraries takes milliseconds


class Checkpoints(NamedTuple):
    path: Path
    every: float | None  # seconds; None for SIGTERM only

    @classmethod
    def checked(cls, output: PathLike | None, every: float | None) -> "Checkpoints | None":
        if every is not None and (output is None or not every > 0):
            raise InputError("checkpoint_every (--checkpoint-every) needs seconds above 0, and an output file (-o)")
        return None if output is None else cls(check_writable(output), every)


def check_suits(options: Options, is_dense: bool, has_init: bool, checkpoints: Checkpoints | None) -> None:
    if options.device == "gpu" and (lacking := _lacking_on_gpu(options, is_dense)):
        raise InputError(f"device gpu (--device gpu) does not do {lacking}; the cpu does")
    if options.method == "ht" and not is_dense:
        raise InputError("the method ht needs a dense tensor, and this one is sparse; it is never densified")
    if options.method == "ht" and (has_init or (checkpoints and checkpoints.every)):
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
    init: Model | None,
    checkpoints: Checkpoints | None,
    labels: Labels | None = None,
    check_peer: Callable[[], None] = lambda: None,
) -> Any:
    """`init` and `labels` count on proc 0 only."""
    log.info("preparing to fit by %s", options.method, extra={"transient": True})
    from shmbridge.solvers.selection import Selection  # loads Numba

    team, cores = tensor.team, default_threads(tensor.team)
    check_suits(options, tensor.is_dense, team.broadcast(init is not None), checkpoints)
    with (
        Threads(options.threads or cores) as threads,
        _blas().limit(limits=1, user_api="blas"),  # its threads would compete with ours
    ):
        fit, saved_at = Selection(tensor, options, init, threads), time.monotonic()

        def labelled(stop_reason: str | None = None) -> Any:
            model = fit.model(stop_reason)
            if labels and team.proc == 0:
                model.labels = labels
            return model

        for _ in fit.pauses():
            if checkpoints:  # before the peer is checked: a batch system signals the producer too
                due = checkpoints.every is not None and time.monotonic() - saved_at >= checkpoints.every
                stop, due = map(any, zip(*team.gather_all((sigterm_is_pending(), due)), strict=True))
                if stop and options.method == "ht":
                    raise Terminated("stopped by SIGTERM")
                if stop or due:
                    model = labelled("interrupted" if stop else "checkpoint")
                    team.on_first(functools.partial(save_model, model, checkpoints.path))
                    saved_at = time.monotonic()
                if stop:
                    how = f"--init {checkpoints.path}" + " and no --rank" * bool(options.ranks)
                    raise Terminated(f"stopped by SIGTERM; resume from the checkpoint with {how}")
            with team.together():
                check_peer()
        return labelled()
