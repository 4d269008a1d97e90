"""The consumer that `run` and ``decompose(procs=...)`` launch: its arguments are META and JOB_SEGMENT."""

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
from shmbridge.bridge.names import Home
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.sweep import sweep
from shmbridge.errors import InputError, describe
from shmbridge.jobs import interactive
from shmbridge.jobs.consumer.attach import Attachment, attach
from shmbridge.jobs.consumer.supervisor import supervise
from shmbridge.jobs.job import Job
from shmbridge.jobs.processes.child import collect_seldom, die_with_launcher
from shmbridge.jobs.processes.messages import EVENT, Assignment
from shmbridge.jobs.processes.signals import FATAL, deferring_stops, forget_stop, raise_on_signals
from shmbridge.jobs.producer.dense_parts import read_into
from shmbridge.parallel.stripes import distributed
from shmbridge.parallel.world import launched_proc
from shmbridge.polling import Patience
from shmbridge.tensor import DensePart, Fitted, Stored


class _Relay(logging.Handler):
    """Progress goes to the parent, which has the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        extra = {key: value for key, value in vars(record).items() if key in ("transient", "done", "total")}
        _send({"level": record.levelno, "text": record.getMessage(), **extra})


def _send(event: dict[str, Any]) -> None:
    with suppress(OSError):  # the parent died, which the next pause will notice
        os.write(1, f"{EVENT}{json.dumps(event)}\n".encode())


def _await_tensor(parent: Home) -> None:
    """Load Numba while the parent reads. MPI starts only afterwards: a proc that is ended in its start-up leaks."""
    if is_writing_here(parent):
        with suppress(Exception):  # the fit imports it again, and can tell the parent what is wrong
            _ = on_demand.engines.open_engine
    patience = Patience()
    while is_writing_here(parent):
        patience.nap()
    if not run_is_alive_here(parent.run):  # now, since a launcher may end all procs when the first of them prints
        sweep()


def _read_own_part(x: Attachment, job_segment: str, stored: Stored) -> float:
    """On the parent's behalf, so that no process reads the whole tensor. Returns the seconds until all have."""
    began = time.perf_counter()
    with x.team.together():
        name = Home.of(job_segment).part(1, x.team.proc)
        part = cast(DensePart, wrap_part(segment.attach(name, writable=True), name))
    read_into([part], stored, x.team)
    return max(x.team.gather_all(time.perf_counter() - began))


def _check_size(x: Attachment, procs: int) -> None:
    if x.team.size != procs:
        raise InputError(
            f"{procs} procs were asked for, but the launcher made an MPI world of {x.team.size}; "
            "set SHMBRIDGE_MPIEXEC to a launcher that takes -n, and belongs to the library that mpi4py loads"
        )


def _fitted(x: Attachment, job: Job) -> Fitted:
    try:
        return supervise(x.distributed, job, x)
    except KeyboardInterrupt:
        if not interactive.kept:
            raise
        forget_stop()
        return interactive.kept.pop()


def main(meta: str, job_segment: str) -> int:
    die_with_launcher()
    collect_seldom()
    if launched_proc() == 0:
        logging.getLogger("shmbridge").addHandler(_Relay())
        logging.getLogger("shmbridge").setLevel(logging.INFO)
    attached = False
    try:
        _await_tensor(Home.of(job_segment))
        with attach(meta, timeout=0) as x:
            attached = True
            raise_on_signals()
            assignment: Assignment = x.team.on_first(lambda: pickle.loads(segment.attach(job_segment).tobytes()))
            with deferring_stops(assignment.job.output is not None, assignment.job.keeps):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, FATAL)
                if x.team.proc == 0:
                    _send({"pid": os.getpid(), "host": os.uname().nodename})
                with x.verb("decompose"):
                    _check_size(x, assignment.procs)
                    seconds, labels = {**assignment.job.seconds, **x.seconds}, None if x.team.proc else x.labels
                    if (stored := assignment.job.stored) and not assignment.job.options.method.reads_steps:
                        seconds["read"] = seconds.get("read", 0) + _read_own_part(x, job_segment, stored)
                    job = assignment.job._replace(seconds=seconds, guess=distributed(x.guess, x.team), labels=labels)
                    model = _fitted(x, job)
                x.reply(model)
    except BaseException as error:
        sweep()  # the parent may have been killed, and then printing fails
        if not attached:  # otherwise the producer has the message already
            print(f"shmbridge: {describe(error)}", file=sys.stderr)
    return 0  # the state tells the outcome; any other status would make some launchers kill procs that are tidying up
