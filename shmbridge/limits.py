"""Find how much memory and processor time the system allows this process."""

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

# Up to this many bytes are not checked, since filling them takes less time than finding what is available.
NEGLIGIBLE_BYTES = 16 << 20


def require_room(size: int, purpose: str, room: float | None = None) -> None:
    """Raise NoRoomError if `size` bytes exceed `room`, which by default is what this process can still allocate.

    `purpose` is the subject of the message, as in "a dense 9 x 9 tensor needs ...".
    """
    if size <= NEGLIGIBLE_BYTES:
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
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    return max(limit - mapped_pages * resource.getpagesize(), 0)


def available_memory() -> float:
    """Return the bytes that the processes of this job can still fill on this host."""
    free_kib = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    groups = _cgroup_files(
        ("memory.max", "memory.current", "memory.stat"),  # cgroup v2
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"),  # cgroup v1
    )
    free_on_host = [int(kib) * 1024 for kib in free_kib]
    free_in_groups = [_room_in_group(words) for words in groups]
    return min([math.inf, *free_on_host, *free_in_groups])


def _room_in_group(words: list[str]) -> float:
    """Return the bytes that one control group can still fill: its limit - its use + its cache of files.

    `words` holds the limit, the use, and then the names and values of ``memory.stat``. The cache counts as free since
    the kernel can drop it. It does not include /dev/shm.
    """
    limit, used, *names_and_values = words
    statistics = dict(zip(names_and_values[::2], map(int, names_and_values[1::2]), strict=True))
    if not limit.isdigit():  # "max" stands for no limit
        return math.inf
    cached = 0
    for name in "active_file", "inactive_file", "slab_reclaimable":
        # In cgroup v1, only the figures whose names begin with total_ include the groups below this one.
        cached += statistics.get(f"total_{name}", statistics.get(name, 0))
    return max(int(limit) - int(used) + cached, 1)


def cpu_quota() -> float:
    """Return how many cores' worth of time the control groups allow."""
    groups = _cgroup_files(
        ("cpu.max",),  # cgroup v2
        ("cpu.cfs_quota_us", "cpu.cfs_period_us"),  # cgroup v1
    )
    # A group without a limit gives its quota as "max" or -1.
    cores = [int(quota) / int(period) for quota, period in groups if quota.isdigit()]
    return min(cores, default=math.inf)


def _cgroup_files(*file_sets: tuple[str, ...]) -> Iterator[list[str]]:
    """Read each set of files in this process's control groups and their ancestors, wherever the whole set exists.

    Yield one list for each set that is found, with the words of all its files.
    """
    with suppress(OSError):
        for paths in _cgroup_paths(Path("/proc/self/cgroup").read_text(), file_sets):
            with suppress(OSError):
                yield [word for path in paths for word in path.read_text().split()]


@cache  # The search takes as long as several iterations of a small fit.
def _cgroup_paths(memberships: str, file_sets: tuple[tuple[str, ...], ...]) -> list[list[Path]]:
    """Return the paths of each set of files that exists. `memberships` is the text of /proc/self/cgroup."""
    folders = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        folders += [Path("/sys/fs/cgroup", controllers, ancestor) for ancestor in (group, *group.parents)]
    found = []
    for folder in folders:
        for names in file_sets:
            paths = [folder / name for name in names]
            if all(map(os.path.exists, paths)):
                found.append(paths)
    return found
