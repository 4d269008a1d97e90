"""The verb that fits a model: in this process, on attached procs, or on procs that it launches."""

import inspect
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.missing.setting import as_setting, with_nan
from shmbridge.formats.models.model_file import as_guess
from shmbridge.formats.reader import Source
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.job import Job
from shmbridge.jobs.consumer.output import Output
from shmbridge.jobs.consumer.supervisor import supervise
from shmbridge.jobs.processes.launcher import Consumers, consumer_command
from shmbridge.jobs.processes.messages import Assignment
from shmbridge.jobs.processes.signals import deferring_stops
from shmbridge.jobs.producer.publication import Publication
from shmbridge.jobs.producer.publish import load_for_own_consumers
from shmbridge.jobs.read import read_tensor
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.striped_files import aligned_together, load_guess
from shmbridge.parallel.stripes import gathered
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.overrides import name_dropped, overridden
from shmbridge.solvers.request.refusals import check_device
from shmbridge.solvers.request.requests import (
    can_start_from,
    checked_settings,
    model_grows,
    modes_by_number,
    options_for,
    settings_in_words,
    settings_kept,
    settings_of_guess,
)
from shmbridge.tensor import DenseTensor, Fitted, Tensor
from shmbridge.tensor.boxes.partition import check_partition

log = logging.getLogger(__name__)


def decompose(
    x: Any,
    rank: int | Iterable[Any] | None = None,
    *,
    procs: int | None = None,
    init: Fitted | PathLike | None = None,
    output: PathLike | None = None,
    checkpoint_every: float | None = None,
    **fit: Any,
) -> Fitted:
    """Fit a model to `x`. `fit` takes the settings below.

    With `procs`, the tensor goes through shared memory to that many MPI procs. On an attached tensor the call is
    collective, overrides the producer's request, and leaves the factors on proc 0. `output` names a file for the
    model, which also gets checkpoints: if the fit is stopped, and every few minutes or `checkpoint_every` seconds.
    """
    settings = fit | {"rank": rank}
    if not isinstance(x, Attachment):
        interactive.kept.clear()
        try:
            with interactive.notebook_progress():
                return decompose_own(as_tensor(x), settings, procs, init, Output.checked(output, checkpoint_every))
        except KeyboardInterrupt as interruption:
            if interactive.kept:
                interruption.add_note("shmbridge.interrupted_model() returns the best model so far")
            raise
    if procs is not None:
        raise InputError("procs does not apply to an attached tensor, which is fitted on the procs that attached")
    model = decompose_attached(x, settings, init, output, checkpoint_every)
    with x.verb("decompose"):
        return gathered(model)


decompose.__doc__ = f"{inspect.cleandoc(decompose.__doc__ or '')}\n\n{settings_in_words()}"


def decompose_attached(
    x: Attachment, settings: Settings, init: Fitted | PathLike | None, output: PathLike | None, every: float | None
) -> Fitted:
    """It leaves a CP model in stripes, as `init` may be too."""
    with deferring_stops(output is not None or x.saves_to is not None), x.verb("decompose"):
        job = _agree_on_job(x, settings, init, x.team.on_first(lambda: Output.checked(output, every, x.round)))
        with x.watching_parts(job.options.threads):
            if job.options.method.reads_steps and not x.is_pushed:  # no step shows what is wrong between the shares
                x.check_contents()
            return supervise(x.distributed, job, x)


def decompose_own(
    x: Tensor | Source,
    settings: Settings,
    procs: int | None,
    init: Fitted | PathLike | None,
    output: Output | None,
    partition: str = "balanced",
    is_own_program: bool = False,
) -> Fitted:
    """A tensor that this process holds, or a file, which is read only once all else has been checked."""
    values, guess = checked_settings(settings), as_guess(init)
    values |= settings_kept(guess, values) if guess and model_grows(values) else {}
    options = options_for(values | settings_of_guess(guess, None, values) if guess else values)
    if procs is None:
        x, job = _with_tensor(x, values, guess, output)
        with deferring_stops(output is not None, keeps=True):
            return supervise(DistributedTensor.alone(x, options.dtype), job._replace(keeps=True))
    command = consumer_command(procs)
    check_partition(procs, partition)
    check_device(options.device)
    may_fork = is_own_program and options.device == "cpu"
    with Publication(watched=False) as shared, Consumers(shared, command, may_fork) as consumers:
        if isinstance(x, Source):
            x = x._replace(stream=options.stream)
        x, job = _with_tensor(x, values, guess, output)
        job.check_suits(x)
        stored = load_for_own_consumers(shared, x, procs, partition, options)
        nan_is_missing = isinstance(x, DenseTensor) and x.nan_is_missing
        del x  # of a file, this leaves one copy of the data
        theirs = Job(job.options, output, {**job.seconds, **shared.seconds}, stored=stored, keeps=not is_own_program)
        model = consumers.fit(Assignment(theirs, procs, nan_is_missing), job.guess)
    model.mean = options.loss.mean_for_model
    return model


def _with_tensor(
    x: Tensor | Source, values: Settings, guess: Fitted | None, output: Output | None
) -> tuple[Tensor, Job]:
    """The tensor, read if it is a file, and the job in terms of its labels."""
    seconds, values = {}, dict(values)
    if isinstance(x, Source):
        began, x = time.perf_counter(), read_tensor(x)
        seconds["read"] = time.perf_counter() - began
    grows = model_grows(values)
    if guess := guess if grows else as_guess(guess, x.labels):
        values |= settings_of_guess(guess, None if grows else x.shape, values)
        values |= settings_kept(guess, values)
    options = options_for(values | modes_by_number(values, x.labels))
    missing = as_setting(options.missing, x.labels)
    if isinstance(x, DenseTensor) and not x.stored and x.has_unknown:
        missing = with_nan(missing)
    return x, Job(replace(options, missing=missing), output, seconds, guess, x.labels)


def _agree_on_job(x: Attachment, settings: Settings, init: Fitted | PathLike | None, output: Output | None) -> Job:
    """The producer's request, with `settings` on top. `init` and ``missing`` count on proc 0 only."""
    team, labels = x.team, None if x.team.proc else x.labels
    with team.together():
        if not x.is_pushed:  # whose steps outlast it
            x.check_producer()
        chosen = checked_settings(settings)
        grows = model_grows(chosen | x.request)
    guess = aligned_together(load_guess(init, team), None if grows else labels, team)
    if x.guess and not guess:  # the consumer's own guess, rank or method comes first
        if can_start_from(x.guess, chosen):
            guess = x.guess
        else:
            log.warning("dropped the producer's guess, which does not suit the rank or the method now asked for")
    shape = None if grows else x.shape
    chosen |= team.on_first(lambda: settings_of_guess(guess, shape, chosen) if guess else {})
    with team.together():
        values = overridden(x.request, chosen)
    values |= team.on_first(lambda: settings_kept(guess, values) if guess else {})
    missing = team.on_first(lambda: as_setting(values.get("missing"), x.labels))
    numbered = team.on_first(lambda: modes_by_number(values, x.labels))
    with team.together():
        options = options_for(values | numbered | {"missing": missing})
    if x.is_pushed and not options.method.reads_steps:
        raise InputError(f"the producer pushes steps, which the method {options.method.name} cannot take")
    if len(set(map(str, team.gather_all(options.plain() | {"threads": None, "ranks": options.ranks})))) > 1:
        raise InputError("every proc must call decompose with the same settings")
    if team.proc == 0:
        name_dropped(x.request, values)
    return Job(options, output, x.seconds, guess, labels)
