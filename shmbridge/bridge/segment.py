"""Create, open, map and remove POSIX shared memory segments."""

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

SHM_DIR = Path("/dev/shm")  # where Linux shows the segments as files
_WORTH_MAPPING_BYTES = 1 << 20  # A smaller segment is better copied, since a process can have only so many mappings.
_MAP_FAILED = -1  # what C's mmap returns in place of an address

Memory = NDArray[np.uint8]  # the bytes of a mapped segment

# We call C's mmap, since Python's keeps a descriptor open for each mapping, and a node can hold more parts than a
# process may have descriptors.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class MissingSegmentError(InputError):
    """The segment is not on this node."""


def own_segments(prefix: str = "shmbridge-") -> dict[str, os.stat_result]:
    """Return the status of each of this user's segments on this node whose name begins with `prefix`, by name."""
    found = {}
    for name in os.listdir(SHM_DIR):
        if name.startswith(prefix) and SEGMENT_NAME.fullmatch(name):
            with suppress(FileNotFoundError):
                status = os.lstat(SHM_DIR / name)
                if status.st_uid == os.geteuid() and stat.S_ISREG(status.st_mode):
                    found[name] = status
    return found


def create_fd(name: str) -> int:
    """Create an empty segment that only this user can open, and return its descriptor. The name must be unused."""
    try:
        fd: int = posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode=0o600).fd
    except (posix_ipc.Error, OSError, ValueError) as error:
        raise ShmBridgeError(f"cannot create segment {name} in {SHM_DIR}: {error}") from None
    os.fchmod(fd, 0o600)  # The umask may have taken some of these permissions away.
    return fd


def open_fd(name: str, writable: bool = False) -> int:
    """Open an existing segment, and return its descriptor. Refuse one that belongs to another user."""
    try:
        status = os.lstat(SHM_DIR / name)
        if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise InputError(f"segment {name} belongs to user {status.st_uid}, and this is user {os.geteuid()}")
        # Pass no size, or posix_ipc would truncate the segment, and unlink it if that fails.
        fd: int = posix_ipc.SharedMemory(name, read_only=not writable).fd
    except (FileNotFoundError, posix_ipc.ExistentialError):
        raise MissingSegmentError(f"segment {name} is missing from {SHM_DIR} on {os.uname().nodename}") from None
    except posix_ipc.PermissionsError:
        raise InputError(f"cannot open segment {name}: permission denied") from None
    return fd


def unlink(name: str) -> None:
    """Remove a segment, if it exists. Mappings of it stay valid."""
    with suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)


def require_space(size: int) -> None:
    """Raise an error if /dev/shm has fewer than `size` bytes free."""
    space = os.statvfs(SHM_DIR)
    has_limit = space.f_blocks > 0
    if has_limit and _free_bytes(space) < size:
        raise _no_space_error(size)


def is_worth_keeping_mapped(size: int) -> bool:
    """Tell whether a segment of `size` bytes had better stay mapped than be copied.

    It must be large, and /dev/shm must have ample room besides: twice `size`, and a quarter of its capacity.
    """
    space = os.statvfs(SHM_DIR)
    capacity = space.f_blocks * space.f_frsize  # 0 if there is no limit
    has_room = not capacity or _free_bytes(space) >= max(2 * size, capacity / 4)
    return size >= _WORTH_MAPPING_BYTES and has_room


def _free_bytes(space: os.statvfs_result) -> int:
    return space.f_bavail * space.f_frsize


def reserve(fd: int, size: int) -> None:
    """Grow a new segment to `size` bytes, and allocate its pages now.

    On a full /dev/shm, ftruncate would succeed, and the first touch of a page would raise SIGBUS.
    """
    require_space(size)
    with growing_by(size):
        os.posix_fallocate(fd, 0, size)


@contextmanager
def growing_by(size: int) -> Iterator[None]:
    """Wrap code that adds `size` bytes to a segment. If /dev/shm is full, raise an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _no_space_error(size) from None
        raise


def _no_space_error(size: int) -> ShmBridgeError:
    free = _free_bytes(os.statvfs(SHM_DIR))
    return ShmBridgeError(
        f"{SHM_DIR} on {os.uname().nodename} is too small: {size:,} bytes are needed and "
        f"{free:,} are free; run `shmbridge clean`, or enlarge it "
        f"(docker run --shm-size=SIZE, or mount -o remount,size=SIZE {SHM_DIR})"
    )


def create(name: str, size: int) -> Memory:
    """Create a segment of `size` zero bytes, and return a writable mapping of it."""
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
    """Map the whole of an existing segment."""
    fd = open_fd(name, writable)
    try:
        size = os.fstat(fd).st_size
        return _map(fd, size, writable) if size else np.empty(0, np.uint8)
    finally:
        os.close(fd)


def _map(fd: int, size: int, writable: bool) -> Memory:
    """Map `size` bytes of a segment as an array. The mapping lasts as long as any view of that array."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
    address = _libc.mmap(None, size, protection, mmap.MAP_SHARED, fd, 0)
    if address == _MAP_FAILED:
        raise ShmBridgeError(f"cannot map {size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
    pages = (ctypes.c_uint8 * size).from_address(address)
    unmap = weakref.finalize(pages, _libc.munmap, address, size)
    unmap.atexit = False  # Views may still be in use while Python exits.
    return np.frombuffer(memoryview(pages) if writable else memoryview(pages).toreadonly(), np.uint8)


def view(memory: Memory, name: str, what: str, offset: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """Return a view of `count` elements from the byte `offset` on, which must be aligned and lie inside `memory`.

    For the error message, `name` is the segment's name, and `what` says what the elements are.
    """
    end = offset + count * dtype.itemsize
    if offset % ALIGNMENT or not 0 < offset <= end <= memory.size:
        raise InputError(
            f"segment {name}: expected {what} aligned to {ALIGNMENT} within {memory.size} bytes, "
            f"found bytes {offset} to {end}"
        )
    return memory[offset:end].view(dtype)
