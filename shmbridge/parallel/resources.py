"""Find the cores and the memory that this job may use, and each proc's share of them.

Every function that takes a team is collective.
"""

import logging
import math
import os
from contextlib import suppress
from typing import TypeVar

from shmbridge.errors import NoRoomError
from shmbridge.limits import NEGLIGIBLE_BYTES, available_address_space, available_memory, cpu_quota
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)

T = TypeVar("T")

# Open MPI's and MPICH's launchers set one of these. They are the parents of their procs, and may bind them to cores.
_BINDING_LAUNCHER_VARIABLES = {"OMPI_COMM_WORLD_SIZE", "PRTE_LAUNCHED", "MPI_LOCALNRANKS"}


def usable_cores() -> int:
    """Return how many cores this process can keep busy, within its affinity and its quota of processor time."""
    return int(max(1, min(len(os.sched_getaffinity(0)), cpu_quota())))


def default_threads(team: Team) -> int:
    """Return how many threads this proc should run: its cores, divided among the procs that may run on them."""
    cores = os.sched_getaffinity(0)
    cores_by_proc = _gather_on_host(team, cores)
    sharers = sum(1 for theirs in cores_by_proc if cores & theirs)  # this proc is among them
    share_of_cores = len(cores) / sharers
    share_of_quota = cpu_quota() / len(cores_by_proc)
    return int(max(1, min(share_of_cores, share_of_quota)))


def warn_of_binding(team: Team) -> None:
    """Warn if the launcher keeps the procs on proc 0's host off half or more of the cores that it may use itself."""
    host = os.uname().nodename
    offered: set[int] = set()
    if _BINDING_LAUNCHER_VARIABLES & set(os.environ):
        with suppress(OSError):
            offered = os.sched_getaffinity(os.getppid())
    used: set[int] = set()
    for their_host, cores in team.gather((host, os.sched_getaffinity(0))):
        if their_host == host:
            used |= cores
    if team.proc == 0 and 2 * len(used) <= len(offered):
        log.warning(
            "the launcher has bound the procs on %s to %d of its %d cores; to use all, give mpiexec --bind-to none",
            host,
            len(used),
            len(offered),
        )


def place_on_host(team: Team) -> int:
    """Return how many procs before this one share its host."""
    host = os.uname().nodename
    return team.gather_all(host)[: team.proc].count(host)


def require_memory(
    team: Team, size: float, purpose: str, available: float | None = None, mappable: float | None = None
) -> None:
    """Refuse, on every proc, if the procs of any host ask for more bytes than it has, or one for more than it may map.

    `size` is what this proc asks for, and `purpose` names that in the message. The limits are the present ones, unless
    `available` and `mappable` give earlier ones.
    """
    is_negligible = size * team.size <= NEGLIGIBLE_BYTES  # then it is not worth the time to look the limits up
    if available is None:
        available = math.inf if is_negligible else available_memory()
    if mappable is None:
        mappable = math.inf if is_negligible else available_address_space()
    # Nearly always there would be room even with all procs on one host, and then the sizes need not be gathered.
    may_lack_room = size * team.size > available or size > mappable
    if not team.any(may_lack_room):
        return
    needed = sum(_gather_on_host(team, size))
    with team.together():
        if needed > available:
            raise _no_room(purpose, needed, f"on {os.uname().nodename}", available)
        if size > mappable:
            raise _no_room(purpose, size, "in a process under ulimit -v", mappable)


def _no_room(purpose: str, needed: float, where: str, available: float) -> NoRoomError:
    return NoRoomError(
        f"{purpose} needs {needed / 2**30:,.1f} GiB of memory {where}, and {available / 2**30:,.1f} GiB "
        "are available; lower the rank, or renumber the indices of long modes without gaps"
    )


def procs_on_host(team: Team) -> int:
    """Return how many procs run on this one's host, itself included."""
    return len(_gather_on_host(team, None))


def _gather_on_host(team: Team, value: T) -> list[T]:
    """Return the values of the procs on this proc's host, its own included."""
    host = os.uname().nodename
    return [theirs for their_host, theirs in team.gather_all((host, value)) if their_host == host]


def on_every_proc(model: Fitted, team: Team) -> Fitted:
    """Return a copy of the `model` that proc 0 holds, if every proc has room for one. Collective."""
    size = team.on_first(lambda: sum(array.nbytes for array in model.arrays().values()))
    require_memory(team, size if team.proc else 0, "a copy of the model")
    return team.broadcast(model)
