"""Starting our own consumer procs for a publication, and seeing them off."""

import importlib.metadata
import json
import logging
import math
import os
import pickle
import re
import shlex
import shutil
import signal
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from shmbridge.bridge import segment
from shmbridge.errors import InputError, PeerError, ShmBridgeError
from shmbridge.jobs import interactive
from shmbridge.jobs.processes import worker
from shmbridge.jobs.processes.child import Child, describe_status
from shmbridge.jobs.processes.messages import EVENT, Assignment
from shmbridge.jobs.processes.signals import FATAL, defer_ctrl_c, deferring_stops, pending_signal, pending_stop
from shmbridge.jobs.producer.publication import Publication
from shmbridge.parallel import mpi_segments
from shmbridge.parallel.launchers import without_launcher_variables
from shmbridge.parallel.world import NO_MPI
from shmbridge.polling import Patience
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)

MAX_PROCS = 4096
SHOWN = 8  # lines from either end of what a launcher printed before it failed

_WORKER = [sys.executable, "-P", "-m", "shmbridge.jobs.processes.worker_main"]
_FORKER = "mpiexec.gforker"  # it often spins for up to two seconds after its procs have ended
_FORKERS_NOTICE = re.compile(r"^\[\d+\](\d+):Return code = 0, signaled with (.*)")

# Open MPI's --oversubscribe and --allow-run-as-root, and no binding of a proc's threads to one core.
_OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

# By these, launchers find a batch job's other nodes. The procs must stay here, where the parts are.
_ALLOCATIONS = ("SLURM_", "PBS_", "LSB_", "LSF_", "PE_HOSTFILE", "SGE_ROOT", "LOADL_", "COBALT_", "FLUX_URI")


class Command(NamedTuple):
    words: list[str]
    env: dict[str, str]


def consumer_command(procs: int) -> Command:
    """Fails now, before any data is read, if the procs cannot be started."""
    if not (isinstance(procs, int | np.integer) and 1 <= procs <= MAX_PROCS):
        raise InputError(f"`procs` is a whole number from 1 to {MAX_PROCS:,}, found {procs}")
    words = list(_WORKER)
    env = without_launcher_variables(os.environ) | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # a user's loss may be in their own module
        "OPENBLAS_NUM_THREADS": "1",
    }
    if procs == 1:
        return Command(words, env)
    chosen = shlex.split(os.environ.get("SHMBRIDGE_MPIEXEC", ""))
    if chosen and os.path.basename(chosen[0]) == "srun":
        here = [f"--nodelist={node}" for node in [os.environ.get("SLURMD_NODENAME")] if node]
        return Command([*chosen, "--nodes=1", *here, "-n", str(procs), *words], env)
    env = {name: value for name, value in env.items() if not name.startswith(_ALLOCATIONS)}
    if chosen:
        return Command([*chosen, "-n", str(procs), *words], _OPEN_MPI | env)
    if forker := _mpich_wheel_forker():  # with this transport, the job opens no network port
        return Command([forker, "-n", str(procs), *words], env | {"UCX_TLS": "self,sm"})
    if found := shutil.which("mpiexec", path=os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])):
        return Command([found, "-n", str(procs), *words], _OPEN_MPI | env)
    raise InputError(NO_MPI)


def _mpich_wheel_forker() -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("mpich") or ():
            if file.name == _FORKER:
                return os.path.normpath(str(file.locate()))
    return None


def _work_here(meta: str, job_segment: str) -> int:
    logging.getLogger("shmbridge").handlers.clear()  # the parent's
    return worker.main(meta, job_segment)


class Consumers:
    """They start at once, and wait while `shared` is filled."""

    def __init__(self, shared: Publication, command: Command, may_fork: bool) -> None:
        """`may_fork` if this process has started nothing that a copy of it would lack, such as MPI or CUDA."""
        self._shared = shared
        self._job_segment = shared.home.name("job")
        self._is_asked = False
        self._earlier_mpi_segments = mpi_segments.names()
        self._first_proc: int | None = None  # its process id, if it is on this host
        self._saving: Patience | None = None
        self._noise: deque[str] = deque(maxlen=200)
        arguments = str(shared.meta), self._job_segment
        forks = may_fork and command.words == _WORKER and threading.active_count() == 1
        program = partial(_work_here, *arguments) if forks else [*command.words, *arguments]
        # A batch system sends SIGTERM to every process, and a launcher that got it would kill the procs before they
        # save. So it starts with such signals blocked, and the workers unblock them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FATAL)
        try:
            lingers = os.path.basename(command.words[0]) == _FORKER
            self._child = Child(program, command.env, self._on_line, self._on_line, lingers=lingers)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_asked:  # they are still waiting, and have nothing to tidy up
            self._child.stop(0, signal.SIGINT, 2)

    def fit(self, assignment: Assignment, guess: Fitted | None) -> Fitted:
        """Closes the publication, which also tells the consumers to end."""
        pickled = pickle.dumps(assignment)
        segment.create(self._job_segment, len(pickled))[:] = np.frombuffer(pickled, np.uint8)
        with deferring_stops(assignment.job.output is not None, assignment.job.keeps):
            try:
                try:
                    self._is_asked = True
                    self._shared.ask(init=guess, stream=assignment.job.options.stream)
                    log.info("starting the consumers", extra={"transient": True})
                    defer_ctrl_c()
                    model = self._shared.wait(math.inf, give_up=self._reason_to_give_up)
                    if model.stop_reason != "interrupted":
                        return model
                    interactive.kept.append(model)
                    raise KeyboardInterrupt
                finally:
                    self._shared.close()
                    self._child.stop(2, signal.SIGINT, 2)
                    mpi_segments.remove_abandoned(mpi_segments.names() - self._earlier_mpi_segments)
            except PeerError as error:
                raise pending_stop() or PeerError(f"{error}{self._explanation()}") from None

    def _on_line(self, line: str) -> None:
        if not line.startswith(EVENT):
            self._noise.append(_FORKERS_NOTICE.sub(r"proc \1 was ended by a signal: \2.", line))
            return
        with suppress(ValueError):  # another proc's output cut into the line
            event = json.loads(line.removeprefix(EVENT))
            if "pid" in event:
                self._first_proc = event["pid"] if event["host"] == os.uname().nodename else None
            else:
                log.log(event.pop("level"), "%s", event.pop("text"), extra=event)

    def _reason_to_give_up(self) -> ShmBridgeError | None:
        status = self._child.status
        if status == 0:  # which tells nothing: the forker ends so whatever became of its procs
            return PeerError("the consumers ended before they replied")
        if status is not None:
            return PeerError(f"the consumers' launcher {describe_status(status)} before they replied")
        if (number := pending_signal()) and self._first_proc and not self._saving:
            self._saving = Patience(60)
            with suppress(ProcessLookupError):
                os.kill(self._first_proc, number)
        if number and (not self._saving or self._saving.spent):
            return PeerError("stopped by a signal")
        return None

    def _explanation(self) -> str:
        """The part of the consumers' own output that best explains an end without a message."""
        lines = [line.strip() for line in list(self._noise) if any(c.isalpha() for c in line)]
        ours = [line.removeprefix("shmbridge: ") for line in lines if line.startswith("shmbridge: ")]
        shown = ours[:1] or (lines if len(lines) <= 2 * SHOWN else [*lines[:SHOWN], "...", *lines[-SHOWN:]])
        return f" ({' '.join(shown)})" if lines else ""
