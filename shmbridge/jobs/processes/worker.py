"""This module is the consumer that ``shmbridge run`` and ``decompose(procs=...)`` launch, once for each proc.

The process that launched it is its producer, and is called the parent here.
"""

import json
import logging
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from typing import Any, cast

from shmbridge import on_demand
from shmbridge.bridge import segment
from shmbridge.bridge.control import is_writing_here, run_is_alive_here
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.sweep import sweep
from shmbridge.errors import InputError, describe
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment, attach
from shmbridge.jobs.consumer.supervisor import supervise
from shmbridge.jobs.job import Job
from shmbridge.jobs.processes.messages import EVENT, Assignment
from shmbridge.jobs.processes.own_programs import collect_seldom, die_with_launcher
from shmbridge.jobs.processes.signals import FATAL, deferring_stops, forget_stop, raise_on_signals
from shmbridge.jobs.producer.buffers import FIRST_GENERATION
from shmbridge.jobs.producer.dense_parts import read_into
from shmbridge.parallel.stripes import distributed
from shmbridge.parallel.world import launched_proc
from shmbridge.polling import Poller
from shmbridge.tensor import DensePart, Fitted, Stored

ERROR_PREFIX = "shmbridge: "  # begins the line with an error that could not be sent over the bridge

_STDOUT_FD = 1
_PROGRESS_FIELDS = "transient", "done", "total"  # the extras of a log record, with which a terminal shows progress


def main(meta: str, job_segment: str) -> int:
    """Serve one round of the producer whose metadata file is `meta`. The segment `job_segment` has the Assignment.

    The exit status is always 0, and the round's state tells the outcome. On any other status, some launchers would kill
    the procs that are still tidying up.
    """
    die_with_launcher()
    collect_seldom()
    if launched_proc() == 0:
        logger = logging.getLogger("shmbridge")
        logger.addHandler(_Relay())
        logger.setLevel(logging.INFO)
    is_attached = False
    try:
        _await_tensor(WriterId.of(job_segment))
        with attach(meta, timeout=0) as x:
            is_attached = True
            raise_on_signals()
            _serve(x, job_segment)
    except BaseException as error:
        sweep()  # This comes first, because printing fails if the parent was killed.
        if not is_attached:  # Otherwise the parent has the message already.
            print(f"{ERROR_PREFIX}{describe(error)}", file=sys.stderr)
    return 0


class _Relay(logging.Handler):
    """A _Relay sends log messages to the parent, which has the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        extra = {key: value for key, value in vars(record).items() if key in _PROGRESS_FIELDS}
        _send({"level": record.levelno, "text": record.getMessage(), **extra})


def _send(event: dict[str, Any]) -> None:
    """Send an event to the parent, as one line of standard output."""
    with suppress(OSError):  # The parent has died, which the fit will notice at its next pause.
        os.write(_STDOUT_FD, f"{EVENT}{json.dumps(event)}\n".encode())


def _await_tensor(parent: WriterId) -> None:
    """Wait until the parent has written its parts, and load Numba meanwhile.

    MPI is started only afterwards. The parent may fail and end the procs, and MPI leaks if its start-up is cut short.
    """
    if is_writing_here(parent):
        with suppress(Exception):  # The fit will import this again, and can then tell the parent what is wrong.
            _ = on_demand.engines.open_engine
    poller = Poller()
    while is_writing_here(parent):
        poller.nap()
    if not run_is_alive_here(parent.run):
        sweep()  # This cannot wait, since a launcher may end all procs when the first of them prints.


def _serve(x: Attachment, job_segment: str) -> None:
    """Read the assignment, fit the tensor, and reply with the model."""
    assignment: Assignment = x.team.on_first(lambda: pickle.loads(segment.attach(job_segment).tobytes()))
    with deferring_stops(
        saves=assignment.job.output is not None, keeps_partial_model=assignment.job.keeps_partial_model
    ):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FATAL)  # The parent started this process with those blocked.
        if x.team.proc == 0:  # From now on, the parent can pass its signals on to this proc.
            _send({"pid": os.getpid(), "host": os.uname().nodename})
        with x.operation("decompose"):
            _check_team_size(x, assignment.procs)
            job = _with_data(assignment.job, x, job_segment)
            model = _fit(x, job)
        x.reply(model)


def _check_team_size(x: Attachment, procs: int) -> None:
    if x.team.size != procs:
        raise InputError(
            f"{procs} procs were asked for, but the launcher made an MPI world of {x.team.size}; "
            "set SHMBRIDGE_MPIEXEC to a launcher that takes -n, and belongs to the library that mpi4py loads"
        )


def _with_data(job: Job, x: Attachment, job_segment: str) -> Job:
    """Return `job` with the guess and the labels that came over the bridge. Fill the parts if they are still empty."""
    seconds = {**job.seconds, **x.seconds}
    labels = x.labels if x.team.proc == 0 else None
    if job.stored and not job.options.method.reads_steps:
        seconds["read"] = seconds.get("read", 0) + _read_own_part(x, job_segment, job.stored)
    return job._replace(seconds=seconds, guess=distributed(x.guess, x.team), labels=labels)


def _read_own_part(x: Attachment, job_segment: str, stored: Stored) -> float:
    """Fill this proc's part from the file `stored`, and return the seconds that the slowest proc took for that.

    The procs do this on the parent's behalf, so that no one process has to read the whole tensor.
    """
    began = time.perf_counter()
    with x.team.together():
        name = WriterId.of(job_segment).part(FIRST_GENERATION, x.team.proc)
        part = cast(DensePart, wrap_part(segment.attach(name, writable=True), name))
    read_into([part], stored, x.team)
    return max(x.team.gather_all(time.perf_counter() - began))


def _fit(x: Attachment, job: Job) -> Fitted:
    """Return the model. After Ctrl-C, return the best one so far if it was kept, so that the parent can keep it too."""
    try:
        return supervise(x.distributed, job, x)
    except KeyboardInterrupt:
        if not interactive.kept:
            raise
        forget_stop()
        return interactive.kept.pop()
