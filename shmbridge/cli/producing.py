"""This module has the commands on the producer's side: `publish` and `launch`."""

import logging
import os
import signal
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli import options
from shmbridge.cli.display import say
from shmbridge.errors import InputError, PeerError
from shmbridge.formats.atomic import check_writable
from shmbridge.formats.models.model_file import save_model
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.jobs.processes import pair
from shmbridge.jobs.processes.own_programs import die_with_launcher
from shmbridge.jobs.processes.signals import noting_signals, raise_on_signals
from shmbridge.jobs.producer.publication import Publication
from shmbridge.jobs.read import read_tensor
from shmbridge.parallel.world import PUBLISHERS, world_comm
from shmbridge.polling import DEFAULT_TIMEOUT, Poller
from shmbridge.solvers.request.requests import as_request, checked_settings
from shmbridge.tensor.boxes.partition import check_partition

log = logging.getLogger(__name__)


class _StopHoldingError(Exception):
    """A signal arrived. All procs raise this together, so that each removes its own segments."""


@options.with_fit_options
@options.with_input_options
def publish(
    source: options.Input,
    *,
    meta: Annotated[Path, Option(metavar="FILE", help="Where to write the metadata that consumers attach to.")],
    parts: Annotated[int | None, Option(metavar="P", help="Default: one per producer proc.")] = None,
    output: options.Output = None,
    once: Annotated[bool, Option("--once", help="End after the first consumer, with its outcome.")] = False,
    timeout: Annotated[
        float | None,
        Option(metavar="S", help="Wait this long for a consumer. Default: 600 with --once, else for ever."),
    ] = None,
    init: options.Init = None,
    partition: options.Partition = "balanced",
    reading: dict[str, Any],
    fit: dict[str, Any],
) -> None:
    """Hold a tensor in shared memory until interrupted. Consumers can take it in turn.

    Fit settings are passed on as a request. Under mpiexec, each proc reads a share and writes parts on its own node.
    """
    die_with_launcher(signal.SIGTERM)
    is_started_by_launch = os.environ.get("SHMBRIDGE_META") == str(meta.absolute())
    once = once or is_started_by_launch  # `launch` starts only one consumer
    comm = world_comm(PUBLISHERS)
    if once and timeout is None:
        timeout = DEFAULT_TIMEOUT
    timeout = Poller(timeout).seconds
    request = as_request(checked_settings(fit))
    check_partition(1 if parts is None else parts, partition)
    options.refuse_to_overwrite(output, source, meta, fit.get("missing"), reading.get("cell_weights"))
    with Publication(meta, comm, watched=False) as shared:
        raise_on_signals()
        shared.team.on_first(partial(_check_output, output))
        tensor = read_tensor(options.source_for_fit(source, reading, fit), comm)
        shared.load(tensor, parts, partition=partition, dtype=request.get("dtype", "float64"))
        del tensor  # leaves one copy of the data
        with noting_signals([signal.SIGINT, signal.SIGTERM]) as signals:
            shared.ask(init=init, **fit)
            _hold(shared, signals, output, once, timeout)


def _check_output(output: Path | None) -> None:
    if output:
        check_writable(named_for_round(output, 1))


def _hold(shared: Publication, signals: list[int], output: Path | None, once: bool, timeout: float) -> None:
    """Offer the tensor to one consumer after another, and save each model, until `signals` is no longer empty.

    A consumer's failure is only logged. With `once`, the first consumer ends the wait, and its failure is raised.
    """
    round_numbers = count(1)  # in the output's name, only the rounds that end with a model count
    while True:
        log.info("holding %s for a consumer; Ctrl-C ends it", shared.meta, extra={"transient": True})
        try:
            model = shared.wait(timeout, give_up=lambda: _StopHoldingError() if signals else None)
        except _StopHoldingError:
            if once:
                raise PeerError("stopped by a signal before a consumer replied") from None
            return
        except (PeerError, InputError) as error:
            if once:
                raise
            log.warning("%s", error)
        else:
            log.info("a consumer replied with %r", model)
            if output:
                path = named_for_round(output, next(round_numbers))
                shared.team.on_first(partial(save_model, model, path))
            if once:
                return
        shared.offer_again()


def launch(job: Annotated[Path, Argument(metavar="JOB.yaml", help="The two commands.")]) -> None:
    """Start a producer and a consumer as a pair. Both are cleaned up after."""
    pair.launch(pair.read_job(job), _relay)


def _relay(side: str, is_error: bool, line: str) -> None:
    """Print a line of the producer's or the consumer's output, marked with its `side`."""
    say(f"[{side}] {line}", is_error)
