"""The commands that end with a model: run and consume."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from shmbridge.bridge.parts import PartLayout
from shmbridge.cli import options
from shmbridge.cli.reports import show_fit
from shmbridge.errors import InputError
from shmbridge.formats.missing.setting import with_missing
from shmbridge.formats.models.model_file import as_guess
from shmbridge.formats.reading import Source
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Output, named_for_round
from shmbridge.jobs.consumer.serve import replies
from shmbridge.jobs.consumer.supervisor import check_device, check_suits
from shmbridge.jobs.decompose import fastest_order
from shmbridge.jobs.processes.child import die_with_launcher, stop_with_launcher
from shmbridge.jobs.processes.launcher import Job, consumer_command, run_consumers
from shmbridge.jobs.processes.signals import raise_on_signals
from shmbridge.jobs.producer.dense_parts import own_boxes
from shmbridge.jobs.producer.publication import Publication
from shmbridge.jobs.read import read_tensor
from shmbridge.parallel.world import launched_procs, team_of, world_comm
from shmbridge.solvers.options import parse_options, rank_of_guess
from shmbridge.solvers.settings import checked_settings
from shmbridge.tensor.boxes.partition import check_partition
from shmbridge.tensor.dense import DenseTensor


@options.with_fit_options
@options.with_input_options
def run(
    source: options.Input,
    procs: Annotated[int, Option("--procs", "-n", metavar="PROCS", help="MPI procs to launch.")] = 1,
    *,
    output: options.Output = None,
    as_json: options.Json = False,
    init: options.Init = None,
    checkpoint_every: options.CheckpointEvery = None,
    partition: options.Partition = "balanced",
    reading: dict[str, Any],
    fit: dict[str, Any],
) -> None:
    """Decompose a tensor file. This publishes it, launches consumers, collects the model and cleans up."""
    if launched_procs() > 1:
        raise InputError("run launches its own procs: use run -n PROCS, or start consume under the launcher")
    guess, command = as_guess(init), consumer_command(procs)
    settings = parse_options(fit | {"rank": rank_of_guess(guess, None, fit.get("rank"))} if guess else fit)
    check_partition(procs, partition)
    check_device(settings.device)
    options.refuse_to_overwrite(output, source, fit.get("missing"))
    saving = Output.checked(output, checkpoint_every)

    began = time.perf_counter()
    tensor = read_tensor(Source(source, missing=fit.get("missing"), in_place=True, **reading))
    check_suits(settings, isinstance(tensor, DenseTensor), guess is not None, saving)
    fit, seconds = with_missing(fit, tensor.labels), {"read": time.perf_counter() - began}
    stored = tensor.stored if isinstance(tensor, DenseTensor) else None
    with Publication(watched=False) as shared:
        if isinstance(tensor, DenseTensor) and stored:  # the procs read it themselves
            layout = PartLayout(np.int64, tensor.value_type(settings.dtype), dense=tensor.order)
            shared.reallocate(
                tensor.shape, own_boxes(tensor, shared.team, procs, None), None, layout, labels=tensor.labels
            )
        else:
            shared.load(
                tensor, procs, partition=partition, sorted_by=fastest_order(tensor, settings), dtype=settings.dtype
            )
        shared.ask(init=guess)
        del tensor  # leaves one copy of the data
        model = run_consumers(shared, command, Job(fit, procs, saving, seconds | shared.seconds, stored))
    show_fit(model, output and named_for_round(output, 1), as_json)


@options.with_fit_options
def consume(
    meta: Annotated[Path, Argument(metavar="FILE", help="The producer's metadata file.")],
    *,
    output: options.Output = None,
    as_json: options.Json = False,
    init: options.Init = None,
    checkpoint_every: options.CheckpointEvery = None,
    timeout: Annotated[float | None, Option(metavar="S", help="Wait at most this long for READY.")] = None,
    serve: Annotated[bool, Option("--serve", help="Answer every round until the producer closes.")] = False,
    warm_start: Annotated[bool, Option("--warm-start", help="With --serve: start from the last model.")] = False,
    fit: dict[str, Any],
) -> None:
    """Attach to a published tensor, decompose it and reply. Start it under mpiexec for several procs."""
    if output:
        stop_with_launcher()
    else:
        die_with_launcher()
    with team_of(world_comm()) as team:
        raise_on_signals()
        if warm_start and not serve:  # find our own mistakes before they cost the producer its round
            raise InputError("--warm-start applies only with --serve")
        with team.together():
            check_device(checked_settings(fit).get("device"))
        options.refuse_to_overwrite(output, meta, fit.get("missing"))
        team.on_first(lambda: Output.checked(output, checkpoint_every))
        with team.together():
            guess = as_guess(init) if team.proc == 0 else None
        with Attachment(meta, team, timeout) as x:
            for model in replies(
                x, fit, serve=serve, warm_start=warm_start, init=guess, output=output, checkpoint_every=checkpoint_every
            ):
                if team.proc == 0:  # the others hold no arrays
                    show_fit(model, output and named_for_round(output, x.round), as_json)
