"""Finding the team that this process belongs to. MPI starts only under a launcher, or if the caller has started it."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shmbridge import on_demand
from shmbridge.errors import LaunchError, ShmBridgeError
from shmbridge.parallel import mpi_segments
from shmbridge.parallel.launchers import launch
from shmbridge.parallel.resources import usable_cores
from shmbridge.parallel.team import Team

log = logging.getLogger(__name__)

NO_MPI = (
    "several procs need an MPI library, and none was found; load your cluster's MPI module, "
    "or run `pip install mpich` (the mpich extra) in this environment"
)
LONG_SPLIT = 10.0  # seconds

# The colours by which the world is split.
CONSUMERS = 0x53484D
PUBLISHERS = 0x53484E


class _Side:
    """The procs that run the same kind of program as this one."""

    comm: Any = None
    proc = 0


_side = _Side()


def launched_proc() -> int:
    """Return this proc's number among those of its side. Until MPI has started, those of any other side count too."""
    return _side.proc if _side.comm else launch().proc


def team_of(comm: Any) -> Team:
    """Return a team over an mpi4py communicator. None means this process alone."""
    if comm is None or comm.size == 1:
        return Team()
    team = on_demand.mpi.MpiTeam(comm)
    if comm.size == on_demand.mpi.WORLD.size:
        mpi_segments.unlink_mapped()
    return team


def world_comm(colour: int = CONSUMERS) -> Any:
    """Return ``COMM_WORLD`` without any other programs of the same launch, or None for a process on its own."""
    launched = launch()
    if "mpi4py.MPI" not in sys.modules:
        if not launched.may_have_peers:
            return None
        _prepare_for_mpi(launched.local_procs)
    try:
        comm = on_demand.mpi.WORLD
    except (ImportError, RuntimeError) as error:
        raise ShmBridgeError(NO_MPI) from error
    if comm.size == 1 < launched.least_procs:
        raise LaunchError(
            f"the launcher started {launched.procs or 'several'} procs, but each is alone in its MPI world; "
            f"use the launcher that belongs to the library that mpi4py loads ({on_demand.mpi.library_name()})"
        )
    if not _side.comm:
        with _warning_if_slow(comm.rank in (0, comm.size - 1)):
            _side.comm = on_demand.mpi.split_world(colour)
        _side.proc = _side.comm.rank
        mpi_segments.unlink_mapped()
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


def _prepare_for_mpi(local_procs: int) -> None:
    if local_procs > usable_cores():
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # or waiting procs starve working ones
    try:
        mpi_segments.make_room(local_procs)
    except ShmBridgeError as error:
        # Starting would end in SIGBUS, and a plain exit would leave other nodes' procs waiting in MPI_Init for ever.
        print(f"shmbridge: MPI cannot start: {error}", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)
