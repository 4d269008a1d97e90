"""Lock single bytes of a file, with Linux's open-file-description locks.

The kernel drops such a lock when its holder dies. So the lock shows whether a process is alive, even to a process in
another PID namespace.
"""

import errno
import fcntl
import os
import struct
import weakref
from typing import Self

_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length and pid
_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


class LockFile:
    """A LockFile owns a file descriptor, and holds locks through it.

    A mapping of the descriptor, or a copy of it in a forked child, would keep the locks alive after this process has
    died. So the descriptor is never mapped, and it is closed in forked children.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _open_files.add(self)

    def try_lock(self, byte: int, shared: bool = False) -> bool:
        """Lock one byte, and return whether that succeeded. Never block, since a stopped process keeps its locks."""
        try:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True

    def unlock(self, byte: int) -> None:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte)

    def held_by_another(self, byte: int) -> bool:
        """Tell whether `byte` is locked through any other opening of the file, in this process or another."""
        return self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK

    def is_at(self, path: os.PathLike[str]) -> bool:
        """Tell whether `path` still names this very file."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except FileNotFoundError:
            return False

    def _call(self, command: int, lock_type: int, byte: int) -> int:
        """Run a lock command of fcntl on one byte, and return the type of lock in the kernel's answer."""
        answer = fcntl.fcntl(self.fd, command, _FLOCK.pack(lock_type, os.SEEK_SET, byte, 1, 0))
        found_type, *_ = _FLOCK.unpack(answer)
        return int(found_type)

    def close(self) -> None:
        """Close the descriptor, which drops its locks. Closing it again does nothing."""
        fd = self.fd
        self.fd = -1
        if fd >= 0:
            os.close(fd)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_all() -> None:
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_all)
