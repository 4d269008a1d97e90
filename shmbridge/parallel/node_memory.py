"""Make arrays that the procs of one node share.

The node's first proc creates an anonymous file in memory, and the others open it through /proc. So the arrays need no
room in /dev/shm, and have no name that a killed job could leave behind.
"""

import ctypes
import math
import mmap
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmbridge.errors import NoRoomError
from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team

_HUGE_PAGE_BYTES = 2 << 20  # Linux's usual size

# These are Linux's constants, which Python's mmap module lacks.
_MAP_FIXED = 0x10  # map at exactly the given address
_MADV_COLLAPSE = 25  # turn small pages into huge ones at once

# Python's mmap cannot map at a given address, so C's is called.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


class _MemoryFile(NamedTuple):
    """A _MemoryFile tells other procs where to open the first proc's file, and how to know that it is the right one."""

    path: str
    status: os.stat_result


def node_identity() -> tuple[object, ...]:
    """Return a value that is equal on the procs that may be able to open each other's files through /proc."""
    host = os.uname().nodename
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return host, boot_id, os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/user")
    return (host,)


def can_share(node: Team) -> bool:
    """Return whether the procs of `node` can share arrays of any size. This is collective."""
    try:
        _shared_bytes(node, 1)
    except NoRoomError:
        return False
    file_size_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # it holds for files in memory too
    return not node.any(file_size_limit != resource.RLIM_INFINITY)


def shared_zeros(node: Team, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros whose memory all procs of `node` share. This is collective."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _shared_bytes(node, max(size, 1))  # nothing empty can be mapped
    return memory[:size].view(dtype).reshape(shape)


def _shared_bytes(node: Team, size: int) -> NDArray[np.uint8]:
    """Return `size` zero bytes that all procs of `node` share, or raise `NoRoomError` on all of them."""
    page_bytes = _HUGE_PAGE_BYTES if size >= _HUGE_PAGE_BYTES else mmap.PAGESIZE
    pages = -(-size // page_bytes)
    # The first proc closes its file only after `together` has ended, by when all the others have opened it.
    # The broadcast may stand within `together`, since no error can keep a proc from reaching it.
    with ExitStack() as cleanup, node.together():
        created = None
        if node.proc == 0:
            with suppress(OSError):  # the others await the broadcast, and then all fail to open the file
                created = _create_file(pages * page_bytes, cleanup)
        try:
            descriptor = _open_file(node.broadcast(created), cleanup)
            memory = _map_file(descriptor, pages, page_bytes, own_pages=stripe_of(pages, node))
        except OSError as error:
            raise NoRoomError(f"the procs on {os.uname().nodename} cannot share {size:,} bytes: {error}") from None
    return memory[:size]


def _create_file(size: int, cleanup: ExitStack) -> _MemoryFile:
    descriptor = os.memfd_create("shmbridge")
    cleanup.callback(os.close, descriptor)
    os.ftruncate(descriptor, size)
    return _MemoryFile(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor))


def _open_file(file: _MemoryFile | None, cleanup: ExitStack) -> int:
    """Open the first proc's file, and return a descriptor that `cleanup` will close."""
    if file is None or not os.path.samestat(os.stat(file.path), file.status):
        raise OSError("the first proc's memory cannot be reached")
    descriptor = os.open(file.path, os.O_RDWR)
    cleanup.callback(os.close, descriptor)
    return descriptor


def _map_file(descriptor: int, pages: int, page_bytes: int, own_pages: tuple[int, int]) -> NDArray[np.uint8]:
    """Map a file at an address that is a multiple of `page_bytes`, and allocate this proc's range of its pages."""
    # A private mapping with one page to spare reserves the addresses, and the file is mapped over it. When the last
    # array on that reservation is dropped, it unmaps the file along with itself.
    reservation = mmap.mmap(-1, (pages + 1) * page_bytes, mmap.MAP_PRIVATE)
    memory = np.frombuffer(reservation, np.uint8)
    padding = -memory.ctypes.data % page_bytes
    address = memory.ctypes.data + padding
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, pages * page_bytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    start, stop = (page * page_bytes for page in own_pages)
    if start < stop:
        os.posix_fallocate(descriptor, start, stop - start)  # or a lack of memory could be a SIGBUS
        with suppress(OSError):  # rows are read at random, so small pages would miss the TLB
            reservation.madvise(_MADV_COLLAPSE, padding + start, stop - start)
    return memory[padding:]
