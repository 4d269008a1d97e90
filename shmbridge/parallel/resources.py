"""The cores and memory that this job may use, and each proc's share of them."""

import logging
import math
import os
from contextlib import suppress

from shmbridge.errors import NoRoomError
from shmbridge.limits import SLIGHT, available_address_space, available_memory, cpu_quota
from shmbridge.parallel.team import Team

log = logging.getLogger(__name__)


def usable_cores() -> int:
    return int(max(1, min(len(os.sched_getaffinity(0)), cpu_quota())))


def default_threads(team: Team) -> int:
    """This proc's cores, divided among the procs that may run on them."""
    host, cores = os.uname().nodename, os.sched_getaffinity(0)
    neighbours = [theirs for where, theirs in team.gather_all((host, cores)) if where == host]
    rivals = sum(bool(cores & theirs) for theirs in neighbours)
    return int(max(1, min(len(cores) / rivals, cpu_quota() / len(neighbours))))


def warn_of_binding(team: Team) -> None:
    """If the launcher keeps a host's procs off cores that it may use itself."""
    host, offered = os.uname().nodename, set[int]()
    with suppress(OSError):
        if {"OMPI_COMM_WORLD_SIZE", "PRTE_LAUNCHED", "MPI_LOCALNRANKS"} & set(os.environ):
            offered = os.sched_getaffinity(os.getppid())
    everyones = team.gather((host, os.sched_getaffinity(0)))
    used = set().union(*(cores for where, cores in everyones if where == host))
    if team.proc == 0 and 2 * len(used) <= len(offered):
        log.warning(
            "the launcher has bound the procs on %s to %d of its %d cores; to use all, give mpiexec --bind-to none",
            *(host, len(used), len(offered)),
        )


def place_on_host(team: Team) -> int:
    """How many procs before this one share its host."""
    host = os.uname().nodename
    return team.gather_all(host)[: team.proc].count(host)


def require_memory(
    team: Team, size: float, purpose: str, available: float | None = None, mappable: float | None = None
) -> None:
    """Refuse, on every proc, if the procs of any host ask for more bytes than it has, or one for more than it may map.

    Those limits are the present ones, unless `available` and `mappable` give earlier ones.
    """
    is_slight = size * team.size <= SLIGHT
    if available is None:
        available = math.inf if is_slight else available_memory()
    if mappable is None:
        mappable = math.inf if is_slight else available_address_space()
    if not team.any(size * team.size > available or size > mappable):
        return
    host = os.uname().nodename
    needed = sum(theirs for where, theirs in team.gather_all((host, size)) if where == host)
    with team.together():
        if needed > available:
            raise _no_room(purpose, needed, f"on {host}", available)
        if size > mappable:
            raise _no_room(purpose, size, "in a process under ulimit -v", mappable)


def _no_room(purpose: str, needed: float, where: str, available: float) -> NoRoomError:
    return NoRoomError(
        f"{purpose} needs {needed / 2**30:,.1f} GiB of memory {where}, and {available / 2**30:,.1f} GiB "
        "are available; lower the rank, or renumber the indices of long modes without gaps"
    )


def spare_memory(team: Team) -> float:
    """This proc's share of half of the bytes that its host has available."""
    host = os.uname().nodename
    return available_memory() / 2 / team.gather_all(host).count(host)
