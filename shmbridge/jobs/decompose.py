"""The verb that fits a model: in this process, on attached procs, or on procs that it launches."""

import operator
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.model_file import as_model, save_model
from shmbridge.jobs.attach import Attachment
from shmbridge.jobs.launcher import Job, consumer_command, run_consumers
from shmbridge.jobs.publish import publish
from shmbridge.jobs.supervisor import Checkpoints, supervise
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.options import Options, Settings, overridden, parse_options
from shmbridge.tensor.box import Shape
from shmbridge.tensor.model import Model
from shmbridge.tensor.sparse import SparseTensor


def decompose(
    x: SparseTensor | Attachment,
    rank: int | None = None,
    *,
    procs: int | None = None,
    init: Model | PathLike | None = None,
    output: PathLike | None = None,
    checkpoint_every: float | None = None,
    **fit: Any,
) -> Model:
    """Fit a CP model to `x`. `fit` takes the command line's settings: method, loss, seed, max_iters, tol and so on.

    With `procs`, the tensor goes through shared memory to that many MPI procs. On an attached tensor the call is
    collective, overrides the producer's request, and leaves the factors on proc 0. `output` names a file for the
    model, which also gets a checkpoint on SIGTERM and every `checkpoint_every` seconds.
    """
    settings = fit | {"rank": rank}
    if isinstance(x, Attachment) and procs is None:
        with x.verb("decompose"):
            checkpoints = x.team.on_first(lambda: Checkpoints.checked(output, checkpoint_every))
            model = fit_attached(x, settings, init, checkpoints)
            x.team.on_first(lambda: _save(model, output))
        return model
    if not isinstance(x, SparseTensor):
        raise InputError(f"expected a SparseTensor, or an attached tensor without procs; found {type(x).__name__}")
    checkpoints, guess = Checkpoints.checked(output, checkpoint_every), as_model(init)
    options = options_for(settings, guess, x.shape)
    if procs is None:
        model = supervise(DistributedTensor.alone(x), options, guess, checkpoints)
    else:
        command = consumer_command(operator.index(procs))
        with publish(x, procs, init=guess) as shared:
            model = run_consumers(shared, command, Job(settings, checkpoints))
    _save(model, output)
    return model


def fit_attached(
    x: Attachment, settings: Settings, init: Model | PathLike | None, checkpoints: Checkpoints | None
) -> Model:
    """The body of `decompose` for an attached tensor, inside a verb. `init` counts on proc 0 only."""
    team = x.team
    with team.together():
        x.check_producer()
        settings = overridden(x.request, settings)
        guess = (as_model(init) or x.guess) if team.proc == 0 else None
    rank = team.on_first(lambda: options_for(settings, guess, x.shape).rank)
    with team.together():
        options = parse_options({**settings, "rank": rank})
    if len({str(theirs) for theirs in team.gather_all(options.settings() | {"threads": None})}) > 1:
        raise InputError("every proc must call decompose with the same settings")
    model = supervise(x.distributed, options, guess, checkpoints, x.check_producer)
    model.report["seconds"] = x.seconds | model.report["seconds"]
    return model


def options_for(settings: Settings, guess: Model | None, shape: Shape | None = None) -> Options:
    """A guess sets the rank."""
    if guess is None:
        return parse_options(settings)
    if shape is not None:
        guess.check_shape(shape, "the initial guess")
    if settings.get("rank") not in (None, guess.rank):
        raise InputError(f"the initial guess has rank {guess.rank}, but rank {settings['rank']} was asked for")
    return parse_options({**settings, "rank": guess.rank})


def _save(model: Model, output: PathLike | None) -> None:
    if output is not None:
        save_model(model, output)
