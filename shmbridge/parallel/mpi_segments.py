"""The MPI library's own use of /dev/shm: making sure of its room, and removing the files that it leaves."""

import fcntl
import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shmbridge.bridge.segment import SHM_DIR, require_space

BYTES_PER_PROC = 5 << 20  # MPICH does not reserve them
AMPLE_BYTES = 1 << 30

_NAME = r"(?:mpich_(?:vci_)?shm|ucx_shm_posix)_\w+"


def make_room(local_procs: int) -> None:
    """Refuse if MPI cannot start so many procs on this node, and keep UCX out of a /dev/shm that is small.

    UCX gives up /dev/shm once less than 16 MiB of it are free, and crashes if that happens in the middle of its own
    start. With a minimum that is never met, it takes System V's shared memory from the first.
    """
    needed = BYTES_PER_PROC * local_procs
    require_space(needed)
    space = os.statvfs(SHM_DIR)
    if space.f_blocks and space.f_bavail * space.f_frsize < needed + AMPLE_BYTES:  # no blocks means no limit
        os.environ.setdefault("UCX_POSIX_SHM_MIN_SIZE", "inf")


def unlink_mapped() -> None:
    """Remove the names of MPICH's segments, which a killed job would leave. Every proc must have mapped them."""
    maps = Path("/proc/self/maps").read_text()
    for path in re.findall(rf"{SHM_DIR}/mpich_(?:vci_)?shm_\w+$", maps, re.MULTILINE):
        with suppress(OSError):
            os.unlink(path)


def names() -> set[str]:
    """Return the names of the segments that MPI libraries have on this node."""
    return {name for name in os.listdir(SHM_DIR) if re.fullmatch(_NAME, name)}


def remove_abandoned(candidates: Iterable[str]) -> None:
    """Remove those of these segments that no process has open or mapped, as after a death in MPI's start-up.

    The kernel grants a write lease only on such a file, whichever containers share it.
    """
    for name in candidates:
        with suppress(OSError), open(SHM_DIR / name, "rb", opener=_open_at_once) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # if another opens it now; the default, SIGIO, is fatal
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(SHM_DIR / name)


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
