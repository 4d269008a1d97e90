"""Find the team that this process belongs to.

MPI is used only under a launcher, or if the caller has started it. Importing `parallel.mpi` starts it, which is why
that is loaded on demand.
"""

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
_SLOW_SPLIT_SECONDS = 10.0  # a split of the world that takes longer probably lacks a proc, and gets a warning

# One launch may start both consumers and publishers. It is split by these colours, which no other program is likely to
# use: the first spells SHM.
CONSUMERS = 0x53484D
PUBLISHERS = 0x53484E


class _Side:
    """A _Side is the procs of a launch that run the same kind of program as this one."""

    comm: Any = None  # until the world has been split
    proc = 0  # this one's number among them


_side = _Side()


def launched_proc() -> int:
    """Return this proc's number among those of its side. Until MPI has started, it is among all that were launched."""
    return _side.proc if _side.comm else launch().proc


def team_of(comm: Any) -> Team:
    """Return a team over an mpi4py communicator. None means this process alone."""
    if comm is None or comm.size == 1:
        return Team()
    team = on_demand.mpi.MpiTeam(comm)
    if comm.size == on_demand.mpi.WORLD.size:  # then making the team has shown that every proc has started MPI
        mpi_segments.unlink_mapped()
    return team


def world_comm(colour: int = CONSUMERS) -> Any:
    """Return ``COMM_WORLD`` without any other programs of the same launch, or None for a process on its own.

    The first call is collective over the whole launch, and keeps the procs that give the same `colour`.
    """
    launched = launch()
    if "mpi4py.MPI" not in sys.modules:
        if not launched.may_have_peers:
            return None
        _prepare_for_mpi(launched.local_procs)
    try:
        comm = on_demand.mpi.WORLD
    except (ImportError, RuntimeError) as error:
        raise ShmBridgeError(NO_MPI) from error
    if comm.size == 1 and launched.least_procs > 1:
        raise LaunchError(
            f"the launcher started {launched.procs or 'several'} procs, but each is alone in its MPI world; "
            f"use the launcher that belongs to the library that mpi4py loads ({on_demand.mpi.library_name()})"
        )
    if not _side.comm:
        # If the launch has two programs, its first proc or its last is one of this program's.
        with _warning_if_slow(speaks=comm.rank in (0, comm.size - 1)):
            _side.comm = on_demand.mpi.split_world(colour)
        _side.proc = _side.comm.rank
        mpi_segments.unlink_mapped()
    return _side.comm


@contextmanager
def _warning_if_slow(speaks: bool) -> Iterator[None]:
    """Guard the split of the world: if it takes long, a proc that `speaks` warns of the likely cause."""
    advice = "still waiting for the other procs of this launch; a producer among them must begin with MPI_Comm_split"
    timer = threading.Timer(_SLOW_SPLIT_SECONDS, lambda: log.warning(advice, extra={"every_proc": True}))
    if speaks:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _prepare_for_mpi(local_procs: int) -> None:
    """Set MPI's environment for so many procs on this node, or end the process if they have no room to start."""
    if local_procs > usable_cores():
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")  # or waiting procs starve working ones
    try:
        mpi_segments.make_room(local_procs)
    except ShmBridgeError as error:
        # Starting would end in SIGBUS, and a plain exit would leave other nodes' procs waiting in MPI_Init for ever.
        print(f"shmbridge: MPI cannot start: {error}", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)
