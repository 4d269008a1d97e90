"""Look after the MPI library's own use of /dev/shm: make sure that it has room, and remove the files that it leaves."""

import fcntl
import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shmbridge.bridge.segment import SHM_DIR, require_space

_BYTES_PER_PROC = 5 << 20  # MPICH needs about so many in /dev/shm for each proc, and does not reserve them
_AMPLE_BYTES = 1 << 30  # with so many more free, UCX will not come near its limit

# These patterns match the names of the libraries' segments. UCX is a transport that MPI libraries use.
_MPICH_NAME = r"mpich_(?:vci_)?shm_\w+"
_UCX_NAME = r"ucx_shm_posix_\w+"


def make_room(local_procs: int) -> None:
    """Refuse if MPI cannot start so many procs on this node, and keep UCX out of a /dev/shm that is small.

    UCX gives up /dev/shm once less than 16 MiB of it are free, and crashes if that happens in the middle of its own
    start. With a minimum that is never met, it takes System V's shared memory from the first.
    """
    needed = _BYTES_PER_PROC * local_procs
    require_space(needed)
    space = os.statvfs(SHM_DIR)
    has_limit = space.f_blocks > 0
    free_bytes = space.f_bavail * space.f_frsize
    if has_limit and free_bytes < needed + _AMPLE_BYTES:
        os.environ.setdefault("UCX_POSIX_SHM_MIN_SIZE", "inf")


def unlink_mapped() -> None:
    """Remove the names of MPICH's segments, which a killed job would leave. Every proc must have mapped them."""
    maps = Path("/proc/self/maps").read_text()
    for path in re.findall(f"{SHM_DIR}/{_MPICH_NAME}$", maps, re.MULTILINE):
        with suppress(OSError):
            os.unlink(path)


def names() -> set[str]:
    """Return the names of the segments that MPI libraries have on this node."""
    return {name for name in os.listdir(SHM_DIR) if re.fullmatch(f"{_MPICH_NAME}|{_UCX_NAME}", name)}


def remove_abandoned(candidates: Iterable[str]) -> None:
    """Remove the named segments if no process has them open or mapped, as after a death in MPI's start-up.

    The kernel grants a write lease only on such a file, whichever containers share it.
    """
    for name in candidates:
        with suppress(OSError), open(SHM_DIR / name, "rb", opener=_open_at_once) as file:
            # A lease's holder gets a signal if another process opens the file. The default one, SIGIO, is fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(SHM_DIR / name)


def _open_at_once(path: str, flags: int) -> int:
    """Open a file without following a link, and without waiting if it is a pipe or another process has a lease."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
