"""One-byte open-file-description locks. The kernel drops them with their holder, in any PID namespace."""

import errno
import fcntl
import os
import struct
import weakref
from typing import Self

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_open_files: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


class LockFile:
    """Owns a descriptor that is never mapped and is closed in forked children, so its locks end with this process."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _open_files.add(self)

    def try_lock(self, byte: int, shared: bool = False) -> bool:
        """Never blocks, because a stopped process keeps its locks."""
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
        return self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK

    def is_at(self, path: os.PathLike[str]) -> bool:
        """Whether `path` still names this very file."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except FileNotFoundError:
            return False

    def _call(self, command: int, lock_type: int, byte: int) -> int:
        answer = fcntl.fcntl(self.fd, command, _FLOCK.pack(lock_type, os.SEEK_SET, byte, 1, 0))
        return int(_FLOCK.unpack(answer)[0])

    def close(self) -> None:
        fd, self.fd = self.fd, -1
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
