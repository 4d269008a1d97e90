"""The cores and memory that this job may use, and each proc's share of them."""

import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shmbridge.errors import NoRoomError
from shmbridge.parallel.team import Team

log = logging.getLogger(__name__)


def usable_cores() -> int:
    return int(max(1, min(len(os.sched_getaffinity(0)), _cpu_quota())))


SLIGHT = 16 << 20  # bytes that take less time to fill than it takes to find what is available


def default_threads(team: Team) -> int:
    """This proc's cores, divided among the procs that may run on them."""
    host, cores = os.uname().nodename, os.sched_getaffinity(0)
    neighbours = [theirs for where, theirs in team.gather_all((host, cores)) if where == host]
    rivals = sum(bool(cores & theirs) for theirs in neighbours)
    return int(max(1, min(len(cores) / rivals, _cpu_quota() / len(neighbours))))


def warn_of_binding(team: Team) -> None:
    """If the launcher keeps a host's procs off cores that it may use itself."""
    host, offered = os.uname().nodename, set[int]()
    with suppress(OSError):
        if {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"} & set(os.environ):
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


def require_memory(team: Team, size: float, purpose: str, available: float | None = None) -> None:
    """Refuse, on every proc, if the procs of any host ask for more bytes than it has."""
    host, available = os.uname().nodename, available or (available_memory() if size * team.size > SLIGHT else math.inf)
    if not team.any(size * team.size > available):
        return
    needed = sum(theirs for where, theirs in team.gather_all((host, size)) if where == host)
    with team.together():
        if needed > available:
            raise NoRoomError(
                f"{purpose} needs {needed / 2**30:,.1f} GiB of memory on {host}, and {available / 2**30:,.1f} GiB "
                "are available; lower the rank, or renumber the indices of long modes without gaps"
            )


def spare_memory(team: Team) -> float:
    """This proc's share of half of the bytes that its host has available."""
    host = os.uname().nodename
    return available_memory() / 2 / team.gather_all(host).count(host)


def available_memory() -> float:
    free = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    groups = _cgroup_files(
        ("memory.max", "memory.current", "memory.stat"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"),
    )
    return min([math.inf, *(int(kib) * 1024 for kib in free), *map(_room_in_group, groups)])


def _room_in_group(words: list[str]) -> float:
    """The cache of files can be dropped. /dev/shm is not counted among that."""
    limit, used, *pairs = words
    figures = dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))
    cached = sum(
        figures.get(f"total_{name}", figures.get(name, 0))
        for name in ("active_file", "inactive_file", "slab_reclaimable")
    )
    return max(int(limit) - int(used) + cached, 1) if limit.isdigit() else math.inf


def _cpu_quota() -> float:
    quotas = _cgroup_files(("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((int(quota) / int(period) for quota, period in quotas if quota.isdigit()), default=math.inf)


def _cgroup_files(*choices: tuple[str, ...]) -> Iterator[list[str]]:
    """The words in each choice of files, in this process's control groups and their ancestors."""
    with suppress(OSError):
        for paths in _cgroup_paths(Path("/proc/self/cgroup").read_text(), choices):
            with suppress(OSError):
                yield [word for path in paths for word in path.read_text().split()]


@cache
def _cgroup_paths(groups: str, choices: tuple[tuple[str, ...], ...]) -> list[list[Path]]:
    """Those that exist. Looking for them takes as long as several iterations of a small fit."""
    folders = []
    for line in groups.splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        folders += [Path("/sys/fs/cgroup", controllers, ancestor) for ancestor in (group, *group.parents)]
    files = [[folder / name for name in names] for folder in folders for names in choices]
    return [paths for paths in files if all(map(os.path.exists, paths))]
