"""Fit a model: in this process, on attached procs, or on procs that this process launches."""

import inspect
import time
from collections.abc import Iterable
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.reader import Source
from shmbridge.formats.tables.unknown_slices import without_unknown_slices
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Output
from shmbridge.jobs.consumer.supervisor import supervise
from shmbridge.jobs.job import Outline, Request, resolve
from shmbridge.jobs.processes.command import consumer_command
from shmbridge.jobs.processes.launcher import Consumers
from shmbridge.jobs.processes.messages import Assignment
from shmbridge.jobs.processes.signals import deferring_stops
from shmbridge.jobs.producer.publication import Publication
from shmbridge.jobs.producer.publish import load_for_own_consumers
from shmbridge.jobs.read import read_tensor, weighted
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import gathered
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.help import settings_in_words
from shmbridge.solvers.request.refusals import check_device
from shmbridge.solvers.request.requests import takes_only_listed
from shmbridge.tensor import DenseTensor, Fitted, Tensor
from shmbridge.tensor.boxes.partition import check_partition


def decompose(
    x: Any,
    rank: int | Iterable[Any] | None = None,
    *,
    cell_weights: Any = None,
    procs: int | None = None,
    init: Fitted | PathLike | None = None,
    output: PathLike | None = None,
    checkpoint_every: float | None = None,
    **fit: Any,
) -> Fitted:
    """Fit a model to `x`. `fit` takes the settings below.

    `cell_weights` say how many times each cell's loss counts, in an array or a sparse tensor like `x`. A cell without
    a weight counts once, and one with the weight 0 is missing.

    With `procs`, the tensor goes through shared memory to that many MPI procs. On an attached tensor the call is
    collective, overrides the producer's request, and leaves the factors on proc 0. `output` names a file for the
    model, which also gets checkpoints: if the fit is stopped, and every few minutes or `checkpoint_every` seconds.
    """
    settings = fit | {"rank": rank}
    if not isinstance(x, Attachment):
        interactive.kept.clear()
        try:
            with interactive.notebook_progress():
                x = as_tensor(x)
                if cell_weights is not None:
                    x = weighted(x, cell_weights, takes_only_listed(settings))
                return decompose_own(x, settings, procs, init, Output.checked(output, checkpoint_every))
        except KeyboardInterrupt as interruption:
            if interactive.kept:
                interruption.add_note("shmbridge.interrupted_model() returns the best model so far")
            raise
    if procs is not None:
        raise InputError("procs does not apply to an attached tensor, which is fitted on the procs that attached")
    if cell_weights is not None:
        raise InputError("`cell_weights` does not apply to an attached tensor, whose producer gives any weights")
    model = decompose_attached(x, settings, init, output, checkpoint_every)
    with x.operation("decompose"):
        return gathered(model)


decompose.__doc__ = f"{inspect.cleandoc(decompose.__doc__ or '')}\n\n{settings_in_words()}"


def decompose_attached(
    x: Attachment, settings: Settings, init: Fitted | PathLike | None, output: PathLike | None, every: float | None
) -> Fitted:
    """Fit the attached tensor as its producer asks, with `settings` on top. Collective.

    A CP model is returned in stripes, and `init` may be in stripes too. `every` is the seconds between checkpoints.
    """
    team = x.team
    is_saved = output is not None or x.saves_to is not None
    with deferring_stops(is_saved), x.operation("decompose"):
        checked_output = team.on_first(lambda: Output.checked(output, every, x.round))
        if not x.is_pushed:  # Pushed steps outlast their producer.
            with team.together():
                x.check_producer()
        request = Request.checked(team, settings, init, checked_output)
        labels = x.labels if team.proc == 0 else None
        outline = Outline(x.shape, labels, seconds=x.seconds, settings=x.request, guess=x.guess, is_pushed=x.is_pushed)
        job = resolve(request, outline)
        with x.watching_parts(job.options.threads):
            if job.options.method.reads_steps and not x.is_pushed:
                x.check_contents()  # No single step would show what is wrong between the procs' shares.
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
    """Fit a tensor that this process holds, or a file: in this process, or on `procs` procs that it launches.

    A file is read only once everything else has been checked. `is_own_program` says that the caller is our own
    command, which may be forked, and has no use for the model of a fit that was interrupted.
    """
    request = Request.checked(Team(), settings, init, output)
    options = resolve(request, Outline()).options
    if procs is None:
        x, outline = _read_if_file(x, options)
        job = resolve(request, outline)._replace(keeps_partial_model=True)
        with deferring_stops(output is not None, keeps_partial_model=True):
            return supervise(DistributedTensor.alone(x, options.dtype), job)

    command = consumer_command(procs)
    check_partition(procs, partition)
    check_device(options.device)
    may_fork = is_own_program and options.device == "cpu"
    with Publication(watched=False) as shared, Consumers(shared, command, may_fork) as consumers:
        x, outline = _read_if_file(x, options)
        job = resolve(request, outline)
        job.check_suits(x)
        stored = load_for_own_consumers(shared, x, procs, partition, job.options)
        del x  # If it came from a file, this leaves one copy of the data.
        guess = gathered(job.guess) if job.guess else None
        seconds = {**job.seconds, **shared.seconds}
        job = job._replace(
            seconds=seconds, guess=None, labels=None, stored=stored, keeps_partial_model=not is_own_program
        )
        model = consumers.fit(Assignment(job, procs), guess)
    model.mean = options.loss.mean_for_model
    return model


def _read_if_file(x: Tensor | Source, options: Options) -> tuple[Tensor, Outline]:
    """Return the tensor and its outline."""
    seconds = {}
    if isinstance(x, Source):
        began = time.perf_counter()
        x = read_tensor(x._replace(stream=options.stream))
        seconds["read"] = time.perf_counter() - began
    leaves_out_cells = "sparse" in options.method.missing_in and options.device == "cpu" and options.rank_groups == 1
    if options.missing is None and not leaves_out_cells:  # A setting may refer to the indices as they are.
        x = without_unknown_slices(x)
    nan_is_missing = isinstance(x, DenseTensor) and x.nan_is_missing
    return x, Outline(x.shape, x.labels, nan_is_missing, seconds)
