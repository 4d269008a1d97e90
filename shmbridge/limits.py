"""The memory and the processor time that the system allows this process."""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path

from shmbridge.errors import NoRoomError

SLIGHT = 16 << 20  # bytes that take less time to fill than it takes to find what is available


def require_room(size: int, purpose: str, room: float | None = None) -> None:
    """Refuse to go on if `size` bytes exceed `room`, which by default is what this process can still allocate."""
    if size <= SLIGHT:
        return
    if room is None:
        room = min(available_memory(), available_address_space())
    if size > room:
        needed = Decimal(size) / 2**30  # a declared size can overflow a float
        amount = f"{needed:,.1f}" if needed < 10**9 else f"{needed:.1e}"
        raise NoRoomError(f"{purpose} needs {amount} GiB of memory, and {room / 2**30:,.1f} GiB are available")


def available_address_space() -> float:
    """Return the bytes that ``ulimit -v`` still lets this process map."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return max(limit - pages * resource.getpagesize(), 0)


def available_memory() -> float:
    """Return the bytes that the processes of this job can still fill on this host."""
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


def cpu_quota() -> float:
    """Return how many cores' worth of time the control groups allow."""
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
