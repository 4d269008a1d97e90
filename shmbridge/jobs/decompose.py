"""The verb that fits a model: in this process, on attached procs, or on procs that it launches."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.missing.setting import with_missing
from shmbridge.formats.models.model_file import as_guess
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Output
from shmbridge.jobs.consumer.supervisor import check_device, check_suits, supervise, with_own_mean
from shmbridge.jobs.processes.launcher import Job, consumer_command, run_consumers
from shmbridge.jobs.processes.signals import deferring_stops
from shmbridge.jobs.producer.publish import publish
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.options import Options, parse_options, rank_of_guess
from shmbridge.solvers.overrides import name_dropped, overridden
from shmbridge.solvers.settings import Settings, checked_settings
from shmbridge.tensor.dense import DenseTensor, Tensor
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.sparse import SparseTensor

log = logging.getLogger(__name__)


def decompose(
    x: Any,
    rank: int | Iterable[Any] | None = None,
    *,
    procs: int | None = None,
    init: Model | PathLike | None = None,
    output: PathLike | None = None,
    checkpoint_every: float | None = None,
    **fit: Any,
) -> Any:
    """Fit a CP or hierarchical Tucker model to `x`. `fit` takes the command line's settings.

    With `procs`, the tensor goes through shared memory to that many MPI procs. On an attached tensor the call is
    collective, overrides the producer's request, and leaves the factors on proc 0. `output` names a file for the
    model, which also gets checkpoints: if the fit is stopped, and every few minutes or `checkpoint_every` seconds.
    """
    settings = fit | {"rank": rank}
    if isinstance(x, Attachment) and procs is None:
        with deferring_stops(output is not None), x.verb("decompose"):
            saving = x.team.on_first(lambda: Output.checked(output, checkpoint_every, x.round))
            return fit_attached(x, settings, init, saving, x.seconds, watched=True)
    if isinstance(x, Attachment):
        raise InputError("procs does not apply to an attached tensor, which is fitted on the procs that attached")
    x = as_tensor(x)
    settings = with_missing(checked_settings(settings), x.labels)
    saving, guess = Output.checked(output, checkpoint_every), as_guess(init, x.labels)
    if guess:
        settings["rank"] = rank_of_guess(guess, x.shape, settings.get("rank"))
    options = parse_options(settings)
    check_suits(options, isinstance(x, DenseTensor), guess is not None, saving)
    if procs is None:
        with deferring_stops(saving is not None):
            return supervise(DistributedTensor.alone(x, options.dtype), options, guess, saving, x.labels)
    command = consumer_command(procs)
    check_device(options.device)
    with publish(x, procs, sorted_by=fastest_order(x, options), init=guess, dtype=options.dtype) as shared:
        return with_own_mean(run_consumers(shared, command, Job(settings, procs, saving, shared.seconds)), options)


def fastest_order(x: Tensor, options: Options) -> tuple[int, ...] | None:
    """How to sort parts that only our own consumers will see. Publishing copies the tensor anyway."""
    if options.method == "gcp" or options.device == "gpu" or not isinstance(x, SparseTensor):
        return None
    from shmbridge.solvers.mttkrp.plan import best_order  # loads LLVM

    return best_order(DistributedTensor.alone(x), options)


def fit_attached(
    x: Attachment,
    settings: Settings,
    init: Model | PathLike | None,
    output: Output | None,
    seconds: Mapping[str, float],
    watched: bool,
) -> Any:
    """The body of `decompose` for an attached tensor, inside a verb. `init` and ``missing`` count on proc 0 only."""
    team = x.team
    with team.together():
        x.check_producer()
        settings = checked_settings(settings)
        asked, labels = settings.get("rank"), x.labels if team.proc == 0 else None
        guess = as_guess(init, labels) if team.proc == 0 else None
        if x.guess and not guess:  # the consumer's own guess, rank or method comes first
            if asked in (None, x.guess.rank) and settings.get("method") != "ht":
                guess = x.guess
            else:
                log.warning("dropped the producer's guess, which does not suit the rank or the method now asked for")
    rank = team.on_first(lambda: rank_of_guess(guess, x.shape, asked) if guess else None)
    with team.together():
        settings = overridden(x.request, {**settings, "rank": rank or asked})
    missing = team.on_first(lambda: with_missing(settings, x.labels).get("missing"))
    with team.together():
        options = parse_options(settings | {"missing": missing})
    everyones = team.gather_all(options.settings() | {"threads": None, "ranks": options.ranks})
    if len(set(map(str, everyones))) > 1:
        raise InputError("every proc must call decompose with the same settings")
    if team.proc == 0:
        name_dropped(x.request, settings)
    with x.watching_parts(options.threads) if watched else nullcontext():
        return supervise(x.distributed, options, guess, output, labels, seconds, x)
