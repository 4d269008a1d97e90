"""Arrays that a node's procs share. They need no room in /dev/shm, and have no name that a kill could leave."""

import ctypes
import math
import mmap
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmbridge.errors import NoRoomError
from shmbridge.parallel.stripes import stripe_of
from shmbridge.parallel.team import Team

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


def place() -> tuple[object, ...]:
    """The same for procs that may be able to open each other's files through /proc."""
    with suppress(OSError):
        spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user"))
        return os.uname().nodename, Path("/proc/sys/kernel/random/boot_id").read_text(), *spaces
    return (os.uname().nodename,)


def can_share(node: Team) -> bool:
    """A limit on the size of files holds for these too."""
    try:
        _shared_bytes(node, 1)
    except NoRoomError:
        return False
    return not node.any(resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY)


def shared_zeros(node: Team, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Collective."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return _shared_bytes(node, max(size, 1))[:size].view(dtype).reshape(shape)


def _shared_bytes(node: Team, size: int) -> NDArray[np.uint8]:
    unit = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    pages = -(-size // unit)
    with ExitStack() as held, node.together():
        try:
            first = None if node.proc else _created(pages * unit, held)
        except OSError:
            first = None
        try:
            fd = _opened(node.broadcast(first), held)
            area = mmap.mmap(-1, (pages + 1) * unit, mmap.MAP_PRIVATE)  # it unmaps what is put in its place
            memory = np.frombuffer(area, np.uint8)
            skip, access = -memory.ctypes.data % unit, mmap.PROT_READ | mmap.PROT_WRITE
            if _libc.mmap(memory.ctypes.data + skip, pages * unit, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            start, stop = (page * unit for page in stripe_of(pages, node))
            if start < stop:
                os.posix_fallocate(fd, start, stop - start)  # or a lack of memory could be a SIGBUS
                with suppress(OSError):  # rows are read at random, so small pages would miss the TLB
                    area.madvise(_MADV_COLLAPSE, skip + start, stop - start)
        except OSError as error:
            raise NoRoomError(f"the procs on {os.uname().nodename} cannot share {size:,} bytes: {error}") from None
    return memory[skip : skip + size]


def _created(size: int, held: ExitStack) -> tuple[str, os.stat_result]:
    held.callback(os.close, fd := os.memfd_create("shmbridge"))
    os.ftruncate(fd, size)
    return f"/proc/{os.getpid()}/fd/{fd}", os.fstat(fd)


def _opened(created: tuple[str, os.stat_result] | None, held: ExitStack) -> int:
    if not (created and os.path.samestat(os.stat(created[0]), created[1])):
        raise OSError("the first proc's memory cannot be reached")
    held.callback(os.close, fd := os.open(created[0], os.O_RDWR))
    return fd
