"""Creating, opening, mapping and removing POSIX shared memory segments."""

import ctypes
import errno
import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import posix_ipc
from numpy.typing import NDArray

from shmbridge.bridge.layout import ALIGNMENT
from shmbridge.bridge.names import SEGMENT_NAME
from shmbridge.errors import InputError, ShmBridgeError

SHM_DIR = Path("/dev/shm")
WORTH_MAPPING = 1 << 20  # bytes; a process can have only so many mappings

Memory = NDArray[np.uint8]

# Python's mmap keeps a descriptor open per mapping, and a node can hold more parts than a process may have descriptors.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class MissingSegmentError(InputError):
    """The segment is not on this node."""


def own_segments(prefix: str = "shmbridge-") -> dict[str, os.stat_result]:
    """This user's segments on this node."""
    found = {}
    for name in os.listdir(SHM_DIR):
        if name.startswith(prefix) and SEGMENT_NAME.fullmatch(name):
            with suppress(FileNotFoundError):
                status = os.lstat(SHM_DIR / name)
                if status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode):
                    found[name] = status
    return found


def create_fd(name: str) -> int:
    try:
        fd: int = posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode=0o600).fd
    except (posix_ipc.Error, OSError, ValueError) as error:
        raise ShmBridgeError(f"cannot create segment {name} in {SHM_DIR}: {error}") from None
    os.fchmod(fd, 0o600)  # whatever the umask
    return fd


def open_fd(name: str, writable: bool = False) -> int:
    try:
        status = os.lstat(SHM_DIR / name)
        if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise InputError(f"segment {name} belongs to user {status.st_uid}, and this is user {os.geteuid()}")
        fd: int = posix_ipc.SharedMemory(name, read_only=not writable).fd  # a size here would truncate or unlink it
    except (FileNotFoundError, posix_ipc.ExistentialError):
        raise MissingSegmentError(f"segment {name} is missing from {SHM_DIR} on {os.uname().nodename}") from None
    except posix_ipc.PermissionsError:
        raise InputError(f"cannot open segment {name}: permission denied") from None
    return fd


def unlink(name: str) -> None:
    with suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)


def require_space(size: int) -> None:
    space = os.statvfs(SHM_DIR)
    if space.f_blocks and space.f_bavail * space.f_frsize < size:  # no blocks means no limit
        raise _no_space(size)


def can_spare(size: int) -> bool:
    """Whether a segment is large enough to keep mapped, and leaves ample room."""
    space = os.statvfs(SHM_DIR)
    has_room = not space.f_blocks or space.f_bavail * space.f_frsize >= max(
        2 * size, space.f_blocks * space.f_frsize / 4
    )
    return size >= WORTH_MAPPING and has_room


def reserve(fd: int, size: int) -> None:
    """Take the pages now: on a full /dev/shm, ftruncate succeeds and the first touch is SIGBUS."""
    require_space(size)
    with growing_by(size):
        os.posix_fallocate(fd, 0, size)


@contextmanager
def growing_by(size: int) -> Iterator[None]:
    """Says what to do if /dev/shm is full."""
    try:
        yield
    except OSError as error:
        raise _no_space(size) if error.errno in (errno.ENOSPC, errno.EDQUOT) else error from None


def _no_space(size: int) -> ShmBridgeError:
    space = os.statvfs(SHM_DIR)
    return ShmBridgeError(
        f"{SHM_DIR} on {os.uname().nodename} is too small: {size:,} bytes are needed and "
        f"{space.f_bavail * space.f_frsize:,} are free; run `shmbridge clean`, or enlarge it "
        f"(docker run --shm-size=SIZE, or mount -o remount,size=SIZE {SHM_DIR})"
    )


def create(name: str, size: int) -> Memory:
    fd = create_fd(name)
    try:
        reserve(fd, size)
        return _map(fd, size, writable=True)
    except BaseException:
        unlink(name)
        raise
    finally:
        os.close(fd)


def attach(name: str, writable: bool = False) -> Memory:
    fd = open_fd(name, writable)
    try:
        size = os.fstat(fd).st_size
        return _map(fd, size, writable) if size else np.empty(0, np.uint8)
    finally:
        os.close(fd)


def _map(fd: int, size: int, writable: bool) -> Memory:
    """The mapping lasts as long as any view of the returned array."""
    address = _libc.mmap(None, size, mmap.PROT_READ | (mmap.PROT_WRITE * writable), mmap.MAP_SHARED, fd, 0)
    if address == -1:
        raise ShmBridgeError(f"cannot map {size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
    pages = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(pages) if writable else memoryview(pages).toreadonly(), np.uint8)


def view(memory: Memory, name: str, what: str, offset: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """`count` elements at `offset`, if they lie inside the segment."""
    end = offset + count * dtype.itemsize
    if offset % ALIGNMENT or not 0 < offset <= end <= memory.size:
        raise InputError(
            f"segment {name}: expected {what} aligned to {ALIGNMENT} within {memory.size} bytes, "
            f"found bytes {offset} to {end}"
        )
    return memory[offset:end].view(dtype)
