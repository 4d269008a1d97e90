"""Finding the team that this process belongs to. MPI starts only under a launcher, or if the caller has started it."""

import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shmbridge.bridge.segment import require_space
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.parallel.resources import usable_cores
from shmbridge.parallel.team import Team

NO_MPI = (
    "several procs need an MPI library, and none was found; load your cluster's MPI module, "
    "or run `pip install mpich` (the mpich extra) in this environment"
)
MPI_BYTES_PER_PROC = 5 << 20  # of /dev/shm, which MPICH does not reserve
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZE_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_PROC_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
CONSUMERS, PUBLISHERS = 0x53484D, 0x53484E  # their colours when the world is split
LONG_SPLIT = 10.0  # seconds


class _Side:
    """The procs that run the same kind of program as this one."""

    comm: Any = None
    proc = 0


_side, log = _Side(), logging.getLogger(__name__)


def launched_procs() -> int:
    """How many procs the launcher says that it started."""
    one_shell = "SLURM_PTY_PORT" in os.environ  # srun --pty counts tasks that it did not start
    return _first_number(_SIZE_VARIABLES[:-1] if one_shell else _SIZE_VARIABLES) or 1


def launched_proc() -> int:
    """This proc's number among those of its side. Until MPI has started, it counts those of any other side too."""
    if _side.comm:
        return _side.proc
    return _first_number(_PROC_VARIABLES) if launched_procs() > 1 else 0


def without_launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    """For a child that must not take itself for one of this job's procs."""
    marks = ("PMI_", "PMIX_", "OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_UNIVERSE", "MPI_LOCAL")
    return {k: v for k, v in env.items() if not k.startswith(marks) and k not in _SIZE_VARIABLES + _PROC_VARIABLES}


def _first_number(variables: tuple[str, ...]) -> int:
    return next((int(os.environ[name]) for name in variables if os.environ.get(name, "").isdigit()), 0)


def team_of(comm: Any) -> Team:
    """A team over an mpi4py communicator; None means this process alone."""
    if comm is None or comm.size == 1:
        return Team()
    from shmbridge.parallel.mpi import WORLD, MpiTeam

    team = MpiTeam(comm)
    if comm.size == WORLD.size:
        _unlink_mpich_segments()
    return team


def world_comm(colour: int = CONSUMERS) -> Any:
    """``COMM_WORLD``, without any other programs of the same launch; or None for a process on its own."""
    expected, started = launched_procs(), "mpi4py.MPI" in sys.modules
    if expected == 1 and not started:
        return None
    if not started:
        _prepare_for_mpi(expected)
    try:
        from shmbridge.parallel import mpi
    except (ImportError, RuntimeError) as error:
        raise ShmBridgeError(NO_MPI) from error
    comm = mpi.WORLD
    if comm.size == 1 < expected:
        raise InputError(
            f"the launcher started {expected} procs, but each is alone in its MPI world; "
            f"use the launcher that belongs to the library that mpi4py loads ({mpi.library_name()})"
        )
    if not _side.comm:
        with _warning_if_slow(comm.rank in (0, comm.size - 1)):
            _side.comm = mpi.split_world(colour)
        _side.proc = _side.comm.rank
        _unlink_mpich_segments()
    return _side.comm


@contextmanager
def _warning_if_slow(speaks: bool) -> Iterator[None]:
    advice = "still waiting for the other procs of this launch; a producer among them must begin with MPI_Comm_split"
    timer = threading.Timer(LONG_SPLIT, log.warning, [advice], {"extra": {"every_proc": True}})
    if speaks:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _prepare_for_mpi(procs: int) -> None:
    is_forked = "PMI_FD" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ  # then all are on this node
    local_procs = _first_number(_LOCAL_SIZE_VARIABLES) or (procs if is_forked else 1)
    if local_procs > usable_cores():
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # or waiting procs starve working ones
    try:
        require_space(MPI_BYTES_PER_PROC * local_procs)
    except ShmBridgeError as error:
        # Starting would end in SIGBUS, and a plain exit would leave other nodes' procs waiting in MPI_Init for ever.
        print(f"shmbridge: MPI cannot start: {error}", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)


def _unlink_mpich_segments() -> None:
    """MPICH leaves these behind if the job is killed. Every proc has mapped them by now, so the names can go."""
    for name in re.findall(r"/dev/shm/mpich_(?:vci_)?shm_\w+$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        with suppress(OSError):
            os.unlink(name)
