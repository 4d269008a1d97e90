"""This module has the commands that fit a model: `run` and `consume`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli import options
from shmbridge.cli.reports import show_fit
from shmbridge.errors import InputError, LaunchError
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import Output, named_for_round
from shmbridge.jobs.consumer.serve import replies
from shmbridge.jobs.decompose import decompose_own
from shmbridge.jobs.processes.own_programs import die_with_launcher, stop_with_launcher
from shmbridge.jobs.processes.signals import raise_on_signals
from shmbridge.parallel.launchers import launch
from shmbridge.parallel.striped_files import load_guess
from shmbridge.parallel.world import team_of, world_comm
from shmbridge.solvers.request.refusals import check_device
from shmbridge.solvers.request.requests import checked_settings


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
    if launch().least_procs > 1:
        raise LaunchError("run launches its own procs: use run -n PROCS, or start consume under the launcher")
    options.refuse_to_overwrite(output, source, fit.get("missing"), reading.get("cell_weights"))
    file = options.source_for_fit(source, reading, fit)
    saving = Output.checked(output, checkpoint_every)
    model = decompose_own(file, fit, procs, init, saving, partition, is_own_program=True)
    show_fit(model, _saved_as(output, round_number=1), as_json)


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
    # If the launcher dies, a fit is worth stopping in good order only if its model can be saved.
    if output:
        stop_with_launcher()
    else:
        die_with_launcher()
    with team_of(world_comm()) as team:
        raise_on_signals()

        # Mistakes in the options are found before attaching, or they would cost the producer its round.
        if warm_start and not serve:
            raise InputError("--warm-start applies only with --serve")
        with team.together():
            fit = checked_settings(fit)
            check_device(fit.get("device"))
        options.refuse_to_overwrite(output, meta, fit.get("missing"))
        team.on_first(lambda: Output.checked(output, checkpoint_every))
        guess = load_guess(init, team)

        with Attachment(meta, team, timeout) as attachment:
            if attachment.saves_to and not output:  # the producer has named a file for the model
                stop_with_launcher()
            models = replies(
                attachment,
                fit,
                serve=serve,
                warm_start=warm_start,
                init=guess,
                output=output,
                checkpoint_every=checkpoint_every,
            )
            for model in models:
                if team.proc == 0:  # the others hold no arrays
                    show_fit(model, _saved_as(output or attachment.saves_to, attachment.round), as_json)


def _saved_as(output: PathLike | None, round_number: int) -> Path | None:
    """Return the file that holds a round's model, or None if the model was not saved."""
    return named_for_round(output, round_number) if output else None
